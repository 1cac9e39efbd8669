"""MLflow, whose client runs in a process of its own: `mlflow_sender`.

In the loop's thread, a server that is down would hold training up for minutes. In another thread,
the client's draws from Python's `random` would change those of the training step.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.errors import SetupError
from stoker.run.loggers.logger import Logger, Row, Status

_SECONDS_TO_FINISH = 60.0


class MlflowLogger(Logger):
    def __init__(self, experiment: str | None) -> None:
        self._experiment = experiment

    def open(self, *, id: str, dir: Path, step: int, config: dict[str, Any]) -> int:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115, it lasts until `close`
        self._sender = subprocess.Popen(
            [sys.executable, "-P", "-m", "stoker.run.loggers.mlflow_sender"],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
        )
        self._send({"experiment": self._experiment, "id": id, "name": dir.name, "config": config})
        return -1  # all rows: the sender asks MLflow which it holds

    def log(self, row: Row) -> None:
        self._send(row)

    def close(self, status: Status) -> None:
        with self._output:
            try:
                self._send(status)
                if self._sender.wait(_SECONDS_TO_FINISH):
                    raise self._failure()
            except subprocess.TimeoutExpired:
                raise SetupError(f"It had not finished after {_SECONDS_TO_FINISH:g} s.") from None
            finally:
                self._sender.kill()
                with suppress(OSError):
                    self._sender.communicate()

    def _send(self, message: object) -> None:
        assert self._sender.stdin
        try:
            self._sender.stdin.write(f"{json.dumps(message)}\n".encode())
            self._sender.stdin.flush()
        except OSError:
            raise self._failure() from None

    def _failure(self) -> SetupError:
        status = self._sender.wait()
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").splitlines()
        return SetupError(lines[-1] if lines else f"Its process ended with status {status}.")
