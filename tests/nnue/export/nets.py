"""Architectures, nets and positions that the tests of integer nets share."""

import random
from functools import cache

import chess
import numpy as np

from stoker.nnue.export.layout import Constants, quantise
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


def random_weights(architecture, seed=0):
    """Weights with which activations fall below, inside and above their clipping range."""
    generator = np.random.default_rng(seed)
    return {
        name: generator.normal(0.01, 0.1 if name == "input.weight" else 0.3, shape).astype("f4")
        for name, shape in architecture.shapes.items()
    }


def random_net(architecture, constants=None):
    return quantise(random_weights(architecture), architecture, constants or Constants())


@cache
def random_fens():
    """Positions of every phase, with both sides to move and kings all over the board."""
    generator, fens = random.Random(0), []
    for _ in range(4):
        board = chess.Board()
        while board.ply() < 300 and not board.is_game_over():
            board.push(generator.choice(list(board.legal_moves)))
            if board.ply() % 9 == 0:
                fens.append(board.fen())
    return fens
