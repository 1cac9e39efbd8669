"""The heat map of a protein's substitutions, by position and residue, with the `plot` extra."""

import math
from pathlib import Path

import numpy as np

from stoker.esm.data.mutants import AMINO_ACIDS, WildType
from stoker.esm.writers import Rows
from stoker.writing import atomic_path

PLOT_SUFFIXES = (".png", ".svg", ".pdf")

_BY_CHEMISTRY = "GAVLIMFYWCPSTNQDEHKR"
_POSITIONS_IN_A_STRIP = 100
_MAX_STRIPS = 12  # a longer protein gets narrower columns


def save_heat_map(output: Path, wild_type: WildType, effects: Rows) -> None:
    """`effects` is [positions, AMINO_ACIDS], and NaN where a position was not scored."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure  # not pyplot, which is global and looks for a display
    from matplotlib.ticker import MaxNLocator

    scored = np.flatnonzero(np.isfinite(effects[:, 0]))
    shown = range(scored[0], scored[-1] + 1) if len(scored) else range(len(effects))
    strips = min(math.ceil(len(shown) / _POSITIONS_IN_A_STRIP), _MAX_STRIPS)
    columns = math.ceil(len(shown) / strips)
    values = effects[:, list(map(AMINO_ACIDS.index, _BY_CHEMISTRY))].T
    limit = max(np.percentile(np.abs(effects[scored]), 99), 1) if len(scored) else 1
    colours = colormaps["RdBu"].with_extremes(bad="0.75")
    size = 3 + 0.11 * min(columns, _POSITIONS_IN_A_STRIP), 0.6 + 2.6 * strips
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    first = 1 + wild_type.offset
    for strip in range(strips):
        part = shown[strip * columns : (strip + 1) * columns]
        axes, left = figure.add_subplot(strips, 1, strip + 1), first + part.start - 0.5
        image = axes.imshow(
            values[:, part],
            cmap=colours,
            vmin=-limit,
            vmax=limit,
            aspect="auto",
            interpolation="nearest",
            extent=(left, left + len(part), len(_BY_CHEMISTRY) - 0.5, -0.5),
        )
        own = np.array([_BY_CHEMISTRY.find(wild_type.sequence[index]) for index in part])
        axes.plot(first + np.array(part)[own >= 0], own[own >= 0], "k.", markersize=3)
        axes.set_xlim(left, left + columns)
        axes.set_yticks(range(len(_BY_CHEMISTRY)), _BY_CHEMISTRY, fontsize=7)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.set_xlabel("position (a dot is the wild type)")
    label = "log p(mutant) - log p(wild type)"
    figure.colorbar(image, ax=figure.axes, label=label, aspect=15 * strips, pad=0.01)
    with atomic_path(output) as partial:
        figure.savefig(partial, format=output.suffix.lower()[1:])
