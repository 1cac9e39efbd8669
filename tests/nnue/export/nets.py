"""Architectures, nets and positions that the tests of integer nets share."""

import random
from functools import cache

import chess
import numpy as np

from stoker.nnue.export.choice import Constants
from stoker.nnue.export.net import quantise
from stoker.nnue.model.architecture import Architecture

MIRRORED_TABLE = (0, 0, 1, 1) + (2,) * 4 + (3,) * 24
FULL_TABLE = tuple((square % 8 > 3) + 2 * (square > 7) for square in range(64))

ARCHITECTURES = {
    "screlu": Architecture(32),
    "crelu": Architecture(24, "crelu"),
    "relu": Architecture(32, "relu", output_buckets=3),
    "sqrelu": Architecture(32, "sqrelu", mirror=True),
    "buckets": Architecture(32, mirror=True, king_buckets=MIRRORED_TABLE, output_buckets=8),
    "unmirrored-buckets": Architecture(16, king_buckets=FULL_TABLE),
    "pairwise": Architecture(32, "crelu", pairwise=True, output_buckets=2),
    "pairwise-screlu": Architecture(32, pairwise=True),
    "layers": Architecture(32, layers=(16, 32)),
    "layers-relu": Architecture(32, "relu", layers=(8,)),
    "everything": Architecture(32, "crelu", True, MIRRORED_TABLE, 8, True, (16, 32)),
}

_PAIRWISE = {"hidden": 16, "activation": "crelu", "pairwise": True}
MODERN = {  # the settings of a Network
    "threats": {
        **_PAIRWISE,
        "mirror": True,
        "king_buckets": MIRRORED_TABLE,
        "threats": 60144,
        "pawn_pairs": True,
        "layers": (16, 32),
        "layer_activations": ("crelu+csrelu", "screlu"),
        "output_buckets": 8,
    },
    "stockfish": {
        **_PAIRWISE,
        "mirror": True,
        "mirror_side": "efgh",
        "merged_kings": True,
        "king_buckets": MIRRORED_TABLE,
        "layers": (15, 32),
        "layer_activations": ("csrelu+crelu", "crelu"),
        "skip": "neuron",
        "psqt": True,
        "output_buckets": 8,
        "output_bucket_table": tuple(max(pieces - 1, 0) // 4 for pieces in range(33)),
    },
    "add": {
        "hidden": 24,
        "layers": (5, 10),
        "layer_activations": ("crelu+screlu", "crelu"),
        "skip": "add",
    },
    "concat": {
        "hidden": 40,
        "activation": "crelu",
        "merged_kings": True,
        "layers": (17, 3),
        "layer_activations": ("csrelu", "screlu+crelu"),
        "skip": "concat",
        "output_buckets": 3,
    },
    "one-layer": {"hidden": 8, "pawn_pairs": True, "psqt": True, "output_buckets": 2},
}


def random_weights(architecture, seed=0):
    """Weights with which activations fall below, inside and above their clipping range."""
    generator = np.random.default_rng(seed)
    return {
        name: generator.normal(
            0.01, 0.1 if name.startswith(("input.w", "features")) else 0.3, shape
        ).astype("f4")
        for name, shape in architecture.shapes.items()
    }


def random_net(architecture, constants=None):
    return quantise(random_weights(architecture), architecture, constants or Constants())


@cache
def random_fens(games=4):
    """Positions of every phase, with both sides to move and kings all over the board."""
    generator, fens = random.Random(0), []
    for _ in range(games):
        board = chess.Board()
        while board.ply() < 300 and not board.is_game_over():
            board.push(generator.choice(list(board.legal_moves)))
            if board.ply() % 9 == 0:
                fens.append(board.fen())
    return fens
