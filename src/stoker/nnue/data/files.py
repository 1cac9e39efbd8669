"""Find, open and measure data files, and divide each into blocks that decode independently."""

import glob
import io
import os
import stat
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import limits
from stoker.errors import ConfigError, DataError
from stoker.messages import warn
from stoker.nnue.data.decode import Decoder, lenient_decoder
from stoker.nnue.data.formats import HEAD_BYTES, RECORD_BYTES, Dialect, Format, detect
from stoker.nnue.data.score_check import check_labels
from stoker.nnue.data.settings import ReadingSettings
from stoker.reading import has_utf16_bom, open_bytes, text_stream
from stoker.terminal import Progress

Entry = str | os.PathLike[str]  # a file, a folder or a glob

BLOCK_BYTES = 1 << 18  # large enough to hide the cost of a call, and small enough to stay in cache
SKIP_ADVICE = "Fix or replace the file, or set skip_bad (--skip-bad) to skip the damage."

_CHUNK_HEADER_BYTES = 8
_PIECE_BYTES = 1 << 18
_SAMPLES, _SAMPLE_BYTES = 32, 1 << 12  # that a large file is recognised by
_NOTE_SUFFIXES = {".md", ".json", ".yaml", ".yml", ".toml", ".log", ".py", ".sh", ".sha256", ".md5"}
_NOTE_NAMES = {"readme", "license", "licence", "sha256sums", "md5sums", "thumbs", "desktop"}


def as_entries(files: Entry | Iterable[Entry]) -> list[Entry]:
    entries = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not entries or "" in entries:
        raise ConfigError("No data was named. Give at least one file, folder or glob.")
    return entries


def find_files(files: Entry | Iterable[Entry]) -> list[Path]:
    """The files in the order given. A folder or glob adds its files not yet listed, by name.

    The paths are absolute, because files are reopened later, when the working folder may differ.
    """
    found: list[Path] = []
    listed: set[Path] = set()
    for entry in as_entries(files):
        path = Path(os.path.expanduser(entry))  # noqa: PTH111, as Path's raises on ~draft
        try:
            new = (
                [path.absolute()]
                if path.is_file()
                else sorted(_expand(path) - listed, key=Path.as_posix)
            )
        except OSError as error:
            raise DataError(f"Could not read {error.filename}: {error.strerror}.") from error
        found += new
        listed.update(new)
    return found


def shown_path(path: Path) -> Path:
    """The path for messages: relative, if it is inside the working folder."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def name_files(paths: Sequence[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else str(paths[0])


def _expand(path: Path) -> set[Path]:
    matches = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        is_pattern = glob.escape(str(path)) != str(path)
        raise DataError(
            f"{path}: {'nothing matches this' if is_pattern else 'no such file or folder'}."
        )
    files = {
        file for match in matches for file in (_files_in(match) if match.is_dir() else [match])
    }
    if not files:
        raise DataError(f"{path}: expected data files in this folder, found none.")
    for file in sorted(files):
        if not stat.S_ISREG(file.stat().st_mode):
            raise DataError(f"{file} is a pipe or a device. Save the data to a file first.")
    return set(map(Path.absolute, files))


def _files_in(folder: Path) -> list[Path]:
    """The files at any depth, except hidden files and the notes that are often kept beside data."""

    def refuse(error: OSError) -> None:
        raise error

    files, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:  # reached again through a link
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return [
        file
        for file in files
        if file.suffix.lower() not in _NOTE_SUFFIXES and file.stem.lower() not in _NOTE_NAMES
    ]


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


class StreamedContent:
    """As SeekableContent, after decompression, and with UTF-16 converted to UTF-8.

    Seeking forward reads everything between, and seeking back starts again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pieces = _pieces(path)
        self._buffer = bytearray()
        self._buffer_start = 0  # the file offset of the buffer's first byte
        self._checksum = 0  # of all the bytes up to the buffer's end

    def read(self, offset: int, size: int) -> bytes:
        if offset < self._buffer_start:
            self.close()
            self._checksum = 0
            self._pieces, self._buffer, self._buffer_start = _pieces(self._path), bytearray(), 0
        self._drop_before(offset)
        while self._buffer_start + len(self._buffer) < offset + size and (
            piece := next(self._pieces, b"")
        ):
            self._buffer += piece
            self._checksum = zlib.crc32(piece, self._checksum)
            self._drop_before(offset)
        return bytes(memoryview(self._buffer)[:size])

    def size(self) -> int:
        self.read(1 << 63, 1)
        return self._buffer_start

    def fingerprint(self, size: int) -> int:
        """A checksum of everything, since measuring the file has to read it all anyway."""
        self.size()
        return self._checksum

    def close(self) -> None:
        self._pieces.close()

    def _drop_before(self, offset: int) -> None:
        passed = min(offset - self._buffer_start, len(self._buffer))
        del self._buffer[:passed]
        self._buffer_start += passed


Content = SeekableContent | StreamedContent


