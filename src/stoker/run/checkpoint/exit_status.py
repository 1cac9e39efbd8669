"""Failing a process that ends with a failed write, of which its script never heard."""

import atexit
import sys
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TextIO


class WriteFuture(Future[Path]):
    """If it fails and nobody asks for its result, the process exits with status 120."""

    def set_exception(self, exception: BaseException | None) -> None:
        atexit.register(self._fail_process)
        super().set_exception(exception)

    def result(self, timeout: float | None = None) -> Path:
        if self.exception(timeout):
            atexit.unregister(self._fail_process)
        return super().result()

    def _fail_process(self) -> None:
        """`sys.exit` does nothing here, and `os._exit` would skip the script's own cleaning up."""
        sys.stderr = _FailsLastFlush(sys.stderr)


class _FailsLastFlush:
    """As `sys.exit` documents, Python exits with 120 if it can't flush a standard stream."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a checkpoint was not saved")
