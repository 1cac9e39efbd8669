"""Read a map-style dataset: every rank runs the sampler, and loads only its own batches."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, Subset

from stoker.data.assignment import AssignedBatch, LoaderState, ReadOptions, StepSplit
from stoker.data.changes import ObjectGraph, undoing, warn_if_changed
from stoker.data.checksums import checksum, quick_checksum
from stoker.data.introspection import (
    UserCode,
    attributes,
    int_attributes,
    length_of,
    nested,
    propagate_epoch,
)
from stoker.data.live import can_read_twice
from stoker.data.rng import RngSet, derive_seed, preserve_rng_state
from stoker.data.sampler import CHUNK_BATCHES, RepeatableSampler, warn_if_sharded
from stoker.data.workers import inner_loader, needs_inner_loader
from stoker.data.working_copy import WorkingCopy
from stoker.errors import CheckpointError, DataError
from stoker.messages import warn

FetchTask = tuple[int, int, Any]  # one batch's epoch, seed and sample indices

_EFFECT = "so batches will differ with the number of ranks or workers, and after a resume"


class MapStyleReader:
    """An EpochReader whose `resume_info` is a checksum of the epoch's sample indices so far."""

    def __init__(
        self, loader: DataLoader[Any], options: ReadOptions, *, ends_at_length: bool = False
    ) -> None:
        self.carryover: dict[str, Any] = {"longest": 0}  # batches in the longest epoch so far
        self._loader, self._options = loader, options
        self._sampler = RepeatableSampler(loader, options, ends_at_length=ends_at_length)
        self._fetcher = BatchFetcher(loader, options)
        self._persistent: tuple[DataLoader[Any], _TaskSampler] | None = None
        self._is_repeatable: bool | None = None
        self._in_epoch = self._has_compared_samples = False
        self._last_pass_length = 0

    def length(self, epoch: int) -> int | None:
        if not self._in_epoch:
            self._prepare(epoch)
        return self._sampler.length()

    def begin_epoch(self, epoch: int, split: StepSplit) -> WorkingCopy:
        """Returns a copy of the loader that holds the epoch's samplers, for a subclass to run."""
        if self._is_repeatable is None:
            if self._options.presharded_rank is None:
                warn_if_sharded(self._loader.dataset, split)
            self._fetcher.set_epoch(epoch)
            self._is_repeatable = self._sampler.is_repeatable()
        if not self._is_repeatable:
            self._report_unrepeatable_sampler(split)
        self._prepare(epoch)
        self._in_epoch = True
        self._sampler.set_started()
        return self._sampler.copy_loader()

    def read(self, start: LoaderState, split: StepSplit) -> Iterator[AssignedBatch]:
        if start.subclass_pass == 0:  # SubclassReader begins the epoch itself
            self.begin_epoch(start.epoch, split)
        index_batches = self._sampler.index_batches()
        head = list(islice(index_batches, CHUNK_BATCHES))
        self._check_ranks_agree(start, split, head)
        checksummed = self._with_checksums(chain(head, index_batches))
        self._skip_to(start, checksummed)
        loaded = self._load(split.assign(checksummed, start.cursor), start)
        return warn_if_changed(loaded, self._loader.dataset, self._loader.collate_fn)

    def index_batches(self, epoch: int) -> tuple[Iterator[Any], int]:
        """An epoch's sample indices, with nothing loaded, and the start of their checksum."""
        self._prepare(epoch)
        return self._sampler.index_batches(), self._subset_checksum()

    def end_epoch(self) -> None:
        if self._in_epoch:
            self._sampler.warn_if_changed()
        self._in_epoch = False
        self.carryover = {"longest": max(self.carryover["longest"], self._last_pass_length)}

    def _prepare(self, epoch: int) -> None:
        self._fetcher.set_epoch(epoch)  # first, since it may change the dataset's length
        self._sampler.longest_epoch = self.carryover["longest"]
        self._sampler.prepare(epoch)

    def _report_unrepeatable_sampler(self, split: StepSplit) -> None:
        problem = (
            f"{self._sampler.name} gave two different orders for one seed and epoch, as it would "
            "if it made an RNG without a seed, or kept its state in another object"
        )
        advice = "Draw from the global RNGs, and keep state in its own attributes."
        if split.world_size > 1:
            raise DataError(f"{problem}, so ranks would repeat and miss samples. {advice}")
        warn(f"{problem}, so it can't be resumed. {advice}")

    def _check_ranks_agree(self, start: LoaderState, split: StepSplit, head: list[Any]) -> None:
        facts = {
            "seed": self._options.seed,
            "place among the run's loaders": self._options.labels["data"].salt or "first",
            "epoch and cursor": (start.epoch, start.cursor),
            "number of samples": length_of(self._loader.dataset),
            "subset's checksum": self._subset_checksum(),
            "order's checksum": checksum(head),
        }
        advice = "Build it alike on every rank, or pass presharded=True if each has its own part."
        split.require_agreement(f"The loader with {self._sampler.name}", facts, advice)
        if head and split.in_process_group() and not self._has_compared_samples:
            self._has_compared_samples = True
            self._compare_samples(start, split, head[0])

    def _compare_samples(self, start: LoaderState, split: StepSplit, indices: Any) -> None:
        """Warn if each rank holds its own part. A batch is loaded only if attributes differ."""
        dataset = self._loader.dataset
        holders = [attributes(part) for part in nested(dataset) if attributes(part)]
        found = quick_checksum(holders or dataset)
        by_rank = split.all_gather((found, can_read_twice(dataset)))
        if len(set(by_rank)) == 1 or not all(can_read for _, can_read in by_rank):
            return
        if len(set(split.all_gather(self._fetcher.trial_checksum(indices)))) > 1:
            warn(
                f"{type(dataset).__name__} gives each rank other samples for the same indices. If "
                "it holds only this rank's part, pass presharded=True: sharding it again would "
                "drop samples."
            )

    def _subset_checksum(self) -> int:
        """Tells apart the results of random_split under two seeds, whose lengths are equal."""
        dataset, total = self._loader.dataset, 0
        while isinstance(dataset, Subset):
            total = checksum(dataset.indices, total)
            dataset = dataset.dataset
        return total

    def _with_checksums(self, index_batches: Iterator[Any]) -> Iterator[tuple[Any, int]]:
        total, count = self._subset_checksum(), 0
        for indices in index_batches:
            total, count = checksum(indices, total), count + 1
            yield indices, total
        self._last_pass_length = count

    def _skip_to(self, start: LoaderState, checksummed: Iterator[tuple[Any, int]]) -> None:
        last = deque(islice(checksummed, start.cursor), maxlen=1)
        if start.resume_info is not None and [total for _, total in last] != [start.resume_info]:
            raise CheckpointError(
                f"The first {start.cursor} batches of epoch {start.epoch} from "
                f"{self._sampler.name} are not those that the saved run took, so resuming would "
                "repeat and miss samples. Build the sampler, and any split of the dataset, as "
                "that run did."
            )

    def _load(self, share: Iterator[AssignedBatch], start: LoaderState) -> Iterator[AssignedBatch]:
        """Replace the sample indices in each `batch` field with the collated samples."""
        pending: deque[AssignedBatch] = deque()  # sent to the workers, and not yet back
        seed = derive_seed(self._options.seed, start.epoch, max(start.subclass_pass, 1), "fetch")
        rank = self._options.presharded_rank or 0

        def next_task() -> FetchTask | None:
            if (assigned := next(share, None)) is None:
                return None
            pending.append(assigned)
            return start.epoch, derive_seed(seed, rank, assigned.batch_index), assigned.batch

        try:
            for batch, warning in self._run(iter(next_task, None), seed, start.subclass_pass <= 1):
                if warning:
                    warn(warning)
                yield AssignedBatch(batch, *pending.popleft()[1:])
        finally:
            share = iter(())  # breaks a reference cycle that would keep persistent workers alive

    def _run(self, tasks: Iterator[FetchTask], seed: int, is_first_pass: bool) -> Iterable[Any]:
        """The fetcher's result for each task. A subclass's later passes get their own workers."""
        if self._persistent and is_first_pass:
            inner, sampler = self._persistent
            sampler.tasks = tasks
            return inner
        self._fetcher.refresh(self._loader)
        if not needs_inner_loader(self._loader):
            return map(self._fetcher.__getitem__, tasks)
        sampler = _TaskSampler(tasks)
        inner = inner_loader(self._loader, self._fetcher, seed, sampler)
        if inner.persistent_workers and is_first_pass:
            self._persistent = inner, sampler
        return inner


