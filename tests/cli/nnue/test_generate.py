import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import chess
import pytest
import torch

from stoker.errors import SetupError
from stoker.nnue import BatchLoader
from stoker.nnue.tools import datagen
from stoker.nnue.tools.datagen import (
    BLACK_WON,
    DRAWN,
    WHITE_WON,
    SelfPlaySettings,
    adjudicate,
    play_games,
)
from tests.nnue.data.games import features
from tests.nnue.train.runs import demo_games, split_games, stoker_command

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the fake engine starts from a sh script")

GUIDE = Path(__file__).parents[3] / "docs" / "nnue.md"


def write_program(path, command):
    path.write_text(f"#!/bin/sh\nexec {shlex.join(map(str, command))}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def engine(tmp_path):
    script = Path(__file__).with_name("fake_engine.py")
    return write_program(tmp_path / "an engine", [sys.executable, script])


@pytest.fixture
def play(engine, tmp_path):
    def play(*options):
        start = ["nnue", "generate", "--engine", engine, "-o", tmp_path / "games.vf"]
        return stoker_command(*start, "--games=4", "--max-plies=6", "--jobs=1", *options)

    return play


def test_the_file_holds_what_the_engine_saw_and_said(play, tmp_path):
    long_games = ["--games=12", "--max-plies=120", "--resign=9000", "--depth=3"]
    result = play(*long_games, f"--option=Diary={tmp_path / 'diary'}")
    searches = [line.split("|") for line in (tmp_path / "diary").read_text().splitlines()]
    with BatchLoader(tmp_path / "games.vf", 4096, 1000, 0, shuffle=False, filter=False) as loader:
        (batch,) = loader
    boards = [chess.Board(fen) for fen, *_ in searches]
    assert [sorted(row[row >= 0].tolist()) for row in batch.stm] == [
        features(board, board.turn) for board in boards
    ]
    scores = torch.tensor([int(score) for _, score, *_ in searches])
    torch.testing.assert_close(batch.target, (scores / 1000).sigmoid())
    assert {tuple(limit) for _, _, *limit in searches} == {("depth", "3")}
    assert f"Wrote 12 games with {len(searches):,} positions" in result.stderr

    games = split_games((tmp_path / "games.vf").read_bytes())
    kinds = {move >> 14 for game in games for move, _ in struct.iter_unpack("<Hh", game[32:])}
    assert kinds == {0, 1, 2, 3}  # ordinary, en passant, castling and promotion
    assert {game[24] >> 7 for game in games} == {0, 1}  # either side starts
    assert len({game[:24] for game in games}) == 12


def test_games_depend_on_the_seed_and_not_on_the_jobs(play, tmp_path):
    def games(*options):
        assert play(*options).exit_code == 0
        return (tmp_path / "games.vf").read_bytes()

    assert games("--jobs=2") == games() != games("--seed=1")


def test_a_mate_score_is_whites_and_beyond_the_default_filter(play, tmp_path):
    play("--option=Fault=mate", "--games=1")
    game = (tmp_path / "games.vf").read_bytes()
    first, second = struct.unpack_from("<2xh2xh", game, 32)
    assert first == -second == (-31997 if game[24] >> 7 else 31997)


@pytest.mark.parametrize(
    ("fen", "moves", "scores", "result"),
    [
        (chess.STARTING_FEN, "f3 e5 g4 Qh4", [0] * 4, BLACK_WON),
        ("7k/8/6K1/8/8/8/8/R7 w - - 99 80", "Ra8", [0], WHITE_WON),
        ("7k/8/6K1/8/8/8/8/R7 w - - 99 80", "Ra7", [900], DRAWN),
        ("7k/8/6K1/8/8/8/8/5Q2 w", "Qf7", [900], DRAWN),
        (chess.STARTING_FEN, "Nf3 Nf6 Ng1 Ng8 " * 2, [50] * 8, DRAWN),
        (chess.STARTING_FEN, "Nf3 Nf6 Ng1 Ng8", [50] * 4, None),
        (chess.STARTING_FEN, "", [0] + [500] * 4, WHITE_WON),
        (chess.STARTING_FEN, "", [-500] * 4, BLACK_WON),
        (chess.STARTING_FEN, "", [500, 500, 499, 500], None),
        (chess.STARTING_FEN, "", [0] * 59, None),
        (chess.STARTING_FEN, "", [90] * 50 + [-10] * 10, DRAWN),
        (chess.STARTING_FEN, "", [90] * 79 + [-200], BLACK_WON),
        (chess.STARTING_FEN, "", [90] * 79 + [199], DRAWN),
    ],
)
def test_games_end_by_the_rules_or_by_their_scores(fen, moves, scores, result):
    board = chess.Board(fen)
    for move in moves.split():
        board.push_san(move)
    settings = SelfPlaySettings(
        "", {}, 1, None, random_plies=0, max_plies=80, resign=500, timeout=1, seed=0
    )
    assert adjudicate(board, scores, settings) == result


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--engine=no-such-engine"], "Could not start the engine no-such-engine"),
        (["--option=Fault=crash"], "died"),
        (["--option=Fault=illegal"], "e4e4"),
        (["--option=Fault=no score"], "it gave no score for"),
        (["--option=Fault=hang", "--timeout=1"], "within"),
        (["--option=Colour=red"], "does not support option Colour"),
        (["--option=Hash"], "NAME=VALUE"),
    ],
)
def test_a_bad_engine_gets_one_message_and_spoils_no_file(play, tmp_path, options, message):
    (tmp_path / "games.vf").write_text("earlier")
    result = play(*options)
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: ")
    assert message in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["an engine", "games.vf"]
    assert (tmp_path / "games.vf").read_text() == "earlier"


def test_a_program_that_does_not_speak_uci_is_given_up(play, tmp_path):
    silent = write_program(tmp_path / "silent", ["sleep", "60"])
    assert "didn't answer `uci` within 1 s" in play(f"--engine={silent}", "--timeout=1").stderr


def test_the_engine_is_not_written_over(play, engine):
    assert "is also an input" in play("-o", engine).stderr


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SetupError])
def test_games_from_before_a_failure_are_kept(play, tmp_path, monkeypatch, stop):
    def play_until_stopped(settings, numbers):
        if numbers.start:
            raise stop
        return play_games(settings, numbers)

    monkeypatch.setattr(datagen, "play_games", play_until_stopped)
    (tmp_path / "games-unfinished-1.vf").write_text("earlier")
    assert "The first 16 games are kept in" in play("--games=40").stderr
    assert len(split_games((tmp_path / "games-unfinished-2.vf").read_bytes())) == 16
    assert not (tmp_path / "games.vf").exists()


@pytest.mark.parametrize(
    "games", [6, pytest.param(None, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_the_recorded_command_makes_the_demos_games(tmp_path, games):
    stockfish = shutil.which("stockfish", path=f"{os.environ['PATH']}:/usr/games")
    if not stockfish or b"Stockfish 15.1 " not in subprocess.check_output([stockfish, "quit"]):
        pytest.skip("needs Stockfish 15.1, as in Debian 12")
    recorded = re.search(r"^stoker (nnue generate .*demo\.vf.*)$", GUIDE.read_text(), re.MULTILINE)
    fewer = [f"--games={games}", "--jobs=1"] if games else []
    stoker_command(*recorded[1].split(), f"--engine={stockfish}", "-o", tmp_path / "new.vf", *fewer)
    assert split_games((tmp_path / "new.vf").read_bytes()) == demo_games()[:games]
