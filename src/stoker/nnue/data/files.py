"""Find data files, and divide each into blocks that decode independently."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import limits
from stoker.errors import ConfigError, DataError
from stoker.nnue.data.content import Content, SeekableContent, open_content
from stoker.nnue.data.decode import lenient_decoder
from stoker.nnue.data.formats import HEAD_BYTES, Dialect, Format, detect
from stoker.nnue.data.notes import is_hidden, is_note, may_be_note
from stoker.nnue.data.settings import ReadingSettings

Entry = str | os.PathLike[str]  # a file, a folder or a glob

BLOCK_BYTES = 1 << 18  # large enough to hide the cost of a call, and small enough to stay in cache
SKIP_ADVICE = "Fix or replace the file, or set skip_bad (--skip-bad) to skip the damage."

_CHUNK_HEADER_BYTES = 8
_MAX_LISTED = 50


def as_entries(files: Entry | Iterable[Entry]) -> list[Entry]:
    entries = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not entries or "" in entries:
        raise ConfigError("No data was named. Give at least one file, folder or glob.")
    return entries


def find_files(files: Entry | Iterable[Entry]) -> list[Path]:
    """Each file once, in the order given. A folder or glob adds its files by name.

    The paths are absolute, because files are reopened later, when the working folder may differ.
    """
    return Listing(files).files


class Listing:
    """The files of `find_files`, and those that it passes over.

    `legacy` lists them as runs with a loader state before version 3 did: a file that is named
    again, or reached by another path, is repeated, and whatever `may_be_note` is passed over.
    """

    def __init__(self, files: Entry | Iterable[Entry], *, legacy: bool = False) -> None:
        self._legacy = legacy
        self.files: list[Path] = []
        self._notes: set[Path] = set()
        self._repeats: set[Path] = set()
        try:
            for entry in as_entries(files):
                self._add(Path(os.path.expanduser(entry)))  # noqa: PTH111, as Path's raises on ~draft
            if not legacy:
                self._drop_repeats()
        except OSError as error:
            raise DataError(f"Could not read {error.filename}: {error.strerror}.") from error

    def describe_skipped(self) -> list[str]:
        """Lines for the log."""
        kinds = {
            "Skipped as notes or hidden files": self._notes - set(self.files),
            "Named more than once, and read once": self._repeats,
        }
        return [f"{kind}: {list_paths(sorted(paths))}" for kind, paths in kinds.items() if paths]

    def _add(self, path: Path) -> None:
        if path.is_file():
            self.files.append(path.absolute())
        else:
            self.files += sorted(self._expand(path).difference(self.files), key=Path.as_posix)

    def _drop_repeats(self) -> None:
        first: dict[object, Path] = {}
        for path in self.files:
            if (key := same_file_key(path)) in first:
                self._repeats.add(path)
            first.setdefault(key, path)
        self.files = list(first.values())

    def _expand(self, path: Path) -> set[Path]:
        matches = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            is_pattern = glob.escape(str(path)) != str(path)
            raise DataError(
                f"{path}: {'nothing matches this' if is_pattern else 'no such file or folder'}."
            )
        files = {f for match in matches for f in (self._walk(match) if match.is_dir() else [match])}
        if not files:
            notes = f" but {list_paths(sorted(self._notes))}" if self._notes else ""
            raise DataError(f"{path}: expected data files in this folder, found none{notes}.")
        for file in sorted(files):
            if not stat.S_ISREG(file.stat().st_mode):
                raise DataError(f"{file} is a pipe or a device. Save the data to a file first.")
        return set(map(Path.absolute, files))

    def _walk(self, folder: Path) -> Iterator[Path]:
        """The files at any depth, except hidden files and notes."""

        def refuse(error: OSError) -> None:
            raise error

        visited = set()
        for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            if (real := Path(parent).resolve()) in visited:  # reached again through a link
                folders.clear()
                continue
            visited.add(real)
            self._notes.update(Path(parent, name).absolute() for name in folders if is_hidden(name))
            folders[:] = sorted(name for name in folders if not is_hidden(name))
            for file in (Path(parent, name) for name in names):
                is_doubtful = may_be_note(file) and (self._legacy or not _may_be_data(file))
                if is_hidden(file.name) or is_note(file) or is_doubtful:
                    self._notes.add(file.absolute())
                else:
                    yield file


def _may_be_data(path: Path) -> bool:
    with suppress(DataError):
        if path.is_file():
            with closing(open_content(path)) as content:
                detect(path, read_head(path, content), lenient_decoder(ReadingSettings()))
            return True
    return False


def same_file_key(path: Path) -> object:
    """Equal for all paths and links to one file. Some file systems have no inode numbers."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def list_paths(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - _MAX_LISTED} more" if len(paths) > _MAX_LISTED else ""
    return ", ".join(str(shown_path(path)) for path in paths[:_MAX_LISTED]) + more


