"""Iterable datasets and plain iterables: every rank reads the stream and keeps its share."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe

from stoker.data.assignment import Position, Seat, Terms, Turn, deal, length_of
from stoker.data.copying import Copy
from stoker.data.digest import digest
from stoker.data.introspection import names_in, reachable_code
from stoker.data.peers import require_agreement
from stoker.data.reader import Batching, Bookmark, Reader, Reading
from stoker.data.unsharding import unshard_samplers, warn_if_sharded
from stoker.data.workers import inner_loader, needs_inner_loader
from stoker.errors import CheckpointError, DataError, StokerWarning

_DRAWS = frozenset({"random", "rng", "shuffle", "permutation", "randperm"})
# Hugging Face's shuffle buffer is not in its state, yet a seek to an early batch comes out right.
_FORGETFUL = "BufferShuffledExamplesIterable"


class StreamSource:
    """Its mark holds the first batch's checksum or, if the stream can seek, each worker's state."""

    def __init__(self, loader: Iterable[Any], terms: Terms) -> None:
        self.carried: dict[str, Any] = {"counters": []}
        self._loader, self._terms = loader, terms
        self._stream = loader.dataset if isinstance(loader, DataLoader) else loader
        self._name = type(self._stream).__name__
        self._seeks: bool | None = None
        self._reader: Reader | None = None
        self._final_counters: dict[int, dict[str, float]] = {}

    def length(self, epoch: int) -> int | None:
        working = Copy(self._loader)
        if self._terms.own_rank is None:
            unshard_samplers(working)
        return length_of(working.root)

    def open_epoch(self, epoch: int, seat: Seat) -> Copy:
        return Copy(self._loader, [(self._stream, self._stream)])

    def turns(self, start: Position, seat: Seat) -> Iterator[Turn]:
        warn_if_sharded(self._stream, seat)
        has_sought = "bookmarks" in (start.mark or {}) and _has_own_state(self._stream)
        if self._seeks is None and not has_sought:
            self._seeks = _has_own_state(self._stream) and self._state_suffices(start.epoch)
        marked = self._read(start, seeks=has_sought or (bool(self._seeks) and not start.cursor))
        return deal_stream(self._name, marked, start, seat, has_sought=has_sought)

    def leave_epoch(self) -> None:
        reader, self._reader = self._reader, None
        if reader is None:
            return
        if reader.working is not None:  # it ran in this process
            self.carried = {"counters": [reader.working.counters()]}
        elif getattr(self._loader, "persistent_workers", False):  # others start afresh each epoch
            counters = [self._final_counters.get(*old) for old in enumerate(reader.counters)]
            self.carried = {"counters": counters}

    def _workers(self) -> int:
        return self._loader.num_workers if isinstance(self._loader, DataLoader) else 0

    def _read(self, start: Position, *, seeks: bool) -> Iterator[tuple[Any, dict[str, Any]]]:
        reader = self._reader = self._make_reader(start, seeks)
        self._final_counters = {}
        readings: Iterable[Reading] = reader
        if needs_inner_loader(self._loader):
            readings = inner_loader(self._loader, reader, reader.seed)
        return self._marked(readings, [saved and vars(saved) for saved in reader.bookmarks])

    def _state_suffices(self, epoch: int) -> bool:
        """A stream that draws at random may leave its order or a buffer out of its state."""
        working = Copy(self._stream)
        if all(type(part).__name__ != _FORGETFUL for part, _ in working.twins):
            draws = any(_DRAWS.intersection(names_in(c)) for c in reachable_code(self._stream))
            if not draws or working.holds_iterator() or self._passes_trial_seek(epoch):
                return True
        warnings.warn(
            f"{self._name} gives other batches after load_state_dict than without a stop, so a "
            "resume will replay the epoch instead. That is exact, but slower. To seek, its "
            "state_dict must hold its order, its buffers and its generators.",
            StokerWarning,
            stacklevel=2,
        )
        return False

    def _passes_trial_seek(self, epoch: int) -> bool:
        def opening(start: Position, batches: int) -> list[tuple[int, Any]]:
            marked = islice(self._read(start, seeks=True), batches)
            return [(digest(batch), mark) for batch, mark in marked]

        unbroken = opening(Position(epoch), 2 * self._workers() + 4)
        stop = len(unbroken) // 2
        if not stop:
            return True
        sought = opening(Position(epoch, stop, unbroken[stop - 1][1]), len(unbroken) - stop)
        return [checksum for checksum, _ in sought] == [checksum for checksum, _ in unbroken[stop:]]

    def _make_reader(self, start: Position, seeks: bool) -> Reader:
        loader, workers, mark = self._loader, max(self._workers(), 1), start.mark or {}
        if mark.get("workers", workers) != workers:
            raise CheckpointError(
                f"{self._name} was stopped mid-epoch with num_workers={mark['workers']}, and now "
                f"has {workers}. A stream's order depends on that number: set it back."
            )
        batching = Batching()
        if isinstance(loader, DataLoader):
            batching = Batching(loader.batch_size, loader.drop_last, loader.collate_fn)
        carried = self.carried["counters"] or [{}]
        counters = [carried[worker % len(carried)] for worker in range(workers)]
        bookmarks = mark.get("bookmarks") if seeks else None
        return Reader(
            self._stream,
            batching,
            self._terms,
            start.epoch,
            start.lap,
            counters,
            [Bookmark(**saved) if saved else None for saved in bookmarks or [None] * workers],
            first_worker=mark["due"] if bookmarks else 0,
            has_workers=self._workers() > 0,
            seeks=seeks,
        )

    def _marked(
        self, readings: Iterable[Reading], bookmarks: list[Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        workers = len(bookmarks)
        mark: dict[str, Any] = {"workers": workers}
        openings: list[int] = []
        for worker, batch, bookmark, counters in readings:
            if counters is not None:
                self._final_counters[worker] = counters
                continue
            if workers > 1 and len(openings) < 2:
                openings.append(digest(batch))
                if len(openings) == 2:
                    self._warn_of_repeats(are_alike=openings[0] == openings[1])
            if bookmark is not None:
                bookmarks[worker] = vars(bookmark)
                due = (worker + 1) % workers
                mark = {"workers": workers, "bookmarks": bookmarks.copy(), "due": due}
            yield batch, mark

    def _warn_of_repeats(self, are_alike: bool) -> None:
        if _knows_of_workers(self._stream, getattr(self._loader, "worker_init_fn", None)):
            if not are_alike:
                return
            evidence = "two workers opened with the same batch"
        else:
            evidence = "it doesn't seem to call get_worker_info()"
        warnings.warn(
            f"{self._name} would repeat its samples in each of {self._workers()} workers: "
            f"{evidence}. Split it by get_worker_info(), or set num_workers to 0 or 1.",
            StokerWarning,
            stacklevel=2,
        )


def deal_stream(
    name: str,
    marked: Iterator[tuple[Any, dict[str, Any]]],
    start: Position,
    seat: Seat,
    *,
    has_sought: bool = False,
) -> Iterator[Turn]:
    """Deal batches that every rank reads: from the cursor if `has_sought`, else from the first."""
    head = list(islice(marked, 1))
    opening = digest([batch for batch, _ in head])
    facts = {"epoch and cursor": (start.epoch, start.cursor), "first batch's checksum": opening}
    advice = "Pass presharded=True if it shards itself; else give it one seed on every rank."
    require_agreement(seat, name, facts, advice)
    marked = chain(head, marked)
    if has_sought:
        opening = start.mark["opening"]
    elif start.cursor:
        _replay(name, marked, start, opening)
    turns = deal(marked, start.cursor, seat)
    for turn in turns:
        if head and start.cursor == 0 and digest([head.pop()[0]]) != opening:
            raise DataError(
                f"{name} overwrites a batch when it makes the next, but dealing has to hold "
                "several at once. Have it give a new tensor, or a clone, each time."
            )
        yield turn._replace(mark=turn.mark | {"opening": opening})


def _replay(name: str, marked: Iterator[Any], start: Position, opening: int) -> None:
    if start.mark is not None and start.mark.get("opening") != opening:
        raise CheckpointError(
            f"{name} opens epoch {start.epoch} with another batch than in the saved run, so it "
            "can't be replayed. Give it the same data and seeds or, if its data is live, "
            "state_dict and load_state_dict methods."
        )
    replayed = sum(1 for _ in islice(marked, start.cursor))
    if start.mark is not None and replayed < start.cursor:
        raise CheckpointError(
            f"{name} ended after {replayed} batches, but the saved run had taken {start.cursor} "
            f"in epoch {start.epoch}. Give it the same data as that run."
        )


def _has_own_state(stream: object) -> bool:
    return all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict"))


def _knows_of_workers(stream: object, worker_init_fn: object) -> bool:
    return isinstance(stream, IterDataPipe) or any(
        "get_worker_info" in names_in(code) for code in reachable_code(stream, worker_init_fn)
    )
