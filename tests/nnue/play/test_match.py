import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import chess.pgn
import pytest

from stoker.nnue.model.architecture import Architecture
from stoker.nnue.play import game, static_eval
from stoker.nnue.play import match as matches
from stoker.nnue.play.elo import estimate_elo
from stoker.nnue.play.engine import EngineSettings
from stoker.nnue.play.generate import SelfPlay
from stoker.nnue.play.openings import Openings
from stoker.nnue.play.sides import Side
from tests.nnue.play.engines import write_engine, write_random_net
from tests.nnue.train.runs import stoker_command


@pytest.fixture
def match(engine, monkeypatch):
    monkeypatch.setattr(static_eval, "_LATE_SECONDS", (0,))
    for seed, name in enumerate(["a.bin", "b.bin"]):
        write_random_net(Path(name), seed)

    def match(*options, nets=("a.bin", "b.bin"), engines=(engine,)):
        usual = ["--games=4", "--max-plies=12", "--jobs=1", "--json", "--pgn=games.pgn"]
        programs = [f"--engine={path}" for path in engines]
        return stoker_command("nnue", "match", *nets, *programs, *usual, *options)

    return match


def read_games():
    with Path("games.pgn").open() as file:
        return list(iter(lambda: chess.pgn.read_game(file), None))


def moves_played():
    return [(each.headers["Round"], list(each.mainline_moves())) for each in read_games()]


def test_the_result_is_that_of_the_pgn(match):
    shutil.copy("a.bin", "b.bin")  # so that the sides agree on scores, and either can win
    Path("b.bin.json").unlink()
    options = ["--games=15", "--max-plies=20", "--resign=1", "--variant=chess960"]
    result, games = json.loads(match(*options, "--option-b=Seed=1").stdout), read_games()
    assert not any(each.errors for each in games)
    assert [each.headers["White"] for each in games] == ["a.bin", "b.bin Seed=1"] * 8
    openings = [(g.board(), list(g.mainline_moves())[:8]) for g in games]
    assert openings[::2] == openings[1::2]
    assert len({board.fen() for board, _ in openings}) == 8
    whites = [["0-1", "1/2-1/2", "1-0"].index(each.headers["Result"]) for each in games]
    pairs = [first + 2 - second for first, second in zip(whites[::2], whites[1::2], strict=True)]
    assert result["pentanomial"] == list(map(pairs.count, range(5)))
    assert len(set(pairs)) > 1
    assert (result["elo"], result["error"], result["rough"]) == estimate_elo(result["pentanomial"])
    assert (result["games"], 2 * result["wins"] + result["draws"]) == (16, sum(pairs))


def test_a_stopped_match_carries_on_to_the_same_games(match):
    whole = match("--games=6", "--no-verify", "--jobs=2").stdout
    moves, content = moves_played(), Path("games.pgn").read_bytes()
    starts = [content.index(f'[Round "{round}"]'.encode()) for round in ("2.1", "2.2", "3.1")]
    for cut in (5, starts[1] + 300, content.rindex(b"[Event", 0, starts[2]) - 1):
        Path("games.pgn").write_bytes(content[:cut] + bytes(100))
        assert (match("--games=6", "--no-verify").stdout, moves_played()) == (whole, moves)
    content = Path("games.pgn").read_bytes()
    assert match("--games=6", "--no-verify").stdout == whole
    assert Path("games.pgn").read_bytes() == content


def frozen_settings():
    openings = Openings(0, 8, book=(chess.STARTING_FEN,), max_score=200)
    return game.Limit(nodes=500), game.Adjudication(400, 1000), openings


def test_stopped_jobs_of_the_second_release_are_found_and_read():
    """Their files are named by these IDs, so with others they would start again."""
    engines = [EngineSettings("absent", {"Hash": size}) for size in "12"]
    sides = Side("a", engines[0]), Side("b", engines[1])
    frozen = matches.Match(sides, *frozen_settings())
    assert (frozen.id, SelfPlay(engines[0], *frozen_settings()).id) == ("2ca57deae7", "d7a3e4e6d5")
    pgn = Path(shutil.copy(Path(__file__).parent / "fixtures" / "match.pgn", "."))
    assert matches.play_match(frozen, pgn, 2, None, 1).pentanomial == [0, 0, 1, 1, 0]


