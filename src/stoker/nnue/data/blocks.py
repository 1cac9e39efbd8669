"""Read a file's blocks: runs of whole records, games, chunks or lines."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Self

from stoker import limits
from stoker.errors import DataError
from stoker.nnue.data.content import Content, SeekableContent, StreamedContent
from stoker.nnue.data.decode import Bytes, Decoder, DecodeReport, Records, find_boundary
from stoker.nnue.data.files import BLOCK_BYTES, SKIP_ADVICE, DataFile
from stoker.nnue.data.formats import PGN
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
        first, last = file.edges[index : index + 2].tolist()
        block = cut_block(file, partial(_read, file, self._open[file]), first, last)
        file.refuse_if_changed()
        if index == file.blocks - 1:
            self._open.pop(file).close()
        return block


def _open(file: DataFile) -> Content:
    return StreamedContent(file.path) if file.is_streamed else SeekableContent(file.path)


def cut_block(file: DataFile, read: Callable[[int, int], bytes], first: int, last: int) -> Block:
    """The block between two edges. `read(offset, size)` gives fewer bytes only at the file's end.

    Of the file's edges this needs only the first, so a file can be cut while it is measured.
    """
    if file.format.layout in ("records", "chunks"):
        return Block(file, first, memoryview(read(first, last - first)))

    # The blocks on both sides of an edge search the same bytes, so they agree on the boundary.
    data, asked = memoryview(b""), first
    longest = limits.PGN_GAME_BYTES if file.format == PGN else limits.LINE_BYTES

    def read_past(stop: int) -> None:
        nonlocal data, asked
        if asked <= stop:
            data, asked = memoryview(read(first, stop + 1 - first)), stop + 1

    def boundary(edge: int) -> int:
        if edge == file.edges[0]:
            return edge
        for lookahead in (_LOOKAHEAD_BYTES, longest):
            read_past(edge + lookahead)
            if found := find_boundary(file.format, data[edge - first : edge - first + lookahead]):
                return edge + found
            if first + len(data) <= edge + lookahead:
                return first + len(data)
        if file.format == PGN:
            raise DataError(
                f"{_locate(file, edge)}: expected PGN, found a game longer than the limit of "
                f"{longest:,} bytes. Remove it."
            )
        return edge  # the damage is so long that both blocks will report it

    read_past(last + _LOOKAHEAD_BYTES)
    start, stop = boundary(first), boundary(last)
    return Block(file, start, data[start - first : stop - first])


def _read(file: DataFile, content: Content, start: int, size: int) -> bytes:
    size = min(size, file.size - start)
    data = content.read(start, size)
    if len(data) < size:
        raise DataError(
            f"{file.path}, byte {start + len(data)}: the file had {file.size} bytes when it was "
            "opened, and has since been cut. Don't change data while it is being read."
        )
    return data


def describe_fault(block: Block, report: DecodeReport) -> str:
    """Where the block's first bad record is, what was expected, and what was found."""
    file, found = block.file, report.fault
    if file.format.is_text:
        lines = bytes(block.data[report.fault_offset :][:_QUOTED_BYTES]).splitlines()
        found = f"{found}: {quote_bytes(b''.join(lines[:1]))}"
    location = _locate(file, block.offset + report.fault_offset)
    return f"{location}: expected {file.format.title}, found {found}."


def check_report(block: Block, report: DecodeReport, settings: ReadingSettings) -> None:
    if report.fault and not settings.skip_bad:
        raise DataError(f"{describe_fault(block, report)} {SKIP_ADVICE}")


def _locate(file: DataFile, offset: int) -> str:
    """The path, with the member's name for an archive, and the line or byte that is at `offset`."""
    path, start, heading = file.path, 0, b""
    with closing(_open(file)) as content:
        if isinstance(content, StreamedContent) and content.read(0, 1) and content.members:
            content.read(offset, 1)
            name, start, heading = [each for each in content.members if each.start <= offset][-1]
            path /= name.lstrip("/")
        byte = f"byte {offset - start + len(heading)}" + " after decoding" * file.is_streamed
        if not file.format.is_text:
            return f"{path}, {byte}"
        feeds, returns = heading.count(b"\n"), heading.count(b"\r")
        for at in range(start, offset, BLOCK_BYTES):
            text = content.read(at, min(BLOCK_BYTES, offset - at))
            feeds += text.count(b"\n")
            returns += 0 if feeds else text.count(b"\r")
    line = f"{path}, line {1 + (feeds or returns)}"
    return line if file.format == PGN else f"{line} ({byte})"


@dataclass(frozen=True)
class PositionBlock:
    positions: Records  # a ChessPosition for each position that the filter keeps
    data: Bytes  # the bytes that they were decoded from
    seen: int  # valid positions, before the filter
    bad_records: int
    first_fault: str | None  # location and cause; set only in the first block with a bad record
    games: int  # counted only in PGN
    other_variants: int  # PGN games that were skipped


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
            counts = report.seen, report.bad_records, fault, report.games, report.other_variants
            yield PositionBlock(positions, block.data, *counts)
