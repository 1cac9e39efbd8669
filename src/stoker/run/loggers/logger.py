"""`Logger`, the interface of a destination for metrics. No torch."""

from pathlib import Path
from typing import Any, Literal

Metric = float | str | None
Row = dict[str, Metric]  # one step's metrics, after its PROGRESS_KEYS
Status = Literal["finished", "stopped", "failed"]


class Logger:
    """A destination for a run's metrics. Override `log`, and whatever else you need.

    It is called on rank 0, in the loop's thread. An exception in it never stops training: the
    logger is closed, opened again later, and then given the rows that it has missed.
    """

    def open(self, *, id: str, dir: Path, step: int, config: dict[str, Any]) -> int | None:
        """Begin the run `id`, or carry it on. It is in the folder `dir`, and has finished `step`.

        Return the last step that the destination holds, to get the rows after it. With None, the
        run's own record of what it has given this logger decides.
        """
        return None

    def log(self, row: Row) -> None:
        """Record a step's metrics. No metric comes twice for a step, even after a resume."""
        raise NotImplementedError(f"{type(self).__name__} has no log method")

    def flush(self) -> None:
        """Called before each checkpoint."""

    def close(self, status: Status) -> None:
        """`status` is "stopped" after a signal, and "failed" after an error."""
