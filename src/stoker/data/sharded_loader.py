"""`shard`: one rank's share of a loader, resumable on any number of ranks."""

import copy
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from stoker.data.assignment import (
    AssignedBatch,
    DatasetEpoch,
    EpochReader,
    LoaderState,
    ReadOptions,
    StepSplit,
)
from stoker.data.introspection import SCALARS
from stoker.data.iterable import IterableReader
from stoker.data.map_style import MapStyleReader
from stoker.data.overrides import Override, classify_override, resumed_override
from stoker.data.presharded import PreshardedReader
from stoker.data.rng import RngLabels
from stoker.data.saved_state import STATE_VERSION, check_state, describe_data, saved_override
from stoker.data.seeding import PARTS, RunSeeding, Seeding, owned_rngs
from stoker.data.subclass import SubclassReader
from stoker.errors import ConfigError, StokerWarning

T = TypeVar("T")


class ShardedLoader(Generic[T]):
    """One rank's share of a loader. An iteration runs from the current batch to the epoch's end.

    An epoch is the sequence of batches that one process would see. A step is `batches_per_step`
    consecutive batches of it (the epoch's last may be short), which the ranks take in rank order.
    A rank that is left without a batch gets a filler, so every rank has as many in each step:
    4 batches on 3 ranks are [0, 3], [1, filler], [2, filler].

    Attributes:
        batches_per_step: the world size unless set. It is read when an iteration starts.
        epoch: how many epochs are over. It rises when an iteration is exhausted, not at its last
            batch, so resuming a state saved at that batch first gives an empty iteration.
        cursor: how many batches of this epoch all the ranks together have been given.
        is_filler: the latest batch repeats another rank's, and must get no weight.
        ends_step: the latest batch is this rank's last of the step.
        batch_index: the latest batch's index in the epoch. Sort by it to restore the order.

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
        self._data = describe_data(loader, world_size if presharded else None)
        is_dataloader = isinstance(loader, DataLoader)
        self._override = classify_override(type(loader)) if is_dataloader else Override.NONE
        self._seeding, self._labels = Seeding(), {part: RngLabels() for part in PARTS}
        self._owned_rngs = owned_rngs(loader, self._labels)
        self._dataset_epoch = DatasetEpoch()
        self._reader = self._make_reader()
        self._resume_info: Any = None
        self._reading: tuple[StepSplit, Iterator[AssignedBatch]] | None = None  # outlives a `break`

    @property
    def batches_per_epoch(self) -> int | None:
        """The batches of all ranks together, without fillers. None if the loader has no length."""
        return self._reader.length(self.epoch)

    def __len__(self) -> int:
        """How many batches this rank gets in a whole epoch."""
        batches = self.batches_per_epoch
        if batches is None:
            raise TypeError(f"this {self._name} has no length")
        steps, rest = divmod(batches, self._split().batches_per_step)
        first = 0 if self.fill else self.rank
        in_step = len(range(first, self.batches_per_step, self.world_size))
        return steps * in_step + len(range(first, rest, self.world_size))

    def __bool__(self) -> bool:
        return True  # or `if loader:` would call __len__, which may raise

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[T]:
        split, epoch = self._split(), self.epoch
        while self.epoch == epoch:
            assigned = self._next_batch(split)
            if assigned is None:
                if self.cursor == 0:
                    self._warn_empty()
                self.set_epoch(epoch + 1)
                return
            self.cursor, self._resume_info = assigned.cursor, assigned.resume_info
            self.batch_index, self.ends_step = assigned.batch_index, assigned.ends_step
            self.is_filler = assigned.is_filler and self.fill
            if self.fill or not assigned.is_filler:
                self._stack.push(self)
                yield assigned.batch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Passing the current epoch changes nothing."""
        epoch = _whole_number("epoch", epoch, minimum=0)
        if epoch != self.epoch:
            self._reader.end_epoch()
            self.epoch, self.cursor, self._resume_info, self._reading = epoch, 0, None, None
            self.is_filler = False
            self._stack.remove(self)

    def state_dict(self) -> dict[str, Any]:
        """The state to resume from: the same on every rank, and independent of the world size.

        It is JSON data, apart from the state of a dataset that has a `state_dict` of its own.
        """
        return {
            "version": STATE_VERSION,
            "seed": self.seed,
            "epoch": self.epoch,
            "cursor": self.cursor,
            "mark": _copied(self._resume_info),
            "carried": _copied(self._reader.carryover),
            "data": self._data.copy(),
            "seeding": vars(self._seeding) | {"borrowed": _copied(self._seeding.borrowed)},
            "override": self._override.name,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state, whose seed replaces this loader's.

        A state of other data raises CheckpointError, here or at the first batch.
        """
        check_state(state, self._data, self._name)
        if isinstance(self._loader, DataLoader):
            cls, mid_epoch = type(self._loader), state["cursor"] > 0
            self._override = resumed_override(cls, saved_override(state, cls), mid_epoch=mid_epoch)
        seeding = Seeding(**copy.deepcopy(state.get("seeding", {"order": 1})))
        if (state["seed"], seeding) != (self.seed, replace(self._seeding, order=seeding.order)):
            self._dataset_epoch = DatasetEpoch()  # its `set_epoch` has drawn from another seed
        self._seeding = seeding
        if self._seeding.order == 1:
            self._stack.seeding.keep_version_1()
        self.seed, self.epoch, self.cursor = state["seed"], state["epoch"], state["cursor"]
        self._resume_info, self._reading = copy.deepcopy(state["mark"]), None
        self.is_filler = False
        self._reader = self._make_reader()
        self._reader.carryover = copy.deepcopy(state["carried"])

    def _split(self) -> StepSplit:
        batches_per_step = _whole_number("batches_per_step", self.batches_per_step, minimum=1)
        return StepSplit(self.rank, self.world_size, batches_per_step)

    def _reseed(self, seeding: Seeding) -> None:
        """Only between epochs."""
        if seeding != self._seeding:
            carryover, self._seeding, self._reading = self._reader.carryover, seeding, None
            self._dataset_epoch = DatasetEpoch()
            self._reader = self._make_reader()
            self._reader.carryover = carryover

    def _make_reader(self) -> EpochReader:
        seeding, is_old = self._seeding, self._seeding.order == 1
        labels = {
            part: replace(
                own, as_version_1=is_old, salt=seeding.salt, borrowed=seeding.borrowed.get(part, {})
            )
            for part, own in self._labels.items()
        }
        rank = self.rank if self._presharded else None
        options = ReadOptions(self.seed, rank, is_old, labels, self._dataset_epoch)
        reader = _reader_for(self._loader, options, self._override)
        if self._presharded:
            return PreshardedReader(self._name, reader, self._split(), fill=self.fill)
        return reader

    def _next_batch(self, split: StepSplit) -> AssignedBatch | None:
        reading, self._reading = self._reading, None  # after an error, the batch is tried again
        if reading is None or reading[0] != split:
            start = LoaderState(self.epoch, self.cursor, self._resume_info)
            reading = split, self._reader.read(start, split)
        assigned = next(reading[1], None)
        self._reading = reading
        return assigned

    def _warn_empty(self) -> None:
        advice = "Check that it has data."
        if self.epoch > 0:
            advice = "A generator can be read only once: pass an object whose __iter__ starts over."
        elif self._data.get("drop_last"):
            advice = "With drop_last=True it needs at least batch_size samples."
        message = f"{self._name} is empty: it gave no batch in epoch {self.epoch}. {advice}"
        warnings.warn(message, StokerWarning, stacklevel=3)


class _Loader(Protocol):
    is_filler: bool


class LoaderStack:
    """The loaders that are in mid-epoch, with the one that gave the latest batch on top.

    A run's loaders share one, because a validation loop may run inside the training loop. Through
    it they also share their `seeding`.
    """

    def __init__(self) -> None:
        self._loaders: WeakKeyDictionary[_Loader, None] = WeakKeyDictionary()
        self.seeding = RunSeeding()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LoaderStack, ()  # a copy of a loader belongs to no run

    def include(self, loader: ShardedLoader[Any]) -> None:
        loader._stack = self

    def push(self, loader: _Loader) -> None:
        self.remove(loader)
        self._loaders[loader] = None

    def remove(self, loader: _Loader) -> None:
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

    Samplers and iterable datasets run as copies, and RNGs are seeded for you. Two loaders with one
    `seed` draw alike: give each its own, or use `Run.shard`. See docs/sharding.md.

    Args:
        loader: built as for one process. Its constructor is not called again.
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


def _reader_for(loader: Iterable[Any], options: ReadOptions, override: Override) -> EpochReader:
    if not isinstance(loader, DataLoader):
        return IterableReader(loader, options)
    inner: MapStyleReader | IterableReader
    if isinstance(loader.dataset, IterableDataset):
        inner = IterableReader(loader, options)
    elif override is Override.ENDLESS:
        return MapStyleReader(loader, options, ends_at_length=True)
    else:
        inner = MapStyleReader(loader, options)
    if override is Override.NONE and not hasattr(loader, "set_epoch"):
        return inner
    return SubclassReader(type(loader).__name__, inner, options, override)


def _copied(value: Any) -> Any:
    """`copy.deepcopy`, several times faster on JSON data. A state is taken at every step."""
    if type(value) in SCALARS:
        return value
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else copy.deepcopy(value)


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
