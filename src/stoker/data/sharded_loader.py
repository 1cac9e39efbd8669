"""`shard`: one rank's share of a loader, resumable on any number of ranks."""

import copy
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from stoker.data.assignment import Position, Seat, Source, Terms, Turn
from stoker.data.iterable import StreamSource
from stoker.data.map_style import IndexedSource
from stoker.data.overrides import Override, judge
from stoker.data.presharded import PreshardedSource
from stoker.data.state import VERSION, check_state, describe
from stoker.data.subclass import SubclassSource
from stoker.errors import ConfigError, StokerWarning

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

    Any other attribute, such as `dataset`, is the loader's.
    """

    def __init__(
        self,
        loader: Iterable[T],
        rank: int,
        world_size: int,
        seed: int,
        fill: bool,
        presharded: bool,
    ) -> None:
        self._loader, self._name = loader, type(loader).__name__
        self.rank, self.world_size, self.seed, self.fill = rank, world_size, seed, fill
        self.batches_per_step = world_size
        self.epoch = self.cursor = self.batch_index = 0
        self.is_filler = self.ends_step = False
        self._stack = LoaderStack()
        self._presharded = presharded
        self._data = describe(loader, world_size if presharded else None)
        self._source = self._make_source()
        self._mark: Any = None
        self._open: tuple[Seat, Iterator[Turn]] | None = None  # outlives a `break`

    @property
    def batches_per_epoch(self) -> int | None:
        """Of all ranks together, without fillers. None if the loader doesn't know."""
        return self._source.length(self.epoch)

    def __len__(self) -> int:
        """How many batches this rank gets in a whole epoch."""
        batches = self.batches_per_epoch
        if batches is None:
            raise TypeError(f"this {self._name} has no length")
        steps, rest = divmod(batches, self._seat().batches_per_step)
        first = 0 if self.fill else self.rank
        in_step = len(range(first, self.batches_per_step, self.world_size))
        return steps * in_step + len(range(first, rest, self.world_size))

    def __bool__(self) -> bool:
        return True  # or `if loader:` would ask a stream for its length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[T]:
        seat, epoch = self._seat(), self.epoch
        while self.epoch == epoch:
            turn = self._next_turn(seat)
            if turn is None:
                if self.cursor == 0:
                    self._warn_of_emptiness()
                self.set_epoch(epoch + 1)
                return
            self.cursor, self._mark, self.batch_index = turn.cursor, turn.mark, turn.place
            self.is_filler, self.ends_step = turn.is_filler and self.fill, turn.ends_step
            if self.fill or not turn.is_filler:
                self._stack.push(self)
                yield turn.batch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current one changes nothing."""
        epoch = _whole_number("epoch", epoch, minimum=0)
        if epoch != self.epoch:
            self._source.leave_epoch()
            self.epoch, self.cursor, self._mark, self._open = epoch, 0, None, None
            self.is_filler = False
            self._stack.remove(self)

    def state_dict(self) -> dict[str, Any]:
        """The position: the same on every rank, and free of the world size.

        It is JSON data, but for the state of a stream that has a `state_dict` of its own.
        """
        position = {"seed": self.seed, "epoch": self.epoch, "cursor": self.cursor}
        details = {"mark": self._mark, "carried": self._source.carried, "data": self._data}
        return {"version": VERSION, **position, **copy.deepcopy(details)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, under its seed.

        Raises CheckpointError if it is one in other data, here or at the first batch.
        """
        check_state(state, self._data, self._name)
        self.seed, self.epoch, self.cursor = state["seed"], state["epoch"], state["cursor"]
        self._mark, self._open = copy.deepcopy(state["mark"]), None
        self.is_filler = False
        self._source = self._make_source()
        self._source.carried = copy.deepcopy(state["carried"])

    def _seat(self) -> Seat:
        batches_per_step = _whole_number("batches_per_step", self.batches_per_step, minimum=1)
        return Seat(self.rank, self.world_size, batches_per_step)

    def _make_source(self) -> Source:
        terms = Terms(self.seed, self.rank if self._presharded else None)
        source = _source_for(self._loader, terms)
        if self._presharded:
            return PreshardedSource(self._name, source, self._seat(), fill=self.fill)
        return source

    def _next_turn(self, seat: Seat) -> Turn | None:
        opened, self._open = self._open, None  # after an error, the same batch is tried again
        if opened is None or opened[0] != seat:
            opened = seat, self._source.turns(Position(self.epoch, self.cursor, self._mark), seat)
        turn = next(opened[1], None)
        self._open = opened
        return turn

    def _warn_of_emptiness(self) -> None:
        advice = "Check that it has data."
        if self.epoch > 0:
            advice = "A generator can be read only once: pass an object whose __iter__ starts over."
        elif self._data.get("drop_last"):
            advice = "With drop_last=True it needs at least batch_size samples."
        message = f"{self._name} is empty: it gave no batch in epoch {self.epoch}. {advice}"
        warnings.warn(message, StokerWarning, stacklevel=3)


