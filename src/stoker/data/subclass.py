"""Read a DataLoader subclass that has its own `__iter__` or `set_epoch`.

Its code runs on a working copy, in which `super().__iter__()` gives an inner reader's batches.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count, islice, repeat
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stoker.data.assignment import SINGLE_RANK, AssignedBatch, LoaderState, ReadOptions, StepSplit
from stoker.data.changes import ObjectGraph
from stoker.data.checksums import state_checksum
from stoker.data.introspection import attributes
from stoker.data.iterable import IterableReader
from stoker.data.map_style import MapStyleReader
from stoker.data.overrides import Override, overrides_internals
from stoker.data.replay import StreamBatches, assign_stream, replay, with_checksums
from stoker.data.rng import RngSet, derive_seed
from stoker.data.stored_changes import dump_changes, load_changes
from stoker.data.stream_pass import CHANGES
from stoker.data.working_copy import Counters, WorkingCopy
from stoker.errors import DataError
from stoker.messages import warn

_ParentIter = Callable[[], Iterator[Any]]  # stands in for `super().__iter__`


class SubclassReader:
    """An EpochReader. A subclass that maps batches one to one is given only this rank's batches.

    Any other is given the whole epoch on every rank, and its output is sharded as a stream.
    """

    def __init__(
        self, name: str, inner: MapStyleReader | IterableReader, options: ReadOptions, how: Override
    ) -> None:
        self._name, self._inner, self._options = name, inner, options
        self._is_one_to_one = how in (Override.NONE, Override.ONE_TO_ONE)
        self._counters: Counters = {}
        self._working: WorkingCopy | None = None
        self._graph: ObjectGraph | None = None

    @property
    def carryover(self) -> dict[str, Any]:
        return self._inner.carryover | {"loader": self._counters}

    @carryover.setter
    def carryover(self, carryover: dict[str, Any]) -> None:
        self._counters, self._working = carryover.get("loader", {}), None
        self._inner.carryover = {key: carryover[key] for key in self._inner.carryover}

    def length(self, epoch: int) -> int | None:
        return self._inner.length(epoch)

    def read(self, start: LoaderState, split: StepSplit) -> Iterator[AssignedBatch]:
        self._working = self._inner.begin_epoch(start.epoch, split)
        self._working.set_counters(self._counters)
        loader, rank = self._working.root, self._options.presharded_rank or 0
        if not (self._is_one_to_one or self._options.as_version_1):  # all ranks change it alike
            copies = self._working.made()
            self._graph = ObjectGraph(loader, copies=copies, skip=_parts(loader))
            load_changes(self._graph, self._counters.get(CHANGES, ""))
        rngs = RngSet(loader, labels=self._options.labels["subclass"])
        seed = derive_seed(self._options.seed, start.epoch, rank, "subclass")
        if hasattr(loader, "set_epoch"):
            with rngs.preserve():
                rngs.seed(derive_seed(seed, "epoch"))
                loader.set_epoch(start.epoch)
        if self._is_one_to_one:
            return self._read_share(loader, rngs, seed, start, split)
        if split.world_size > 1 and isinstance(self._inner, MapStyleReader):
            self._warn(
                "may drop, add or combine batches, so every rank loads the whole epoch and keeps "
                "its share. That is exact, but slower. To load only a share, move that work into "
                "collate_fn, or reduce __iter__ to one yield for each of super().__iter__()."
            )
        batches = with_checksums(self._read_all(loader, rngs, seed, start.epoch))
        return assign_stream(self._name, replay(self._name, batches, start), start, split)

    def end_epoch(self) -> None:
        self._inner.end_epoch()
        if self._working is not None:
            self._counters, self._working = self._working.counters(), None
            redirected = [*self._counters, "._get_iterator", ".persistent_workers"]
            if self._graph and (text := dump_changes(self._graph, redirected)[0]):
                self._counters[CHANGES] = text

    def _read_share(
        self, loader: DataLoader[Any], rngs: RngSet, seed: int, start: LoaderState, split: StepSplit
    ) -> Iterator[AssignedBatch]:
        taken: list[AssignedBatch] = []  # by the subclass, since it last yielded
        attributes_before: list[int] = []  # a checksum, checked and removed at the first batch

        def parent_iter() -> Iterator[Any]:
            share = self._inner.read(replace(start, subclass_pass=1), split)
            for number, assigned in enumerate(share):
                taken.append(assigned)
                if number == 0:
                    attributes_before.append(_attributes_checksum(loader))
                rngs.seed(derive_seed(seed, assigned.batch_index))
                yield assigned.batch

        for batch in _run_subclass(loader, parent_iter, rngs, [seed]):
            if len(taken) != 1:
                raise DataError(
                    f"{self._name}.__iter__ took {len(taken)} batches to give one, though it "
                    "gave one for one when this run began. Change it back, or start a new run."
                )
            if attributes_before and attributes_before.pop() != _attributes_checksum(loader):
                self._warn(
                    "changes an attribute with each batch. If later batches depend on it, "
                    "they will differ with the number of ranks and after a resume."
                )
            yield AssignedBatch(batch, *taken.pop()[1:])

    def _read_all(
        self, loader: DataLoader[Any], rngs: RngSet, seed: int, epoch: int
    ) -> StreamBatches:
        passes, thread, inner, warn = count(1), threading.get_ident(), self._inner, self._warn

        def check_thread(batches: Iterator[AssignedBatch]) -> Iterator[Any]:
            if threading.get_ident() != thread:
                warn(
                    "loads in a thread, which shares the global RNGs with the training loop, so "
                    "random draws may not repeat. Use a plain DataLoader with workers."
                )
            yield from (assigned.batch for assigned in batches)

        def parent_iter() -> Iterator[Any]:
            start = LoaderState(epoch, subclass_pass=next(passes))
            return check_thread(inner.read(start, SINGLE_RANK))

        seeds = (derive_seed(seed, batch_index) for batch_index in count())
        for batch in _run_subclass(loader, parent_iter, rngs, seeds):
            yield batch, {}

    def _warn(self, problem: str) -> None:
        warn(f"{self._name}.__iter__ {problem}")


def _run_subclass(
    loader: DataLoader[Any], parent_iter: _ParentIter, rngs: RngSet, seeds: Iterable[int]
) -> Iterator[Any]:
    """The subclass's batches. Each is made under the next of `seeds`, until those run out."""
    if not overrides_internals(type(loader)):
        _replace_parent_iter(loader, parent_iter)
    output = chain(loader)
    try:
        for seed in chain(seeds, repeat(None)):
            with rngs.preserve():
                if seed is not None:
                    rngs.seed(seed)
                taken = list(islice(output, 1))
            if not taken:
                return
            yield taken.pop()
    finally:
        attributes(loader).pop("_get_iterator", None)  # a reference cycle would keep workers alive


def _replace_parent_iter(loader: DataLoader[Any], parent_iter: _ParentIter) -> None:
    """Redirect `DataLoader.__iter__` in this copy, and any iterator that its constructor kept."""
    own = attributes(loader)
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler

    def on_first_use() -> Iterator[Any]:
        yield from parent_iter()

    for name, value in own.items():
        if isinstance(value, _BaseDataLoaderIter):
            own[name] = _SizedIterator(on_first_use(), sampler)
    own["_get_iterator"] = lambda: _SizedIterator(parent_iter(), sampler)
    own["persistent_workers"] = False  # the inner loader has the workers


@dataclass(eq=False)
class _SizedIterator(Iterator[Any]):
    """The result of `super().__iter__()` in the working copy. Like torch's, it has a length."""

    batches: Iterator[Any]
    sampler: Any

    def __next__(self) -> Any:
        return next(self.batches)

    def __len__(self) -> int:
        return len(self.sampler)


def _attributes_checksum(loader: DataLoader[Any]) -> int:
    return state_checksum(attributes(loader), skip=_parts(loader))


def _parts(loader: DataLoader[Any]) -> list[object]:
    """What the inner reader takes care of."""
    return [loader.dataset, loader.sampler, loader.batch_sampler]
