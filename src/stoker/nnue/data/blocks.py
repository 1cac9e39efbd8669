"""Read a file's blocks: runs of whole records, games, chunks or lines."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from stoker import limits
from stoker.errors import DataError
from stoker.nnue.data.decode import Bytes, Decoder, DecodeReport, Records, find_boundary
from stoker.nnue.data.files import (
    BLOCK_BYTES,
    SKIP_ADVICE,
    Content,
    DataFile,
    SeekableContent,
    StreamedContent,
)
from stoker.nnue.data.permutation import order_seed
from stoker.nnue.data.settings import ReadingSettings
from stoker.reading import quote_bytes

_LOOKAHEAD_BYTES = 1 << 14  # how far past a block's edge the first search for a boundary goes
_QUOTED_BYTES = 120


@dataclass(frozen=True)
class Block:
    file: DataFile
    offset: int
    data: memoryview


class BlockReader:
    """Keeps the last file that it read open, and each streamed file until its last block."""

    def __init__(self) -> None:
        self._open: dict[DataFile, Content] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def close_seekable(self) -> None:
        """Close the files that are cheap to reopen. A streamed file would have to start again."""
        for seekable in [file for file in self._open if not file.is_streamed]:
            self._open.pop(seekable).close()

    def read(self, file: DataFile, index: int) -> Block:
        if file not in self._open:
            self.close_seekable()
            self._open[file] = _open(file)
        block = _read_block(file, self._open[file], index)
        file.refuse_if_changed()
        if index == file.blocks - 1:
            self._open.pop(file).close()
        return block


def _open(file: DataFile) -> Content:
    return StreamedContent(file.path) if file.is_streamed else SeekableContent(file.path)


def _read_block(file: DataFile, content: Content, index: int) -> Block:
    first, last = file.edges[index : index + 2].tolist()
    if file.format.layout in ("records", "chunks"):
        return Block(file, first, _read(file, content, first, last))

    # The blocks on both sides of an edge search the same bytes, so they agree on the boundary.
    data = _read(file, content, first, last + _LOOKAHEAD_BYTES)

    def boundary(edge: int) -> int:
        nonlocal data
        if edge in (file.edges[0], file.size):
            return edge
        for lookahead in (_LOOKAHEAD_BYTES, limits.LINE_BYTES):
            if first + len(data) < min(edge + lookahead, file.size):
                data = _read(file, content, first, edge + lookahead)
            if found := find_boundary(file.format, data[edge - first : edge - first + lookahead]):
                return edge + found
        if edge + lookahead >= file.size:
            return file.size
        return edge  # the damage is so long that both blocks will report it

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
            "opened, and has since been cut. Don't change data while it is being read."
        )
    return memoryview(data)


def describe_fault(block: Block, report: DecodeReport) -> str:
    """Where the block's first bad record is, what was expected, and what was found."""
    file, offset = block.file, block.offset + report.fault_offset
    location = f"byte {offset}" + (" after decoding" if file.is_streamed else "")
    found = report.fault
    if file.format.layout == "lines":
        location = f"line {_line_number(file, offset)} ({location})"
        line = bytes(block.data[report.fault_offset :][:_QUOTED_BYTES]).splitlines()[0]
        found = f"{found}: {quote_bytes(line)}"
    return f"{file.path}, {location}: expected {file.format.title}, found {found}."


def check_report(block: Block, report: DecodeReport, settings: ReadingSettings) -> None:
    if report.fault and not settings.skip_bad:
        raise DataError(f"{describe_fault(block, report)} {SKIP_ADVICE}")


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
    positions: Records  # a ChessPosition for each position that the filter keeps
    data: Bytes  # the bytes that they were decoded from
    seen: int  # valid positions, before the filter
    bad_records: int
    first_fault: str | None  # location and cause; set only in the first block with a bad record
    games: int = 0  # counted only in PGN
    other_variants: int = 0  # PGN games that were skipped


def read_positions(file: DataFile, settings: ReadingSettings) -> Iterator[PositionBlock]:
    """Decode a file in order, block by block, for the tools that describe or convert data."""
    decoder = Decoder(settings, "ChessPosition")
    any_bad = False
    with BlockReader() as reader:
        for index in range(file.blocks):
            block = reader.read(file, index)
            seed = order_seed(file.checksum, index)
            positions, report = decoder.decode(file.dialect, block.data, seed)
            check_report(block, report, settings)
            fault = describe_fault(block, report) if report.fault and not any_bad else None
            any_bad |= bool(fault)
            yield PositionBlock(positions, block.data, report.seen, report.bad_records, fault)
