"""Batches of samples, mixed from one or more sources, an epoch at a time."""

import os
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil, fsum
from typing import NamedTuple

import numpy as np

from stoker.errors import ConfigError
from stoker.nnue.data.batch import BatchArrays, BatchBuilder
from stoker.nnue.data.decode import SAMPLE, Decoder, Records
from stoker.nnue.data.files import Entry, find_files, open_files
from stoker.nnue.data.permutation import derive_seed, draw_samples
from stoker.nnue.data.settings import LoaderOptions
from stoker.nnue.data.shuffle_buffer import Cursor, Planner, Source, Workers
from stoker.nnue.model.features import BATCH_FEATURES
from stoker.terminal import Progress

_GOLDEN_RATIO = 0x9E3779B9  # of 2^32: its multiples spread evenly


class Place(NamedTuple):
    cursors: tuple[Cursor, ...]
    finished: tuple[bool, ...]  # whether each source has come to the end of a lap in this epoch


class SampleStream:
    """Without weights, all files are one source and an epoch is one lap of it.

    With weights, each entry is a source that fills its share of every batch. One that runs out
    starts another lap, and the epoch ends once each has finished a lap.
    """

    def __init__(self, entries: Sequence[Entry], options: LoaderOptions) -> None:
        weights = None if options.part == "holdout" else options.weights
        groups, self._shares = _groups(entries, weights)
        self._batch_size, self._seed = options.batch_size, options.seed
        self._shuffle = options.shuffle
        self._workers = Workers(options.threads or _usual_threads())
        decoder = Decoder(options, SAMPLE, options.holdout, options.part)
        self._sources = []
        for number, (group, share) in enumerate(zip(groups, self._shares, strict=True)):
            files = open_files(find_files(group), options)
            planner = Planner(files, ceil(share * options.shuffle_buffer), options.shuffle)
            seed = derive_seed(options.seed, number)
            self._sources.append(Source(planner, decoder, self._workers, seed))
        self._drawn, self._mixed = np.empty((2, options.batch_size), SAMPLE)
        self._builder = BatchBuilder(BATCH_FEATURES, options.scale)
        self._slice = options.slice_of
        self._place = Place((Cursor(),) * len(groups), (False,) * len(groups))

    def close(self) -> None:
        self._workers.close()
        for source in self._sources:
            source.close()

    @property
    def bad_records(self) -> int:
        return sum(sum(source.bad_records.values()) for source in self._sources)

    def start_epoch(self) -> None:
        cursors = [
            Cursor(cursor.lap + 1) if source.has_ended(cursor) else cursor
            for source, cursor in zip(self._sources, self._place.cursors, strict=True)
        ]
        self._place = Place(tuple(cursors), (False,) * len(cursors))

    def next_batch(self, batch_number: int, wdl: float) -> BatchArrays | None:
        """This rank's slice of the next batch, or None at the end of the epoch."""
        if all(self._place.finished):
            return None
        samples = self._next_samples(batch_number)
        return self._builder.build(samples[self._slice(len(samples))], wdl)

    def _next_samples(self, batch_number: int) -> Records:
        """The whole batch, in memory that the next call reuses. If this raises, nothing moves."""
        cursors, finished = list(self._place.cursors), list(self._place.finished)
        wanted, size = self._quotas(batch_number), 0

        def draw(number: int, cursor: Cursor) -> None:
            nonlocal size
            room = self._drawn[size : size + wanted[number]]
            cursors[number], count = self._sources[number].draw(cursor, room)
            finished[number] |= self._sources[number].has_ended(cursors[number])
            wanted[number] -= count
            size += count

        for number, cursor in enumerate(self._place.cursors):
            draw(number, cursor)
        for number in range(len(cursors)):
            while wanted[number] and not all(finished):
                draw(number, Cursor(cursors[number].lap + 1))
        self._place = Place(tuple(cursors), tuple(finished))
        if len(cursors) == 1 or not self._shuffle:
            return self._drawn[:size]
        seed = derive_seed(self._seed, "mix", batch_number)  # so that each rank gets every source
        draw_samples(self._drawn[:size], seed, 0, self._mixed[:size])
        return self._mixed[:size]

    def _quotas(self, batch_number: int) -> list[int]:
        """Each source's part of this batch. The rounding moves, so that it evens out."""
        nudge = batch_number * _GOLDEN_RATIO % (1 << 32) / (1 << 32)
        ends = [
            min(int(end * self._batch_size + nudge), self._batch_size)
            for end in accumulate(self._shares[:-1])
        ]
        return [stop - start for start, stop in pairwise([0, *ends, self._batch_size])]

    def count_batches(self) -> int:
        blocks = sum(source.planner.blocks for source in self._sources)
        with Progress("Counting positions", blocks, "blocks") as progress:
            counts = [source.count(progress.advance) for source in self._sources]
        return max(
            ceil(count / (share * self._batch_size))
            for count, share in zip(counts, self._shares, strict=True)
        )

    def sizes_and_checksums(self) -> list[tuple[int, int]]:
        files = [file for source in self._sources for file in source.planner.files]
        return [(file.size, file.checksum) for file in files]

    def place(self) -> list[list[int]]:
        return [[*cursor, int(done)] for cursor, done in zip(*self._place, strict=True)]

    def go_to(self, place: list[list[int]]) -> None:
        """Raises ValueError unless this is what `place` could have returned."""
        cursors, finished = [], []
        for source, (lap, window, offset, done) in zip(self._sources, place, strict=True):
            if window > source.planner.windows:
                raise ValueError(f"there is no window {window}")
            cursors.append(Cursor(lap, window, offset))
            finished.append(bool(done))
        self._place = Place(tuple(cursors), tuple(finished))


def _groups(
    entries: Sequence[Entry], weights: Sequence[float] | None
) -> tuple[list[Sequence[Entry]], list[float]]:
    """The entries of each source, and its share of a batch."""
    if weights is None:
        return [entries], [1.0]
    if len(weights) != len(entries) or not any(weights):
        raise ConfigError(
            f"weights: expected one for each of the {len(entries)} files, folders or globs, and "
            f"not all zero; found {list(weights)}."
        )
    used = [(entry, weight) for entry, weight in zip(entries, weights, strict=True) if weight]
    return [[entry] for entry, _ in used], [weight / fsum(weights) for _, weight in used]


def _usual_threads() -> int:
    """One thread decodes a binpack for about four that train on it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(ceil((cores or 1) / 4), 8)
