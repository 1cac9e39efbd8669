"""The panels that `stoker report` adds for a chess run."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.errors import StokerError
from stoker.messages import warn
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.train.config import NnueConfig, NnueLoss
from stoker.nnue.train.load import find_weights, load_network, read_run_config
from stoker.nnue.train.validation import read_validation
from stoker.run.report.plots import Panel, short_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Values = NDArray[np.float64]

_PIECES = ("Pawn", "Knight", "Bishop", "Rook", "Queen", "King")
MAX_RUNS = 8
_POSITIONS = 1 << 15
MAX_SCORE = 8  # in units of the scale. Beyond it, a float32 target hardly tells scores apart
_RIDGE = 10.0  # as if each square had been seen this often with its piece's mean value
MIN_OCCURRENCES = 10


def chess_panels(folders: Sequence[Path]) -> list[Panel]:
    """Two panels for each run, or a warning if its weights or data can't be read."""
    panels: list[Panel] = []
    if len(folders) > MAX_RUNS:
        warn(f"Only the first {MAX_RUNS} runs get chess panels.")
    for folder in folders[:MAX_RUNS]:
        try:
            panels += _panels_of(folder)
        except StokerError as error:
            warn(f"No chess panels for {folder}: {error}")
    return panels


def fit_piece_squares(positions: SparseBatch, scores: Values) -> Values:
    """[6, 64]: the piece-square table that best fits `scores`, from its owner's perspective.

    A network has no such table, so this is a ridge regression. Rarely seen squares are NaN.
    Both sides always have a king, so only the differences between its squares mean anything.
    """
    side, rows = 6 * 64, torch.arange(positions.size)[:, None]
    counts = torch.zeros(positions.size, side + 1)  # the last is for padding and opposing pieces
    for sign, pieces in ((1, positions.stm), (-1, positions.nstm)):
        own = torch.where((pieces >= 0) & (pieces < side), pieces, side).long()
        counts[rows, own] += sign
    counts[:, side] = 1  # and is then the intercept: the value of having the move
    occurrences = counts[:, :side].count_nonzero(dim=0).numpy().reshape(6, 64)

    # Each value is pulled towards its piece's mean, and not towards zero.
    spread = np.kron(np.eye(6), np.eye(64) - 1 / 64)
    penalty = _RIDGE * np.pad(spread, (0, 1)) + 1e-6 * np.eye(side + 1)
    moments = (counts.T @ torch.from_numpy(scores).float()).numpy()
    values = np.linalg.solve((counts.T @ counts).numpy() + penalty, moments)[:side].reshape(6, 64)
    return np.where(occurrences >= MIN_OCCURRENCES, values, np.nan)


def _panels_of(folder: Path) -> list[Panel]:
    weights = find_weights(folder)
    config = read_run_config(weights)
    positions, scale = _scored_positions(config), config.loss.scale
    with torch.no_grad():
        predicted = scale * load_network(weights, config).eval()(positions).double().numpy()
    true = scale * positions.target.double().logit().numpy()
    in_range = np.abs(true) <= MAX_SCORE * scale
    if not (in_range.any() and np.isfinite(predicted).all()):
        raise StokerError("its scores, or the network's, are all out of range.")
    name, part = short_name(folder), "validation" if config.data.validation else "training"
    return [
        partial(_draw_scores, name, part, true[in_range], predicted[in_range]),
        partial(_draw_boards, name, fit_piece_squares(positions, predicted)),
    ]


def _scored_positions(config: NnueConfig) -> SparseBatch:
    """Validation positions, or else training ones, whose target is `sigmoid(score/scale)`."""
    data = config.data
    changes: dict[str, object] = {
        "validation": data.validation or data.train,
        "validation_positions": _POSITIONS,
    }
    if not data.library:
        changes["filter"] = data.filter.model_copy(update={"skip_unscored": True})
    sections = {
        "data": data.model_copy(update=changes),
        "loss": NnueLoss(wdl=0.0, scale=config.loss.scale),
        "train": config.train.model_copy(update={"stages": None}),  # a stage may set a wdl
    }
    if not (positions := read_validation(config.model_copy(update=sections))):
        raise StokerError("it has no positions with scores.")
    return positions


def _draw_scores(name: str, part: str, true: Values, predicted: Values, axes: "Axes") -> None:
    limit = max(1.1 * float(np.quantile(np.abs(true), 0.98)), 10)
    bounds = (-limit, limit)
    axes.hexbin(
        true, predicted, gridsize=60, extent=(*bounds, *bounds), bins="log", cmap="viridis", lw=0.2
    )
    axes.axline((0, 0), slope=1, color="crimson", linewidth=0.8)
    axes.set(xlim=bounds, ylim=bounds, xlabel="score in the data", ylabel="network's score")
    axes.set_title(f"{name}\npredicted against true scores", parse_math=False)
    lines = [
        f"{len(true):,} {part} positions",
        f"median error {np.median(abs(true - predicted)):.0f}",
    ]
    if true.std() and predicted.std():
        lines.append(f"correlation {np.corrcoef(true, predicted)[0, 1]:.3f}")
    axes.text(0.03, 0.97, "\n".join(lines), transform=axes.transAxes, va="top", fontsize=9)


def _draw_boards(name: str, values: Values, axes: "Axes") -> None:
    medians = np.array([np.nanmedian(row) if np.isfinite(row).any() else np.nan for row in values])
    bonuses = values - medians[:, None]
    limit = max(float(np.quantile(np.abs(np.nan_to_num(bonuses)), 0.98)), 1)
    axes.set_axis_off()
    axes.set_title(f"{name}\npiece-square values", parse_math=False)
    for index, piece in enumerate(_PIECES):
        board = axes.inset_axes((0.31 * (index % 3), 0.5 - 0.52 * (index // 3), 0.29, 0.42))
        board.set_facecolor("0.75")
        squares = board.imshow(
            bonuses[index].reshape(8, 8), "RdBu", vmin=-limit, vmax=limit, origin="lower"
        )
        has_value = piece != "King" and np.isfinite(medians[index])
        board.set_title(f"{piece} {medians[index]:.0f}" if has_value else piece, size=9, pad=3)
        board.set_xticks(range(8), list("abcdefgh"))
        board.set_yticks(range(8), list("12345678" if index % 3 == 0 else " " * 8))
        board.tick_params(length=0, labelsize=7, pad=2)
    bar = axes.figure.colorbar(squares, cax=axes.inset_axes((0.93, 0.1, 0.02, 0.72)))
    bar.ax.tick_params(labelsize=7)
    bar.set_label("more than on the piece's median square", size=8)
