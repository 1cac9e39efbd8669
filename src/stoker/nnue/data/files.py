"""Identifying and measuring data files, so that each can be read in any order."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker import limits
from stoker.errors import DataError
from stoker.nnue.data.content import Content, open_content
from stoker.nnue.data.decode import Decoder, lenient_decoder
from stoker.nnue.data.detection import HEAD_BYTES, detect
from stoker.nnue.data.formats import RECORD_BYTES, Dialect, Format
from stoker.nnue.data.score_check import ViewCheck
from stoker.nnue.data.settings import ReadingSettings
from stoker.terminal import Progress

BLOCK_BYTES = 1 << 18  # large enough to hide the cost of a call, and small enough to stay in cache
SKIP_ADVICE = "Mend or replace the file, or set skip_bad (--skip-bad) to pass over the damage."

_CHUNK_HEADER_BYTES = 8


@dataclass(frozen=True, eq=False)
class DataFile:
    """Block i runs from about `edges[i]` to about `edges[i + 1]`, counted after decompression."""

    path: Path
    dialect: Dialect
    is_streamed: bool  # compressed or UTF-16, so that it has to be read in order
    checksum: int  # of the first bytes
    edges: NDArray[np.int64] = field(repr=False)

    @property
    def format(self) -> Format:
        return self.dialect.format

    @property
    def size(self) -> int:
        return int(self.edges[-1])

    @property
    def blocks(self) -> int:
        return len(self.edges) - 1


def open_files(paths: Sequence[Path], settings: ReadingSettings) -> list[DataFile]:
    """Identify and measure the result of `find_files`. That takes a pass over a compressed file.

    A file that is plainly cut short is refused now, rather than late in the first epoch.
    """
    decoder, views = lenient_decoder(settings), ViewCheck(settings)
    files = []
    sizes = [path.stat().st_size for path in paths]
    is_slow = len(paths) > 100 or sum(sizes) > 1 << 30
    with Progress("Opening data", sum(sizes), "files", show=is_slow) as progress:
        for path, size in zip(paths, sizes, strict=True):
            file, head = _open_file(path, decoder, settings.skip_bad)
            views.examine(path, file.dialect, head)
            files.append(file)
            progress.advance(size, units=1)
    views.warn()
    return files


def read_head(path: Path, content: Content) -> bytes:
    if head := content.read(0, HEAD_BYTES):
        return head
    raise DataError(f"{path}, byte 0: expected training data, found an empty file.")


def _open_file(path: Path, decoder: Decoder, skip_bad: bool) -> tuple[DataFile, bytes]:
    with closing(open_content(path)) as content:
        head = read_head(path, content)
        dialect, start = detect(path, head, decoder)
        if dialect.format.layout == "chunks":
            edges = _chunk_edges(path, content, skip_bad)
        else:
            size = content.size()
            edges = np.append(np.arange(start, size, BLOCK_BYTES, dtype=np.int64), size)
        file = DataFile(path, dialect, content.is_streamed, zlib.crc32(head), edges)
        if not skip_bad:
            _refuse_cut_file(file, content)
        return file, head[start:]


def _refuse_cut_file(file: DataFile, content: Content) -> None:
    if file.format.layout == "records" and (excess := file.size % RECORD_BYTES):
        offset, found = file.size - excess, f"a last record of {excess} bytes rather than 32"
    elif file.format.layout == "games" and (
        file.size % 4 or (not file.is_streamed and any(content.read(file.size - 4, 4)))
    ):
        offset, found = file.size, "that the file ends in the middle of a game"
    else:
        return
    raise DataError(
        f"{file.path}, byte {offset}: expected {file.format.title}, found {found}. "
        f"It seems cut short. {SKIP_ADVICE}"
    )


def _chunk_edges(path: Path, content: Content, skip_bad: bool) -> NDArray[np.int64]:
    """Hop from header to header. Small chunks share a block."""
    edges, offset = [0], 0
    while header := content.read(offset, _CHUNK_HEADER_BYTES):
        if offset - edges[-1] >= BLOCK_BYTES:
            edges.append(offset)
        length = int.from_bytes(header[4:], "little")
        if len(header) == _CHUNK_HEADER_BYTES and not header.startswith(b"BINP"):
            found = f"{header[:4]!r} where a chunk should start with BINP"
        elif length > limits.BINPACK_CHUNK_BYTES:
            found = f"a chunk of {length} bytes, over the limit of {limits.BINPACK_CHUNK_BYTES}"
        elif content.read(offset + _CHUNK_HEADER_BYTES + length - 1, 1):
            offset += _CHUNK_HEADER_BYTES + length
            continue
        elif skip_bad:  # one block takes all that is left, for the games before the cut
            return np.array([*edges, content.size()], np.int64)
        else:
            found = "a chunk that is cut short"
        if not skip_bad:
            raise DataError(
                f"{path}, byte {offset}: expected binpack, found {found}. {SKIP_ADVICE}"
            )
        offset = _next_chunk(content, offset + 1)
    return np.array([*edges, offset], np.int64)


def _next_chunk(content: Content, offset: int) -> int:
    """Or the end, or a block further on, whichever comes first."""
    data = content.read(offset, BLOCK_BYTES + 3)
    found = data.find(b"BINP")
    return offset + (found if found >= 0 else min(len(data), BLOCK_BYTES))
