"""Read a loader that gives only this rank's batches, keeping the ranks' step counts equal."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from stoker.data.assignment import SINGLE_RANK, AssignedBatch, EpochReader, LoaderState, StepSplit
from stoker.errors import ConfigError
from stoker.messages import warn


class PreshardedReader:
    """An EpochReader. Batch n of rank r has index n * world_size + r, so a short rank leaves gaps.

    `resume_info` and `carryover` are dicts by rank. In a process group every rank gathers all the
    entries, so that any rank's state resumes every rank.
    """

    def __init__(self, name: str, inner: EpochReader, split: StepSplit, *, fill: bool) -> None:
        self._name, self._inner, self._split, self._fill = name, inner, split, fill
        self._key = str(split.rank)  # JSON's keys are strings
        self._carryover = {str(rank): inner.carryover for rank in range(split.world_size)}
        self._in_epoch = False

    @property
    def carryover(self) -> dict[str, Any]:
        return self._carryover

    @carryover.setter
    def carryover(self, carryover: dict[str, Any]) -> None:
        self._carryover, self._in_epoch = carryover, False
        self._inner.carryover = carryover.get(self._key, carryover["0"])

    def length(self, epoch: int) -> int | None:
        own = self._inner.length(epoch)
        return None if own is None else own * self._split.world_size

    def read(self, start: LoaderState, split: StepSplit) -> Iterator[AssignedBatch]:
        self._check(split)
        self._in_epoch = True
        taken = start.cursor // split.world_size  # by each rank, fillers included
        cursor, resume_info = (start.resume_info or {}).get(self._key, (taken, None))
        own = self._inner.read(LoaderState(start.epoch, cursor, resume_info), SINGLE_RANK)
        return self._with_fillers(own, [cursor, resume_info], taken, split)

    def end_epoch(self) -> None:
        if self._in_epoch:
            self._inner.end_epoch()
            if self._gathers():
                self._carryover = self._gather(self._inner.carryover)
            else:
                self._carryover = dict.fromkeys(self._carryover, self._inner.carryover)
        self._in_epoch = False

    def _with_fillers(
        self, own: Iterator[AssignedBatch], own_state: list[Any], taken: int, split: StepSplit
    ) -> Iterator[AssignedBatch]:
        """This rank's batches, then fillers until every rank has run out."""
        per_step = split.batches_per_step // split.world_size
        ahead: list[AssignedBatch] = []  # the step's next batch, if this rank has one
        latest: list[Any] = []  # the latest batch, if any, which is repeated as the filler
        for number in count(taken):
            mine = ahead or list(islice(own, 1))
            ends_step = (number - taken + 1) % per_step == 0
            ahead = [] if ends_step else list(islice(own, 1))
            if mine:
                latest, own_state = [mine[0].batch], [mine[0].cursor, mine[0].resume_info]
            by_rank = self._gather((bool(mine), bool(ahead), bool(latest), own_state))
            have_batch, have_next, have_filler, states = zip(*by_rank.values(), strict=True)
            if not any(have_batch):
                return
            if not all(have_filler):  # a rank with no data at all, or none since the resume
                sender = have_batch.index(True)
                sent = split.all_gather(latest if split.rank == sender else [])
                latest = latest or sent[sender]
            index, cursor = number * split.world_size + split.rank, (number + 1) * split.world_size
            resume_info = dict(zip(by_rank, states, strict=True))
            yield AssignedBatch(latest[0], index, not mine, not any(have_next), cursor, resume_info)

    def _gathers(self) -> bool:
        return self._fill and self._split.in_process_group()

    def _gather(self, message: Any) -> dict[str, Any]:
        """Every rank's message by rank or, without fillers or a process group, only this one's."""
        if not self._gathers():
            return {self._key: message}
        return {str(rank): theirs for rank, theirs in enumerate(self._split.all_gather(message))}

    def _check(self, split: StepSplit) -> None:
        if split.batches_per_step % split.world_size:
            raise ConfigError(
                f"{self._name} is presharded, so batches_per_step must be a multiple of the "
                f"{split.world_size} ranks, but it is {split.batches_per_step}."
            )
        if self._fill and split.world_size > 1 and not split.in_process_group():
            warn(
                f"{self._name} is presharded, and there is no process group of {split.world_size} "
                "ranks to ask who has batches left, so no fillers are given. Call "
                "init_process_group first, or pass fill=False."
            )
