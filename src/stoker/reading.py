"""Files as people save them: compressed or not, in any usual encoding, with any line ending."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

from stoker import limits
from stoker.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_GZIP = re.compile(rb"\x1f\x8b\x08")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd starts with the second
# Large data sets are often packed with `zstd --long=31`.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open `path` for reading, and undo gzip or zstd if its first bytes show either.

    A failure to open, read or decompress it becomes a DataError with the path.
    """
    try:
        with ExitStack() as opened:
            file = opened.enter_context(path.open("rb"))
            start = file.peek(4)
            if _GZIP.match(start):
                yield cast(io.BufferedReader, opened.enter_context(gzip.open(file)))
            elif _ZSTD.match(start):
                unpacked = zstd.ZstdFile(file, options=_ZSTD_OPTIONS)
                yield cast(io.BufferedReader, opened.enter_context(unpacked))
            else:
                yield file
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise DataError(f"{path}: the compressed data is cut or damaged ({error}).") from error
    except OSError as error:
        raise DataError(f"Could not read {path}: {error.strerror or error}.") from error


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line of a text file with its number, from 1, and without its ending."""
    with open_bytes(path) as file:
        yield from lines_of(file, str(path))


def lines_of(file: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    """As `read_lines`, for an open stream. Text is UTF-8, marked UTF-16 or Windows-1252."""
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = io.TextIOWrapper(file, "utf-16", errors="replace")
    else:
        text = io.TextIOWrapper(file, "utf-8", errors="surrogateescape")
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
        # Files that were joined carry a byte-order mark in the middle, too.
        yield number, line if line.isascii() else _mend_encoding(line).removeprefix("\ufeff")


def _mend_encoding(line: str) -> str:
    raw = line.encode(errors="surrogateescape")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")