def shown_path(path: Path) -> Path:
    """The path for messages: relative, if it is inside the working folder."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def name_files(paths: Sequence[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else str(paths[0])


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
    is_streamed: bool  # compressed, archived or UTF-16, so that it has to be read in order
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
        if (stamp := stamp_of(self.path)) and stamp not in self._checked_stamps:
            with closing(open_content(self.path)) as content:
                if content.fingerprint(self.size) != self.fingerprint:
                    raise DataError(
                        f"{self.path} has changed since it was opened. Put it back as it was to "
                        "resume, and don't change data while it is being read."
                    )
            self._checked_stamps.add(stamp)


def stamp_of(path: Path) -> tuple[int, ...]:
    """Numbers that any write changes. Empty for a deleted file, which stays readable if open."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def read_head(path: Path, content: Content) -> bytes:
    if head := content.read(0, HEAD_BYTES):
        return head
    raise DataError(f"{path}, byte 0: expected training data, found an empty file.")


def block_edges(
    path: Path, format: Format, content: Content, start: int, skip_bad: bool
) -> Iterator[int]:
    """Yield `DataFile.edges`, reading no further ahead than the next."""
    yield start
    if format.layout == "chunks":
        yield from _chunk_edges(path, content, skip_bad)
    elif isinstance(content, SeekableContent):
        size = content.size()
        yield from range(start + BLOCK_BYTES, size, BLOCK_BYTES)
        yield size
    else:
        while len(data := content.read(start, BLOCK_BYTES + 1)) > BLOCK_BYTES:
            yield (start := start + BLOCK_BYTES)
        yield start + len(data)


def _chunk_edges(path: Path, content: Content, skip_bad: bool) -> Iterator[int]:
    """The block edges of a binpack after 0, from its chunk headers. Small chunks share a block."""
    edge = offset = 0
    while header := content.read(offset, _CHUNK_HEADER_BYTES):
        if offset - edge >= BLOCK_BYTES:
            yield (edge := offset)
        length = int.from_bytes(header[4:], "little")
        if len(header) == _CHUNK_HEADER_BYTES and not header.startswith(b"BINP"):
            found = f"{header[:4]!r} where a chunk should start with BINP"
        elif length > limits.BINPACK_CHUNK_BYTES:
            found = f"a chunk of {length} bytes, over the limit of {limits.BINPACK_CHUNK_BYTES}"
        elif content.read(offset + _CHUNK_HEADER_BYTES + length - 1, 1):
            offset += _CHUNK_HEADER_BYTES + length
            continue
        elif skip_bad:  # the last block takes the rest, to save the games before the truncation
            offset += len(content.read(offset, _CHUNK_HEADER_BYTES + length))
            break
        else:
            found = "a chunk that is cut short"
        if not skip_bad:
            raise DataError(
                f"{path}, byte {offset}: expected binpack, found {found}. {SKIP_ADVICE}"
            )
        offset = _next_chunk(content, offset + 1)
    yield offset


def _next_chunk(content: Content, offset: int) -> int:
    """The offset of the next chunk header. The search stops after one block, or at the end."""
    data = content.read(offset, BLOCK_BYTES + 3)
    found = data.find(b"BINP")
    return offset + (found if found >= 0 else min(len(data), BLOCK_BYTES))
