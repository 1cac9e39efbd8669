"""Shuffle a set of files in bounded memory, in passes that each give every position once.

A pass assigns the files' blocks at random to shuffle buffers. Samples are drawn from one buffer in
random order, while background threads decode the next.

The labels given to `order_seed` here and in `mixing` are part of the data order: never edit them.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.messages import warn
from stoker.nnue.data.blocks import Block, BlockReader, check_report, describe_fault
from stoker.nnue.data.decode import (
    Decoder,
    DecodeReport,
    Records,
    copy_samples,
    empty_samples,
    filter_rules,
)
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.formats import RECORD_BYTES
from stoker.nnue.data.permutation import draw_samples, order_seed, permutation

_MAX_OPEN_STREAMS = 16  # streamed files that are open, and partly read, at one time
_MIXED_STREAMS = 8  # a batch with parts of this many streamed files counts as mixed
_SMALL_FILE_BYTES = 1 << 19
_OVERALLOCATION = 2  # pages that are never written cost nothing, and growing a buffer costs a copy

BlockNumbers = NDArray[np.int64]  # counted through all the files, in order
Task = tuple[DataFile, int, int]  # a file, the index of a block in it, and a seed for random skips


class NoPositions(DataError):
    """The files are valid, but the filter or the holdout leaves no position."""


def no_positions(files: Sequence[DataFile], decoder: Decoder, bad_records: int) -> NoPositions:
    (first, *others), causes = files, []
    if rules := filter_rules(decoder.settings.filter, first.format):
        listed = ", ".join(f"{name}={value}" for name, value in rules.items())
        causes.append(f"the filter ({listed}), which `filter: false` turns off")
    if decoder.holdout:
        causes.append(f"taking the {decoder.part} part of a holdout of {decoder.holdout:g}")
    if bad_records:
        causes.append(f"skipping {bad_records} bad records")
    extent = f" and {len(others)} more" if others else f", bytes 0 to {first.size}"
    after = f" after {', and '.join(causes)}" if causes else ""
    return NoPositions(f"{first.path}{extent}: expected positions, but none is left{after}.")


class ShuffleState(NamedTuple):
    """Progress through the files. Resuming decodes this buffer again, and no earlier one."""

    pass_number: int = 0
    buffer: int = 0
    offset: int = 0  # samples already drawn from the buffer


@dataclass
class ShuffleBuffer:
    """Decoded samples in the order of their blocks, which doesn't depend on the threads."""

    memory: Records
    size: int = 0
    bad_records: dict[tuple[DataFile, int], int] = field(default_factory=dict)  # by block offset
    faults: list[str] = field(default_factory=list)  # each file's first fault, until it is reported

    @property
    def samples(self) -> Records:
        return self.memory[: self.size]

    def reserve(self, count: int) -> Records:
        """The unused memory, grown if it can't hold `count` samples."""
        if self.size + count > len(self.memory):
            larger = empty_samples(2 * (self.size + count))
            copy_samples(self.samples, larger)
            self.memory = larger
        return self.memory[self.size :]


