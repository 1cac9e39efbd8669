"""A loader that gives only this rank's batches: the ranks need only keep in step."""

import warnings
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from stoker.data.assignment import ALONE, Position, Seat, Source, Turn
from stoker.data.peers import exchange, has_peers
from stoker.errors import ConfigError, StokerWarning


class PreshardedSource:
    """Batch n of rank r has place n * world_size + r, so a short rank leaves gaps.

    Marks and what is carried are kept by rank. Where the ranks can talk, each holds them all, so
    that any rank's state serves every rank.
    """

    def __init__(self, name: str, own: Source, seat: Seat, *, fill: bool) -> None:
        self._name, self._own, self._seat, self._fill = name, own, seat, fill
        self._key = str(seat.rank)  # JSON's keys are strings
        self._carried = {str(rank): own.carried for rank in range(seat.world_size)}
        self._is_open = False

    @property
    def carried(self) -> dict[str, Any]:
        return self._carried

    @carried.setter
    def carried(self, carried: dict[str, Any]) -> None:
        self._carried, self._is_open = carried, False
        self._own.carried = carried.get(self._key, carried["0"])

    def length(self, epoch: int) -> int | None:
        own = self._own.length(epoch)
        return None if own is None else own * self._seat.world_size

    def turns(self, start: Position, seat: Seat) -> Iterator[Turn]:
        self._check(seat)
        self._is_open = True
        rounds = start.cursor // seat.world_size
        taken, mark = (start.mark or {}).get(self._key, (rounds, None))
        own = self._own.turns(Position(start.epoch, taken, mark), ALONE)
        return self._in_step(own, [taken, mark], rounds, seat)

    def leave_epoch(self) -> None:
        if self._is_open:
            self._own.leave_epoch()
            told = self._tell(self._own.carried)
            self._carried = told if self._talks() else dict.fromkeys(self._carried, told[self._key])
        self._is_open = False

    def _in_step(
        self, own: Iterator[Turn], position: list[Any], first_round: int, seat: Seat
    ) -> Iterator[Turn]:
        rounds_per_step = seat.batches_per_step // seat.world_size
        ahead: list[Turn] = []
        spare: list[Any] = []  # the latest batch, to fill with
        for number in count(first_round):
            mine = ahead or list(islice(own, 1))
            ends_step = (number - first_round + 1) % rounds_per_step == 0
            ahead = [] if ends_step else list(islice(own, 1))
            if mine:
                spare, position = [mine[0].batch], [mine[0].cursor, mine[0].mark]
            told = self._tell((bool(mine), bool(ahead), bool(spare), position))
            have, have_more, have_spare, positions = zip(*told.values(), strict=True)
            if not any(have):
                return
            if not all(have_spare):  # a rank with no data at all, or none since the resume
                lent = exchange(spare if seat.rank == have.index(True) else [])
                spare = spare or lent[have.index(True)]
            place, cursor = number * seat.world_size + seat.rank, (number + 1) * seat.world_size
            marks = dict(zip(told, positions, strict=True))
            yield Turn(spare[0], place, not mine, not any(have_more), cursor, marks)

    def _talks(self) -> bool:
        return self._fill and has_peers(self._seat)

    def _tell(self, message: Any) -> dict[str, Any]:
        if not self._talks():
            return {self._key: message}
        return {str(rank): theirs for rank, theirs in enumerate(exchange(message))}

    def _check(self, seat: Seat) -> None:
        if seat.batches_per_step % seat.world_size:
            raise ConfigError(
                f"{self._name} is presharded, so batches_per_step must be a multiple of the "
                f"{seat.world_size} ranks, but it is {seat.batches_per_step}."
            )
        if self._fill and not has_peers(seat):
            warnings.warn(
                f"{self._name} is presharded, and there is no process group of {seat.world_size} "
                "ranks to ask who has batches left, so no fillers are given. Call "
                "init_process_group first, or pass fill=False.",
                StokerWarning,
                stacklevel=2,
            )
