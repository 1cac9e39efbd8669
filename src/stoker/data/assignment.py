"""Which rank takes which batch of an epoch, and how the ranks check that their epochs agree."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from stoker.data.rng import RngLabels
from stoker.errors import DataError


@dataclass
class DatasetEpoch:
    """The epoch that a map-style dataset was last set to.

    Its `set_epoch` may shuffle in place, and `len()` calls it, so a resume must not call it again.
    """

    number: int = -1


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `shard` that decide which batches a reader gives."""

    seed: int
    presharded_rank: int | None  # this rank, if the loader gives only this rank's batches
    as_version_1: bool  # keep the order of a run whose state was of version 1
    labels: Mapping[str, RngLabels]  # for each of `seeding.PARTS`
    dataset_epoch: DatasetEpoch


@dataclass(frozen=True)
class LoaderState:
    """The point from which a reader is to read."""

    epoch: int
    cursor: int = 0  # batches of the epoch that all ranks together have taken
    resume_info: Any = None  # the reader's record of the last of those, to check or seek with
    subclass_pass: int = 0  # which `super().__iter__()` call of the epoch; 0 without a subclass


class AssignedBatch(NamedTuple):
    """This rank's batch. Every rank gets one at a time, with the same last three fields."""

    batch: Any
    batch_index: int  # in the one-process sequence
    is_filler: bool
    ends_step: bool
    cursor: int  # with `resume_info`, the LoaderState once every rank has taken its batch
    resume_info: Any


class StepSplit(NamedTuple):
    """How each step's batches are split among the ranks, and which rank this is."""

    rank: int
    world_size: int
    batches_per_step: int

    def assign(self, batches: Iterator[tuple[Any, Any]], cursor: int) -> Iterator[AssignedBatch]:
        """This rank's share of (batch, resume_info) pairs, the first of which has index `cursor`.

        Each step is cut into groups of `world_size` batches, one for each rank. In a short group,
        the ranks left over get its first batch as a filler. Nothing beyond the step is read.
        """
        while True:
            step = islice(batches, self.batches_per_step)
            group = list(islice(step, self.world_size))
            if not group:
                return
            while group:
                ahead = list(islice(step, 1))
                is_filler = self.rank >= len(group)
                mine = 0 if is_filler else self.rank
                batch, resume_info = group[mine][0], group[-1][1]
                index, cursor = cursor + mine, cursor + len(group)
                yield AssignedBatch(batch, index, is_filler, not ahead, cursor, resume_info)
                group = ahead + list(islice(step, self.world_size - 1))

    def require_agreement(self, subject: str, facts: dict[str, Any], advice: str) -> None:
        """Raise DataError on every rank unless all ranks pass the same `facts`."""
        if not self.in_process_group():
            return
        first, *others = self.all_gather(facts)
        for rank, theirs in enumerate(others, start=1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise DataError(
                        f"{subject} must give every rank the same epoch, but its {name} is {value} "
                        f"on rank 0 and {theirs.get(name)} on rank {rank}. {advice}"
                    )

    def in_process_group(self) -> bool:
        """Whether there are several ranks and they are the process group's, so all will answer."""
        return (
            self.world_size > 1
            and dist.is_available()
            and dist.is_initialized()
            and (dist.get_rank(), dist.get_world_size()) == (self.rank, self.world_size)
        )

    def all_gather(self, message: object) -> list[Any]:
        """Every rank's message, in rank order. Only for use `in_process_group`."""
        messages: list[Any] = [None] * self.world_size
        group = None if "gloo" in dist.get_backend() else _gloo_group(dist.group.WORLD)
        dist.all_gather_object(messages, message, group=group)
        return messages


SINGLE_RANK = StepSplit(rank=0, world_size=1, batches_per_step=1)


class EpochReader(Protocol):
    """Reads one kind of loader so that a seed and an epoch always give the same batches."""

    carryover: dict[str, Any]  # JSON data from earlier epochs that later ones depend on

    def length(self, epoch: int) -> int | None:
        """How many batches one process would see, or None if the loader has no length."""

    def read(self, start: LoaderState, split: StepSplit) -> Iterator[AssignedBatch]:
        """This rank's batches from `start` to the end of the epoch."""

    def end_epoch(self) -> None:
        """Update `carryover`, whether the epoch ran out or was cut short."""


@cache
def _gloo_group(_world: object) -> Any:
    """One for each default group. Over NCCL a message would wait for the GPU's queue to drain."""
    return dist.new_group(backend="gloo")
