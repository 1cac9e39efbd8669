"""A run's folder: one live run at a time, and nothing in it is ever thrown away."""

from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from stoker.errors import ConfigError, SetupError
from stoker.writing import remove_partials

POSITIONS = ("step", "samples", "seconds")  # that open each row of metrics.jsonl

_LOCK_SECONDS = 2.0  # a run that was just killed needs a moment to let go


def lock_folder(folder: Path) -> BaseFileLock:
    """Make `folder` and hold it. The system lets go of it however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", thread_local=False)
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise SetupError(
            f"{folder} is in use by a live run, whose process the last start in its log.txt names. "
            "Stop that run, or choose another folder."
        ) from None
    except OSError as error:
        raise SetupError(f"Could not use {folder} as a run's folder: {error.strerror}.") from error
    remove_partials(folder)
    return lock


def move_aside(path: Path, label: str) -> Path:
    """Rename `path` to the first free NAME.LABEL-N beside it."""
    path = path.resolve()
    if Path.cwd().is_relative_to(path):
        raise ConfigError(f"Can't move {path} aside while working in it. Run this from outside.")
    names = (path.with_name(f"{path.name}.{label}-{number}") for number in count(1))
    try:
        return path.rename(next(name for name in names if not name.exists()))
    except OSError as error:
        raise SetupError(f"Could not move {path} aside: {error.strerror}.") from error
