"""A DataLoader over a map-style dataset: ranks share one plan, and each loads only its batches."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, Subset

from stoker.data.assignment import Position, Seat, Terms, Turn, deal, length_of
from stoker.data.copying import Copy
from stoker.data.digest import digest
from stoker.data.fetcher import Fetcher, Task
from stoker.data.peers import require_agreement
from stoker.data.rng import derive_seed
from stoker.data.sampler import CHUNK, Plan
from stoker.data.unsharding import warn_if_sharded
from stoker.data.workers import inner_loader, needs_inner_loader
from stoker.errors import CheckpointError, DataError, StokerWarning


class IndexedSource:
    """Its mark is a checksum of the indices of every batch so far."""

    def __init__(
        self, loader: DataLoader[Any], terms: Terms, *, ends_at_length: bool = False
    ) -> None:
        self.carried: dict[str, Any] = {"longest": 0}
        self._loader, self._terms = loader, terms
        self._plan = Plan(loader, terms, ends_at_length=ends_at_length)
        self._fetcher = Fetcher(loader, terms.seed)
        self._persistent: tuple[DataLoader[Any], _Tasks] | None = None
        self._is_repeatable: bool | None = None
        self._is_open = False
        self._drawn = 0

    def length(self, epoch: int) -> int | None:
        if not self._is_open:
            self._prepare(epoch)
        return self._plan.length()

    def open_epoch(self, epoch: int, seat: Seat) -> Copy:
        """Start an epoch. Returns a copy of the loader that holds the epoch's samplers."""
        if self._is_repeatable is None:
            warn_if_sharded(self._loader.dataset, seat)
            self._fetcher.set_epoch(epoch)
            self._is_repeatable = self._plan.is_repeatable()
        if not self._is_repeatable:
            self._object_to_sampler(seat)
        self._prepare(epoch)
        self._is_open = True
        self._plan.use()
        return self._plan.loader()

    def turns(self, start: Position, seat: Seat) -> Iterator[Turn]:
        if start.lap == 0:
            self.open_epoch(start.epoch, seat)
        plan = self._plan.draw()
        opening = list(islice(plan, CHUNK))
        self._agree(start, seat, opening)
        marked = self._marked(chain(opening, plan))
        self._skip(marked, start)
        return self._fetched(deal(marked, start.cursor, seat), start)

    def leave_epoch(self) -> None:
        if self._is_open:
            self._plan.warn_if_changed()
        self._is_open = False
        self.carried = {"longest": max(self.carried["longest"], self._drawn)}

    def _prepare(self, epoch: int) -> None:
        self._fetcher.set_epoch(epoch)  # first, since it may change the dataset's length
        self._plan.longest = self.carried["longest"]
        self._plan.prepare(epoch)

    def _object_to_sampler(self, seat: Seat) -> None:
        problem = (
            f"{self._plan.name} gave two different orders for one seed and epoch, as it would if "
            "it made a generator without a seed, or kept its state in another object"
        )
        advice = "Draw from the global generators, and keep state in its own attributes."
        if seat.world_size > 1:
            raise DataError(f"{problem}, so ranks would repeat and miss samples. {advice}")
        warnings.warn(f"{problem}, so it can't be resumed. {advice}", StokerWarning, stacklevel=2)

    def _agree(self, start: Position, seat: Seat, opening: list[Any]) -> None:
        facts = {
            "seed": self._terms.seed,
            "epoch and cursor": (start.epoch, start.cursor),
            "number of samples": length_of(self._loader.dataset),
            "subset's checksum": self._subset_digest(),
            "order's checksum": digest(opening),
        }
        advice = "Build it alike on every rank, or pass presharded=True if each has its own part."
        require_agreement(seat, f"The loader with {self._plan.name}", facts, advice)

    def _subset_digest(self) -> int:
        """random_split gives the same lengths and other samples when its seed differs."""
        dataset, checksum = self._loader.dataset, 0
        while isinstance(dataset, Subset):
            checksum = digest(dataset.indices, checksum)
            dataset = dataset.dataset
        return checksum

    def _marked(self, plan: Iterator[Any]) -> Iterator[tuple[Any, int]]:
        checksum, count = self._subset_digest(), 0
        for indices in plan:
            checksum, count = digest(indices, checksum), count + 1
            yield indices, checksum
        self._drawn = count

    def _skip(self, marked: Iterator[tuple[Any, int]], start: Position) -> None:
        last = deque(islice(marked, start.cursor), maxlen=1)
        if start.mark is not None and [mark for _, mark in last] != [start.mark]:
            raise CheckpointError(
                f"The first {start.cursor} batches of epoch {start.epoch} from {self._plan.name} "
                "are not those that the saved run took, so resuming would repeat and miss samples. "
                "Build the sampler, and any split of the dataset, as that run did."
            )

    def _fetched(self, turns: Iterator[Turn], start: Position) -> Iterator[Turn]:
        waiting: deque[Turn] = deque()  # sent to the workers, and not yet back
        stem = derive_seed(self._terms.seed, start.epoch, max(start.lap, 1), "fetch")
        own_rank = self._terms.own_rank or 0

        def next_task() -> Task | None:
            if (turn := next(turns, None)) is None:
                return None
            waiting.append(turn)
            return start.epoch, derive_seed(stem, own_rank, turn.place), turn.batch

        try:
            for batch, problem in self._loaded(iter(next_task, None), stem, start.lap <= 1):
                if problem:
                    warnings.warn(problem, StokerWarning, stacklevel=2)
                yield Turn(batch, *waiting.popleft()[1:])
        finally:
            turns = iter(())  # or the tasks would tie this source to persistent workers in a cycle

    def _loaded(self, tasks: Iterator[Task], seed: int, is_first_lap: bool) -> Iterable[Any]:
        if self._persistent and is_first_lap:
            inner, sampler = self._persistent
            sampler.tasks = tasks
            return inner
        self._fetcher.refresh(self._loader)
        if not needs_inner_loader(self._loader):
            return map(self._fetcher.__getitem__, tasks)
        sampler = _Tasks(tasks)
        inner = inner_loader(self._loader, self._fetcher, seed, sampler)
        if inner.persistent_workers and is_first_lap:
            self._persistent = inner, sampler
        return inner


class _Tasks:
    """The inner loader's sampler, which persistent workers keep from epoch to epoch."""

    def __init__(self, tasks: Iterator[Task]) -> None:
        self.tasks = tasks

    def __iter__(self) -> Iterator[Task]:
        return self.tasks
