"""A finished run's summary: losses beside a material-only baseline, advice, and evaluations."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.kernels.reference import SIGMOID, WinRate, position_losses
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import BATCH_FEATURES, features_of
from stoker.nnue.model.network import Network
from stoker.reading import read_lines
from stoker.terminal import format_count, format_table

_KNOWN_POSITIONS = {  # White is to move in each
    "Start position": "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w",
    "Black has no knight on b8": "r1bqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w",
    "White has no queen": "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNB1KBNR w",
}
_LEAST_CHECKS = 3  # of a validation curve that says anything
_CLEAR_CHANGE = 0.02  # as a share of the loss
_ROUNDING_NOISE = 0.001  # of a loss in int16, once the learning rate is almost 0
_OVERFITTING = (
    "the net is overfitting.\n"
    "Get more games. With only these, try a lower loss.wdl or a smaller net."
)


def fit_material(positions: SparseBatch, power: float, win_rate: WinRate = SIGMOID) -> Tensor:
    """The values of a pawn, knight, bishop, rook, queen and the move, with the least loss."""
    balance = _material_balance(positions)
    values = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([values], max_iter=50, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        mean = position_losses(balance @ values, positions.target, power, win_rate).mean()
        # The root keeps the gradient clear of the optimizer's tolerance at any power.
        loss = mean.clamp(min=1e-30) ** (1 / power)
        loss.backward()
        return loss

    optimizer.step(objective)
    return values.detach()


def material_loss(
    values: Tensor, positions: SparseBatch, power: float, win_rate: WinRate = SIGMOID
) -> float:
    output = _material_balance(positions) @ values
    return position_losses(output, positions.target, power, win_rate).mean().item()


def _material_balance(positions: SparseBatch) -> Tensor:
    """[size, 6]: own less opposing pieces of each type but the king, and a 1 for the move."""
    kinds = (positions.stm >> 6).long() + 1  # padding 0, pawns 1 and 7
    counts = kinds.new_zeros(positions.size, 13).scatter_add_(1, kinds, torch.ones_like(kinds))
    return functional.pad(counts[:, 1:6] - counts[:, 7:12], (0, 1), value=1).double()


def format_totals(architecture: Architecture, positions: float, seconds: float) -> str:
    time = f"{seconds:.1f} s" if seconds < 100 else timedelta(seconds=round(seconds))
    return f"Trained {architecture} on {format_count(positions)} positions in {time}."


def format_losses(losses: dict[str, tuple[float, float]]) -> str:
    """`losses` has the network's and the material-only fit's, for each part of the data."""
    rows = [["Loss", "network", "material only", ""]]
    for part, (own, material) in losses.items():
        change = own / material - 1 if material else 0
        verdict = f"{abs(change):.0%} {'higher' if change > 0 else 'lower'}"
        rows.append([part, f"{own:.5f}", f"{material:.5f}", verdict])
    return format_table(rows, right={1, 2, 3})


def advise(
    losses: dict[str, tuple[float, float]], curve: dict[int, float], is_fine_tune: bool
) -> str | None:
    """What the validation loss at each step shows, if it shows anything.

    Losing to the material-only fit proves little: that is fitted to this run's target, and a good
    net that is being moved to another target loses to it too.
    """
    behind = {part for part, (own, material) in losses.items() if own > material}
    if len(values := list(curve.values())) >= _LEAST_CHECKS:
        best_step = min(curve, key=curve.__getitem__)
        best, last, training = curve[best_step], values[-1], losses["training"][0]
        if last > (1 + _CLEAR_CHANGE) * best > 0:
            rise = f"The validation loss has risen {last / best - 1:.0%} since step {best_step:,}"
            return f"{rise}: {_OVERFITTING}" if training < best else f"{rise}."
        ends_at_lowest = last <= (1 + _ROUNDING_NOISE) * best
        if not ends_at_lowest and behind == {"validation"} and 2 * training < best:
            return f"The validation loss stopped falling at step {best_step:,}: {_OVERFITTING}"
        earlier = values[0] if behind else values[-1 - max(len(values) // 3, 1)]
        if ends_at_lowest and earlier > (1 + _CLEAR_CHANGE) * last:
            return "The validation loss was still falling: train longer."
    if "training" in behind and not is_fine_tune:
        return "Counting material fits the data better: train longer, or try another optim.lr."
    return None


def read_validation_curve(metrics: Path) -> dict[int, float]:
    """From a run's log, since a resumed run has seen only a part of it."""
    curve = {}
    for _, line in read_lines(metrics):
        if '"val_loss"' in line:
            with suppress(ValueError, TypeError, KeyError):  # a damaged line, or a loss of null
                row = json.loads(line)
                curve[int(row["step"])] = float(row["val_loss"])
    return curve


@torch.no_grad()
def format_evaluations(network: Network, scale: float) -> str:
    evaluations = scale * network(batch_of([*_KNOWN_POSITIONS.values()]))
    rows = zip(_KNOWN_POSITIONS, (f"{value:+z.0f}" for value in evaluations), strict=True)
    return format_table([("Evaluation", "cp"), *rows], right={1})


def batch_of(fens: Sequence[str]) -> SparseBatch:
    indices = torch.full((2, len(fens), BATCH_FEATURES.max_active), -1, dtype=torch.int16)
    for row, fen in enumerate(fens):
        active = torch.tensor(features_of(fen))
        indices[:, row, : active.shape[1]] = active
    return SparseBatch(indices[0], indices[1], target=torch.zeros(len(fens)))
