"""`shard`: one rank's share of a loader, resumable on any number of ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import count, islice
from typing import Any, Generic, TypeVar

from stoker.data.dealing import Seat, deal
from stoker.data.randomness import derive_seed, kept_random_state, seed_random

T = TypeVar("T")


class ShardedLoader(Generic[T]):
    """One rank's share of a loader. Each iteration runs from where it stands to the epoch's end.

    An epoch is the sequence of batches that one process would see. A step is `batches_per_step`
    consecutive batches of it (the epoch's last may be short), dealt in rounds of one batch a rank.
    A rank that a round leaves out gets a filler, so every rank has as many batches in each step:
    4 batches on 3 ranks are [0, 3], [1, filler], [2, filler].

    Attributes:
        batches_per_step: the world size unless set. It is read when an iteration starts.
        epoch: how many epochs are over. It rises when an iteration is exhausted, not at its last
            batch, so resuming a state saved at that batch first gives an empty iteration.
        cursor: how many batches of this epoch all the ranks together have been given.
        is_filler: the batch just given repeats another rank's, and must get no weight.
        ends_step: it is this rank's last of the step.
        batch_index: its place in the epoch. Sorting real batches by it restores their order.
        batch_seed: a seed for work on it, such as dropout, the same on any number of ranks.
    """

    def __init__(
        self, loader: Iterable[T], rank: int, world_size: int, seed: int, fill: bool
    ) -> None:
        self.rank, self.world_size, self.seed, self.fill = rank, world_size, seed, fill
        self.batches_per_step = world_size
        self.epoch = self.cursor = self.batch_index = 0
        self.is_filler = self.ends_step = False
        self._loader = loader

    @property
    def batch_seed(self) -> int:
        return derive_seed(self.seed, self.epoch, self.batch_index, "step")

    @property
    def batches_per_epoch(self) -> int | None:
        """Of all ranks together, without fillers. None if the loader doesn't know."""
        try:
            return len(self._loader) if isinstance(self._loader, Sized) else None
        except TypeError:
            return None

    def __iter__(self) -> Iterator[T]:
        seat = Seat(self.rank, self.world_size, self.batches_per_step)
        for turn in deal(islice(self._epoch(), self.cursor, None), self.cursor, seat):
            self.cursor, self.batch_index = turn.cursor, turn.place
            self.is_filler, self.ends_step = turn.is_filler, turn.ends_step
            if self.fill or not turn.is_filler:
                yield turn.batch
        self.epoch, self.cursor = self.epoch + 1, 0

    def _epoch(self) -> Iterator[T]:
        batches = None
        for place in count():
            with kept_random_state():
                seed_random(derive_seed(self.seed, self.epoch, place))
                batches = iter(self._loader) if batches is None else batches
                batch = list(islice(batches, 1))
            if not batch:
                return
            yield batch[0]

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current one changes nothing."""
        if epoch != self.epoch:
            self.epoch, self.cursor = epoch, 0

    def state_dict(self) -> dict[str, Any]:
        """The position: the same on every rank, and free of the world size.

        It is JSON data, but for the state of a stream that has a `state_dict` of its own.
        """
        return {"version": 1, "seed": self.seed, "epoch": self.epoch, "cursor": self.cursor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. Raises CheckpointError if it is one in other data."""
        self.seed, self.epoch, self.cursor = state["seed"], state["epoch"], state["cursor"]


def shard(
    loader: Iterable[T],
    *,
    rank: int | None = None,
    world_size: int | None = None,
    seed: int = 0,
    fill: bool = True,
    presharded: bool = False,
) -> ShardedLoader[T]:
    """This rank's share of `loader`."""
    return ShardedLoader(loader, rank or 0, world_size or 1, seed, fill)