def test_another_file_is_never_added_to_or_cut(match):
    match("--no-verify")
    ours = Path("games.pgn").read_text()
    for content, option in [
        (ours, "--nodes=7"),
        ("my notes", "--seed=0"),
        (ours.replace("\n\n", "\n"), "--seed=0"),
        (ours + '[Event "mine"]\n\n1. e4 *\n', "--seed=0"),
        (ours.replace('"2.1"', '"7.1"'), "--seed=0"),
    ]:
        Path("games.pgn").write_text(content)
        assert "Give another --pgn" in match("--no-verify", option).stderr
        assert Path("games.pgn").read_text() == content


@pytest.mark.parametrize(
    ("fault", "kind", "options"),
    [
        ("late crash", "crash", []),
        ("late illegal", "illegal move", []),
        ("late hang", "hang", ["--tc=0.05", "--option-a=Fault=", "--games=2"]),
    ],
)
def test_a_fault_loses_the_game_and_is_counted(match, monkeypatch, fault, kind, options):
    monkeypatch.setattr(game, "_HUNG_SECONDS", 3)
    monkeypatch.setattr(game, "_OVERSTEP_SECONDS", 60)
    result = match(f"--option-b=Fault={fault}", "--resign=9999", *options)
    counts = json.loads(result.stdout)
    assert counts["faults"] == {"a": {}, "b": {kind: counts["games"]}}
    assert counts["wins"] == counts["games"] == len(read_games())
    assert result.stderr.count(f"lost in round 1 ({kind})") == 1


def test_a_fault_while_an_opening_is_scored_is_reported(match):
    result = match("--no-verify", "--option-b=Fault=crash", "--max-opening-score=9", "--games=2")
    assert "b.bin Fault=crash could not score an opening in round 1 (crash)" in result.stderr


def test_engines_get_their_clocks_and_lose_on_time(match):
    options = ["--no-verify", "--games=2", "--max-plies=3", "--option=Diary=diary"]
    match("--tc=100+20", *options)
    searches = [line.split("|") for line in Path("diary").read_text().splitlines()[:2]]
    assert " ".join(searches[0][2:]) == "wtime 100000 btime 100000 winc 20000 binc 20000"
    mover, other = (3, 5) if " w " in searches[0][0] else (5, 3)
    assert int(searches[1][other]) == 100_000 < int(searches[1][mover]) <= 120_000
    slow = match("--tc=0.01", "--option=Fault=slow", "--pgn=slow.pgn", *options)
    assert json.loads(slow.stdout)["faults"] == {side: {"time forfeit": 1} for side in "ab"}


def test_an_sprt_stops_at_its_bound(match):
    options = ["--no-verify", "--option-b=Fault=illegal", "--games=1000", "--sprt", 0, 200]
    result = json.loads(match(*options).stdout)
    # Each pair that is won adds log(0.76/0.5), and the bound is log(19).
    assert (result["games"], result["sprt"]["accepted"]) == (16, "H1")
    assert json.loads(match(*options).stdout) == result


def test_repeated_games_are_not_counted_twice(match):
    result = json.loads(match("--no-verify", "--random-plies=0", "--games=20").stdout)
    different = {str(moves) for _, moves in moves_played()[::2]}
    assert result["games"] == 2 * len(different) == 20 - result["repeated_games"] < 20


@pytest.mark.parametrize("prints", ["", "nothing"])
def test_a_net_that_the_engine_ignores_is_refused(match, prints):
    write_random_net(Path("b.bin"), architecture=Architecture(16))
    assert "b.bin was not loaded" in match(f"--option=Prints={prints}").stderr
    assert not Path("games.pgn").exists()


