"""The bytes of a data file at any offset, after decompression, and with text as UTF-8."""

import codecs
import io
import os
from collections.abc import Generator
from pathlib import Path
from typing import Protocol

from stoker.errors import DataError
from stoker.reading import open_bytes

_PIECE_BYTES = 1 << 18


class Content(Protocol):
    is_streamed: bool  # if so, going forward takes reading, and going back starts again

    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only at the end."""

    def size(self) -> int: ...

    def close(self) -> None: ...


def open_content(path: Path) -> Content:
    with open_bytes(path) as file:
        is_stored = isinstance(file, io.BufferedReader) and not _is_utf16(file)
    return StoredContent(path) if is_stored else StreamedContent(path)


class StoredContent:
    is_streamed = False

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise self._unreadable(error) from error

    def read(self, offset: int, size: int) -> bytes:
        try:
            self._file.seek(offset)
            return self._file.read(size)
        except OSError as error:
            raise self._unreadable(error) from error

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()

    def _unreadable(self, error: OSError) -> DataError:
        return DataError(f"Could not read {self._path}: {error.strerror or error}.")


class StreamedContent:
    is_streamed = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pieces = _pieces(path)
        self._held = bytearray()
        self._held_from = 0  # the offset of what is held

    def read(self, offset: int, size: int) -> bytes:
        if offset < self._held_from:
            self.close()
            self._pieces, self._held, self._held_from = _pieces(self._path), bytearray(), 0
        self._drop_before(offset)
        while self._held_from + len(self._held) < offset + size and (
            piece := next(self._pieces, b"")
        ):
            self._held += piece
            self._drop_before(offset)
        return bytes(memoryview(self._held)[:size])

    def size(self) -> int:
        self.read(1 << 63, 1)
        return self._held_from

    def close(self) -> None:
        self._pieces.close()

    def _drop_before(self, offset: int) -> None:
        passed = min(offset - self._held_from, len(self._held))
        del self._held[:passed]
        self._held_from += passed


def _pieces(path: Path) -> Generator[bytes, None, None]:
    with open_bytes(path) as file:
        is_utf16 = _is_utf16(file)
        pieces = iter(lambda: file.read(_PIECE_BYTES), b"")
        if is_utf16:
            yield from (text.encode() for text in codecs.iterdecode(pieces, "utf-16", "replace"))
        else:
            yield from pieces


def _is_utf16(file: io.BufferedReader) -> bool:
    """Binary records can start with a byte-order mark too, but don't go on as ASCII."""
    start = file.peek(32)[:32]
    marked = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return marked and (start.count(0) >= 14 and "\0" not in start.decode("utf-16", "replace"))
