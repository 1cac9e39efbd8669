"""The PGN reader and the writers under libFuzzer, with ASan and UBSan."""

import subprocess
from pathlib import Path

import chess
import pytest

from tests.nnue.data.games import random_games
from tests.nnue.data.reading import written
from tests.nnue.data.test_fuzzing import CSRC, SANITISED, fuzz, runs
from tests.nnue.tools.commands import cutechess_game, lichess_game
from tests.nnue.tools.test_pgn import GAME, SAVED_AS


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    program = tmp_path_factory.mktemp("fuzzer") / "pgn"
    flags = [*SANITISED, "-O0", f"-I{CSRC}", "-lm", "-o", program]
    if not runs("clang", "-xc", "/dev/null", *flags, "-Wl,--unresolved-symbols=ignore-all"):
        pytest.skip("needs clang with libFuzzer and the sanitizers")
    sources = [*CSRC.glob("chess/*.c"), *CSRC.glob("formats/*.c")]
    subprocess.run(["clang", Path(__file__).with_name("fuzz_pgn.c"), *sources, *flags], check=True)
    return program


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "limit", ["-runs=3000", pytest.param("-max_total_time=600", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_fuzzing_finds_nothing(fuzzer, tmp_path, limit):
    games = [game[-8:] for game in random_games(1, 8, chess960=True)]
    texts = [
        *map(lichess_game, games),
        *(cutechess_game(game, chess.Board.uci) for game in games),
        '[FEN "r3k2r/1P6/8/8/8/8/8/R3K2R w KQkq - 0 1"]\n1. O-O {+M3/2} e8g8 2. bxa8=Q *',
    ]
    for number, seed in enumerate([*texts, *(save(GAME) for save in SAVED_AS.values())]):
        written(tmp_path / str(number), seed)
    seeded, reached = fuzz(fuzzer, "text", tmp_path, limit)
    assert reached > seeded > 100