class DecodeThreads:
    """A loader's own threads, so that closing it ends them. They start on first use."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.stopping = threading.Event()
        # The lead thread runs jobs one at a time, in order. A job may share work with the helpers.
        self.lead = ThreadPoolExecutor(1, "stoker-loader")
        self.helpers = ThreadPoolExecutor(max(count - 1, 1), "stoker-decoder")

    def close(self) -> None:
        self.stopping.set()
        # The garbage collector may close a loader on any thread, and a thread can't join itself.
        wait = not threading.current_thread().name.startswith(("stoker-loader", "stoker-decoder"))
        self.lead.shutdown(wait)
        self.helpers.shutdown(wait)


class BufferPlan:
    """Decides which blocks fill which shuffle buffer."""

    def __init__(self, files: Sequence[DataFile], buffer_positions: int, shuffle: bool) -> None:
        self.files, self.shuffle = files, shuffle
        self._first_blocks = np.cumsum([0] + [file.blocks for file in files])
        self._positions = np.concatenate(  # estimated, for each block
            [np.diff(file.edges) / file.format.position_bytes for file in files]
        )
        self.blocks = len(self._positions)
        self.buffers = max(1, min(ceil(self._positions.sum() / buffer_positions), self.blocks))

    def locate(self, blocks: BlockNumbers) -> list[tuple[DataFile, int]]:
        """Each block's file, and its index in that file."""
        owners = np.searchsorted(self._first_blocks, blocks, side="right") - 1
        indices = (blocks - self._first_blocks[owners]).tolist()
        return [(self.files[owner], index) for owner, index in zip(owners, indices, strict=True)]

    def estimate_positions(self, blocks: BlockNumbers) -> int:
        return ceil(float(self._positions[blocks].sum()))

    def poorly_mixed(self) -> list[Path]:
        """The streamed files that fill more than a buffer, and a large share of each batch."""
        if not self.shuffle or self.buffers == 1:
            return []
        total = self._positions.sum()
        least = max(total / self.buffers, total / _MIXED_STREAMS)
        positions = np.add.reduceat(self._positions, self._first_blocks[:-1])
        return [
            file.path
            for file, count in zip(self.files, positions, strict=True)
            if file.is_streamed and count > least and file.size > _SMALL_FILE_BYTES
        ]

    def assign(self, seed: int) -> list[BlockNumbers]:
        """Divide all blocks among buffers of about equal size, each sorted for reading in order."""
        if self.buffers == 1:
            return [np.arange(self.blocks)]
        order = self._shuffled_blocks(seed) if self.shuffle else np.arange(self.blocks)
        sizes = np.ceil(self._positions[order]).astype(np.int64)
        middles = np.cumsum(sizes) - sizes // 2
        cuts = np.searchsorted(middles, np.arange(1, self.buffers) * (sizes.sum() // self.buffers))
        return [np.sort(blocks) for blocks in np.split(order, cuts)]

    def _shuffled_blocks(self, seed: int) -> BlockNumbers:
        """Interleave queues of blocks evenly. Only seekable files' blocks can come in any order."""
        streamed = np.repeat([file.is_streamed for file in self.files], np.diff(self._first_blocks))
        seekable = np.flatnonzero(~streamed)
        queues = [
            seekable[permutation(len(seekable), order_seed(seed, "blocks"))],
            *self._stream_queues(seed),
        ]
        times = [(np.arange(len(queue)) + 0.5) / max(len(queue), 1) for queue in queues]
        return np.concatenate(queues)[np.argsort(np.concatenate(times), kind="stable")]

    def _stream_queues(self, seed: int) -> list[BlockNumbers]:
        """The streamed files in a random order, in a few queues of about equal length."""
        streams = [number for number, file in enumerate(self.files) if file.is_streamed]
        queues: list[list[int]] = [[] for _ in range(_MAX_OPEN_STREAMS)]
        for index in permutation(len(streams), order_seed(seed, "streams")):
            first, stop = self._first_blocks[streams[index] : streams[index] + 2]
            min(queues, key=len).extend(range(first, stop))
        return [np.array(queue, np.int64) for queue in queues]


class ShuffledFiles:
    """Draws samples from a set of files. Holds two buffers: the current one and the next."""

    def __init__(
        self, plan: BufferPlan, decoder: Decoder, threads: DecodeThreads, seed: int
    ) -> None:
        self.plan, self._decoder, self._threads, self._seed = plan, decoder, threads, seed
        self.bad_records: dict[tuple[DataFile, int], int] = {}  # by file and block offset
        self._filler = _BufferFiller(decoder, threads)
        self._buffers: dict[ShuffleState, Future[ShuffleBuffer]] = {}
        self._assigned_pass = -1
        self._assignment: list[BlockNumbers] = []  # the blocks of each buffer of that pass
        # Data that fits one buffer is decoded once. Only the order of drawing differs by pass.
        self._decodes_once = plan.buffers == 1 and not decoder.settings.filter.is_random

    def close(self) -> None:
        """Call this after closing the threads."""
        self._filler.close()
        self._buffers.clear()

    def is_end_of_pass(self, state: ShuffleState) -> bool:
        return state.buffer == self.plan.buffers

    def draw(
        self, state: ShuffleState, samples: Records, needed: slice = slice(0, None)
    ) -> tuple[ShuffleState, int]:
        """Fill `samples`, stopping at the end of the pass. Returns the new state and the count.

        If that count is `len(samples)`, only `samples[needed]` is sure to be filled.
        """
        count, starts_pass = 0, state.buffer == state.offset == 0
        while not self.is_end_of_pass(state):
            buffer = self._buffer_at(state)
            drawn = samples[count:][: max(buffer.size - state.offset, 0)]
            part = needed if len(drawn) == len(samples) else slice(0, None)
            first, filled = state.offset + part.start, drawn[part]
            if self.plan.shuffle:
                seed = order_seed(self._seed, "window", state.pass_number, state.buffer)
                draw_samples(buffer.samples, seed, first, filled)
            else:
                copy_samples(buffer.samples[first:][: len(filled)], filled)
            count += len(drawn)
            if state.offset + len(drawn) < buffer.size:
                return state._replace(offset=state.offset + len(drawn)), count
            state = ShuffleState(state.pass_number, state.buffer + 1)
        if starts_pass and not count:
            raise self._no_positions()
        return state, count

    def count(self, known: Mapping[Path, int], advance: Callable[[int], None]) -> int:
        """The number of positions in the first pass, which for some files is `known`.

        `advance` receives progress, in blocks.
        """
        files = self.plan.files
        if not any(self._needs_decoding_to_count(file) for file in files):
            advance(self.plan.blocks)
            return sum(file.size // RECORD_BYTES for file in files)
        if self.plan.buffers == 1:
            total = self._buffer_at(ShuffleState()).size  # training is about to need this buffer
            advance(self.plan.blocks)
        else:
            total = self._count_by_decoding(known, advance)
        if not total:
            raise self._no_positions()
        return total

    def _count_by_decoding(self, known: Mapping[Path, int], advance: Callable[[int], None]) -> int:
        counter = _BufferFiller(self._decoder, self._threads)
        total = sum(known.get(file.path, 0) for file in self.plan.files)
        try:
            for blocks in np.array_split(np.arange(self.plan.blocks), self.plan.buffers):
                tasks = [task for task in self._tasks(blocks, 0) if task[0].path not in known]
                total += self._threads.lead.submit(counter.count, tasks).result()
                advance(len(blocks))
        finally:
            self._threads.lead.submit(counter.close)
        return total

    def _needs_decoding_to_count(self, file: DataFile) -> bool:
        settings = self._decoder.settings
        rules = filter_rules(settings.filter, file.format)
        return bool(
            file.format.layout != "records" or rules or self._decoder.holdout or settings.skip_bad
        )

    def _buffer_at(self, state: ShuffleState) -> ShuffleBuffer:
        """Wait for the current buffer, and start filling the next in an older one's memory."""
        current = self._key(state.pass_number, state.buffer)
        passes, next_buffer = divmod(state.buffer + 1, self.plan.buffers)
        following = self._key(state.pass_number + passes, next_buffer)
        stale = [
            self._buffers.pop(key) for key in list(self._buffers) if key not in (current, following)
        ]
        spare = [job.result().memory for job in stale if job.done() and not job.exception()]
        for key in (current, following):
            if key not in self._buffers:
                self._buffers[key] = self._start_filling(key, spare.pop() if spare else None)
        buffer = self._buffers[current].result()
        self._report_faults(buffer)
        return buffer

    def _key(self, pass_number: int, buffer: int) -> ShuffleState:
        return ShuffleState() if self._decodes_once else ShuffleState(pass_number, buffer)

    def _start_filling(self, key: ShuffleState, memory: Records | None) -> Future[ShuffleBuffer]:
        if self._assigned_pass != key.pass_number:
            self._assignment = self.plan.assign(order_seed(self._seed, "lap", key.pass_number))
            self._assigned_pass = key.pass_number
        blocks = self._assignment[key.buffer]
        if memory is None:
            memory = empty_samples(_OVERALLOCATION * self.plan.estimate_positions(blocks))
        tasks = self._tasks(blocks, key.pass_number)
        return self._threads.lead.submit(self._filler.fill, ShuffleBuffer(memory), tasks)

    def _tasks(self, blocks: BlockNumbers, pass_number: int) -> list[Task]:
        located = zip(blocks.tolist(), self.plan.locate(blocks), strict=True)
        return [
            (file, index, order_seed(self._seed, "skip", pass_number, block))
            for block, (file, index) in located
        ]

    def _report_faults(self, buffer: ShuffleBuffer) -> None:
        self.bad_records |= buffer.bad_records
        buffer.bad_records.clear()
        while buffer.faults:
            fault = buffer.faults.pop(0)
            warn(f"{fault} It is skipped, and so is any later damage in this file.")

    def _no_positions(self) -> NoPositions:
        return no_positions(self.plan.files, self._decoder, sum(self.bad_records.values()))


class _BufferFiller:
    """Reads and decodes a buffer's blocks. It holds open files, so only the lead thread uses it."""

    def __init__(self, decoder: Decoder, threads: DecodeThreads) -> None:
        self._decoder, self._threads = decoder, threads
        self._reader = BlockReader()
        self._damaged: set[DataFile] = set()

    def close(self) -> None:
        self._reader.close()

    def fill(self, buffer: ShuffleBuffer, tasks: Sequence[Task]) -> ShuffleBuffer:
        submit = self._threads.helpers.submit
        for (first, first_seed), *others in self._read_groups(tasks):
            decoded = [
                submit(self._decoder.decode, block.file.dialect, block.data, seed)
                for block, seed in others
            ]
            self._commit(buffer, first, self._decode_in_place(buffer, first, first_seed))
            for (block, _), future in zip(others, decoded, strict=True):
                samples, report = future.result()
                copy_samples(samples, buffer.reserve(len(samples)))
                self._commit(buffer, block, report)
        return buffer

    def count(self, tasks: Sequence[Task]) -> int:
        """How many samples `fill` would give."""

        def kept(block: Block, seed: int) -> int:
            report = self._decoder.count(block.file.dialect, block.data, seed)
            check_report(block, report, self._decoder.settings)
            return report.kept

        total = 0
        for first, *others in self._read_groups(tasks):
            counts = [self._threads.helpers.submit(kept, *other) for other in others]
            total += kept(*first) + sum(count.result() for count in counts)
        return total

    def _read_groups(self, tasks: Sequence[Task]) -> Iterator[list[tuple[Block, int]]]:
        """Yield a block for each thread at a time, with its seed.

        A block of fixed-size records ends its group, because it decodes too fast to be shared.
        """
        group = []
        for file, index, seed in tasks:
            if self._threads.stopping.is_set():
                raise CancelledError
            group.append((self._reader.read(file, index), seed))
            if len(group) == self._threads.count or file.format.layout == "records":
                yield group
                group = []
        self._reader.close_seekable()  # with weights, there may be thousands of these readers
        if group:
            yield group

    def _decode_in_place(self, buffer: ShuffleBuffer, block: Block, seed: int) -> DecodeReport:
        room = buffer.reserve(0)
        report = self._decoder.decode_into(room, block.file.dialect, block.data, seed)
        if report.kept > len(room):
            room = buffer.reserve(report.kept)
            self._decoder.decode_into(room, block.file.dialect, block.data, seed)
        return report

    def _commit(self, buffer: ShuffleBuffer, block: Block, report: DecodeReport) -> None:
        """Count the samples that were just written as part of the buffer, and record any damage."""
        check_report(block, report, self._decoder.settings)
        buffer.size += report.kept
        if report.fault:
            buffer.bad_records[block.file, block.offset] = report.bad_records
            if block.file not in self._damaged:
                self._damaged.add(block.file)
                buffer.faults.append(describe_fault(block, report))
