"""Read a stream: an IterableDataset or a plain iterable. Each rank reads all, and keeps a share.

A resume seeks if the stream has a working `state_dict`, and otherwise replays the epoch so far.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, graph_settings

from stoker.data.assignment import AssignedBatch, LoaderState, ReadOptions, StepSplit
from stoker.data.introspection import (
    Counters,
    UserCode,
    WorkingCopy,
    checksum,
    length_of,
    propagate_epoch,
)
from stoker.data.rng import RngSet, derive_seed, seed_random
from stoker.data.sampler import unshard_nested_samplers, warn_if_sharded
from stoker.data.workers import inner_loader, needs_inner_loader
from stoker.errors import CheckpointError, DataError
from stoker.messages import warn

StreamBatches = Iterator[tuple[Any, dict[str, Any]]]  # each batch with its `resume_info`

_RANDOM_NAMES = ("random", "rng", "shuffle", "permutation", "randperm")
# This Hugging Face class leaves its buffer out of its state, yet passes the trial seek.
_HF_SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"


@dataclass(frozen=True)
class WorkerState:
    """One worker's progress in a stream that has a `state_dict`. The field names are stored."""

    batches: int
    state: Any  # the stream's own
    final_counters: Counters | None  # set once the stream has ended, and may have rewound `state`


class WorkerOutput(NamedTuple):
    """A worker's next batch or, after its last, only its `final_counters`."""

    worker: int
    batch: Any = None
    state: WorkerState | None = None
    final_counters: Counters | None = None


