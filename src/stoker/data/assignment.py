"""Which rank takes which batch of the one-process sequence, and what a source of batches is."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol


@dataclass(frozen=True)
class Seat:
    """One rank's place at the deal."""

    rank: int
    world_size: int
    batches_per_step: int


ALONE = Seat(rank=0, world_size=1, batches_per_step=1)


@dataclass(frozen=True)
class Terms:
    """How a source reads the user's loader."""

    seed: int
    own_rank: int | None  # set if the loader is presharded: it gives only this rank's batches


@dataclass(frozen=True)
class Position:
    epoch: int
    cursor: int = 0
    mark: Any = None  # what the source noted at the batch before the cursor, to check or to seek by
    lap: int = 0  # counts, from 1, the passes that a DataLoader subclass makes in one epoch


class Turn(NamedTuple):
    """What a rank gets in one round, in which every rank gets one batch."""

    batch: Any
    place: int  # of the batch in the one-process sequence
    is_filler: bool
    ends_step: bool
    cursor: int  # batches dealt to all ranks when the round is over
    mark: Any


class Source(Protocol):
    """One kind of loader, made repeatable."""

    carried: dict[str, Any]  # JSON data: what earlier epochs leave to later ones

    def length(self, epoch: int) -> int | None:
        """How many batches one process would see, if the loader can tell."""

    def turns(self, start: Position, seat: Seat) -> Iterator[Turn]:
        """The rest of the epoch, as one rank sees it."""

    def leave_epoch(self) -> None:
        """Update `carried`, whether the epoch ran out or was cut short."""


def deal(marked: Iterator[tuple[Any, Any]], cursor: int, seat: Seat) -> Iterator[Turn]:
    """Deal (batch, mark) pairs from place `cursor` on. Nothing is read beyond the current step."""
    while True:
        step = islice(marked, seat.batches_per_step)
        hand = list(islice(step, seat.world_size))
        if not hand:
            return
        while hand:
            ahead = list(islice(step, 1))
            is_filler = seat.rank >= len(hand)
            mine = 0 if is_filler else seat.rank
            place, cursor = cursor + mine, cursor + len(hand)
            yield Turn(hand[mine][0], place, is_filler, not ahead, cursor, hand[-1][1])
            hand = ahead + list(islice(step, seat.world_size - 1))


def length_of(sized: object) -> int | None:
    """None for what has no length, or has a `__len__` only to say so, as a DataLoader may."""
    try:
        return len(sized) if isinstance(sized, Sized) else None
    except Exception:  # people say so with every kind, and iterating must work all the same
        return None
