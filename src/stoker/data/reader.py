"""Read one pass of a stream repeatably, in this process or as one of a DataLoader's workers."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, IterDataPipe, graph_settings

from stoker.data.assignment import Terms
from stoker.data.copying import Copy, tell_epoch
from stoker.data.dice import Dice
from stoker.data.rng import derive_seed, seed_random
from stoker.data.unsharding import unshard_samplers


@dataclass(frozen=True)
class Batching:
    size: int | None = None
    drop_last: bool = False
    collate: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Bookmark:
    """Where a worker stands in a stream that has a state of its own. Its fields are stored."""

    batches: int
    state: Any
    final_counters: dict[str, float] | None  # set once it has ended, and may have rewound `state`


class Reading(NamedTuple):
    """A worker's next batch. With `counters`, the news that it has no more."""

    worker: int
    batch: Any = None
    bookmark: Bookmark | None = None
    counters: dict[str, float] | None = None


@dataclass(eq=False)
class Reader(IterableDataset[Reading]):
    """The lists have an entry for each worker, or one if there are none."""

    dataset: Any
    batching: Batching
    terms: Terms
    epoch: int
    lap: int
    counters: list[dict[str, float]]
    bookmarks: list[Bookmark | None]
    first_worker: int  # whose batch is due
    has_workers: bool
    seeks: bool  # whether to keep the stream's own state with each batch
    worker: int = 0
    working: Copy | None = None

    @property
    def seed(self) -> int:
        return derive_seed(self.terms.seed, self.epoch, max(self.lap, 1), "stream")

    def start_worker(self, worker: int) -> int:
        """A DataLoader always asks its worker 0 first, so that one plays whichever is due.

        This runs before the user's `worker_init_fn`, which may seed the stream's generators anew.
        """
        self.worker = (worker + self.first_worker) % len(self.bookmarks)
        Dice(self.dataset, self.batching.collate).seed(self.seed)
        self._seed_globals("start")
        return self.worker

    def __iter__(self) -> Iterator[Reading]:
        """The global generators are seeded for each batch, and differently in each worker.

        The stream's own are seeded once and alike in all, as copies of them would be: streams
        shuffle with those before they take their part.
        """
        bookmark = self.bookmarks[self.worker]
        if bookmark and bookmark.final_counters is not None:
            yield Reading(self.worker, counters=bookmark.final_counters)
            return
        self.working = Copy(self.dataset)
        dice = Dice(self.working.root, self.batching.collate)
        with dice.borrowed():
            if not self.has_workers:
                dice.seed(self.seed)
            seed_random(self.seed)
            self._prepare(self.working)
            owned = dice.get_state()
        batches = bookmark.batches if bookmark else 0
        readings = self._readings(self.working, batches)
        for number in count(batches):
            with dice.borrowed():
                dice.set_state(owned)
                self._seed_globals(number)
                reading = next(readings, None)
                owned = dice.get_state()
            if reading is None:
                break
            yield reading
        yield Reading(self.worker, counters=self.working.counters())

    def _seed_globals(self, moment: int | str) -> None:
        seed = derive_seed(self.seed, self.terms.own_rank or 0, moment)
        seed_random(derive_seed(seed, self.worker))
        # As in torch's workers, `torch.initial_seed() - id` is the same in all: streams rely on it.
        torch.default_generator.manual_seed(seed + self.worker)

    def _prepare(self, working: Copy) -> None:
        stream = working.root
        working.set_counters(self.counters[self.worker])
        if self.terms.own_rank is None:
            unshard_samplers(working)
        tell_epoch(stream, self.epoch)
        if isinstance(stream, IterDataPipe):  # torch does this for the pipe that it is given
            graph_settings.apply_sharding(stream, len(self.bookmarks), self.worker)
            graph_settings.apply_random_seed(stream, torch.Generator().manual_seed(self.seed))
        if bookmark := self.bookmarks[self.worker]:
            stream.load_state_dict(copy.deepcopy(bookmark.state))

    def _readings(self, working: Copy, batches: int) -> Iterator[Reading]:
        stream = working.root
        size, collate = self.batching.size, self.batching.collate
        # Each islice calls iter(), which would rewind a stream that is its own iterator.
        samples, ended = chain(stream), False
        while not ended:
            taken = list(islice(samples, size or 1))
            ended, batches = len(taken) < (size or 1), batches + 1
            if not taken or (ended and self.batching.drop_last):
                return
            batch = taken if size else taken[0]
            bookmark = None
            if self.seeks:
                state = copy.deepcopy(stream.state_dict())
                bookmark = Bookmark(batches, state, working.counters() if ended else None)
            yield Reading(self.worker, collate(batch) if collate else batch, bookmark)