def test_sides_that_are_the_same_are_refused(match, tmp_path):
    shutil.copy("a.bin", "copy.bin")
    assert "are identical: the same" in match(nets=["a.bin", "copy.bin"]).stderr
    engines = [write_engine(tmp_path / name, name) for name in ("one", "two")]
    assert "are identical in play" in match(nets=[], engines=engines).stderr


def test_equal_nets_are_refused_where_searches_do_not_repeat(match):
    Path("b.bin").write_bytes(Path("a.bin").read_bytes()[:-1] + b"?")  # in the padding
    shutil.copy("a.bin.json", "b.bin.json")
    assert "are identical in play" in match("--option=Seed=clock").stderr


def test_a_net_that_is_given_as_an_option_is_checked_too(match):
    def with_options(net):
        return match("--option-a=EvalFile=a.bin", f"--option-b=evalfile={net}", nets=[])

    write_random_net(Path("large.bin"), architecture=Architecture(16))
    assert "large.bin was not loaded" in with_options("large.bin").stderr
    assert "found no file typo.bin" in with_options("typo.bin").stderr
    assert json.loads(with_options("b.bin").stdout)["games"] == 4


@pytest.mark.skipif(os.name == "nt", reason="needs process groups")
@pytest.mark.parametrize(("name", "jobs"), [("SIGTERM", 1), ("SIGHUP", 2)])
def test_no_engine_outlives_a_match(engine, name, jobs):
    options = [f"--engine={engine}", f"--jobs={jobs}", "--no-verify", "--option=Fault=stuck"]
    command = [sys.executable, "-m", "stoker", "nnue", "match", *options]
    with subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # in case of nohup
    ) as process:
        while len(marks := list(Path().glob("*.pid"))) < jobs:
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, signal.Signals[name])
    for mark in marks:
        with pytest.raises(ProcessLookupError):
            os.kill(int(mark.stem), signal.SIGKILL)
    assert process.returncode == 128 + signal.Signals[name]


def test_two_engines_must_have_the_nets_that_are_named(match, tmp_path):
    engines = [write_engine(tmp_path / name, f"{name}.bin") for name in "ab"]
    assert "b.bin was not loaded" in match(nets=["b.bin", "a.bin"], engines=engines).stderr
    assert json.loads(match(engines=engines).stdout)["games"] == 4


def test_a_new_engine_behind_the_same_script_is_another_match(match, tmp_path):
    engines = [write_engine(tmp_path / name, f"{name}.bin") for name in "ab"]
    match(nets=[], engines=engines)
    write_random_net(Path("a.bin"), seed=2)
    assert "Give another --pgn" in match(nets=[], engines=engines).stderr


def test_an_engine_that_misreads_its_net_is_warned_of(match):
    result = match("--option-b=Bug=transposed")
    assert (result.exit_code, result.stderr.count("doesn't evaluate b.bin")) == (0, 1)


def test_the_report_shows_a_match_for_both_runs(match, monkeypatch):
    def play_while_a_run_goes_on(*arguments):
        tally = play_match(*arguments)
        Path("b/quantised.bin").write_bytes(b"trained on")
        return tally

    play_match = matches.play_match
    monkeypatch.setattr(matches, "play_match", play_while_a_run_goes_on)
    for name in "ab":
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text('{"step": 1}\n')
        shutil.copy(f"{name}.bin", f"{name}/quantised.bin")
    match("--no-verify", "--option-b=Fault=illegal", nets="ab")
    first, second = stoker_command("report", "a", "b").stdout.splitlines()[-2:]
    assert " ".join(first.split()) == (
        "a b Fault=illegal +470 ± 584 4 5,000 nodes 4 games lost by faults"
    )
    assert second.split()[:3] == ["b", "a", "-470"]
    assert second.endswith("the net has since been replaced")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["c.bin"], "Expected two nets or none"),
        (["--tc=40/60"], "as in 8+0.08"),
        (["--sprt", 5, 0], "the lower Elo first"),
        (["--no-verify", "--pgn=a.bin"], "expected a game of this match"),
        (["--option-a=Fault=crash"], "can't play"),
    ],
)
def test_bad_arguments(match, options, message):
    assert message in match(*options).stderr
