"""Chess training files of any size, made by repeating a few hundred random games."""

import random
from functools import cache
from pathlib import Path
from typing import Literal

import chess

from tests.nnue.data.encoders import ENCODERS, binpack_chain, chunk
from tests.nnue.data.games import Turn, binpack_keeps, play_game, turns_of

Phase = Literal["endgame", "middlegame"]

PIECES: dict[Phase, int] = {"endgame": 16, "middlegame": 27}  # the mean, after the default filter

_DIFFERENT_POSITIONS = 8000  # that pass the filter: too many for a branch predictor to learn
_CHUNK_BYTES = 1 << 20  # as Stockfish writes them


def write_file(path: Path, format: str, positions: int, phase: Phase = "endgame") -> Path:
    """A file from which a loader gets at least this many positions.

    Formats of whole games also hold the positions that their default filter drops, and the others
    only the kept ones, so that all formats give the same positions.
    """
    piece, kept = _piece(format, phase)
    with path.open("wb") as file:
        for _ in range(0, positions, kept):
            file.write(piece)
    return path


@cache
def _piece(format: str, phase: Phase) -> tuple[bytes, int]:
    games = _games(phase)
    kept = list(filter(binpack_keeps, turns_of(games)))
    if format == "binpack":
        chains = b"".join(map(binpack_chain, games))
        copies = -(-_CHUNK_BYTES // len(chains))
        return chunk(chains * copies), copies * len(kept)
    return ENCODERS[format](games if format in ("viri", "plain") else [kept]), len(kept)


@cache
def _games(phase: Phase) -> list[list[Turn]]:
    """Each game is cut where the mean number of pieces so far falls to the phase's."""
    rng, games = random.Random(0), []
    kept = surplus = 0
    while kept < _DIFFERENT_POSITIONS:
        game = play_game(rng, chess.Board(), 220 if phase == "endgame" else 60, wild_scores=0)
        for length, turn in enumerate(game):
            if binpack_keeps(turn):
                excess = turn.board.occupied.bit_count() - PIECES[phase]
                if surplus + excess < 0:
                    del game[length:]
                    break
                kept, surplus = kept + 1, surplus + excess
        games.append(game)
    return games
