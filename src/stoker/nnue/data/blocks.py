"""Reading a file's blocks: runs of whole records, games, chunks or lines."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from stoker import limits
from stoker.errors import DataError
from stoker.nnue.data.decode import POSITION, Decoder, Records, Report, find_boundary
from stoker.nnue.data.files import (
    BLOCK_BYTES,
    SKIP_ADVICE,
    Content,
    DataFile,
    StoredContent,
    StreamedContent,
)
from stoker.nnue.data.permutation import derive_seed
from stoker.nnue.data.settings import ReadingSettings

_USUAL_REACH = 1 << 14  # how far past its edge a block's real start is looked for at first
_QUOTED_BYTES = 120


@dataclass(frozen=True)
class Block:
    file: DataFile
    offset: int
    data: memoryview


class BlockReader:
    """Keeps open the file that it read last, and each streamed file until its last block."""

    def __init__(self) -> None:
        self._open: dict[DataFile, Content] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def close_stored(self) -> None:
        """Only a streamed file has a place to lose."""
        for stored in [file for file in self._open if not file.is_streamed]:
            self._open.pop(stored).close()

    def read(self, file: DataFile, index: int) -> Block:
        if file not in self._open:
            self.close_stored()
            self._open[file] = _open(file)
        block = _read_block(file, self._open[file], index)
        if index == file.blocks - 1:
            self._open.pop(file).close()
        return block


def _open(file: DataFile) -> Content:
    return StreamedContent(file.path) if file.is_streamed else StoredContent(file.path)


def _read_block(file: DataFile, content: Content, index: int) -> Block:
    first, last = file.edges[index : index + 2].tolist()
    if file.format.layout in ("records", "chunks"):
        return Block(file, first, _read(file, content, first, last))

    # Both neighbours of an edge look at the same bytes after it, so they agree on the boundary.
    data = _read(file, content, first, last + _USUAL_REACH)

    def boundary(edge: int) -> int:
        nonlocal data
        if edge in (file.edges[0], file.size):
            return edge
        for reach in (_USUAL_REACH, limits.LINE_BYTES):
            if first + len(data) < min(edge + reach, file.size):
                data = _read(file, content, first, edge + reach)
            if found := find_boundary(file.format, data[edge - first : edge - first + reach]):
                return edge + found
        if edge + reach >= file.size:
            return file.size
        return edge  # in damage so long that both sides will report it

    start, stop = boundary(first), boundary(last)
    if first + len(data) < stop:
        data = _read(file, content, first, stop)
    return Block(file, start, data[start - first : stop - first])


def _read(file: DataFile, content: Content, start: int, stop: int) -> memoryview:
    size = min(stop, file.size) - start
    data = content.read(start, size)
    if len(data) < size:
        raise DataError(
            f"{file.path}, byte {start + len(data)}: the file had {file.size} bytes when it was "
            "opened, and has since been cut. Leave data alone while it is being read."
        )
    return memoryview(data)


def describe_fault(block: Block, report: Report) -> str:
    """Where the block's first bad record is, what was expected, and what was found."""
    file, offset = block.file, block.offset + report.fault_offset
    place = f"byte {offset}" + (" after decoding" if file.is_streamed else "")
    found = report.fault
    if file.format.layout == "lines":
        place = f"line {_line_number(file, offset)} ({place})"
        line = bytes(block.data[report.fault_offset :][:_QUOTED_BYTES]).splitlines()[0]
        found = f"{found}: {line.decode(errors='replace')!r}"
    return f"{file.path}, {place}: expected {file.format.title}, found {found}."


def fault_error(block: Block, report: Report) -> DataError:
    return DataError(f"{describe_fault(block, report)} {SKIP_ADVICE}")


def _line_number(file: DataFile, offset: int) -> int:
    feeds = returns = 0
    with closing(_open(file)) as content:
        for start in range(0, offset, BLOCK_BYTES):
            text = content.read(start, min(BLOCK_BYTES, offset - start))
            feeds += text.count(b"\n")
            returns += 0 if feeds else text.count(b"\r")
    return 1 + (feeds or returns)


@dataclass(frozen=True)
class PositionBlock:
    positions: Records  # of dtype POSITION: those that the filter keeps
    size: int  # bytes read, of the file's `size`
    seen: int  # sound positions, before the filter
    bad_records: int
    first_fault: str | None  # the place and cause, in the first block that has a bad record


def read_positions(file: DataFile, settings: ReadingSettings) -> Iterator[PositionBlock]:
    """Decode a file from `open_files`, a few megabytes at a time."""
    decoder = Decoder(settings, POSITION)
    any_bad = False
    with BlockReader() as reader:
        for index in range(file.blocks):
            block = reader.read(file, index)
            seed = derive_seed(file.checksum, index)
            positions, report = decoder.decode(file.dialect, block.data, seed)
            if report.fault and not settings.skip_bad:
                raise fault_error(block, report)
            fault = describe_fault(block, report) if report.fault and not any_bad else None
            any_bad |= bool(fault)
            yield PositionBlock(positions, len(block.data), report.seen, report.bad_records, fault)
