"""What a run writes as it goes: messages in log.txt, and a row of metrics.jsonl for a step."""

import io
import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.errors import ConfigError, SetupError, StokerWarning
from stoker.lazy import require_extra
from stoker.run.folder import POSITIONS
from stoker.terminal import printable, say
from stoker.writing import atomic_path

Metric = float | str | None


class Journal:
    """Messages for the console and log.txt. Only rank 0's are kept, unless they are forced."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self._path, self._is_first = folder / "log.txt", rank == 0
        self._label = f"[rank {rank}] " if world_size > 1 else ""

    def say(self, message: str, *, force: bool = False) -> None:
        if force or self._is_first:
            say(self._label * force + message)
        self.record(message, force=force)

    def warn(self, message: str) -> None:
        self.record(f"Warning: {message}")
        if self._is_first:
            warnings.warn(message, StokerWarning, stacklevel=2)

    def record(self, message: str, *, force: bool = False) -> None:
        """Write to log.txt alone. A message that can't be written is no reason to stop a run."""
        if force or self._is_first:
            start = f"{datetime.now():%Y-%m-%d %H:%M:%S} {self._label * force}"
            lines = "".join(f"{start}{line}\n" for line in printable(message).split("\n"))
            with suppress(OSError), self._path.open("ab") as file:
                file.write(lines.encode())


class MetricsLog:
    """metrics.jsonl, and its copy for TensorBoard. On ranks that never open it, it does nothing."""

    def __init__(self) -> None:
        self.latest: dict[str, Metric] = {}
        self.note = ""  # for the progress bar
        self._file: io.FileIO | None = None
        self._board: Any = None

    def open(self, folder: Path, step: int, tensorboard: bool) -> None:
        """Drop the rows after `step`, which the run is about to take again."""
        path = folder / "metrics.jsonl"
        self._row: dict[str, Metric] = {}
        self._row_start = self._end = 0
        with atomic_path(path) as partial, partial.open("wb") as kept:
            for row in _read_rows(path):
                if row["step"] <= step:
                    self.latest |= row
                    self._row, self._row_start = row, self._end
                    self._end += kept.write(_line(row))
        self._board = _open_tensorboard(folder, step) if tensorboard else None
        self._file = path.open("r+b", buffering=0)

    def write(
        self, position: Mapping[str, float], metrics: Mapping[str, object], *, replace: bool = True
    ) -> None:
        """Add to the row of the position's step. Without `replace`, what it holds already stays."""
        if self._file is None:
            return
        values = {name: _plain(name, value) for name, value in metrics.items()}
        if self._row.get("step") != position["step"]:
            self._row, self._row_start = {}, self._end
        if self._board:
            for name, value in values.items():
                if isinstance(value, int | float) and name not in self._row:
                    self._board.add_scalar(name, value, position["step"])
        self._row = (
            {**position, **self._row, **values} if replace else {**position, **values, **self._row}
        )
        self.latest |= self._row
        losses = [(name, value) for name, value in self.latest.items() if "loss" in name]
        self.note = "  ".join(f"{n} {v:.4g}" for n, v in losses[:3] if isinstance(v, float))
        self._rewrite_last_row(self._file)

    def sync(self) -> None:
        """Make the rows so far as durable as the checkpoint that follows them."""
        if self._file:
            with suppress(OSError):
                os.fsync(self._file.fileno())
        if self._board:
            self._board.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()
        if self._board:
            self._board.close()

    def _rewrite_last_row(self, file: io.FileIO) -> None:
        line = _line(self._row)
        try:
            file.seek(self._row_start)
            while line:  # a disk that fills up takes a part first, and fails on the rest
                line = line[file.write(line) :]
            end = file.tell()
            if end < self._end:
                file.truncate()
            self._end = end
        except OSError as error:
            raise SetupError(f"Could not write {file.name}: {error.strerror}.") from error


def _read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows. A kill or a full disk may have cut the last."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                row = json.loads(line)
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row


def _line(row: Mapping[str, Metric]) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def _plain(name: str, value: object) -> Metric:
    if name in POSITIONS:
        raise ConfigError(f"run.log adds {name} by itself. Leave it out, or use another name.")
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no word for it
    if value is None or isinstance(value, int | float | str):
        return value
    raise ConfigError(
        f"run.log: expected one number or a text for {name}, found {type(value).__name__}."
    )


def _open_tensorboard(folder: Path, step: int) -> Any:
    require_extra("tensorboard", "Logging to TensorBoard")
    from tensorboardX import SummaryWriter

    # The suffix keeps a start within the same second from replacing the earlier file.
    suffix = f".{datetime.now():%f}"
    return SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, filename_suffix=suffix)
