from pathlib import Path

import chess
import pytest

from stoker.nnue.model.architecture import Architecture
from stoker.nnue.play import static_eval
from stoker.nnue.play.positions import spread_positions
from tests.nnue.play.engines import write_engine, write_random_net
from tests.nnue.train.runs import stoker_command


@pytest.fixture
def check(engine, monkeypatch):
    monkeypatch.setattr(static_eval, "_LATE_SECONDS", (0,))
    write_random_net(Path("net.bin"))
    return lambda *options: stoker_command("nnue", "check", "net.bin", "--engine", engine, *options)


def test_the_positions_reach_every_bucket():
    boards = spread_positions()
    kings = {(color, b.turn, b.king(color)) for b in boards for color in chess.COLORS}
    assert len(kings) == 2 * 2 * 64
    assert len({(b.turn, b.occupied.bit_count()) for b in boards}) == 2 * 30
    assert len({(b.king(True) % 8 > 3, b.king(False) % 8 > 3) for b in boards}) == 4
    assert all(b.is_valid() and not b.is_check() for b in boards)


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ([], "agree exactly"),
        (["--option=Prints=pawns"], "for White, times 100"),
        (["--option=Prints=raw"], 'prints "Raw eval'),
        (["--option=Prints=raweval"], "`raweval` prints"),
        (["--option=Prints=odd", r"--eval-pattern=\[(.*)\]"], "agree exactly"),
        (["--option=Bug=material"], "scaled by material, from 0.77 to 1.07"),
    ],
)
def test_an_engine_that_is_right_passes(check, options, shown):
    result = check(*options)
    assert (result.exit_code, shown in result.stdout) == (0, True), result.output


@pytest.mark.parametrize(
    ("bug", "cause"),
    [
        ("scale", "as if its scale were 300 and not 400"),
        pytest.param("sign", "the sign", marks=pytest.mark.slow),
        pytest.param("tempo", "stoker's +20", marks=pytest.mark.slow),
        ("transposed", "layers.0.weight (output buckets) transposed"),
        ("no mirror", "doesn't mirror"),
        pytest.param("no flip", "doesn't flip the ranks", marks=pytest.mark.slow),
        ("bucket formula", "(pieces - 1) / 8"),
        pytest.param("crelu", "activates with crelu", marks=pytest.mark.slow),
        ("one head", "output bucket 2."),
        pytest.param("king table", "a king on rank 2", marks=pytest.mark.slow),
    ],
)
def test_a_mistake_is_named(check, bug, cause):
    result = check(f"--option=Bug={bug}", "--eval-command=eval")
    assert result.exit_code == 1
    assert cause in result.stdout.split("Likely cause: ")[1]
    stated, _, fen = result.stdout.split("position\n")[1].splitlines()[0].split(maxsplit=2)
    assert int(stoker_command("nnue", "eval", "net.bin", fen).stdout) == int(stated)


def test_a_net_that_the_engine_ignores_was_never_loaded(check):
    write_random_net(Path("net.bin"), architecture=Architecture(16))
    result = check()
    assert (result.exit_code, "never loaded" in result.stdout) == (1, True)


def test_a_built_in_net_is_compared(check, tmp_path):
    same = write_engine(tmp_path / "same", "net.bin")
    other = write_engine(tmp_path / "other", write_random_net(Path("other.bin"), seed=1))
    assert check(f"--engine={same}").exit_code == 0
    result = check(f"--engine={other}")
    assert (result.exit_code, "build it with this one" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--option=Prints=nothing", "It printed:\n  Unknown command"),
        ("--net-option=Weights", "does not support option Weights"),
        ("--option=evalfile=x", "Leave it out"),
        ("--eval-pattern=(", "regular expression"),
        ("--eval-pattern=x", "one group"),
    ],
)
def test_what_cannot_be_checked_gets_a_message(check, option, message):
    result = check(option)
    assert (result.exit_code > 0, message in result.stderr) == (True, True), result.output
