"""A data file's bytes by offset, whether it is stored as it is, compressed or in a tar archive."""

import io
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple, cast

from stoker.errors import DataError
from stoker.nnue.data.decode import lenient_decoder
from stoker.nnue.data.formats import HEAD_BYTES, Dialect, detect
from stoker.nnue.data.notes import is_hidden, is_note
from stoker.nnue.data.settings import ReadingSettings
from stoker.reading import decompressed, has_utf16_bom, open_bytes, text_stream

_PIECE_BYTES = 1 << 18
_SAMPLES, _SAMPLE_BYTES = 32, 1 << 12  # that a large file is recognised by
_TAR = re.compile(rb"(?s).{257}ustar[\x00 ]")


class SeekableContent:
    """A file's bytes at any offset. `read` gives fewer than `size` only at the end."""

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

    def fingerprint(self, size: int) -> int:
        """A checksum of evenly spaced samples of the first `size` bytes, both ends included."""
        if size <= _SAMPLES * _SAMPLE_BYTES:
            return zlib.crc32(self.read(0, size))
        starts = (n * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for n in range(_SAMPLES))
        return zlib.crc32(b"".join(self.read(start, _SAMPLE_BYTES) for start in starts))

    def close(self) -> None:
        self._file.close()

    def _unreadable(self, error: OSError) -> DataError:
        return DataError(f"Could not read {self._path}: {error.strerror or error}.")


class Member(NamedTuple):
    """A file in an archive. Its data starts at `start` in the archive's content."""

    name: str
    start: int
    heading: bytes  # that came before the data, and is left out of the content


class _Piece(NamedTuple):
    data: bytes
    stored_bytes: int  # of the file on disk that have been read so far
    member: Member | None = None  # whose data starts here


class StreamedContent:
    """As SeekableContent, after decompression, and with UTF-16 converted to UTF-8.

    The content of a tar archive is that of its files, one after another. Seeking forward reads
    everything between, and seeking back starts again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.keep_from: int | None = None  # an offset that can be read again without a new start
        self._start()

    def _start(self) -> None:
        self.skipped: list[str] = []  # the names in an archive that have been passed over
        self._pieces = _pieces(self._path, self.skipped.append)
        self._buffer = bytearray()
        self._buffer_start = 0  # the file offset of the buffer's first byte
        self._checksum = 0  # of all the bytes up to the buffer's end
        self.stored_bytes = 0
        self.members: list[Member] = []  # that have been reached

    def read(self, offset: int, size: int) -> bytes:
        if offset < self._buffer_start:
            self.close()
            self._start()
        self._drop_before(offset)
        while self._buffer_start + len(self._buffer) < offset + size and (
            piece := next(self._pieces, None)
        ):
            self._buffer += piece.data
            self._checksum = zlib.crc32(piece.data, self._checksum)
            self.stored_bytes = piece.stored_bytes
            self.members += filter(None, [piece.member])
            self._drop_before(offset)
        return bytes(memoryview(self._buffer)[offset - self._buffer_start :][:size])

    def size(self) -> int:
        self.keep_from = None
        self.read(1 << 62, 1)
        return self._buffer_start

    def fingerprint(self, size: int) -> int:
        """A checksum of everything, since measuring the file has to read it all anyway."""
        self.size()
        return self._checksum

    def close(self) -> None:
        self._pieces.close()

    def _drop_before(self, offset: int) -> None:
        if self.keep_from is not None:
            offset = min(offset, self.keep_from)
        passed = min(offset - self._buffer_start, len(self._buffer))
        del self._buffer[:passed]
        self._buffer_start += passed


Content = SeekableContent | StreamedContent


def open_content(path: Path) -> Content:
    with open_bytes(path) as file:
        is_stored = isinstance(file, io.BufferedReader) and isinstance(file.raw, io.FileIO)
        is_seekable = is_stored and not (_is_utf16(file) or _is_tar(file))
    return SeekableContent(path) if is_seekable else StreamedContent(path)


def _pieces(path: Path, on_skip: Callable[[str], None]) -> Generator[_Piece, None, None]:
    with open_bytes(path) as file:
        parts: Iterator[tuple[bytes, Member | None]] = ((data, None) for data in _read(file))
        if _is_tar(file):
            parts = _archived(path, _tar_files(path, file, on_skip))
        try:
            for data, member in parts:
                yield _Piece(data, os.lseek(file.fileno(), 0, os.SEEK_CUR), member)
        except tarfile.TarError as error:
            raise DataError(f"{path}: the tar archive is cut or damaged ({error}).") from error


def _read(file: io.BufferedReader) -> Iterator[bytes]:
    if _is_utf16(file):
        with text_stream(file, newline="") as text:
            yield from iter(lambda: text.read(_PIECE_BYTES).encode(), b"")
    else:
        yield from iter(lambda: file.read(_PIECE_BYTES), b"")


def _archived(
    path: Path, files: Iterator[tuple[str, Iterator[bytes]]]
) -> Iterator[tuple[bytes, Member | None]]:
    """The data of an archive's files, which must share a dialect. Only the first has a heading."""
    decoder, offset = lenient_decoder(ReadingSettings()), 0
    first: tuple[str, Dialect] | None = None
    for name, pieces in files:
        if not (data := next(pieces, b"")):
            continue
        dialect, start = detect(path / name.lstrip("/"), data[:HEAD_BYTES], decoder)
        start, first = start if first else 0, first or (name, dialect)
        if dialect != first[1]:
            raise DataError(
                f"{path}: expected files of one format, with the same columns, found that {name} "
                f"differs from {first[0]}. Unpack the archive, and give its folder."
            )
        yield data[start:], Member(name, offset, data[:start])
        offset += len(data) - start
        for data in pieces:
            yield data, None
            offset += len(data)
        if dialect.format.is_text and not data.endswith(b"\n"):
            yield b"\n", None
            offset += 1


def _tar_files(
    path: Path, file: io.BufferedReader, on_skip: Callable[[str], None]
) -> Iterator[tuple[str, Iterator[bytes]]]:
    """The name and the content of each file that is neither hidden, a note nor a link."""
    names: set[PurePosixPath] = set()
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            if member.isdir():
                continue
            if not member.isfile() or is_note(name) or any(map(is_hidden, name.parts)):
                on_skip(member.name)
            elif name in names:  # `tar --update` appends a newer copy, and leaves the older
                raise DataError(
                    f"{path}: expected each file once, found {name} twice. Unpack the archive, "
                    "which keeps the later one, and give its folder."
                )
            else:
                names.add(name)
                with decompressed(cast(io.BufferedReader, archive.extractfile(member))) as data:
                    yield member.name, _read(data)
    # tarfile stops silently at a damaged or missing header. A whole archive ends with zeros.
    if not (rest := file.read(_PIECE_BYTES)) or any(rest):
        raise tarfile.ReadError("it has no end mark")


def _is_tar(file: io.BufferedReader) -> bool:
    return bool(_TAR.match(file.peek(tarfile.BLOCKSIZE)))


def _is_utf16(file: io.BufferedReader) -> bool:
    """Binary records can start with a byte-order mark too, but don't go on as ASCII."""
    start = file.peek(32)[:32]
    is_ascii = start.count(0) >= 14 and "\0" not in start.decode("utf-16", "replace")
    return has_utf16_bom(file) and is_ascii
