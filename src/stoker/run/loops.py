"""One call of `Run.steps`: its source, its length, and how much of that is done."""

import copy
import math
from collections.abc import Generator, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from stoker.data import ShardedLoader
from stoker.errors import ConfigError, DataError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@runtime_checkable
class Source(Protocol[T_co]):
    """Gives this rank's batches, from where it stands to the epoch's end.

    Its state is a cheap snapshot, taken at each step. One from after an epoch's last batch resumes
    with an empty iteration.
    """

    def __iter__(self) -> Iterator[T_co]: ...
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Draw(NamedTuple, Generic[T]):
    batch: T
    is_filler: bool
    is_last: bool  # of this rank's share of the step


class Loop(Generic[T]):
    def __init__(
        self,
        source: Source[T],
        epochs: int | None,
        steps: int | None,
        batches_per_step: int | None,
        world_size: int,
    ) -> None:
        self.source, self.size_was_given = source, batches_per_step is not None
        self.batches_per_step = _step_size(source, batches_per_step, world_size)
        self.steps = self.epochs = 0  # finished
        self._most_epochs, self._most_steps = epochs or math.inf, steps or math.inf
        self._mid_epoch = False
        self._sealed: Mapping[str, Any] | None = None
        # The data's position and `_mid_epoch` before a step that was drawn but doesn't count yet.
        self._before_step: tuple[Mapping[str, Any], bool] | None = None

    def total_steps(self) -> int | None:
        """How long the loop is, where that can be known."""
        batches = None
        if isinstance(self.source, ShardedLoader):
            batches = self.source.batches_per_epoch
        elif isinstance(self.source, Sized):
            with suppress(TypeError):
                batches = len(self.source)
        in_epoch = math.ceil(batches / self.batches_per_step) if batches else math.inf
        total = min(self._most_steps, self._most_epochs * in_epoch)
        return None if total == math.inf else int(total)

    def __iter__(self) -> Generator[Iterator[Draw[T]], None, None]:
        """For each step, its batches, read as they are needed. Call `count_step` after each."""
        if isinstance(self.source, ShardedLoader):
            self.source.batches_per_step = self.batches_per_step
        came_empty = False
        while self.steps < self._most_steps and self.epochs < self._most_epochs:
            before = self.source.state_dict()
            batches = iter(self.source)
            for first in batches:
                self._before_step, self._mid_epoch = (before, self._mid_epoch), True
                yield self._draws(self._draw(first), batches)
                if self.steps >= self._most_steps:
                    return
                before = self.source.state_dict()
            # One empty iteration is the end of an epoch that an earlier loop all but finished.
            if came_empty and not self._mid_epoch:
                raise DataError(
                    f"The data gave no batch for epoch {self.epochs + 1}. Check that it isn't "
                    "empty, and that it can be read again: a generator can be read only once."
                )
            self.epochs += self._mid_epoch
            came_empty, self._mid_epoch = not self._mid_epoch, False

    def count_step(self) -> None:
        self.steps, self._before_step = self.steps + 1, None

    def seal(self) -> None:
        """Give back a step that was left untaken, and keep the position whatever comes next."""
        if self._before_step:
            position, self._mid_epoch = self._before_step
            self.source.load_state_dict(position)
            self._before_step = None
        if self._sealed is None:
            self._sealed = copy.deepcopy(self.source.state_dict())

    def state_dict(self, *, ahead: bool = False) -> dict[str, Any]:
        """After the finished steps, or with `ahead`, after the one under way."""
        if self._before_step and not ahead:
            position, mid_epoch = self._before_step
        else:
            position = self.source.state_dict() if self._sealed is None else self._sealed
            mid_epoch = self._mid_epoch
        return {
            "steps": self.steps + ahead,
            "epochs": self.epochs,
            "mid_epoch": mid_epoch,
            "batches_per_step": self.batches_per_step,
            "position": position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.epochs = state["steps"], state["epochs"]
        self._mid_epoch, self.batches_per_step = state["mid_epoch"], state["batches_per_step"]
        self.source.load_state_dict(state["position"])

    def _draws(self, draw: Draw[T], batches: Iterator[T]) -> Iterator[Draw[T]]:
        yield draw
        while not draw.is_last:
            yield (draw := self._draw(next(batches)))

    def _draw(self, batch: T) -> Draw[T]:
        if not isinstance(self.source, ShardedLoader):
            return Draw(batch, getattr(self.source, "is_filler", False), is_last=True)
        draw = Draw(batch, self.source.is_filler, self.source.ends_step)
        self.source.is_filler = False  # until the batch is handed out: `Run.gather` reads it
        return draw


def _step_size(source: Source[Any], asked: int | None, world_size: int) -> int:
    if not isinstance(source, ShardedLoader):
        if asked not in (None, 1):
            raise ConfigError(
                f"batches_per_step={asked}: each batch of a {type(source).__name__} is one step. "
                "Make its batches larger, or pass a loader through run.shard."
            )
        return 1
    if source.world_size != world_size or not source.fill:
        raise ConfigError(
            f"run.steps expected data sharded for {world_size} ranks with fill=True, found "
            f"{source.world_size} with fill={source.fill}. Use run.shard(loader)."
        )
    return asked or world_size
