"""Decoding a window's blocks, on threads that work ahead of training."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from stoker.nnue.data.blocks import Block, BlockReader, describe_fault, fault_error
from stoker.nnue.data.decode import Decoder, Records, Report, copy_samples, empty_samples
from stoker.nnue.data.files import DataFile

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
