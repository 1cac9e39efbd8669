"""Make training data: play games in parallel and write them to one viriformat file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import joblib

from stoker.nnue.selfplay import Match, play_games
from stoker.terminal import Progress
from stoker.writing import atomic_path

# Each task starts the engine anew, so that none outlives its work.
_GAMES_IN_A_TASK = 64
_RESULT_BYTE = 30


@dataclass
class Tally:
    positions: int = 0
    results: Counter[int] = field(default_factory=Counter)

    def add(self, game: bytes) -> None:
        self.positions += (len(game) - 36) // 4  # less the start position and the end mark
        self.results[game[_RESULT_BYTE]] += 1


def generate(match: Match, output: Path, games: int, jobs: int) -> Tally:
    """Write `games` games to `output`, in an order that doesn't depend on `jobs`."""
    tally = Tally()
    with (
        atomic_path(output) as partial,
        partial.open("wb") as file,
        Progress("Playing", games, "games") as progress,
    ):
        for game in _play_in_parallel(match, games, jobs):
            file.write(game)
            tally.add(game)
            progress.advance()
    return tally


def _play_in_parallel(match: Match, games: int, jobs: int) -> Iterator[bytes]:
    size = min(_GAMES_IN_A_TASK, -(-games // jobs))
    tasks = (
        joblib.delayed(play_games)(match, range(first, min(first + size, games)))
        for first in range(0, games, size)
    )
    for played in joblib.Parallel(jobs, return_as="generator", batch_size=1)(tasks):
        yield from played
