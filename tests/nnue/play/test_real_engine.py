"""`check` and `match` against Debian's Stockfish 15.1."""

import json
import subprocess

import numpy as np
import pytest

from tests.nnue.play.engines import find_stockfish, write_program, write_random_net
from tests.nnue.train.runs import stoker_command


@pytest.fixture(scope="module")
def stockfish():
    return find_stockfish()


@pytest.fixture(scope="module")
def nets(stockfish, tmp_path_factory):
    """Stockfish's own net, and a copy in which half of the feature transformer is shuffled."""
    own, damaged = (tmp_path_factory.mktemp("nets") / name for name in ("own.nnue", "bad.nnue"))
    subprocess.run([stockfish, "export_net", own], check=True, capture_output=True)
    content = np.fromfile(own, np.uint8)
    start = 16 + int.from_bytes(content[8:12].tobytes(), "little") + 2 * 1024
    rows = content[start:][: 22528 * 2048].reshape(22528, 2048)
    rows[:, :1024] = rows[::-1, :1024]
    content[start + rows.size :][: 22528 * 32] = 0  # and the piece-square table is lost
    content.tofile(damaged)
    return own, damaged


def test_check_passes_for_the_right_net_and_fails_for_another(stockfish, nets, tmp_path):
    result = stoker_command("nnue", "check", nets[1], "--engine", stockfish)
    assert (result.exit_code, "All 256 positions agree" in result.stdout) == (0, True)

    script = f"grep --line-buffered -v EvalFile | {stockfish}"
    deaf = write_program(tmp_path / "deaf", ["sh", "-c", script])
    result = stoker_command("nnue", "check", nets[1], "--engine", deaf, "--eval-command=eval")
    assert (result.exit_code, "never loaded" in result.stdout) == (1, True)

    plain = write_random_net(tmp_path / "plain.bin")
    result = stoker_command("nnue", "check", plain, "--engine", stockfish)
    assert (result.exit_code, "never loaded" in result.stderr) == (1, True)


def test_match_finds_that_a_damaged_net_is_weaker(stockfish, nets):
    options = ["--engine", stockfish, "--games=20", "--nodes=300", "--jobs=1", "--json"]
    result = json.loads(stoker_command("nnue", "match", nets[1], nets[0], *options).stdout)
    assert result["games"] == 20
    assert result["elo"] + result["error"] < 0
    assert result["faults"] == {"a": {}, "b": {}}


def test_match_refuses_its_own_net_against_itself(stockfish, nets):
    result = stoker_command("nnue", "match", nets[0], "builtin", "--engine", stockfish)
    assert (result.exit_code, "are identical in play" in result.stderr) == (1, True)
