"""Against the real Stockfish 15.1."""

import os
import re
import shutil
import subprocess

import chess
import pytest

from tests.nnue.export.nets import random_fens
from tests.nnue.train.runs import stoker_command

PAWN = 361  # internal units
SHORT = ["data.batch_size=256", "data.validation=0", "run.threads=1", "run.device=cpu"]


@pytest.fixture(scope="module")
def stockfish():
    program = shutil.which("stockfish", path=f"{os.environ['PATH']}:/usr/games")
    if not program or b"Stockfish 15.1 " not in subprocess.check_output([program, "quit"]):
        pytest.skip("needs Stockfish 15.1, as in Debian 12")
    return lambda *lines: subprocess.check_output([program], input="\n".join(lines), text=True)


@pytest.fixture(scope="module")
def own_net(stockfish, tmp_path_factory):
    path = tmp_path_factory.mktemp("stockfish") / "own.nnue"
    stockfish(f"export_net {path}")
    return path


def assert_agrees(stockfish, net):
    """Stockfish evaluates no position in check, and prints pawns for White."""
    boards = [board for board in map(chess.Board, random_fens(24)) if not board.is_check()][:500]
    commands = [f"position fen {board.fen()}\neval" for board in boards]
    printed = stockfish(f"setoption name EvalFile value {net}", *commands)
    theirs = list(map(float, re.findall(r"NNUE evaluation +([-+][\d.]+)", printed)))
    values = stoker_command("nnue", "eval", net, *(board.fen() for board in boards)).stdout.split()
    pairs = zip(values, boards, strict=True)
    ours = [round(int(value) * (1 if board.turn else -1) / PAWN, 2) for value, board in pairs]
    assert ours == theirs
    assert len(ours) == 500
    assert len(set(ours)) > 50


def weight_bytes(net):
    content = net.read_bytes()
    return content[:8] + content[12 + int.from_bytes(content[8:12], "little") :]


def test_its_own_net_evaluates_as_it_does(stockfish, own_net):
    assert_agrees(stockfish, own_net)


def test_its_own_net_is_imported_and_exported_with_the_same_weights(train, own_net):
    start = [f"model.init={own_net}", "optim.lr=1e-30", *SHORT]
    run = train(*start, config="nnue-stockfish15", length="train.steps=1")
    assert weight_bytes(run.dir / "quantised.bin") == weight_bytes(own_net)
    assert "Warning" not in run.result.stderr


def test_it_loads_a_net_that_stoker_trained(stockfish, train):
    run = train("optim.lr=1e-2", *SHORT, config="nnue-stockfish15", length="train.steps=4")
    assert_agrees(stockfish, run.dir / "quantised.bin")


def test_a_net_of_another_version_is_named(own_net, tmp_path):
    (tmp_path / "new.nnue").write_bytes(own_net.read_bytes()[:4] + bytes(100))
    result = stoker_command("nnue", "eval", tmp_path / "new.nnue", chess.STARTING_FEN)
    assert "doesn't fit stockfish15: expected 20 2f f3 7a f2" in result.stderr
