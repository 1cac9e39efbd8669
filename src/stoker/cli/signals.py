"""For commands that start processes, which must not outlive them."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """On SIGTERM or a closed terminal, exit through an exception that cleans up, as on Ctrl-C."""

    def leave(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # a second copy would interrupt the cleaning up
        sys.exit(128 + number)

    with ExitStack() as stack:
        for number in signal.Signals:
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, leave)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
