"""One repeatable pass over a copy of a stream, and the state that it carries into the next."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, IterDataPipe, graph_settings

from stoker.data.assignment import ReadOptions
from stoker.data.changes import Cell, ObjectGraph, Watch, is_stage, undoing
from stoker.data.checksums import checksum, quick_checksum, trial_checksum
from stoker.data.introspection import UserCode, fields, propagate_epoch
from stoker.data.live import LOSS_NOTE, why_not_comparable
from stoker.data.rng import RngSet, derive_seed, seed_random
from stoker.data.sampler import unshard_nested_samplers
from stoker.data.stored_changes import dump_changes, load_changes
from stoker.data.working_copy import Counters, WorkingCopy

CHANGES = "changes"  # the key of the stored changes among the counters, whose keys start with a dot
_TRIAL_SAMPLES = 8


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
    warning: str = ""  # for the main process to issue


@dataclass(eq=False)
class StreamPass(IterableDataset[WorkerOutput]):
    """Runs in each worker, or in the main process.

    What a pass changes in the stream is its `final_counters`, from which the next epoch's starts.
    """

    dataset: Any
    options: ReadOptions
    epoch: int
    seed: int
    counters: list[Counters]  # for each worker, or one entry if there are none
    worker_states: list[WorkerState | None]  # likewise; None starts from the beginning
    first_worker: int  # whose batch comes next
    saves_state: bool  # whether to send the stream's `state_dict` with each batch
    carries_changes: bool  # as well as numbers. Under workers that don't persist, nothing is kept.
    may_reopen: bool  # whether a trial read is harmless, and its result means something
    earlier: ObjectGraph | None = None  # of the last pass, if it ran in this process
    batch_size: int | None = None
    drop_last: bool = False
    collate_fn: Callable[[Any], Any] | None = None
    worker: int = 0
    in_worker: bool = False
    # The rest is set in the process that iterates.
    working: WorkingCopy | None = None
    graph: ObjectGraph | None = None
    _shuffled_at_start: list[Cell] = field(default_factory=list)
    _final: Counters | None = None
    _warning: str = ""

    @property
    def global_seed(self) -> int:
        return self.options.labels["data"].global_seed(self.seed)

    def start_worker(self, worker: int) -> int:
        """Rotate the worker ids, since a DataLoader always takes its first batch from worker 0.

        This runs before the user's `worker_init_fn`, which may seed the stream's RNGs again.
        """
        self.worker, self.in_worker = (worker + self.first_worker) % len(self.worker_states), True
        self._rngs(self.dataset).seed(self.seed)
        self._seed_global_rngs("start")
        return self.worker

    def __iter__(self) -> Iterator[WorkerOutput]:
        """The global RNGs are seeded for each batch, and differently in each worker.

        The stream's own RNGs are seeded once, and alike in all workers, as under a plain
        DataLoader: streams shuffle with those before they take their worker's part.
        """
        saved = self.worker_states[self.worker]
        if saved and saved.final_counters is not None:
            self._final = saved.final_counters
            yield WorkerOutput(self.worker, final_counters=self._final)
            return
        working = self.working = self._copy()
        rngs = self._rngs(working.root)
        with rngs.preserve():
            if not self.in_worker:
                rngs.seed(self.seed)
            seed_random(self.global_seed)
            self._prepare(working)
            rng_states = rngs.get_state()
        watch = Watch(self.graph or ObjectGraph())
        batches_done = saved.batches if saved else 0
        outputs = self._collated(working.root, batches_done, watch)
        for number in count(batches_done):
            with rngs.preserve():
                rngs.set_state(rng_states)
                self._seed_global_rngs(number)
                output = next(outputs, None)
                rng_states = rngs.get_state()
            if output is None:
                break
            yield output
        yield WorkerOutput(self.worker, final_counters=self.final_counters(), warning=self._warning)

    def final_counters(self) -> Counters | None:
        """What the next epoch starts from. Call it only once this pass is over, or abandoned."""
        if self._final is None and self.working is not None:
            self._final = self.working.counters()
            if self.graph and (text := self._dump_changes(self.working, self.graph)):
                self._final[CHANGES] = text
        return self._final

    def _rngs(self, stream: object) -> RngSet:
        return RngSet(stream, self.collate_fn, labels=self.options.labels["data"])

    def _seed_global_rngs(self, batch_number: int | str) -> None:
        seed = derive_seed(self.global_seed, self.options.presharded_rank or 0, batch_number)
        seed_random(derive_seed(seed, self.worker))
        # As in torch's workers, `torch.initial_seed() - id` is the same in all: streams rely on it.
        torch.default_generator.manual_seed(seed + self.worker)

    def _copy(self) -> WorkingCopy:
        working = WorkingCopy(self.dataset)
        may_need_more = working.too_large and not self.options.as_version_1
        if may_need_more and UserCode(self.dataset).mentions("shuffle"):  # or they are its data
            return WorkingCopy(self.dataset, copies_indices=True)
        return working

    def _prepare(self, working: WorkingCopy) -> None:
        stream, counters = working.root, self.counters[self.worker]
        working.set_counters(counters)
        if self.options.presharded_rank is None:
            unshard_nested_samplers(working)
        if self.carries_changes:
            self.graph = ObjectGraph(
                stream, self.collate_fn, copies=working.made(), enters=is_stage
            )
            if self.earlier:
                self.graph.keep_shared(self.earlier)
            self.earlier = None
            load_changes(self.graph, counters.get(CHANGES, ""))
        propagate_epoch(stream, self.epoch)
        if isinstance(stream, IterDataPipe):  # a DataLoader would do this, but it sees only `self`
            generator = torch.Generator().manual_seed(self.global_seed)
            graph_settings.apply_sharding(stream, len(self.worker_states), self.worker)
            graph_settings.apply_random_seed(stream, generator)
        if saved := self.worker_states[self.worker]:
            stream.load_state_dict(copy.deepcopy(saved.state))

    def _collated(self, stream: Any, batches_done: int, watch: Watch) -> Iterator[WorkerOutput]:
        size, collate = self.batch_size, self.collate_fn
        # chain calls iter() once. Each islice would, and rewind a stream that is its own iterator.
        samples, ended = chain(stream), False
        for number in count(batches_done + 1):
            watch.changes()  # those were made by the user's loop
            taken = list(islice(samples, size or 1))
            ended = len(taken) < (size or 1)
            if not taken or (ended and self.drop_last):
                watch.mark_touched()
                return
            own_state = copy.deepcopy(stream.state_dict()) if self.saves_state else None
            batch = taken if size else taken[0]
            batch = collate(batch) if collate else batch
            watch.mark_touched()
            if number == batches_done + 1 and self.graph:
                cells = self.graph.cells.values()  # a touched copy has the last epoch's order
                fresh = (cell for cell in cells if not (cell.is_shared or cell.touched))
                self._shuffled_at_start = [cell for cell in fresh if cell.is_permuted()]
            state = None
            if self.saves_state:
                state = WorkerState(number, own_state, self.final_counters() if ended else None)
            yield WorkerOutput(self.worker, batch, state)
            if ended:
                return

    def _dump_changes(self, working: WorkingCopy, graph: ObjectGraph) -> str:
        left_out = {*working.counters(), *self._pending_state(graph)}
        text, unstorable = dump_changes(graph, left_out)
        counters = working.counters() | {CHANGES: text}
        if reshuffled := self._reshuffled_anyway(counters):
            text, _ = dump_changes(graph, left_out | reshuffled)
        large = [cell.path for cell in graph.cells.values() if cell.touched and not cell.is_whole]
        if unstorable and (large or (self.may_reopen and self._needs_more_than(counters, working))):
            name = type(self.dataset).__name__
            self._warning = (
                f"{name} keeps state from one epoch to the next that can't be stored: "
                f"{', '.join(name + path for path in unstorable[:3])}. Its later epochs may differ "
                "from those of a plain DataLoader, or after a resume. Derive that state from "
                "set_epoch, or keep it in numbers, lists and small arrays."
            )
            if not large:
                self._warning += f" {LOSS_NOTE}"
        return text

    def _pending_state(self, graph: ObjectGraph) -> list[str]:
        """The attributes in which `load_state_dict` left its argument, for `__iter__` to find."""
        if not (saved := self.worker_states[self.worker]):
            return []
        loaded = checksum(saved.state)
        owners = (cell for cell in graph.cells.values() if cell.is_object)
        changed = ((cell, name) for cell in owners for name in cell.changed())
        return [
            cell.name(name)
            for cell, name in changed
            if cell.before.get(name) is None and checksum(fields(cell.obj).get(name)) == loaded
        ]

    def _reshuffled_anyway(self, counters: Counters) -> set[str]:
        """The lists that the next epoch begins by shuffling at random, so that their order is moot.

        They are not carried, which keeps the state small, and the order that version 1 gave.
        """
        paths = [cell.path for cell in self._shuffled_at_start if cell.is_permuted()]
        if not paths:
            return set()
        if not self.may_reopen:  # so go by its code: any RNG that it doesn't make is seeded anew
            code = UserCode(self.dataset, skip_init=True)
            return set(paths) if code.mentions("shuffle") and not code.may_seed() else set()
        orders, openings, read = [], [], []
        for attempt in (0, 1, 0):  # the repeat shows whether the trials used up samples
            with self._next_epoch(counters, attempt) as trial:
                read += (samples := list(islice(trial.working.root, 1)))
                openings.append(trial_checksum(samples))
                cells = trial.graph.cells
                orders.append({p: quick_checksum(cells[p].read()) for p in paths if p in cells})
        if openings[0] != openings[2]:
            self._warning = (
                f"{type(self.dataset).__name__} was opened again to check how it shuffles, and "
                f"gave other samples for the same seed. {LOSS_NOTE}"
            )
        else:
            self._warning = why_not_comparable(type(self.dataset).__name__, read)
        return {path for path, order in orders[0].items() if order != orders[1].get(path)}

    def _needs_more_than(self, counters: Counters, used: WorkingCopy) -> bool:
        """Whether the used copy would open the next epoch otherwise than one from `counters`."""
        if self.epoch > 0:
            return False
        openings, read = [], []
        for goes_on in (False, True):
            with self._next_epoch(counters, 0) as trial:
                stream = used.root if goes_on else trial.working.root
                propagate_epoch(stream, self.epoch + 1)
                seed_random(trial.seed)
                read += (samples := list(islice(stream, _TRIAL_SAMPLES)))
                openings.append(trial_checksum(samples))
        self._warning = self._warning or why_not_comparable(type(self.dataset).__name__, read)
        return openings[0] != openings[1]

    @contextmanager
    def _next_epoch(self, counters: Counters, attempt: int) -> Iterator[Any]:
        """A prepared pass over the next epoch, under a spare seed. It leaves no trace."""
        trial = replace(
            self,
            epoch=self.epoch + 1,
            seed=derive_seed(self.seed, "trial", attempt),
            counters=[counters] * len(self.counters),
            worker_states=[None] * len(self.worker_states),
            earlier=self.graph,
        )
        trial.working, rngs = self._copy(), self._rngs(self.dataset)
        with undoing(self.dataset, self.collate_fn), rngs.preserve():
            rngs.seed(trial.seed)
            trial._prepare(trial.working)
            yield trial
