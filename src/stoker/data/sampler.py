"""Run the user's sampler repeatably, as one process would, undoing any sharding of its own."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, Sampler

from stoker.data.assignment import ReadOptions, StepSplit
from stoker.data.changes import ObjectGraph, is_stage
from stoker.data.checksums import checksum, state_checksum
from stoker.data.introspection import attributes, is_library, length_of, nested, propagate_epoch
from stoker.data.rng import RngSet, derive_seed, get_rng_state, preserve_rng_state, set_rng_state
from stoker.data.working_copy import WorkingCopy
from stoker.errors import DataError
from stoker.messages import warn

CHUNK_BATCHES = 64  # sampled at a time: a sampler may never end, and swapping RNG states is slow
_MAX_COUNTED = 1 << 18  # items; beyond this a sampler's `len` is trusted
_WORLD_SIZE_NAMES = ("num_replicas", "world_size", "_num_replicas", "_world_size", "num_processes")
_RANK_NAMES = ("rank", "_rank", "global_rank", "process_index")


class RepeatableSampler:
    """Runs a working copy of a loader's sampler and batch sampler, with RNG states of their own.

    The copy lives from epoch to epoch, since a sampler may count epochs or shuffle in place. After
    a jump, or when the user changes a sampler, a new copy is run through the earlier epochs.
    """

    def __init__(
        self, loader: DataLoader[Any], options: ReadOptions, *, ends_at_length: bool
    ) -> None:
        """`ends_at_length` stops an endless sampler after `len(loader)` batches."""
        self.longest_epoch = 0  # in batches: bounds the replay of an earlier epoch
        self._loader, self._options, self._ends_at_length = loader, options, ends_at_length
        self._epoch, self._is_started, self._is_exhausted = -1, False, False
        self._originals_checksum: int | None = None
        self._length: int | None = None
        self._helpers: set[type] | None = set() if options.as_version_1 else None

    @property
    def name(self) -> str:
        """The sampler class for messages to name: the user's own, if there is one."""
        custom = [original for original, _ in self._copy.pairs if not is_library(type(original))]
        return type(custom[0] if custom else self._loader.sampler).__name__

    def prepare(self, epoch: int) -> None:
        """Bring the copied samplers to the start of an epoch."""
        if self._helpers is None:
            self._find_helpers()
        originals_checksum = self._checksum(self._originals())
        is_unchanged = originals_checksum == self._originals_checksum
        if is_unchanged and epoch == self._epoch and not self._is_started:
            return
        if not (is_unchanged and epoch == self._epoch + 1 and self._is_exhausted):
            self._copy_and_replay(epoch)
        self._originals_checksum = originals_checksum
        self._set_epoch(epoch)

    def copy_loader(self) -> WorkingCopy:
        """A working copy of the loader that holds the prepared samplers."""
        return WorkingCopy(self._loader, share=self._loader.dataset, reuse=self._copy.pairs)

    def length(self) -> int | None:
        if not self._length:
            with self._sampler_rng_state(advance=False):  # __len__ may run the sampler, to count
                spare = self._working_copy(self.copy_loader().root)
                self._length = length_of(spare.root)
        return self._length

    def set_started(self) -> None:
        """Record that the copied samplers are no longer at the epoch's start."""
        self._is_started, self._is_exhausted = True, False

    def index_batches(self) -> Iterator[Any]:
        """One pass over the sampler: the sample indices of each batch."""
        self.set_started()
        limit = self.length() if self._ends_at_length else None
        sampler, batch_sampler = self._copy.root.samplers
        with self._sampler_rng_state():
            batches = islice(sampler if batch_sampler is None else batch_sampler, limit)
        while True:
            with self._sampler_rng_state():
                chunk = [_snapshot(indices) for indices in islice(batches, CHUNK_BATCHES)]
            yield from chunk
            if len(chunk) < CHUNK_BATCHES:
                self._is_exhausted = True
                return

    def is_repeatable(self) -> bool:
        """Whether two fresh copies give the same first batches. Call `prepare` afterwards."""
        self.prepare(0)
        if self._is_from_torch() or self._holds_iterator():
            return True
        first = checksum(list(islice(self.index_batches(), CHUNK_BATCHES)))
        self.prepare(0)
        return first == checksum(list(islice(self.index_batches(), CHUNK_BATCHES)))

    def warn_if_changed(self) -> None:
        if self._originals_checksum is None or self._is_from_torch():
            return
        if self._checksum(self._originals()) != self._originals_checksum:
            warn(
                f"{self.name} was changed during an epoch. An epoch's order is fixed when it "
                "starts, so the change takes effect in the next. Make it on every rank, and again "
                "after a resume."
            )

    def _copy_and_replay(self, epoch: int) -> None:
        """Copy the user's samplers, and run the copies through the epochs before `epoch`."""
        dataset = self._loader.dataset
        self._copy = self._working_copy(_SamplerPair(self._originals()))
        if self._options.presharded_rank is None:
            _unshard((copied for _, copied in self._copy.pairs), dataset)
        if self._is_from_torch():
            return
        is_stateful = True  # until an epoch leaves the samplers unchanged
        for earlier in range(epoch):
            self._set_epoch(earlier)
            if is_stateful:
                before = self._checksum(self._copy.root.samplers)
                limit = max(self.longest_epoch, self.length() or 0) + 1
                for _ in islice(self.index_batches(), limit):
                    pass
                after = self._checksum(self._copy.root.samplers)
                is_stateful = before != after or self._holds_iterator()

    def _working_copy(self, original: object) -> WorkingCopy:
        return WorkingCopy(
            original,
            share=self._loader.dataset,
            copies_indices=not self._options.as_version_1,
            helpers=self._helpers or (),
        )

    def _find_helpers(self) -> None:
        """Find the helper objects that an epoch changes. They are copied from then on."""
        self._helpers = set()
        working = self._working_copy(_SamplerPair(self._originals()))
        skip = [self._loader.dataset]
        graph = ObjectGraph(working.root, copies=working.made(), enters=is_stage, skip=skip)
        shared = [cell for cell in graph.cells.values() if cell.is_shared]
        if not any(cell.is_object for cell in shared):
            return
        self._copy = working
        self._set_epoch(0)
        if not self._holds_iterator():
            limit = (self.length() or _MAX_COUNTED // 16) + 1
            deque(islice(self.index_batches(), limit), maxlen=0)
        changed = [f"{cell.path}." for cell in shared if cell.changed()]
        holders = (cell for cell in shared if any(p.startswith(f"{cell.path}.") for p in changed))
        self._helpers = {type(cell.obj) for cell in holders if cell.is_object}
        graph.undo()

    def _set_epoch(self, epoch: int) -> None:
        self._epoch, self._is_started, self._is_exhausted = epoch, False, False
        self._length = None
        samplers, skip = self._copy.root.samplers, [self._loader.dataset]
        self._rngs = RngSet(*samplers, skip=skip, labels=self._options.labels["samplers"])
        with preserve_rng_state(), self._rngs.preserve():
            self._rngs.seed(derive_seed(self._options.seed, epoch, "plan"))
            propagate_epoch(samplers, epoch, skip)
            self._rng_state = get_rng_state(), self._rngs.get_state()

    @contextmanager
    def _sampler_rng_state(self, *, advance: bool = True) -> Iterator[None]:
        """Swap in the samplers' RNG states. Without `advance`, the block's draws are undone."""
        with preserve_rng_state(), self._rngs.preserve():
            set_rng_state(self._rng_state[0])
            self._rngs.set_state(self._rng_state[1])
            yield
            if advance:
                self._rng_state = get_rng_state(), self._rngs.get_state()

    def _originals(self) -> list[Any]:
        return [self._loader.sampler, self._loader.batch_sampler]

    def _checksum(self, samplers: list[Any]) -> int:
        return state_checksum(samplers, skip=[self._loader.dataset])

    def _is_from_torch(self) -> bool:
        """torch's own samplers are stateless, and draw only from RNGs that `RngSet` seeds."""
        classes = (type(original) for original, _ in self._copy.pairs)
        return all(map(is_library, classes)) and not self._holds_iterator()

    def _holds_iterator(self) -> bool:
        are_iterators = (isinstance(sampler, Iterator) for sampler in self._copy.root.samplers)
        return any(are_iterators) or self._copy.holds_iterator()


class _SamplerPair(Sampler[Any]):
    """Lets one `WorkingCopy` take a sampler and a batch sampler, which may hold each other."""

    def __init__(self, samplers: list[Any]) -> None:
        self.samplers = samplers


def _snapshot(indices: Any) -> Any:
    """Copy a batch's indices: a batch sampler may refill the same list, or yield iterators."""
    if type(indices) is list:
        return indices.copy()
    return list(indices) if isinstance(indices, Iterator) else copy.deepcopy(indices)


def warn_if_sharded(dataset: object, split: StepSplit) -> None:
    """Unlike a sampler's, a dataset's own sharding can't be undone, nor known for sure."""
    parts = [part for part in nested(dataset) if not isinstance(part, Sampler)]
    # Hugging Face's split_dataset_by_node keeps its rank in this attribute.
    is_split = any(_declared_world_size(attributes(part).get("_distributed")) > 1 for part in parts)
    if is_split or (split.world_size > 1 and max(map(_declared_world_size, parts), default=1) > 1):
        warn(
            f"{type(dataset).__name__} has a rank and a world size of its own. If it gives only "
            "this rank's part, pass presharded=True: sharding it again would drop samples."
        )


def unshard_nested_samplers(working: WorkingCopy) -> None:
    """Undo the sharding of any sampler inside an iterable, which may wrap a whole DataLoader."""
    _unshard(copied for _, copied in working.pairs if isinstance(copied, Sampler))


def _unshard(samplers: Iterable[Any], dataset: object = None) -> None:
    """Make copies of distributed samplers give the whole epoch, with the same shuffle."""
    sharded = [(s, size) for s in samplers if (size := _declared_world_size(s)) > 1]
    shares = [_count_items(sampler, dataset) for sampler, _ in sharded]
    for sampler, world_size in sharded:
        _set_single_rank(sampler, world_size, dataset)
    for (sampler, world_size), share in zip(sharded, shares, strict=True):
        whole = _count_items(sampler, dataset)
        # A share may end in padding, and batches of varying size pack differently in the whole.
        if share and whole is not None and whole < 0.75 * (share - 1) * world_size:
            raise DataError(
                f"{type(sampler).__name__} divides the data among {world_size} ranks in a way that "
                f"can't be undone: set to one rank it gives {whole} items, not about "
                f"{share * world_size}. Build it for rank 0 of 1, or pass presharded=True."
            )


def _count_items(sampler: Any, dataset: object) -> int | None:
    """Count by running a spare copy: `__len__` may use the world size where `__iter__` doesn't."""
    if type(sampler) is DistributedSampler:
        return len(sampler)
    spare = WorkingCopy(sampler, share=dataset, copies_indices=True).root
    rngs = RngSet(spare, skip=[dataset])
    with rngs.preserve():
        rngs.seed(0)
        propagate_epoch(spare, 0, [dataset])
        counted = sum(1 for _ in islice(spare, _MAX_COUNTED))
        return counted if counted < _MAX_COUNTED else length_of(spare)


def _declared_world_size(obj: object) -> int:
    """Among how many ranks a sampler or a dataset divides its data, to judge by its attributes."""
    own = attributes(obj)
    if not any(type(own.get(name)) is int for name in _RANK_NAMES):
        return 1
    return max([1, *(own[name] for name in _WORLD_SIZE_NAMES if type(own.get(name)) is int)])


def _set_single_rank(sampler: object, world_size: int, dataset: object) -> None:
    """Rewrite the attributes of a sampler for `world_size` ranks to those of rank 0 of 1."""
    own = attributes(sampler)
    own.update({name: 1 for name in _WORLD_SIZE_NAMES if name in own})
    own.update({name: 0 for name in _RANK_NAMES if name in own})
    if type(own.get("num_samples")) is int:
        whole = own["num_samples"] * world_size
        samples = length_of(own.get("dataset", dataset))
        if samples is not None and abs(samples - whole) < world_size:
            whole = samples  # the difference was padding, or a dropped tail
        own.update({name: whole for name in ("num_samples", "total_size") if name in own})
