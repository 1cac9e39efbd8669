"""A DataLoader over a map-style dataset: ranks share one plan, and each loads only its batches."""

import warnings
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, Subset

from stoker.data.copying import Copy, tell_epoch
from stoker.data.dealing import Position, Seat, Terms, Turn, deal, length_of
from stoker.data.dice import Dice
from stoker.data.digest import digest
from stoker.data.peers import require_agreement
from stoker.data.plan import CHUNK, Plan
from stoker.data.randomness import derive_seed, kept_random_state
from stoker.data.workers import inner_loader
from stoker.errors import CheckpointError, DataError, StokerWarning

Task = tuple[int, int, Any]  # epoch, seed, indices


class IndexedSource:
    """Its mark is a checksum of the indices of every batch so far."""

    def __init__(
        self, loader: DataLoader[Any], terms: Terms, *, ends_at_length: bool = False
    ) -> None:
        self.carried: dict[str, Any] = {"longest": 0}
        self._loader, self._terms = loader, terms
        self._plan = Plan(loader, terms, ends_at_length=ends_at_length)
        self._fetcher = _Fetcher(loader, terms.seed)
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
            "it made a generator without a seed"
        )
        advice = "Draw from the global generators, or from one kept in an attribute."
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
            dataset, checksum = dataset.dataset, digest(dataset.indices, checksum)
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

        def tasks() -> Iterator[Task]:
            for turn in turns:
                waiting.append(turn)
                seed = derive_seed(stem, self._terms.own_rank or 0, turn.place)
                yield start.epoch, seed, turn.batch

        for batch in self._inner_loader(tasks(), stem, is_first_lap=start.lap <= 1):
            yield Turn(batch, *waiting.popleft()[1:])

    def _inner_loader(
        self, tasks: Iterator[Task], seed: int, is_first_lap: bool
    ) -> DataLoader[Any]:
        if self._persistent and is_first_lap:
            inner, sampler = self._persistent
            sampler.tasks = tasks
            return inner
        self._fetcher.refresh(self._loader)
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


class _Fetcher(Dataset[Any]):
    """Loads and collates one batch under that batch's seed, in whichever process it is asked."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.dataset: Any = loader.dataset
        self._seed, self._epoch, self._in_worker = seed, -1, False
        self.refresh(loader)

    def refresh(self, loader: DataLoader[Any]) -> None:
        """Take up what the user has changed since the last epoch."""
        self._collate, self._is_batched = loader.collate_fn, loader.batch_sampler is not None
        self._dice: Dice | None = None

    def start_worker(self, worker: int) -> int:
        self._dice, self._in_worker = None, True
        return worker

    def set_epoch(self, epoch: int) -> None:
        """Go through every epoch on the way, for a dataset that shuffles itself in place."""
        if epoch == self._epoch:
            return
        dice = Dice(self.dataset)
        with kept_random_state(), dice.borrowed():
            for passed in range(min(self._epoch + 1, epoch), epoch + 1):
                dice.seed(derive_seed(self._seed, passed, "dataset"))
                if not tell_epoch(self.dataset, passed):
                    break
        self._epoch, self._dice = epoch, None

    def __getitem__(self, task: Task) -> Any:
        epoch, seed, indices = task
        self.set_epoch(epoch)
        if self._dice is not None:
            return self._fetch(self._dice, seed, indices)
        known = Dice(self.dataset, self._collate)
        batch = self._fetch(known, seed, indices)
        self._dice = Dice(self.dataset, self._collate)
        made_a_generator = len(self._dice) > len(known)  # on first use, and so without our seed
        return self._fetch(self._dice, seed, indices) if made_a_generator else batch

    def _fetch(self, dice: Dice, seed: int, indices: Any) -> Any:
        if self._in_worker:  # where nothing else draws
            dice.seed(seed)
            return self._load(indices)
        with dice.borrowed():
            dice.seed(seed)
            return self._load(indices)

    def _load(self, indices: Any) -> Any:
        if not self._is_batched:
            return self._collate(self.dataset[indices])
        if getattr(self.dataset, "__getitems__", None):
            return self._collate(self.dataset.__getitems__(indices))
        return self._collate([self.dataset[index] for index in indices])
