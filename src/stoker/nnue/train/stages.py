"""A run as stages, each with its own data, length, learning rate and wdl. Most runs have one."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch

from stoker.errors import CheckpointError
from stoker.messages import check_version
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.data.loader import BatchLoader
from stoker.nnue.train.config import NnueConfig
from stoker.run.optimizer import learning_rate
from stoker.run.run import Run

VERSION = 1  # of a StagedLoader's state


class Schedule:
    """Each stage's config and steps. Making one opens every stage's data, so faults show early."""

    def __init__(self, run: Run, config: NnueConfig) -> None:
        self._run, self.stages = run, config.stage_configs()
        self._lengths: list[int] = []
        self._first = self.open(0)  # which is kept, since opening may unpack all its files
        try:
            self._lengths.append(_count_steps(self.stages[0], self._first))
            for number, stage in enumerate(self.stages[1:], 1):
                with self.open(number) as loader:
                    self._lengths.append(_count_steps(stage, loader))
        except BaseException:
            self._first.close()
            raise
        *self.starts, self.total_steps = accumulate(self._lengths, initial=0)
        self.loader = StagedLoader(self, self._first) if config.train.stages else self._first

    def stage_at(self, step: int) -> int:
        """The stage of the step that follows `step` finished ones. The last stage never ends."""
        return bisect_right(self.starts, step) - 1

    def learning_rate(self, step: int) -> float:
        stage = self.stage_at(step)
        done = step - self.starts[stage]
        return learning_rate(self.stages[stage].optim, done, self._lengths[stage])

    def open(self, number: int) -> BatchLoader:
        run, stage = self._run, self.stages[number]
        data, loss = stage.data, stage.loss
        return BatchLoader(
            data.train,
            data.batch_size,
            wdl=lambda step: loss.wdl_at(step, self._lengths[number]),
            seed=stage.seed,
            rank=run.rank,
            world_size=run.world_size,
            holdout=data.holdout,
            device=run.device,
            **data.loader_options(),
            **loss.target_options(),
        )


def _count_steps(stage: NnueConfig, loader: BatchLoader) -> int:
    train = stage.train
    if train.superbatches:
        return train.superbatches * train.batches_per_superbatch
    return train.steps or loader.count_batches() * (train.epochs or 1)


class StagedLoader:
    """The stages' batches in turn, as one endless epoch. One stage's files are open at a time."""

    def __init__(self, schedule: Schedule, first: BatchLoader) -> None:
        self._schedule, self._current = schedule, first
        self._stage = self._batches = self._earlier_bad_records = 0

    @property
    def bad_records(self) -> int:
        return self._earlier_bad_records + self._current.bad_records

    def __iter__(self) -> Iterator[SparseBatch]:
        while True:
            yield self.next_batch()[1]

    def next_batch(self, device: torch.device | str | None = None) -> tuple[bool, SparseBatch]:
        self._enter(self._schedule.stage_at(self._batches))
        result = self._current.next_batch(device)
        self._batches += 1
        return result

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "starts": self._schedule.starts,
            "stage": self._stage,
            "batches": self._batches,
            "loader": self._current.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version("The stages' state", state.get("version"), VERSION, CheckpointError)
        begun = slice(state["stage"] + 1)
        if (before := list(state["starts"][begun])) != (now := self._schedule.starts[begun]):
            raise CheckpointError(
                f"The stages began at the steps {before}, and would now begin at {now}. Use the "
                "same data and lengths, or start a new run."
            )
        self._enter(state["stage"])
        self._current.load_state_dict(state["loader"])
        self._batches = state["batches"]

    def close(self) -> None:
        self._current.close()

    def _enter(self, stage: int) -> None:
        if stage != self._stage:
            self._earlier_bad_records = self.bad_records
            self._current.close()
            self._stage, self._current = stage, self._schedule.open(stage)
