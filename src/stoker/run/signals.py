"""Signals that ask a loop to save and stop after its step. No torch."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Self

INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
# A closed terminal, and the warnings that SLURM, LSF and Grid Engine send before a time limit.
_NOTICES = tuple(
    signal.Signals[name]
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
    if name in signal.Signals.__members__  # Windows has none of them
)
STOP_SIGNALS = INTERRUPTS + _NOTICES

# A scheduler signals every process of a job, and torchrun then passes its own copy on.
_DUPLICATE_SECONDS = 1.0


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def signals_to_handle() -> list[signal.Signals]:
    """A notice is left alone if the user handles it, or if it is ignored, as under nohup."""
    return [*INTERRUPTS, *(n for n in _NOTICES if signal.getsignal(n) == signal.SIG_DFL)]


class Stopped(SystemExit):
    """All ranks have saved, and leave together."""


class Terminated(SystemExit):
    """A second SIGTERM has ended the process wherever it was."""


class StopRequest:
    """A context that records the first stop signal. A second interrupt ends the process."""

    def __init__(self, *, announce: bool) -> None:
        self.signal: int | None = None
        self._announce = announce
        self._pid = os.getpid()
        self._interrupted_at: float | None = None

    def __enter__(self) -> Self:
        allowed = threading.current_thread() is threading.main_thread()
        self._previous = {n: signal.signal(n, self._handle) for n in signals_to_handle() if allowed}
        return self

    def __exit__(self, *_: object) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:  # else the user has since set their own
                signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker stays, so that the step can finish
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if self.signal is None:
            self.signal, self._interrupted_at = number, None
            if self._announce:
                with suppress(OSError):  # unbuffered, as this may have interrupted a print
                    os.write(2, b"\nStopping after this step. Interrupt again to stop at once.\n")
        if number not in INTERRUPTS:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
        elif time.monotonic() - self._interrupted_at >= _DUPLICATE_SECONDS * under_torchrun():
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)
