"""One set of files as an endless series of laps, each of which gives every position once."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from stoker.errors import DataError, StokerWarning
from stoker.nnue.data.decode import Decoder, Records, copy_samples, empty_samples, filter_rules
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.formats import RECORD_BYTES
from stoker.nnue.data.permutation import derive_seed, draw_samples
from stoker.nnue.data.plan import Blocks, Planner
from stoker.nnue.data.windows import Task, Window, WindowDecoder, Workers

# Pages that are never written cost nothing, and growing a window costs a copy.
_SPARE_ROOM = 2


class NoPositions(DataError):
    """The files are sound, but the filter or the holdout leaves nothing of them."""


class Cursor(NamedTuple):
    """All that resuming needs: it decodes this one window again, and no earlier one."""

    lap: int = 0
    window: int = 0
    offset: int = 0  # samples already drawn from the window


class Source:
    """Holds two windows: the one being drawn from, and the next, which a thread is decoding."""

    def __init__(self, planner: Planner, decoder: Decoder, workers: Workers, seed: int) -> None:
        self.planner, self._decoder, self._workers, self._seed = planner, decoder, workers, seed
        self.bad_records: dict[tuple[DataFile, int], int] = {}  # by file and block offset
        self._window_decoder = WindowDecoder(decoder, workers)
        self._windows: dict[Cursor, Future[Window]] = {}
        self._dealt: tuple[int, list[Blocks]] = (-1, [])  # a lap, and its windows
        self._skips_randomly = decoder.settings.filter.skip_randomly > 0

    def close(self) -> None:
        """Call this after the workers have been told to stop."""
        self._window_decoder.close()
        self._windows.clear()

    def has_ended(self, cursor: Cursor) -> bool:
        return cursor.window == self.planner.windows

    def draw(self, cursor: Cursor, samples: Records) -> tuple[Cursor, int]:
        """Fill `samples` from this lap. Returns the new cursor, and how many there were."""
        count, start = 0, cursor
        while not self.has_ended(cursor):
            window = self._window(cursor)
            drawn = samples[count:][: max(window.size - cursor.offset, 0)]
            if self.planner.shuffles:
                seed = derive_seed(self._seed, "window", cursor.lap, cursor.window)
                draw_samples(window.samples, seed, cursor.offset, drawn)
            else:
                copy_samples(window.samples[cursor.offset :][: len(drawn)], drawn)
            count += len(drawn)
            if cursor.offset + len(drawn) < window.size:
                return cursor._replace(offset=cursor.offset + len(drawn)), count
            cursor = Cursor(cursor.lap, cursor.window + 1)
        if not count and start == Cursor(start.lap):
            raise self._nothing_left()
        return cursor, count

    def count(self, advance: Callable[[int], None]) -> int:
        """The positions in the first lap. `advance` is told of blocks as they are counted."""
        files = self.planner.files
        if not any(self._may_drop(file) for file in files):
            advance(self.planner.blocks)
            return sum(file.size // RECORD_BYTES for file in files)
        if self.planner.windows == 1:
            total = self._window(Cursor()).size  # which training is about to need
            advance(self.planner.blocks)
        else:
            total = self._count_by_decoding(advance)
        if not total:
            raise self._nothing_left()
        return total

    def _count_by_decoding(self, advance: Callable[[int], None]) -> int:
        counter, total = WindowDecoder(self._decoder, self._workers), 0
        try:
            for blocks in np.array_split(np.arange(self.planner.blocks), self.planner.windows):
                total += self._workers.submit(
                    partial(counter.count, self._tasks(blocks, 0))
                ).result()
                advance(len(blocks))
        finally:
            self._workers.submit(counter.close)
        return total

    def _may_drop(self, file: DataFile) -> bool:
        settings = self._decoder.settings
        rules = filter_rules(settings.filter, file.format)
        return bool(
            file.format.layout != "records" or rules or self._decoder.holdout or settings.skip_bad
        )

    def _window(self, cursor: Cursor) -> Window:
        """Wait for the cursor's window, and start on the one after it."""
        current = self._key(cursor.lap, cursor.window)
        laps, window_after = divmod(cursor.window + 1, self.planner.windows)
        following = self._key(cursor.lap + laps, window_after)
        stale = [
            self._windows.pop(key) for key in list(self._windows) if key not in (current, following)
        ]
        spare = [job.result().memory for job in stale if job.done() and not job.exception()]
        for key in (current, following):
            if key not in self._windows:
                self._windows[key] = self._start(key, spare.pop() if spare else None)
        window = self._windows[current].result()
        self._report_faults(window)
        return window

    def _key(self, lap: int, window: int) -> Cursor:
        """Data that fits one window is decoded once, and only drawn afresh in each lap."""
        is_constant = self.planner.windows == 1 and not self._skips_randomly
        return Cursor() if is_constant else Cursor(lap, window)

    def _start(self, key: Cursor, memory: Records | None) -> Future[Window]:
        if self._dealt[0] != key.lap:
            self._dealt = key.lap, self.planner.deal(derive_seed(self._seed, "lap", key.lap))
        blocks = self._dealt[1][key.window]
        if memory is None:
            memory = empty_samples(_SPARE_ROOM * self.planner.positions_in(blocks))
        tasks = self._tasks(blocks, key.lap)
        return self._workers.submit(partial(self._window_decoder.fill, Window(memory), tasks))

    def _tasks(self, blocks: Blocks, lap: int) -> list[Task]:
        located = zip(blocks.tolist(), self.planner.locate(blocks), strict=True)
        return [
            (file, index, derive_seed(self._seed, "skip", lap, block))
            for block, (file, index) in located
        ]

    def _report_faults(self, window: Window) -> None:
        self.bad_records |= window.bad_records
        window.bad_records.clear()
        while window.faults:
            warnings.warn(
                f"{window.faults.pop(0)} It is skipped, as will be any more in this file.",
                StokerWarning,
                stacklevel=2,
            )

    def _nothing_left(self) -> NoPositions:
        files, decoder = self.planner.files, self._decoder
        causes = []
        if rules := filter_rules(decoder.settings.filter, files[0].format):
            listed = ", ".join(f"{name}={value}" for name, value in rules.items())
            causes.append(f"the filter ({listed}), which `filter: false` turns off")
        if decoder.holdout:
            causes.append(f"taking the {decoder.part} part of a holdout of {decoder.holdout:g}")
        if self.bad_records:
            causes.append(f"skipping {sum(self.bad_records.values())} bad records")
        after = f" after {', and '.join(causes)}" if causes else ""
        return NoPositions(f"{_name(files)}: expected positions, but none is left{after}.")


def _name(files: Sequence[DataFile]) -> str:
    if len(files) == 1:
        return f"{files[0].path}, bytes 0 to {files[0].size}"
    return f"{files[0].path} and {len(files) - 1} more"
