"""Ctrl-C and SIGTERM ask a loop to stop after its step."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Self

from stoker.run.distributed.launch import under_torchrun

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# A scheduler signals every process of a job, and torchrun then passes its own copy on.
_DUPLICATE_SECONDS = 1.0


class StopRequest:
    """A context that records the first stop signal, and lets a second one end the process."""

    def __init__(self, *, announce: bool) -> None:
        self.signal: int | None = None
        self._announce = announce
        self._pid = os.getpid()
        self._duplicates_until = 0.0

    def __enter__(self) -> Self:
        allowed = threading.current_thread() is threading.main_thread()
        self._previous = {n: signal.signal(n, self._handle) for n in STOP_SIGNALS if allowed}
        return self

    def __exit__(self, *_: object) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:  # else the user has since set their own
                signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker ignores Ctrl-C, so that the step can finish
            if number == signal.SIGTERM:
                os._exit(128 + number)
        elif self.signal is None:
            self.signal = number
            self._duplicates_until = time.monotonic() + _DUPLICATE_SECONDS * under_torchrun()
            if self._announce:
                with suppress(OSError):  # unbuffered, as this may have interrupted a print
                    os.write(2, b"\nStopping after this step. Interrupt again to stop at once.\n")
        elif time.monotonic() >= self._duplicates_until:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
