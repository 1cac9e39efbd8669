"""From the files, folders and globs that a user names to a list of files."""

import glob
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from stoker.errors import ConfigError, DataError

Entry = str | os.PathLike[str]  # a file, a folder or a glob

_NOTE_SUFFIXES = {".md", ".json", ".yaml", ".yml", ".toml", ".log", ".py", ".sh", ".sha256", ".md5"}
_NOTE_NAMES = {"readme", "license", "licence", "sha256sums", "md5sums", "thumbs", "desktop"}


def as_entries(files: Entry | Iterable[Entry]) -> list[Entry]:
    entries = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not entries or "" in entries:
        raise ConfigError("No data was named. Give at least one file, folder or glob.")
    return entries


def find_files(files: Entry | Iterable[Entry]) -> list[Path]:
    """Files in the order given. Folders and globs add, sorted by name, those not yet listed.

    The paths are absolute, because files are opened again long after the working folder may change.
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
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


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
    """At any depth, less hidden files and the notes that are often kept beside data."""

    def refuse(error: OSError) -> None:
        raise error

    files, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:  # through a link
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
