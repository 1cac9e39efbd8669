"""Giving each logger every row once, across resumes and through the logger's own failures."""

import json
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from stoker.data.rng import preserve_rng_state
from stoker.errors import CheckpointError
from stoker.messages import check_version, shorten
from stoker.run.folder import PROGRESS_KEYS, RunFolder
from stoker.run.loggers.logger import Logger, Row, Status
from stoker.writing import write_atomically

_VERSION = 1
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 60.0, 3600.0


class _Sent(NamedTuple):
    """How far a logger has got. A step can gain metrics after its row has been sent."""

    step: int = -1
    names: tuple[str, ...] | None = None  # those sent for that step; None for all


class _Record(BaseModel):
    """The contents of .loggers.json."""

    version: int = _VERSION
    id: str = Field(default_factory=lambda: secrets.token_hex(8), pattern=r"^[\w-]+$")
    sent: dict[str, _Sent] = {}  # by logger


class _Destination:
    def __init__(self, name: str, logger: Logger) -> None:
        self.name, self.logger = name, logger
        self.is_open = self.has_taken_rows = False
        self.retry_at, self.retry_seconds = math.inf, _FIRST_RETRY_SECONDS


class Delivery:
    """Sends rows of finished steps. `rows` reads the earlier ones back from metrics.jsonl.

    Trackers can't take a step back. So the steps that a resume repeats are not sent again, and
    what was sent is recorded first: a kill in between loses a row rather than repeats it.
    """

    def __init__(
        self,
        loggers: Sequence[Logger],
        folder: RunFolder,
        config: dict[str, Any],
        rows: Callable[[], Iterable[Row]],
        warn: Callable[[str], None],
    ) -> None:
        self._folder, self._config, self._rows, self._warn = folder, config, rows, warn
        self._destinations: list[_Destination] = []
        counts: Counter[str] = Counter()
        for logger in loggers:
            counts[kind := type(logger).__name__] += 1
            name = kind if counts[kind] == 1 else f"{kind} {counts[kind]}"
            self._destinations.append(_Destination(name, logger))

    def open(self, step: int) -> None:
        record = _read(self._folder.loggers, self._warn)
        if step == 0 and any(sent.step > 0 for sent in record.sent.values()):
            record = _Record()  # with no checkpoint this is a new run, perhaps with other settings
        write_atomically(self._folder.loggers, record.model_dump_json())
        self._record, self._file = record, self._folder.loggers.open("r+b", buffering=0)
        self._size = self._folder.loggers.stat().st_size
        for each in self._destinations:
            self._open(each, step)

    def send(self, row: Row, step: int) -> None:
        """`row` is the newest, and `step` the last that is finished."""
        for each in self._destinations:
            if each.is_open:
                with self._surviving(each):
                    self._send(each, row, step)
            elif time.monotonic() >= each.retry_at:
                self._open(each, step)

    def flush(self) -> None:
        for each in self._destinations:
            if each.is_open:
                with preserve_rng_state(), self._surviving(each):
                    each.logger.flush()

    def close(self, row: Row, step: int, status: Status) -> None:
        for each in self._destinations:
            if status == "finished" and each.has_taken_rows:  # no later start may come
                each.retry_at = 0.0
        with self._file, preserve_rng_state():
            self.send(row, step)
            for each in self._destinations:
                if each.is_open:
                    each.is_open = False
                    with self._surviving(each):
                        each.logger.close(status)

    def _open(self, each: _Destination, step: int) -> None:
        """A client may draw random numbers, and the script goes on to draw its initial weights."""
        with preserve_rng_state(), self._surviving(each):
            held = each.logger.open(
                id=self._record.id, dir=self._folder.path, step=step, config=self._config
            )
            each.is_open = True
            if held is not None and held != self._record.sent.get(each.name, _Sent()).step:
                self._note(each, _Sent(int(held)))
            for row in self._rows():
                self._send(each, row, step)

    def _send(self, each: _Destination, row: Row, finished: int) -> None:
        sent, step = self._record.sent.get(each.name, _Sent()), row.get("step")
        if not (isinstance(step, int) and sent.step <= step <= finished):
            return
        known = () if step > sent.step else tuple(row) if sent.names is None else sent.names
        if not (new := [name for name in row if name not in known and name not in PROGRESS_KEYS]):
            return
        self._note(each, _Sent(step, (*known, *new)))
        try:
            each.logger.log({name: row[name] for name in (*PROGRESS_KEYS, *new) if name in row})
        except Exception:
            self._note(each, sent)
            raise
        each.has_taken_rows = True

    def _note(self, each: _Destination, sent: _Sent) -> None:
        """One write in place, padded to the old length, as this happens at every logged step."""
        self._record.sent[each.name] = sent
        self._file.seek(0)
        self._size = self._file.write(self._record.model_dump_json().encode().ljust(self._size))

    @contextmanager
    def _surviving(self, each: _Destination) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(
                f"{each.name} failed: {type(error).__name__}: {shorten(str(error), 600)}\nThe run "
                "goes on. It will try again, here or at its next start, with the rows of "
                "metrics.jsonl that were missed."
            )
            if each.is_open:
                with suppress(Exception):
                    each.logger.close("failed")
            each.is_open, each.retry_at = False, time.monotonic() + each.retry_seconds
            each.retry_seconds = min(2 * each.retry_seconds, _LONGEST_RETRY_SECONDS)


def _read(path: Path, warn: Callable[[str], None]) -> _Record:
    try:
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict):
            check_version(path, stored.get("version"), _VERSION, CheckpointError)
        return _Record.model_validate(stored)
    except FileNotFoundError:
        pass
    except (ValueError, ValidationError, RecursionError):
        warn(f"{path} is damaged, so trackers get a new run, with all the rows so far.")
    return _Record()
