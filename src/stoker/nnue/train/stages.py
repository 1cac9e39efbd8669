"""A run as stages, each with its own data, length, learning rate and wdl. Most runs have one."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import PurePath
from typing import Any, cast

import torch

from stoker.errors import CheckpointError
from stoker.messages import check_version
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.data.catalog import Catalog
from stoker.nnue.data.loader import BatchLoader, TrainingLoader
from stoker.nnue.train.config import NnueConfig, Stage
from stoker.run.folder import RunFolder
from stoker.run.recipe.optimizer import learning_rate
from stoker.run.recipe.record import RunRecord
from stoker.run.run import Run

VERSION = 1  # of a StagedLoader's state
_FIXED_ONCE_BEGUN = ("data", "weights", "wdl", "final_wdl")  # as they are in a run with no stages


class Schedule:
    """Each stage's config and steps. Making one opens every stage's data, so faults show early."""

    def __init__(
        self, run: Run, config: NnueConfig, catalog: Catalog, *, packed: bool = False
    ) -> None:
        self.is_packed = packed  # whether the loaders give PackedBatches, for the fused GPU step
        self._run, self._catalog, self.stages = run, catalog, config.stage_configs()
        self._lengths: list[int] = []
        self._first = self.open(0)  # which is kept, with what counting has decoded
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
        return TrainingLoader(
            self._catalog,
            data.train,
            data.batch_size,
            wdl=lambda step: loss.wdl_at(step, self._lengths[number]),
            seed=stage.seed,
            rank=run.rank,
            world_size=run.world_size,
            holdout=data.holdout,
            device=run.device,
            packed=self.is_packed,
            **data.loader_options(),
            **loss.target_options(),
        )


def _count_steps(stage: NnueConfig, loader: BatchLoader) -> int:
    train = stage.train
    if train.superbatches:
        return train.superbatches * train.batches_per_superbatch
    return train.steps or loader.count_batches() * (train.epochs or 1)


def refuse_changes_to_past_steps(run: Run, config: NnueConfig, schedule: Schedule) -> None:
    """A resume may change the stages to come, and the current one's length and learning rate."""
    record = RunRecord(RunFolder(run.dir))
    if not (run.step and record.exists):
        return
    stored = cast(list[dict[str, Any]] | None, record.settings.get("train.stages"))
    remedy = "Change it back, set another run.dir, or pass --restart to move the run aside."
    if stored and not config.train.stages:
        raise CheckpointError(f"{run.dir} has train.stages, and the config has none. {remedy}")
    current = schedule.stage_at(run.step - 1)
    begun = zip(stored or [{}], (config.train.stages or ())[: current + 1], strict=False)
    for number, (was, stage) in enumerate(begun):
        before, now = _comparable(was), _comparable(stage.model_dump(mode="json"))
        for key in Stage.model_fields if number < current else _FIXED_ONCE_BEGUN:
            if before.get(key) != now.get(key):
                raise CheckpointError(
                    f"{run.dir} is at step {run.step:,}, too late to change train.stages.{number}."
                    f"{key} from {before.get(key, 'not set')} to {now.get(key, 'not set')}. Only "
                    "later stages may change, and the current one's length and learning rate. "
                    f"{remedy}"
                )


def _comparable(stage: Mapping[str, Any]) -> dict[str, Any]:
    """Data is compared by name, since it may have moved with the run."""
    given = {key: value for key, value in dict(stage).items() if value is not None}
    return given | ({"data": [PurePath(p).name for p in given["data"]]} if "data" in given else {})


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
        if "stage" not in state:  # of a run that had no stages, and is now the first
            self._current.load_state_dict(state)
            self._batches = self._current.state_dict()["batches"]
            return
        check_version("The stages' state", state.get("version"), VERSION, CheckpointError)
        begun = slice(state["stage"] + 1)
        if (before := list(state["starts"][begun])) != (now := self._schedule.starts[begun]):
            raise CheckpointError(
                f"The stages began at the steps {before}, and would now begin at {now}. Use the "
                "same data and lengths for those that have ended, or start a new run."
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
