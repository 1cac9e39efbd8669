"""One set of files as an endless series of laps, each of which gives every position once."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError, StokerWarning
from stoker.nnue.data.blocks import Block, BlockReader, describe_fault, fault_error
from stoker.nnue.data.decode import (
    Decoder,
    Records,
    Report,
    copy_samples,
    empty_samples,
    filter_rules,
)
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.formats import RECORD_BYTES
from stoker.nnue.data.permutation import derive_seed, draw_samples, permutation

# Pages that are never written cost nothing, and growing a window costs a copy.
_SPARE_ROOM = 2


class NoPositions(DataError):
    """The files are sound, but the filter or the holdout leaves nothing of them."""


class Cursor(NamedTuple):
    """All that resuming needs: it decodes this one window again, and no earlier one."""

    lap: int = 0
    window: int = 0
    offset: int = 0  # samples already drawn from the window


_MOST_STREAMS = 16  # streamed files that are open, and half read, at one time

Blocks = NDArray[np.int64]


class Planner:
    """Blocks are numbered through all the files, in order."""

    def __init__(self, files: Sequence[DataFile], window_positions: int, shuffle: bool) -> None:
        self.files, self.shuffles = files, shuffle
        self._first_blocks = np.cumsum([0] + [file.blocks for file in files])
        self._positions = np.concatenate(  # estimated, in each block
            [np.diff(file.edges) / file.format.position_bytes for file in files]
        )
        self.blocks = len(self._positions)
        self.windows = max(1, min(ceil(self._positions.sum() / window_positions), self.blocks))

    def locate(self, blocks: Blocks) -> list[tuple[DataFile, int]]:
        """Each block's file, and its index there."""
        owners = np.searchsorted(self._first_blocks, blocks, side="right") - 1
        indices = (blocks - self._first_blocks[owners]).tolist()
        return [(self.files[owner], index) for owner, index in zip(owners, indices, strict=True)]

    def positions_in(self, blocks: Blocks) -> int:
        return ceil(float(self._positions[blocks].sum()))

    def deal(self, seed: int) -> list[Blocks]:
        """Every block once, in windows of about equal size. Each is sorted, to read in order."""
        if self.windows == 1:
            return [np.arange(self.blocks)]
        order = self._shuffled(seed) if self.shuffles else np.arange(self.blocks)
        sizes = np.ceil(self._positions[order]).astype(np.int64)
        middles = np.cumsum(sizes) - sizes // 2
        cuts = np.searchsorted(middles, np.arange(1, self.windows) * (sizes.sum() // self.windows))
        return [np.sort(window) for window in np.split(order, cuts)]

    def _shuffled(self, seed: int) -> Blocks:
        """Spread each lane evenly over the pass. Only the stored blocks can come in any order."""
        streamed = np.repeat([file.is_streamed for file in self.files], np.diff(self._first_blocks))
        stored = np.flatnonzero(~streamed)
        lanes = [
            stored[permutation(len(stored), derive_seed(seed, "blocks"))],
            *self._stream_lanes(seed),
        ]
        times = np.concatenate([(np.arange(len(lane)) + 0.5) / max(len(lane), 1) for lane in lanes])
        return np.concatenate(lanes)[np.argsort(times, kind="stable")]

    def _stream_lanes(self, seed: int) -> list[Blocks]:
        """The streamed files in a random order, queued in a few lanes of about equal length."""
        streams = [number for number, file in enumerate(self.files) if file.is_streamed]
        lanes: list[list[int]] = [[] for _ in range(_MOST_STREAMS)]
        for place in permutation(len(streams), derive_seed(seed, "streams")):
            first, stop = self._first_blocks[streams[place] : streams[place] + 2]
            min(lanes, key=len).extend(range(first, stop))
        return [np.array(lane, np.int64) for lane in lanes]


T = TypeVar("T")

Task = tuple[DataFile, int, int]  # a file, the index of a block in it, and a seed for random skips


class Workers:
    """A loader's own threads, so that closing it ends them. None starts before it is needed."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.stopping = threading.Event()
        self._lead = ThreadPoolExecutor(1, "stoker-loader")
        self.helpers = ThreadPoolExecutor(max(threads - 1, 1), "stoker-decoder")

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Jobs run one at a time, in order. Each may share its work with the `helpers`."""
        return self._lead.submit(work)

    def close(self) -> None:
        self.stopping.set()
        # The garbage collector may close a loader on any thread, and none can wait for itself.
        wait = not threading.current_thread().name.startswith(("stoker-loader", "stoker-decoder"))
        self._lead.shutdown(wait)
        self.helpers.shutdown(wait)


@dataclass
class Window:
    """Samples in the order of their blocks, which doesn't depend on the threads."""

    memory: Records
    size: int = 0
    bad_records: dict[tuple[DataFile, int], int] = field(default_factory=dict)  # by block offset
    faults: list[str] = field(default_factory=list)  # the first of each file that had none before

    @property
    def samples(self) -> Records:
        return self.memory[: self.size]

    def room_for(self, count: int) -> Records:
        if self.size + count > len(self.memory):
            larger = empty_samples(2 * (self.size + count))
            copy_samples(self.samples, larger)
            self.memory = larger
        return self.memory[self.size :]


class WindowDecoder:
    """Only the lead thread of `workers` may use this, since it holds open files."""

    def __init__(self, decoder: Decoder, workers: Workers) -> None:
        self._decoder, self._workers = decoder, workers
        self._reader = BlockReader()
        self._faulty: set[DataFile] = set()

    def close(self) -> None:
        self._reader.close()

    def fill(self, window: Window, tasks: Sequence[Task]) -> Window:
        for group in self._groups(tasks):
            (first, first_seed), *others = group
            decoded = [
                self._workers.helpers.submit(
                    self._decoder.decode, block.file.dialect, block.data, seed
                )
                for block, seed in others
            ]
            self._note(window, first, self._decode_in_place(window, first, first_seed))
            for (block, _), future in zip(others, decoded, strict=True):
                samples, report = future.result()
                copy_samples(samples, window.room_for(len(samples)))
                self._note(window, block, report)
        return window

    def count(self, tasks: Sequence[Task]) -> int:
        """How many samples `fill` would give."""

        def kept(block: Block, seed: int) -> int:
            report = self._decoder.count(block.file.dialect, block.data, seed)
            self._check(block, report)
            return report.kept

        total = 0
        for first, *others in self._groups(tasks):
            counts = [self._workers.helpers.submit(kept, *other) for other in others]
            total += kept(*first) + sum(count.result() for count in counts)
        return total

    def _groups(self, tasks: Sequence[Task]) -> Iterator[list[tuple[Block, int]]]:
        """A block for each thread. Fixed-size records decode faster than they could be shared."""
        group = []
        for file, index, seed in tasks:
            if self._workers.stopping.is_set():
                raise CancelledError
            group.append((self._reader.read(file, index), seed))
            if len(group) == self._workers.threads or file.format.layout == "records":
                yield group
                group = []
        self._reader.close_stored()  # with weights, there may be thousands of these readers
        if group:
            yield group

    def _decode_in_place(self, window: Window, block: Block, seed: int) -> Report:
        room = window.room_for(0)
        report = self._decoder.decode_into(room, block.file.dialect, block.data, seed)
        if report.kept > len(room):
            room = window.room_for(report.kept)
            self._decoder.decode_into(room, block.file.dialect, block.data, seed)
        return report

    def _check(self, block: Block, report: Report) -> None:
        if report.fault and not self._decoder.settings.skip_bad:
            raise fault_error(block, report)

    def _note(self, window: Window, block: Block, report: Report) -> None:
        self._check(block, report)
        window.size += report.kept
        if report.fault:
            window.bad_records[block.file, block.offset] = report.bad_records
            if block.file not in self._faulty:
                self._faulty.add(block.file)
                window.faults.append(describe_fault(block, report))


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
