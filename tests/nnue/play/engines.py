"""The engines and nets that the tests of games share."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.nnue.export.choice import Constants
from stoker.nnue.export.file import write_net
from stoker.nnue.export.net import quantise
from stoker.nnue.model.architecture import Architecture
from tests.nnue.export.nets import random_weights

FAKE = Architecture(8, mirror=True, king_buckets=(0,) * 4 + (1,) * 28, output_buckets=4)


def write_program(path, command):
    if os.name == "nt":
        pytest.skip("the fake engine starts from a sh script")
    path.write_text(f"#!/bin/sh\nexec {shlex.join(map(str, command))}\n")
    path.chmod(0o755)
    return path


def write_engine(path, *built_in):
    script = Path(__file__).with_name("fake_engine.py")
    return write_program(path, [sys.executable, script, *built_in])


def write_random_net(path, seed=0, architecture=FAKE):
    write_net(quantise(random_weights(architecture, seed), architecture, Constants()), path)
    return path


def find_stockfish():
    program = shutil.which("stockfish", path=f"{os.environ['PATH']}:/usr/games")
    if not program or b"Stockfish 15.1 " not in subprocess.check_output([program, "quit"]):
        pytest.skip("needs Stockfish 15.1, as in Debian 12")
    return program