class IterableReader:
    """An EpochReader whose `resume_info` is a dict with these stored keys:

    workers     how many workers read the stream (1 if there are none)
    opening     the checksum of the epoch's first batch, which a replay must match
    bookmarks   each worker's WorkerState, if the stream can seek
    due         with `bookmarks`, the worker whose batch comes next
    """

    def __init__(self, loader: Iterable[Any], options: ReadOptions) -> None:
        self.carryover: dict[str, Any] = {"counters": []}  # for each worker
        self._loader, self._options = loader, options
        self._stream = loader.dataset if isinstance(loader, DataLoader) else loader
        self._name = type(self._stream).__name__
        self._can_seek: bool | None = None
        self._pass: StreamPass | None = None
        self._final_counters: dict[int, Counters] = {}

    def length(self, epoch: int) -> int | None:
        working = WorkingCopy(self._loader)
        if self._options.presharded_rank is None:
            unshard_nested_samplers(working)
        return length_of(working.root)

    def begin_epoch(self, epoch: int, split: StepSplit) -> WorkingCopy:
        """Returns a copy of the loader, for a subclass to run."""
        return WorkingCopy(self._loader, share=self._stream)

    def read(self, start: LoaderState, split: StepSplit) -> Iterator[AssignedBatch]:
        warn_if_sharded(self._stream, split)
        seeks = "bookmarks" in (start.resume_info or {}) and _has_state_dict(self._stream)
        if self._can_seek is None and not seeks:
            self._can_seek = _has_state_dict(self._stream) and self._check_seeking(start.epoch)
        saves_state = seeks or (bool(self._can_seek) and not start.cursor)
        batches = self._batches(start, saves_state=saves_state)
        return assign_stream(self._name, batches, start, split, is_at_cursor=seeks)

    def end_epoch(self) -> None:
        ended, self._pass = self._pass, None
        if ended is None:
            return
        if ended.working is not None:  # it ran in this process
            self.carryover = {"counters": [ended.working.counters()]}
        elif getattr(self._loader, "persistent_workers", False):  # others start afresh each epoch
            counters = [self._final_counters.get(*old) for old in enumerate(ended.counters)]
            self.carryover = {"counters": counters}

    def _num_workers(self) -> int:
        return self._loader.num_workers if isinstance(self._loader, DataLoader) else 0

    def _check_seeking(self, epoch: int) -> bool:
        """Whether `load_state_dict` can be trusted. Warns if not.

        A stream that shuffles may leave its order or a buffer out of its state, so it gets a trial
        seek. Others don't, because the trial would use up the batches of a queue or a live source.
        """
        working = WorkingCopy(self._stream)
        if all(type(part).__name__ != _HF_SHUFFLE_BUFFER for part, _ in working.pairs):
            is_random = UserCode(self._stream).mentions(*_RANDOM_NAMES)
            if not is_random or working.holds_iterator() or self._passes_trial_seek(epoch):
                return True
        warn(
            f"{self._name} gives other batches after load_state_dict than without a stop, so a "
            "resume will replay the epoch instead. That is exact, but slower. To seek, its "
            "state_dict must hold its order, its buffers and its RNG states."
        )
        return False

    def _passes_trial_seek(self, epoch: int) -> bool:
        """Read a few batches, seek back to the middle one, and compare the second half."""

        def checksums(start: LoaderState, limit: int) -> list[tuple[int, Any]]:
            batches = islice(self._batches(start, saves_state=True), limit)
            return [(checksum(batch), resume_info) for batch, resume_info in batches]

        unbroken = checksums(LoaderState(epoch), 2 * self._num_workers() + 4)
        stop = len(unbroken) // 2
        if not stop:
            return True
        resumed = checksums(LoaderState(epoch, stop, unbroken[stop - 1][1]), len(unbroken) - stop)
        return [found for found, _ in resumed] == [expected for expected, _ in unbroken[stop:]]

    def _batches(self, start: LoaderState, *, saves_state: bool) -> StreamBatches:
        stream_pass = self._pass = self._make_pass(start, saves_state)
        self._final_counters = {}
        outputs: Iterable[WorkerOutput] = stream_pass
        if needs_inner_loader(self._loader):
            outputs = inner_loader(self._loader, stream_pass, stream_pass.seed)
        states = [state and vars(state) for state in stream_pass.worker_states]
        return self._add_resume_info(outputs, states)

    def _make_pass(self, start: LoaderState, saves_state: bool) -> "StreamPass":
        loader, workers, info = self._loader, max(self._num_workers(), 1), start.resume_info or {}
        if info.get("workers", workers) != workers:
            raise CheckpointError(
                f"{self._name} was stopped mid-epoch with num_workers={info['workers']}, and now "
                f"has {workers}. A stream's order depends on that number: set it back."
            )
        counters = self.carryover["counters"] or [{}]
        states = info.get("bookmarks") if saves_state else None
        stream_pass = StreamPass(
            self._stream,
            self._options,
            start.epoch,
            seed=derive_seed(self._options.seed, start.epoch, start.subclass_pass or 1, "stream"),
            counters=[counters[worker % len(counters)] for worker in range(workers)],
            worker_states=[WorkerState(**s) if s else None for s in states or [None] * workers],
            first_worker=info["due"] if states else 0,
            saves_state=saves_state,
        )
        if isinstance(loader, DataLoader):
            stream_pass.batch_size, stream_pass.drop_last = loader.batch_size, loader.drop_last
            stream_pass.collate_fn = loader.collate_fn
        return stream_pass

    def _add_resume_info(self, outputs: Iterable[WorkerOutput], states: list[Any]) -> StreamBatches:
        workers = len(states)
        info: dict[str, Any] = {"workers": workers}
        first_two: list[int] = []  # checksums of batches from two workers
        for worker, batch, state, final_counters in outputs:
            if final_counters is not None:
                self._final_counters[worker] = final_counters
                continue
            if workers > 1 and len(first_two) < 2:
                first_two.append(checksum(batch))
                if len(first_two) == 2:
                    self._warn_if_workers_repeat(start_alike=first_two[0] == first_two[1])
            if state is not None:
                states[worker], next_worker = vars(state), (worker + 1) % workers
                info = {"workers": workers, "bookmarks": states.copy(), "due": next_worker}
            yield batch, info

    def _warn_if_workers_repeat(self, start_alike: bool) -> None:
        code = UserCode(self._stream, getattr(self._loader, "worker_init_fn", None))
        if not isinstance(self._stream, IterDataPipe) and not code.mentions("get_worker_info"):
            evidence = "it doesn't seem to call get_worker_info()"
        elif start_alike:
            evidence = "two workers opened with the same batch"
        else:
            return
        warn(
            f"{self._name} would repeat its samples in each of {self._num_workers()} workers: "
            f"{evidence}. Split it by get_worker_info(), or set num_workers to 0 or 1."
        )


