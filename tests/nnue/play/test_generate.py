import re
import struct
from pathlib import Path

import chess
import pytest
import torch

from stoker.errors import SetupError
from stoker.nnue import BatchLoader
from stoker.nnue.play import generate
from tests.nnue.data.games import features
from tests.nnue.play.engines import find_stockfish, write_program
from tests.nnue.train.runs import demo_games, split_games, stoker_command

GUIDE = Path(__file__).parents[3] / "docs" / "nnue.md"


@pytest.fixture
def play(engine, tmp_path):
    def play(*options):
        start = ["nnue", "generate", "--engine", engine, "-o", tmp_path / "games.vf"]
        return stoker_command(*start, "--games=4", "--max-plies=6", "--jobs=1", *options)

    return play


@pytest.mark.parametrize("variant", ["standard", "double-chess960"])
def test_the_file_holds_what_the_engine_saw_and_its_exact_scores(play, tmp_path, variant):
    long_games = ["--games=12", "--max-plies=120", "--resign=9000", "--depth=3"]
    result = play(*long_games, f"--option=Diary={tmp_path / 'diary'}", f"--variant={variant}")
    searches = [line.split("|") for line in (tmp_path / "diary").read_text().splitlines()]
    with BatchLoader(tmp_path / "games.vf", 4096, 1000, 0, shuffle=False, filter=False) as loader:
        (batch,) = loader
    boards = [chess.Board(fen, chess960=True) for fen, *_ in searches]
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
    ("options", "message"),
    [
        (["--engine=no-such-engine"], "Could not start the engine no-such-engine"),
        (["--option=Fault=crash"], "died"),
        (["--option=Fault=illegal"], "e4e4"),
        (["--option=Fault=no score"], "it gave no score for"),
        (["--option=Fault=hang", "--timeout=1"], "within"),
        (["--option=Colour=red"], "does not support option Colour"),
        (["--option=Hash"], "NAME=VALUE"),
        (["--option=Hash=65"], "expected a whole number from 1 to 64"),
        (["--option=Seed=1\nquit"], "expected one line"),
        (["--option=UCI_Chess960=true"], "--variant"),
        (["--max-opening-score=1"], "None of 200 openings"),
        (["--option=Fault=crash", "--jobs=2"], "died with status 3"),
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


def test_replacing_earlier_games_is_warned_of(play):
    assert ["will be replaced" in play().stderr for _ in range(2)] == [False, True]


def test_a_missing_net_is_warned_of(play):
    assert "found no file typo.bin" in play("--option=EvalFile=typo.bin", "--games=1").stderr


def test_the_engine_is_not_written_over(play, engine):
    assert "is also an input" in play("-o", engine).stderr


@pytest.mark.parametrize(("stop", "tail"), [(KeyboardInterrupt, 41), (SetupError, 0)])
def test_a_stopped_job_carries_on_to_the_same_file(play, tmp_path, monkeypatch, stop, tail):
    played, play_one = [], generate._play

    def play_until_stopped(engine, settings, number):
        played.append(number)
        if len(played) == 6:
            raise stop
        return play_one(engine, settings, number)

    play("--games=8", "-o", "whole.vf")
    whole = Path("whole.vf").read_bytes()
    monkeypatch.setattr(generate, "_play", play_until_stopped)
    assert "The first 5 games are in" in play("--games=8").stderr
    (unfinished,) = tmp_path.glob("games*")
    with unfinished.open("ab") as file:  # as a kill, or a power cut, leaves it
        file.write(whole[:tail] or bytes(4096))
    assert "has 5 games already" in play("--games=4").stderr
    assert "is left as it is" in play("--games=1", "--seed=1").stderr
    assert "Wrote 8 games with 48 positions" in play("--games=8").stderr
    assert played == [0, 1, 2, 3, 4, 5, 0, 5, 6, 7]
    assert [path.read_bytes() for path in tmp_path.glob("*games*")] == [whole]


def test_games_start_from_the_book_and_lopsided_ones_are_drawn_again(play, tmp_path):
    even, lopsided = "r3k3/8/8/8/8/8/8/R3K3 w - - 0 1", "4k3/8/8/8/8/8/8/QQ2K3 b - - 0 1"
    Path("book.epd").write_text(f"{even}\n{lopsided}\n")

    def starts(*options):
        play("--book=book.epd", "--games=2", "--max-plies=1", "--option=Diary=diary", *options)
        searches = Path("diary").read_text().splitlines()
        Path("diary").unlink()
        games = split_games(Path("games.vf").read_bytes())
        scores = [abs(struct.unpack_from("<h", game, 34)[0]) for game in games]
        return {line.split("|")[0] for line in searches}, max(scores)

    assert starts() == ({even, lopsided}, 1783)
    assert starts("--max-opening-score=300")[1] == 17


@pytest.mark.parametrize(
    "games", [6, pytest.param(None, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_the_recorded_command_makes_the_demos_games(tmp_path, games):
    stockfish = find_stockfish()
    recorded = re.search(r"^stoker (nnue generate .*demo\.vf.*)$", GUIDE.read_text(), re.MULTILINE)
    fewer = [f"--games={games}", "--jobs=1"] if games else []
    stoker_command(*recorded[1].split(), f"--engine={stockfish}", "-o", tmp_path / "new.vf", *fewer)
    assert split_games((tmp_path / "new.vf").read_bytes()) == demo_games()[:games]
