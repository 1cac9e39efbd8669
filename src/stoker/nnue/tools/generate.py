"""Make training data: play games in parallel and write them to one viriformat file."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import joblib

from stoker.errors import SetupError, StokerWarning
from stoker.nnue.tools.selfplay import Match, play_games
from stoker.terminal import Progress
from stoker.writing import atomic_path

# Each task starts the engine anew, so that none outlives its work.
_GAMES_IN_A_TASK = 16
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
    with atomic_path(output) as partial:
        try:
            with partial.open("wb") as file, Progress("Playing", games, "games") as progress:
                for game in _play_in_parallel(match, games, jobs):
                    file.write(game)
                    tally.add(game)
                    progress.advance()
        except (SetupError, KeyboardInterrupt):
            if tally.results:
                _rescue(partial, output, tally.results.total())
            raise
    return tally


def _rescue(partial: Path, output: Path, games: int) -> None:
    """Keep the games played so far, which may have taken hours, without replacing any file."""
    names = (output.with_stem(f"{output.stem}-unfinished-{number}") for number in count(1))
    target = next(name for name in names if not name.exists())
    with atomic_path(target) as path:
        partial.replace(path)
    warnings.warn(f"The first {games:,} games are kept in {target}.", StokerWarning, stacklevel=3)


def _play_in_parallel(match: Match, games: int, jobs: int) -> Iterator[bytes]:
    size = min(_GAMES_IN_A_TASK, -(-games // jobs))
    tasks = (
        joblib.delayed(play_games)(match, range(first, min(first + size, games)))
        for first in range(0, games, size)
    )
    for played in joblib.Parallel(jobs, return_as="generator", batch_size=1)(tasks):
        yield from played
