"""Terminal output: messages and progress on standard error, tables on standard output."""

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, Self, TextIO, cast

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 10.0


def printable(text: str) -> str:
    """Escape control characters and bidirectional overrides. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class _Detachable:
    """A standard stream whose output is dropped once its pipe or terminal has closed."""

    def __init__(self, stream: Callable[[], TextIO]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream(), name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream().write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream().flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            # The stream's buffer is flushed again at exit, where a failure would set the status.
            with Path(os.devnull).open("wb") as null:
                os.dup2(null.fileno(), self._stream().fileno())


@contextmanager
def surviving_closed_output() -> Iterator[None]:
    """Within this, a closed pipe or terminal fails no `print`, so work can go on to its files."""
    stdout, stderr = sys.stdout, sys.stderr
    out, err = (cast(TextIO, _Detachable(each)) for each in (lambda: stdout, lambda: stderr))
    # A stream that was closed from the start, as by `>&-`, is None, and `print` passes over it.
    with redirect_stdout(stdout and out), redirect_stderr(stderr and err):
        try:
            yield
        finally:
            print(end="", flush=True)


@cache
def _console() -> Console:
    stderr = cast(TextIO, _Detachable(lambda: sys.stderr))
    return Console(file=stderr, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    """Write a message to standard error, above the progress bar if there is one."""
    _console().print(printable(message), soft_wrap=True)


def format_count(count: float) -> str:
    """Three digits and a suffix: 950, 16.4k, 2.05M."""
    for suffix in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g}{suffix}"
        count /= 1000
    return f"{count:.3g}T"


def format_bytes(size: float) -> str:
    return re.sub(r"([kMGT]?)$", r" \1B", format_count(size), count=1)


def format_table(rows: Iterable[Sequence[object]], *, right: Collection[int] = ()) -> str:
    """Plain aligned columns. Those numbered in `right` are aligned to the right."""
    cells = [[printable(re.sub(r"[\t\n]", " ", str(cell))) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column in right else cell + padding

    return "\n".join(
        "  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip() for row in cells
    )


class Progress:
    """A bar with rate and time left on a terminal, and elsewhere a line every ten seconds.

    `total`, `completed` and the `amount` of `advance` count the same thing, such as steps or bytes.
    The rate is in `unit`s per second, and counts the `units` of `advance`: by default, `amount`.
    """

    def __init__(
        self, title: str, total: int | None, unit: str, *, completed: int = 0, show: bool = True
    ) -> None:
        self.note = ""  # shown beside the bar, such as the latest loss
        self._title, self._total, self._unit, self._show = printable(title), total, unit, show
        self._completed = self._completed_at_start = completed
        self._units = 0
        self._started = self._last_line = time.monotonic()
        self._bar: Live | None = None

    def __enter__(self) -> Self:
        if self._show and sys.stderr.isatty() and not _console().is_dumb_terminal:
            self._bar = Live(
                console=_console(),
                get_renderable=self._render,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, amount: int = 1, *, units: int | None = None) -> None:
        self._completed += amount
        self._units += amount if units is None else units
        now = time.monotonic()
        if self._show and not self._bar and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(f"{self._title}  {self._status()}")

    def _status(self) -> str:
        elapsed = max(time.monotonic() - self._started, 1e-9)
        done = self._completed - self._completed_at_start
        extent = f"{self._completed / self._total:.0%}" if self._total else f"{self._completed:,}"
        parts = [
            extent,
            printable(self.note),
            f"{format_count(self._units / elapsed)} {self._unit}/s",
        ]
        if self._total and done:
            left = max(self._total - self._completed, 0) * elapsed / done
            parts.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(filter(None, parts))

    def _render(self) -> RenderableType:
        line = Table.grid(padding=(0, 1))
        title, status = Text(self._title), Text(self._status(), no_wrap=True)
        room = _console().width - title.cell_len - status.cell_len - 2
        bar = ProgressBar(self._total, self._completed, width=max(1, min(room, 20)))
        line.add_row(title, bar, status)
        return line
