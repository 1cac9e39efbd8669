"""A file that games are added to as they end, so that a stopped job can carry on from it."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from stoker.errors import ConfigError, SetupError
from stoker.writing import refuse_url

_SYNC_SECONDS = 10
_LOCK_SECONDS = 2  # a job that was just killed needs a moment to release the lock


def job_id(*settings: object) -> str:
    """Names the settings that decide a job's games. A change here orphans unfinished jobs."""
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:10]


class GameFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._synced = file, time.monotonic()

    def keep(self, size: int) -> None:
        """Drop what a stop left after the last whole game."""
        self._file.truncate(size)

    def append(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()


@contextmanager
def open_game_file(path: Path) -> Iterator[GameFile]:
    """Open `path` for one job at a time. It is removed if it ends up empty."""
    refuse_url(path)
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is a folder, a device or a pipe. Name an ordinary file.")
    lock = path.with_name(f".{path.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=_LOCK_SECONDS):
            try:
                with path.open("ab") as file:
                    yield (games := GameFile(file))
                    games.sync()
            finally:
                with suppress(OSError):
                    if not path.stat().st_size:
                        path.unlink()
                with suppress(OSError):  # on Windows, the lock removes its own file
                    lock.unlink()
    except Timeout:
        raise SetupError(f"{path} is being written by another job. Stop that one first.") from None
    except OSError as error:
        raise SetupError(f"Could not write {path}: {error.strerror or error}.") from error