class _TaskSampler:
    """The inner loader's sampler. With persistent workers, `tasks` is replaced each epoch."""

    def __init__(self, tasks: Iterator[FetchTask]) -> None:
        self.tasks = tasks

    def __iter__(self) -> Iterator[FetchTask]:
        return self.tasks


class BatchFetcher(Dataset[tuple[Any, str]]):
    """Loads and collates one batch under that batch's seed, in a worker or in the main process.

    An item is the batch and a warning, usually empty, for the main process to issue.
    """

    def __init__(self, loader: DataLoader[Any], options: ReadOptions) -> None:
        self.dataset: Any = loader.dataset
        self._seed, self._labels = options.seed, options.labels["data"]
        self._epoch = options.dataset_epoch
        self._in_worker = self._is_checked = False
        self.refresh(loader)

    def refresh(self, loader: DataLoader[Any]) -> None:
        """Pick up any `collate_fn` or RNG that the user has replaced since the last epoch."""
        self._collate, self._is_batched = loader.collate_fn, loader.batch_sampler is not None
        self._rngs: RngSet | None = None

    def start_worker(self, worker: int) -> int:
        self._rngs, self._in_worker = None, True
        return worker

    def set_epoch(self, epoch: int) -> None:
        """Call the dataset's `set_epoch`, for skipped epochs too: it may shuffle in place."""
        if epoch == self._epoch.number:
            return
        rngs = RngSet(self.dataset, labels=self._labels)
        with preserve_rng_state(), rngs.preserve():
            for each in range(min(self._epoch.number + 1, epoch), epoch + 1):
                rngs.seed(derive_seed(self._seed, each, "dataset"))
                if not propagate_epoch(self.dataset, each):
                    break
        self._epoch.number, self._rngs = epoch, None

    def __getitem__(self, task: FetchTask) -> tuple[Any, str]:
        epoch, seed, indices = task
        self.set_epoch(epoch)
        if self._rngs is not None:
            return self._fetch(self._rngs, seed, indices), ""
        rngs_before = self._find_rngs()
        ints_before = {} if self._is_checked else int_attributes(self.dataset, self._collate)
        before = ObjectGraph() if self._is_checked else ObjectGraph(self.dataset, self._collate)
        batch = self._fetch(rngs_before, seed, indices)
        rngs = self._rngs = self._find_rngs()
        if len(rngs) > len(rngs_before):  # an RNG was made on first use, and so was not seeded
            batch = self._fetch(rngs, seed, indices)
        if self._is_checked:
            return batch, ""
        self._is_checked = True
        warning = self._diagnose(rngs, task, batch, ints_before)
        return batch, warning or self._find_buffer(task, batch, before)

    def trial_checksum(self, indices: Any) -> int:
        """Of a batch that is loaded in this process, and leaves no trace in the dataset."""
        with undoing(self.dataset, self._collate):
            return checksum(self._fetch(self._find_rngs(), self._seed, indices))

    def _find_rngs(self) -> RngSet:
        return RngSet(self.dataset, self._collate, labels=self._labels)

    def _fetch(self, rngs: RngSet, seed: int, indices: Any) -> Any:
        with nullcontext() if self._in_worker else rngs.preserve():  # no training loop in a worker
            rngs.seed(seed)
            if not self._is_batched:
                return self._collate(self.dataset[indices])
            if getattr(self.dataset, "__getitems__", None):
                return self._collate(self.dataset.__getitems__(indices))
            return self._collate([self.dataset[index] for index in indices])

    def _diagnose(self, rngs: RngSet, task: FetchTask, batch: Any, before: dict[Any, int]) -> str:
        """A warning if the first batch depends on more than its seed and indices, or else "".

        The test is to load the batch again. That is done only if the code looks suspect, because
        an extra load changes the later batches of a dataset that keeps a buffer or a queue.
        """
        name, owners = type(self.dataset).__name__, (self.dataset, self._collate)
        after, code = int_attributes(*owners), UserCode(*owners, skip_init=True)
        if code.advances_iterator(self.dataset):
            return f"{name} takes samples from an iterator, {_EFFECT}. Make it an IterableDataset."
        changed = [key for key, value in before.items() if after.get(key) != value]
        counters = [key for key in changed if code.updates_and_reads(key[-1])]
        if not counters and not code.may_seed():
            return ""
        first, second = checksum(batch), checksum(self._fetch(rngs, *task[1:]))
        for key in counters:
            if int_attributes(*owners).get(key) != after.get(key):
                _, owner, attribute = key
                return (
                    f"{owner}.{attribute} counts what has been loaded, {_EFFECT}, if "
                    "they depend on it. Draw at random instead, or go by the index or by set_epoch."
                )
        if first == second:
            return ""
        return (
            f"{name}, or its collate_fn, gave two different batches for one seed, as it would if "
            f"it made an RNG without a seed, {_EFFECT}. Draw from the global RNGs, or from "
            "one kept in an attribute."
        )

    def _find_buffer(self, task: FetchTask, batch: Any, before: ObjectGraph) -> str:
        """A warning if loading the first batch changed something that the next load depends on."""
        changed = [cell for cell in before.cells.values() if cell.changed()]
        owners = self.dataset, self._collate
        can_undo = all(cell.is_whole for cell in changed)
        if not (changed and can_undo and can_read_twice(*owners)):
            return ""
        first = checksum(batch)
        with undoing(*owners):
            if checksum(self._fetch(self._find_rngs(), *task[1:])) == first:
                return ""
        return (
            f"{type(self.dataset).__name__}, or its collate_fn, keeps state from one batch to the "
            f"next, {_EFFECT}. Move that work into an IterableDataset. If its data is live, the "
            "batch that this check loaded is lost."
        )
