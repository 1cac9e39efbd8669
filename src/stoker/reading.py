"""Read input files: plain or compressed. The one place where their bytes become text."""

import bz2
import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from stoker import limits
from stoker.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_GZIP = re.compile(rb"\x1f\x8b\x08")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")  # the second is an empty stream
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd starts with the second
# Large data sets are often compressed with `zstd --long=31`.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_BZIP2_READ_BYTES = 1 << 16
_NOT_UTF8 = re.compile(r"[\udc80-\udcff]")  # a byte, as "surrogateescape" keeps it


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open `path` for reading, and decompress it if its first bytes show gzip, zstd or bzip2.

    A failure to open, read or decompress it becomes a DataError with the path.
    """
    try:
        with path.open("rb") as file, decompressed(file) as content:
            yield content
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise DataError(f"{path}: the compressed data is cut or damaged ({error}).") from error
    except OSError as error:
        raise DataError(f"Could not read {path}: {error.strerror or error}.") from error


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """The content of an open file. It is the file itself, unless that is compressed."""
    start = file.peek(10)
    if _GZIP.match(start):
        return cast(io.BufferedReader, gzip.open(file))
    if _ZSTD.match(start):
        return cast(io.BufferedReader, zstd.ZstdFile(file, options=_ZSTD_OPTIONS))
    return io.BufferedReader(_Bzip2Streams(file)) if _BZIP2.match(start) else file


class _Bzip2Streams(io.RawIOBase):
    """Unlike `bz2.open`, which ends silently at a damaged stream after the first, this raises.

    pbzip2 and `cat` write many streams to one file. It seeks only forward, as reading a tar does.
    """

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._stream, self._offset = file, bz2.BZ2Decompressor(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: Any) -> int:
        size = 0
        while size < len(buffer) and (data := self._next(len(buffer) - size)):
            buffer[size : size + len(data)] = data
            size += len(data)
        return size

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or offset < self._offset:
            raise io.UnsupportedOperation("bzip2 data is read only forward")
        while offset > self._offset and self._next(min(offset - self._offset, _BZIP2_READ_BYTES)):
            pass
        return self._offset

    def _next(self, most: int) -> bytes:
        """From 1 to `most` bytes, or none at the end."""
        data = b""
        while not data:
            stored = b""
            if self._stream.eof:
                if not (stored := self._stream.unused_data or self._file.read(_BZIP2_READ_BYTES)):
                    break
                self._stream = bz2.BZ2Decompressor()
            elif self._stream.needs_input and not (stored := self._file.read(_BZIP2_READ_BYTES)):
                raise EOFError("it ends inside a bzip2 stream")
            try:
                data = self._stream.decompress(stored, most)
            except OSError as error:
                raise EOFError(error) from error
        self._offset += len(data)
        return data


def has_utf16_bom(file: io.BufferedReader) -> bool:
    return file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def text_stream(file: io.BufferedReader, newline: str | None = None) -> io.TextIOWrapper:
    """Decode as UTF-16 after its byte-order mark, or else as UTF-8 with invalid bytes escaped."""
    codec = ("utf-16", "replace") if has_utf16_bom(file) else ("utf-8", "surrogateescape")
    return io.TextIOWrapper(file, *codec, newline=newline)


def quote_bytes(raw: bytes) -> str:
    """An excerpt of a text file, in quotes, for a message."""
    return repr(raw.decode(errors="replace"))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line of a text file with its number, from 1, and without its ending."""
    with open_bytes(path) as file:
        yield from lines_of(file, str(path))


def lines_of(file: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    """As `read_lines`, for an open stream. A line that is not UTF-8 is read as Windows-1252."""
    text = text_stream(file)
    try:
        yield from _numbered_lines(text, name)
    finally:
        if not file.closed:
            text.detach()  # the file is the caller's to close


def _numbered_lines(text: io.TextIOWrapper, name: str) -> Iterator[tuple[int, str]]:
    for number, ended in enumerate(iter(lambda: text.readline(limits.LINE_BYTES + 1), ""), 1):
        line = ended.removesuffix("\n")
        if "\0" in line:
            raise DataError(
                f"{name}, line {number}: expected text, found a zero byte. If it is a spreadsheet, "
                "a document or an archive, save it as CSV or plain text."
            )
        if len(line) > limits.LINE_BYTES:
            raise DataError(
                f"{name}, line {number}: longer than the limit of {limits.LINE_BYTES:,} bytes."
            )
        # Both are per line, because files that were joined have several encodings and marks.
        if not line.isascii() and _NOT_UTF8.search(line):
            line = line.encode(errors="surrogateescape").decode("cp1252", errors="replace")
        yield number, line.removeprefix("\ufeff")
