"""Plots of runs, in panels side by side, drawn with the `plot` extra."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stoker.errors import ConfigError
from stoker.lazy import require_extra
from stoker.run.report.table import History, Series, incomparable
from stoker.terminal import format_count, printable
from stoker.writing import atomic_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Panel = Callable[["Axes"], None]
"""Draws on the axes that it is given. A recipe's own panels go to `save_panels` with the rest."""

_FORMATS = ("png", "svg", "pdf")
_PANELS_IN_A_ROW = 2
_MAX_POINTS = 300
_NAME_LENGTH = 40
_LOSSES = ("loss", "val_loss")
_TITLES = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_mcc": "Validation MCC",
    "val_spearman": "Validation Spearman",
    "val_auprc": "Validation AUPRC",
}


def loss_panels(runs: Sequence[History]) -> list[Panel]:
    """The losses, and each metric that chose a run's saved model."""
    logged = [name for name in _LOSSES if any(name in run.metrics for run in runs)]
    choosing = dict.fromkeys(filter(None, (run.choosing_metric for run in runs)))
    return [partial(_draw_metric, runs, name) for name in [*logged, *choosing]]


def save_panels(panels: Sequence[Panel], output: Path) -> None:
    kind = output.suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise ConfigError(f"{output}: expected a name that ends in .png, .svg or .pdf.")
    if not panels:
        raise ConfigError("There is nothing to draw: no run has logged loss or val_loss yet.")
    require_extra("plot", "Drawing curves")
    from matplotlib.figure import Figure  # not pyplot, which is global and looks for a display

    columns = min(len(panels), _PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5.5 * columns, 4 * rows), dpi=130, layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, which="both")
        panel(axes)
    with atomic_path(output) as partial_file:
        figure.savefig(partial_file, format=kind)


def short_name(folder: Path) -> str:
    """A run's name, narrow enough for a panel. Paths mostly differ at their ends."""
    name = printable(str(folder))
    return name if len(name) <= _NAME_LENGTH else f"...{name[3 - _NAME_LENGTH :]}"


def _draw_metric(runs: Sequence[History], name: str, axes: "Axes") -> None:
    # By samples where possible, so that runs with different batch sizes compare fairly.
    shown = {index: run for index, run in enumerate(runs) if name in run.metrics}
    along = "samples" if all(run.end.get("samples") for run in shown.values()) else "step"
    lines = []
    for index, run in shown.items():
        x, y = _downsampled(run.metrics[name], along)
        dashes = ("-", "--", ":")[index // 10 % 3]  # there are ten colours
        lines += axes.plot(x, y, dashes, color=f"C{index}", marker="." if len(x) < 30 else "")
        series = run.metrics[name]
        if name == run.choosing_metric and run.saved_step in series.at["step"]:
            saved = series.at["step"].index(run.saved_step or 0)
            axes.plot(series.at[along][saved], series.values[saved], "o", color=f"C{index}")
    low, high = axes.dataLim.intervaly
    if name in _LOSSES and low > 0 and high > 10 * low:
        axes.set_yscale("log")
    differs = name in _LOSSES and incomparable(runs, name)
    note = "\nnot comparable: the targets or the data differ" if differs else ""
    axes.set(title=_TITLES[name] + note, xlabel=along)
    axes.xaxis.set_major_formatter(lambda value, _: format_count(value))
    legend = axes.legend(lines, ["" for _ in lines], frameon=False, loc="best")
    for text, run in zip(legend.get_texts(), shown.values(), strict=True):
        text.set(text=short_name(run.folder), parse_math=False)  # a name may hold $ or _


def _downsampled(series: Series, along: str) -> tuple[list[float], list[float]]:
    """The means of equal bins, which also smooths the noise of a long run."""
    points = np.array([series.at[along], series.values])
    bins = np.array_split(points, min(len(series.values), _MAX_POINTS), axis=1)
    x, y = np.array([each.mean(axis=1) for each in bins]).T
    return x.tolist(), y.tolist()
