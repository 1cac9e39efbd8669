"""Chess training files of any size, made by repeating a few hundred random games."""

import random
from functools import cache
from pathlib import Path

import chess

from tests.nnue.data.encoders import ENCODERS, binpack_chain, chunk
from tests.nnue.data.games import Turn, play_game, turns_of

_GAMES = 150  # about 20,000 positions: too many for a branch predictor to learn
_CHUNK_BYTES = 1 << 20  # as Stockfish writes them


@cache
def games() -> list[list[Turn]]:
    rng = random.Random(0)
    return [
        play_game(rng, chess.Board(), rng.randint(60, 220), wild_scores=0) for _ in range(_GAMES)
    ]


def write_file(path: Path, format: str, positions: int) -> Path:
    """At least this many positions, before any filter."""
    if format == "binpack":
        chains = b"".join(map(binpack_chain, games()))
        copies = -(-_CHUNK_BYTES // len(chains))
        piece = chunk(chains * copies)
    else:
        copies, piece = 1, ENCODERS[format](games())
    with path.open("wb") as file:
        for _ in range(0, positions, copies * len(turns_of(games()))):
            file.write(piece)
    return path