def open_content(path: Path) -> Content:
    with open_bytes(path) as file:
        is_seekable = isinstance(file, io.BufferedReader) and not _is_utf16(file)
    return SeekableContent(path) if is_seekable else StreamedContent(path)


def _pieces(path: Path) -> Generator[bytes, None, None]:
    with open_bytes(path) as file:
        if _is_utf16(file):
            text = text_stream(file, newline="")
            yield from iter(lambda: text.read(_PIECE_BYTES).encode(), b"")
        else:
            yield from iter(lambda: file.read(_PIECE_BYTES), b"")


def _is_utf16(file: io.BufferedReader) -> bool:
    """Binary records can start with a byte-order mark too, but don't go on as ASCII."""
    start = file.peek(32)[:32]
    is_ascii = start.count(0) >= 14 and "\0" not in start.decode("utf-16", "replace")
    return has_utf16_bom(file) and is_ascii


class FileIdentity(NamedTuple):
    """What a loader's state knows of a file. The name is left out, so that data may be moved."""

    size: int
    checksum: int
    fingerprint: int


@dataclass(frozen=True, eq=False)
class DataFile:
    """Block i runs from about `edges[i]` to about `edges[i + 1]`, counted after decompression."""

    path: Path
    dialect: Dialect
    is_streamed: bool  # compressed or UTF-16, so that it has to be read in order
    checksum: int  # of the first bytes; seeds depend on it
    edges: NDArray[np.int64] = field(repr=False)
    fingerprint: int  # of the whole file, by samples
    _checked_stamps: set[tuple[int, ...]] = field(repr=False)  # at which it had that fingerprint

    @property
    def format(self) -> Format:
        return self.dialect.format

    @property
    def size(self) -> int:
        return int(self.edges[-1])

    @property
    def blocks(self) -> int:
        return len(self.edges) - 1

    def refuse_if_changed(self) -> None:
        """Raise if the file was replaced or written over. Touching it or appending is allowed."""
        if (stamp := _stamp(self.path)) and stamp not in self._checked_stamps:
            with closing(open_content(self.path)) as content:
                if content.fingerprint(self.size) != self.fingerprint:
                    raise DataError(
                        f"{self.path} has changed since it was opened. Put it back as it was to "
                        "resume, and don't change data while it is being read."
                    )
            self._checked_stamps.add(stamp)


def _stamp(path: Path) -> tuple[int, ...]:
    """Numbers that any write changes. Empty for a deleted file, which stays readable if open."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def open_files(paths: Sequence[Path], settings: ReadingSettings) -> list[DataFile]:
    """Identify and measure the paths from `find_files`. A compressed file is read to its end.

    A file that is visibly truncated is refused now, rather than late in the first epoch.
    """
    decoder, files = lenient_decoder(settings), []
    suspects = defaultdict(list)  # paths by warning, so that a thousand files give only one
    sizes = [path.stat().st_size for path in paths]
    is_slow = len(paths) > 100 or sum(sizes) > 1 << 30
    with Progress("Opening data", sum(sizes), "files", show=is_slow) as progress:
        for path, size in zip(paths, sizes, strict=True):
            file, head = _open_file(path, decoder, settings.skip_bad)
            for warning in check_labels(file.dialect, head, decoder):
                suspects[warning].append(path)
            files.append(file)
            progress.advance(size, units=1)
    for warning, suspect_paths in suspects.items():
        warn(f"{name_files(suspect_paths)}: {warning}")
    return files


def read_head(path: Path, content: Content) -> bytes:
    if head := content.read(0, HEAD_BYTES):
        return head
    raise DataError(f"{path}, byte 0: expected training data, found an empty file.")


def _open_file(path: Path, decoder: Decoder, skip_bad: bool) -> tuple[DataFile, bytes]:
    stamp = _stamp(path)
    with closing(open_content(path)) as content:
        head = read_head(path, content)
        dialect, start = detect(path, head, decoder)
        if dialect.format.layout == "chunks":
            edges = _chunk_edges(path, content, skip_bad)
        else:
            size = content.size()
            edges = np.append(np.arange(start, size, BLOCK_BYTES, dtype=np.int64), size)
        is_streamed = isinstance(content, StreamedContent)
        fingerprint = content.fingerprint(int(edges[-1]))
        file = DataFile(path, dialect, is_streamed, zlib.crc32(head), edges, fingerprint, {stamp})
        if not skip_bad:
            _refuse_truncated(file, content)
        return file, head[start:]


def _refuse_truncated(file: DataFile, content: Content) -> None:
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
    """The block edges of a binpack, from its chunk headers. Small chunks share a block."""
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
        elif skip_bad:  # the last block takes the rest, to save the games before the truncation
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
    """The offset of the next chunk header. The search stops after one block, or at the end."""
    data = content.read(offset, BLOCK_BYTES + 3)
    found = data.find(b"BINP")
    return offset + (found if found >= 0 else min(len(data), BLOCK_BYTES))
