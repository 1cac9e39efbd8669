"""Which rank takes which batch of the one-process sequence."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Seat:
    """One rank's place at the deal."""

    rank: int
    world_size: int
    batches_per_step: int


class Turn(NamedTuple, Generic[T]):
    """What a rank gets in one round, in which every rank gets one batch."""

    batch: T
    place: int  # of the batch in the one-process sequence
    is_filler: bool
    ends_step: bool
    cursor: int  # batches dealt to all ranks when the round is over


def deal(batches: Iterator[T], cursor: int, seat: Seat) -> Iterator[Turn[T]]:
    """Deal out the batches from place `cursor` on. Nothing is read beyond the current step."""
    while True:
        step = islice(batches, seat.batches_per_step)
        hand = list(islice(step, seat.world_size))
        if not hand:
            return
        while hand:
            ahead = list(islice(step, 1))
            is_filler = seat.rank >= len(hand)
            mine = 0 if is_filler else seat.rank
            yield Turn(hand[mine], cursor + mine, is_filler, not ahead, cursor + len(hand))
            cursor += len(hand)
            hand = ahead + list(islice(step, seat.world_size - 1))