class LoaderStack:
    """The loaders that are amid an epoch, with the one that gave a batch last on top.

    A run's loaders share one, because a validation loop may run inside the training loop.
    """

    def __init__(self) -> None:
        self._loaders: WeakKeyDictionary[ShardedLoader[Any], None] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LoaderStack, ()  # a copy of a loader belongs to no run

    def include(self, loader: ShardedLoader[Any]) -> None:
        loader._stack = self

    def push(self, loader: ShardedLoader[Any]) -> None:
        self.remove(loader)
        self._loaders[loader] = None

    def remove(self, loader: ShardedLoader[Any]) -> None:
        self._loaders.pop(loader, None)

    def top_is_filler(self) -> bool:
        return any(loader.is_filler for loader in list(self._loaders)[-1:])


def shard(
    loader: Iterable[T],
    *,
    rank: int | None = None,
    world_size: int | None = None,
    seed: int = 0,
    fill: bool = True,
    presharded: bool = False,
) -> ShardedLoader[T]:
    """This rank's share of a DataLoader, or of any iterable of batches. Iterate it once an epoch.

    Args:
        loader: built as for one process. It is neither constructed again nor changed.
        rank, world_size: by default the process group's, else torchrun's, else 0 and 1.
        seed: of shuffling and augmentation. It must be the same on every rank.
        fill: give a rank that has run out a filler, so that all take the same number of batches.
        presharded: the loader gives only this rank's batches already.
    """
    if isinstance(loader, ShardedLoader):
        raise ConfigError("This loader is sharded already. Pass shard the original, once.")
    if not isinstance(loader, Iterable) or isinstance(loader, str | bytes):
        raise ConfigError(
            f"shard takes a DataLoader or an iterable of batches, but got a "
            f"{type(loader).__name__}. Wrap a dataset in a DataLoader first."
        )
    in_group = dist.is_available() and dist.is_initialized()
    if world_size is None:
        world_size = dist.get_world_size() if in_group else _from_environment("WORLD_SIZE", 1)
    world_size = _whole_number("world_size", world_size, minimum=1)
    if rank is None and world_size > 1:
        rank = dist.get_rank() if in_group else _from_environment("RANK", None)
        if rank is None:
            raise ConfigError(f"world_size is {world_size}, but no rank is known. Pass rank too.")
    rank = _whole_number("rank", rank or 0, minimum=0)
    if rank >= world_size:
        raise ConfigError(f"rank must be less than world_size, {world_size}, but it is {rank}.")
    return ShardedLoader(loader, rank, world_size, _whole_number("seed", seed), fill, presharded)


def _source_for(loader: Iterable[Any], terms: Terms) -> Source:
    if not isinstance(loader, DataLoader):
        return StreamSource(loader, terms)
    override = judge(type(loader))
    inner: IndexedSource | StreamSource
    if isinstance(loader.dataset, IterableDataset):
        inner = StreamSource(loader, terms)
    elif override is Override.ENDLESS:
        return IndexedSource(loader, terms, ends_at_length=True)
    else:
        inner = IndexedSource(loader, terms)
    if override is Override.NONE and not hasattr(loader, "set_epoch"):
        return inner
    maps_each = override in (Override.NONE, Override.EACH)
    return SubclassSource(type(loader).__name__, inner, terms, maps_each=maps_each)


def _from_environment(name: str, default: int | None) -> Any:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"The variable {name} must be a whole number, but it is {text!r}.")
    return int(text) if text else default


def _whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ConfigError(f"{name} must be a whole number, but it is {value!r}.") from None
    if minimum is not None and number < minimum:
        raise ConfigError(f"{name} must be at least {minimum}, but it is {number}.")
    return number
