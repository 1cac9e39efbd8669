"""One call of `Run.steps`: how far it is through its epochs, its steps and its data."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from stoker.errors import DataError
from stoker.run.batch_source import BatchSource, Microbatch

T = TypeVar("T")


class _DataState(NamedTuple):
    loader: Mapping[str, Any]
    mid_epoch: bool


@dataclass
class LoopState(Generic[T]):
    source: BatchSource[T]
    max_epochs: float
    max_steps: float
    asked_batches_per_step: int | None
    steps: int = 0
    epochs: int = 0
    mid_epoch: bool = False  # whether the current epoch has given a step
    has_stepped: bool = False  # in this process
    _before_step: _DataState | None = None  # while a step has been read but not finished
    _at_close: _DataState | None = None  # kept because a later loop may advance the same loader

    def __post_init__(self) -> None:
        self.batches_per_step = self.asked_batches_per_step or self.source.default_batches_per_step

    @property
    def length(self) -> list[float]:
        return [float(self.max_epochs), float(self.max_steps)]

    def total_steps(self) -> int | None:
        batches = self.source.batches_per_epoch()
        in_epoch = math.ceil(batches / self.batches_per_step) if batches else math.inf
        total = min(self.max_steps, self.max_epochs * in_epoch)
        return None if total == math.inf else int(total)

    def remaining_steps(self) -> Iterator[Iterator[Microbatch[T]]]:
        """For each step, this rank's microbatches. Call `count_step` after each."""
        self.source.begin_loop(self.batches_per_step)
        empty_passes = 0
        while self.steps < self.max_steps and self.epochs < self.max_epochs:
            before = self._data_state()
            for microbatches in self.source.rest_of_epoch():
                self._before_step, self.mid_epoch = before, True
                yield microbatches
                if self.steps >= self.max_steps:
                    return
                before = self._data_state()
            if self.mid_epoch:
                self.epochs, self.mid_epoch, empty_passes = self.epochs + 1, False, 0
            elif (empty_passes := empty_passes + 1) > 1:  # one ends an earlier loop's last epoch
                raise DataError(
                    f"The data gave no batch for epoch {self.epochs + 1}. Check that it isn't "
                    "empty, and that it can be read again: a generator can be read only once."
                )

    def count_step(self) -> None:
        self.steps, self._before_step = self.steps + 1, None

    def close(self) -> None:
        if self._before_step:  # rewind, so that the next loop gets the unfinished step's batches
            self.source.loader.load_state_dict(self._before_step.loader)
            self.mid_epoch, self._before_step = self._before_step.mid_epoch, None
        self._at_close = self._at_close or copy.deepcopy(self._data_state())

    def state_dict(self, *, with_current_step: bool = False) -> dict[str, Any]:
        before_step = None if with_current_step else self._before_step
        data = before_step or self._at_close or self._data_state()
        return {
            "steps": self.steps + with_current_step,
            "epochs": self.epochs,
            "length": self.length,
            "mid_epoch": data.mid_epoch,
            "batches_per_step": self.batches_per_step,
            "position": data.loader,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.epochs = state["steps"], state["epochs"]
        self.mid_epoch = state["mid_epoch"]
        self.batches_per_step = self.source.resume(
            state["position"], state["batches_per_step"], self.asked_batches_per_step
        )

    def _data_state(self) -> _DataState:
        return _DataState(self.source.loader.state_dict(), self.mid_epoch)