@dataclass(eq=False)
class StreamPass(IterableDataset[WorkerOutput]):
    """One repeatable pass over a copy of the user's stream, in each worker or the main process."""

    dataset: Any
    options: ReadOptions
    epoch: int
    seed: int
    counters: list[Counters]  # for each worker, or one entry if there are none
    worker_states: list[WorkerState | None]  # likewise; None starts from the beginning
    first_worker: int  # whose batch comes next
    saves_state: bool  # whether to send the stream's `state_dict` with each batch
    batch_size: int | None = None
    drop_last: bool = False
    collate_fn: Callable[[Any], Any] | None = None
    worker: int = 0
    in_worker: bool = False
    working: WorkingCopy | None = None  # set in the process that iterates

    def start_worker(self, worker: int) -> int:
        """Rotate the worker ids, since a DataLoader always takes its first batch from worker 0.

        This runs before the user's `worker_init_fn`, which may seed the stream's RNGs again.
        """
        self.worker, self.in_worker = (worker + self.first_worker) % len(self.worker_states), True
        RngSet(self.dataset, self.collate_fn).seed(self.seed)
        self._seed_global_rngs("start")
        return self.worker

    def __iter__(self) -> Iterator[WorkerOutput]:
        """The global RNGs are seeded for each batch, and differently in each worker.

        The stream's own RNGs are seeded once, and alike in all workers, as under a plain
        DataLoader: streams shuffle with those before they take their worker's part.
        """
        saved = self.worker_states[self.worker]
        if saved and saved.final_counters is not None:
            yield WorkerOutput(self.worker, final_counters=saved.final_counters)
            return
        self.working = WorkingCopy(self.dataset)
        rngs = RngSet(self.working.root, self.collate_fn)
        with rngs.preserve():
            if not self.in_worker:
                rngs.seed(self.seed)
            seed_random(self.seed)
            self._prepare(self.working)
            rng_states = rngs.get_state()
        batches_done = saved.batches if saved else 0
        outputs = self._collated(self.working, batches_done)
        for number in count(batches_done):
            with rngs.preserve():
                rngs.set_state(rng_states)
                self._seed_global_rngs(number)
                output = next(outputs, None)
                rng_states = rngs.get_state()
            if output is None:
                break
            yield output
        yield WorkerOutput(self.worker, final_counters=self.working.counters())

    def _seed_global_rngs(self, batch_number: int | str) -> None:
        seed = derive_seed(self.seed, self.options.presharded_rank or 0, batch_number)
        seed_random(derive_seed(seed, self.worker))
        # As in torch's workers, `torch.initial_seed() - id` is the same in all: streams rely on it.
        torch.default_generator.manual_seed(seed + self.worker)

    def _prepare(self, working: WorkingCopy) -> None:
        stream = working.root
        working.set_counters(self.counters[self.worker])
        if self.options.presharded_rank is None:
            unshard_nested_samplers(working)
        propagate_epoch(stream, self.epoch)
        if isinstance(stream, IterDataPipe):  # a DataLoader would do this, but it sees only `self`
            graph_settings.apply_sharding(stream, len(self.worker_states), self.worker)
            graph_settings.apply_random_seed(stream, torch.Generator().manual_seed(self.seed))
        if saved := self.worker_states[self.worker]:
            stream.load_state_dict(copy.deepcopy(saved.state))

    def _collated(self, working: WorkingCopy, batches_done: int) -> Iterator[WorkerOutput]:
        stream, size, collate = working.root, self.batch_size, self.collate_fn
        # chain calls iter() once. Each islice would, and rewind a stream that is its own iterator.
        samples, ended = chain(stream), False
        while not ended:
            taken = list(islice(samples, size or 1))
            ended, batches_done = len(taken) < (size or 1), batches_done + 1
            if not taken or (ended and self.drop_last):
                return
            batch = taken if size else taken[0]
            state = None
            if self.saves_state:
                own_state = copy.deepcopy(stream.state_dict())
                state = WorkerState(batches_done, own_state, working.counters() if ended else None)
            yield WorkerOutput(self.worker, collate(batch) if collate else batch, state)


def assign_stream(
    name: str, batches: StreamBatches, start: LoaderState, split: StepSplit, *, is_at_cursor: bool
) -> Iterator[AssignedBatch]:
    """This rank's share of batches that every rank reads. Unless `is_at_cursor`, replay first."""
    head = list(islice(batches, 1))
    first = checksum([batch for batch, _ in head])
    facts = {"epoch and cursor": (start.epoch, start.cursor), "first batch's checksum": first}
    advice = "Pass presharded=True if it shards itself; else give it one seed on every rank."
    split.require_agreement(name, facts, advice)
    batches = chain(head, batches)
    if is_at_cursor:
        first = start.resume_info["opening"]
    elif start.cursor:
        _replay(name, batches, start, first)
    for assigned in split.assign(batches, start.cursor):
        if head and start.cursor == 0 and checksum([head.pop()[0]]) != first:
            raise DataError(
                f"{name} overwrites a batch when it makes the next, but sharding reads several "
                "batches ahead. Have it give a new tensor, or a clone, each time."
            )
        yield assigned._replace(resume_info=assigned.resume_info | {"opening": first})


def _replay(name: str, batches: StreamBatches, start: LoaderState, first_checksum: int) -> None:
    """Skip to the cursor, and check that this is the stream that the saved run read."""
    if start.resume_info is not None and start.resume_info.get("opening") != first_checksum:
        raise CheckpointError(
            f"{name} opens epoch {start.epoch} with another batch than in the saved run, so it "
            "can't be replayed. Give it the same data and seeds or, if its data is live, "
            "state_dict and load_state_dict methods."
        )
    replayed = sum(1 for _ in islice(batches, start.cursor))
    if start.resume_info is not None and replayed < start.cursor:
        raise CheckpointError(
            f"{name} ended after {replayed} batches, but the saved run had taken {start.cursor} "
            f"in epoch {start.epoch}. Give it the same data as that run."
        )


def _has_state_dict(stream: object) -> bool:
    return all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict"))
