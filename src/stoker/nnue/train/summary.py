"""A finished run's summary: its losses beside a material-only baseline's, and evaluations."""

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.nn import functional

from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.kernels.reference import SIGMOID, WinRate, position_losses
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import BATCH_FEATURES, features_of
from stoker.nnue.model.network import Network
from stoker.terminal import format_count, format_table

_KNOWN_POSITIONS = {  # White is to move in each
    "Start position": "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w",
    "Black has no knight on b8": "r1bqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w",
    "White has no queen": "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNB1KBNR w",
}
_ADVICE = {  # by the first part of the data on which counting material does better
    "training": "The net has yet to learn what pieces are worth. Train for longer (most nets\n"
    "need thousands of steps), or try another optim.lr.",
    "validation": "The net is overfitting, and needs more games. With only these, try a smaller\n"
    "model.hidden, no buckets, a lower loss.wdl or more optim.weight_decay.",
}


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
    table = format_table(rows, right={1, 2, 3})
    behind = [part for part, (own, material) in losses.items() if own > material]
    return f"{table}\n{_ADVICE[behind[0]]}" if behind else table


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
