"""What a finished run shows: its losses beside a material-only fit's, and some evaluations."""

from collections.abc import Sequence
from datetime import timedelta

import torch

from stoker.nnue.data.batch import SparseBatch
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
    "validation": "The net has learned its games by heart, and needs more. With only these, try\n"
    "a smaller model.hidden, no buckets, a lower loss.wdl or more optim.weight_decay.",
}


def format_effort(architecture: Architecture, positions: float, seconds: float) -> str:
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
    inputs = torch.full((2, len(fens), BATCH_FEATURES.max_active), -1, dtype=torch.int16)
    for row, fen in enumerate(fens):
        views = torch.tensor(features_of(fen))
        inputs[:, row, : views.shape[1]] = views
    return SparseBatch(inputs[0], inputs[1], target=torch.zeros(len(fens)))
