"""What a run writes as it goes: messages in log.txt, and rows of metrics in metrics.jsonl."""

import atexit
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.errors import ConfigError, SetupError
from stoker.messages import warn
from stoker.run.folder import PROGRESS_KEYS, RunFolder
from stoker.run.loggers.delivery import Delivery
from stoker.run.loggers.logger import Logger, Metric, Row, Status
from stoker.terminal import printable, say
from stoker.writing import atomic_path


class TextLog:
    """Messages for the console and log.txt. Only rank 0's are written, unless they are forced."""

    def __init__(self, path: Path, rank: int, world_size: int) -> None:
        self._path, self._is_rank_zero = path, rank == 0
        self._label = f"[rank {rank}] " if world_size > 1 else ""
        self._said: set[str] = set()

    def say(self, message: str, *, force: bool = False) -> None:
        if force or self._is_rank_zero:
            say(self._label * force + message)
        self.record(message, force=force)

    def warn(self, message: str) -> None:
        self.record(f"Warning: {message}")
        if self._is_rank_zero:
            warn(message)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(message)

    def last_record(self, prefix: str) -> str | None:
        """The last message in log.txt that starts with `prefix`, from any start of the run."""
        found = None
        with suppress(OSError), self._path.open(encoding="utf-8", errors="replace") as file:
            for line in file:
                if (message := line.split(" ", 2)[-1]).startswith(prefix):
                    found = message.rstrip()
        return found

    def record(self, message: str, *, force: bool = False) -> None:
        """Write to log.txt alone. A message that can't be written is no reason to stop a run."""
        if force or self._is_rank_zero:
            start = f"{datetime.now():%Y-%m-%d %H:%M:%S} {self._label * force}"
            lines = "".join(f"{start}{line}\n" for line in printable(message).split("\n"))
            with suppress(OSError), self._path.open("ab") as file:
                file.write(lines.encode())


class MetricsLog:
    """Merges each step's metrics into a row. Until `open`, it does nothing."""

    def __init__(self) -> None:
        self.latest: Row = {}  # the last value of each metric
        self.note = ""  # for the progress bar
        self.dropped: dict[Metric, Row] = {}  # by step: the losses that this start will repeat
        self._row: Row = {}
        self._finished_step = self._flushed_step = 0
        self._file: MetricsFile | None = None
        self._delivery: Delivery | None = None

    def open(self, folder: RunFolder, step: int) -> None:
        """Carry on after `step`."""
        self._folder, self._finished_step = folder, step
        self._file = jsonl = MetricsFile(folder.metrics, step)
        self.dropped = jsonl.dropped
        for row in jsonl.rows():
            self.latest |= row
            self._row = row

    def open_loggers(
        self, loggers: Sequence[Logger], config: dict[str, Any], warn: Callable[[str], None]
    ) -> None:
        if self._file and loggers:
            delivery = Delivery(loggers, self._folder, config, self._file.rows, warn)
            delivery.open(self._finished_step)
            self._delivery = delivery
            atexit.register(self.close)  # for a run that is never closed; it precedes W&B's own

    def write(
        self, progress: tuple[int, int, float], metrics: Mapping[str, object], *, overwrite: bool
    ) -> None:
        """Add to a step's row. `progress` has the values of PROGRESS_KEYS."""
        if not self._file:
            return
        new = {name: _to_metric(name, value) for name, value in metrics.items()}
        old = self.row(progress[0])
        start: Row = dict(zip(PROGRESS_KEYS, progress, strict=True))
        self._row = start | old | new if overwrite else start | new | old
        self.latest |= self._row
        losses = [(name, value) for name, value in self.latest.items() if "loss" in name]
        self.note = "  ".join(f"{n} {v:.4g}" for n, v in losses[:3] if isinstance(v, float))
        self._file.write(self._row)

    def begin_step(self) -> None:
        """The last step's row is now whole, with what was logged after it or between two loops."""
        if self._delivery:
            self._delivery.send(self._row, self._finished_step)

    def end_step(self, step: int, samples: int) -> None:
        """Correct a row that was begun before the step's samples were counted."""
        self._finished_step = step
        if self._file and self._row.get("step") == step and self._row.get("samples") != samples:
            self._row = self._row | {"samples": samples}
            self.latest |= self._row
            self._file.write(self._row)

    def row(self, step: int) -> Row:
        """What has been logged for the current step."""
        return self._row if self._row.get("step") == step else {}

    def flush(self) -> None:
        self._flushed_step = self._finished_step
        if self._file:
            self._file.flush()
        if self._delivery:
            self._delivery.flush()

    def close(self, status: Status = "stopped") -> None:
        atexit.unregister(self.close)
        delivery, self._delivery = self._delivery, None
        if self._file:
            self._file.close()
        if delivery:  # an error may have cut short a step that counts as finished
            step = self._flushed_step if status == "failed" else self._finished_step
            delivery.close(self._row, step, status)


class MetricsFile:
    """metrics.jsonl, with one line for a step. The last line is rewritten as its row grows."""

    def __init__(self, path: Path, step: int) -> None:
        self._path = path
        self.dropped: dict[Metric, Row] = {}  # by step: the loss and learning rate of later rows
        self._last_step: Metric = None
        self._last_line_start = self._end = 0
        with atomic_path(path) as partial, partial.open("wb") as kept:
            for row in self.rows():
                if isinstance(row["step"], int) and row["step"] <= step:
                    self._last_step, self._last_line_start = row["step"], self._end
                    self._end += kept.write(_line(row))
                elif isinstance(row["step"], int) and "loss" in row:
                    self.dropped[row["step"]] = {"loss": row["loss"], "lr": row.get("lr")}
        self._file = path.open("r+b", buffering=0)

    def rows(self) -> Iterator[Row]:
        """The whole rows in the file. A kill or a full disk may have cut the last line."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, RecursionError):
                    if isinstance(row := json.loads(line), dict) and "step" in row:
                        yield row

    def write(self, row: Row) -> None:
        if row["step"] != self._last_step:
            self._last_step, self._last_line_start = row["step"], self._end
        line = _line(row)
        try:
            self._file.seek(self._last_line_start)
            while line:  # a disk that fills up takes a part first, and fails on the rest
                line = line[self._file.write(line) :]
            if (end := self._file.tell()) < self._end:
                self._file.truncate()
            self._end = end
        except OSError as error:
            raise SetupError(f"Could not write {self._path}: {error.strerror}.") from error

    def flush(self) -> None:
        with suppress(OSError):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _line(row: Row) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def _to_metric(name: str, value: object) -> Metric:
    if name in PROGRESS_KEYS:
        raise ConfigError(f"run.log adds {name} by itself. Leave it out, or use another name.")
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no NaN or infinity
    if value is None or isinstance(value, int | float | str):
        return value
    raise ConfigError(
        f"run.log: expected one number or a text for {name}, found {type(value).__name__}."
    )
