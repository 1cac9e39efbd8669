"""Event files for TensorBoard, through tensorboardX."""

from datetime import datetime
from pathlib import Path
from typing import Any

from stoker.run.folder import PROGRESS_KEYS, RunFolder
from stoker.run.loggers.logger import Logger, Row, Status


class TensorBoardLogger(Logger):
    """Unlike a tracker, TensorBoard can drop the steps that a resume will repeat."""

    def __init__(self) -> None:
        self._first_step: int | None = None  # that this start writes, and again after a failure

    def open(self, *, id: str, dir: Path, step: int, config: dict[str, Any]) -> int:
        from tensorboardX import SummaryWriter

        # The suffix keeps a start within the same second from replacing the earlier file.
        folder, suffix = RunFolder(dir).tensorboard, f".{datetime.now():%f}"
        if self._first_step is None:  # a checkpoint is taken before its own step's row is sent
            self._first_step = step if folder.exists() else 0
        self._writer = SummaryWriter(
            str(folder), purge_step=self._first_step, filename_suffix=suffix
        )
        return self._first_step - 1

    def log(self, row: Row) -> None:
        for name, value in row.items():
            if isinstance(value, int | float) and name not in PROGRESS_KEYS:
                self._writer.add_scalar(name, value, row["step"])

    def flush(self) -> None:
        self._writer.flush()

    def close(self, status: Status) -> None:
        self._writer.close()
