"""The C readers under libFuzzer, with ASan and UBSan."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from stoker import native
from tests.nnue.data.encoders import ENCODERS
from tests.nnue.data.games import random_games
from tests.nnue.tools.commands import cutechess_game

CSRC = Path(__file__).parents[3] / "csrc"
C_SOURCES = [*CSRC.glob("chess/*.c"), *CSRC.glob("formats/*.c"), CSRC / "nnue/features_768.c"]
SANITISED = [
    "-O1",
    "-gline-tables-only",
    "-fsanitize=fuzzer,address,undefined",
    "-fno-sanitize-recover=all",
]
BUILDS = {"portable": [], "native": ["-march=native"]}  # BMI2 and AVX2 have code of their own
READERS = {
    "records": ["bullet", "forge", "marlin"],
    "viri": ["viri"],
    "binpack": ["binpack"],
    "plain": ["plain"],
    "text": ["text"],
    "pgn": ["pgn"],
}
OTHER_LINES = [
    b"4k3/8/8/8/8/8/8/R3K2R w HA - [1/2-1/2] +3.5e1\r\n",
    b'4k3/8/8/8/3pP3/8/8/4K3 b - e3 bm Kd7; ce -12; c9 "0-1";\n',
    b"\xef\xbb\xbf4k3/8/8/8/8/8/8/4K3 w - - 0 1;#-3;0,5\n# note\n",
    b"4k3/8/8/8/8/8/8/4K3 w - - 0|none|-1\n",
]
TABLE_ROWS = {  # by the option bytes for the separator, the FEN's column and the other columns
    (3 | 1 << 3, 3 | 1 << 2 | 4 << 4): b'"1-0","4k3/8/8/8/8/8/8/4K3 w - -",,-3,"a,b"\n',
    (6 | 2 << 3, 1 | 2 << 2): b"#-3\t[0,5]\t4k3/8/8/8/8/8/8/4K3 b - - 0 1\t\n",
    (7 | 1 << 3, 3): b'"7"  "4k3/8/8/8/8/8/8/4K3 w - - 0 1" 35\n',
}
COMMENTS = b"""[FEN "r3k2r/8/8/8/8/8/8/R3K2R w KQkq - 0 9"]
9. O-O {+0.57 17/28 583} O-O-O {d=14, wv=-M3,} 10. Kg2 {(Kb8) 31/14 9} Kb8 {[%eval 31,14]} 1-0

1. e4 {-0.31} *
"""
WRITERS = ENCODERS | {"pgn": lambda games: "".join(map(cutechess_game, games)).encode()}


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzers")
    probe = ["clang", *SANITISED, "-x", "c", "-", "-o", folder / "probe"]
    empty_target = b"int LLVMFuzzerTestOneInput(void *data, long size) { return 0; }"
    if not shutil.which("clang") or subprocess.run(probe, input=empty_target).returncode:
        pytest.skip("needs clang with libFuzzer and the sanitizers")

    @cache
    def build(name):
        sources = [Path(__file__).with_name("fuzz_readers.c"), *C_SOURCES]
        flags = [*SANITISED, *BUILDS[name], f"-I{CSRC}", "-lm"]
        subprocess.run(["clang", *sources, *flags, "-o", folder / name], check=True)
        return folder / name

    return build


def write_corpus(folder, reader):
    """Short valid files, with no option and with most of them."""
    games = [game[start : start + 6] for game in random_games()[:12] for start in (0, 40)]
    for number, name in enumerate(READERS[reader]):
        files = [WRITERS[name]([game]) for game in games if game]
        files.append(WRITERS[name]([game[:2] for game in games[:10:2]]))
        files += {"text": OTHER_LINES, "pgn": [COMMENTS] * 2}.get(name, [])
        for index, content in enumerate(files):
            options = [0] * 7 if index % 2 else [0, 127, 5, 0, 0, 0b00100100, 9]
            (folder / f"{name}{index}").write_bytes(bytes([number, *options]) + content)
    for index, (columns, row) in enumerate(TABLE_ROWS.items() if reader == "text" else ()):
        (folder / f"table{index}").write_bytes(bytes([0, 0, 0, 0, *columns, 0, 0]) + row)


def fuzz(program, reader, corpus, limit):
    """The edges that the seeds reached, and those that fuzzing did."""
    formats = [getattr(native.load().c, f"FORMAT_{name.upper()}") for name in READERS[reader]]
    environment = os.environ | {
        "FUZZ_FORMATS": "".join(map(str, formats)),
        "ASAN_OPTIONS": "detect_leaks=0",  # the readers allocate nothing, and this needs ptrace
    }
    # Some kernels randomise addresses more than older sanitizers can bear.
    fixed = ["setarch", "-R"] if runs("setarch", "-R", "true") else []
    command = [*fixed, program, "-seed=1", "-max_len=1024", "-timeout=60", limit, corpus]
    done = subprocess.run(command, cwd=corpus, env=environment, capture_output=True)
    log = done.stderr.decode(errors="replace")
    assert done.returncode == 0, log[-4000:]
    print(reader, program.name, re.search(r"#\d+\s+DONE.*", log)[0])
    return [int(re.search(rf"{stage} +cov: (\d+)", log)[1]) for stage in ("INITED", "DONE")]


def runs(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


@pytest.mark.parametrize("reader", READERS)
def test_a_short_seeded_run_finds_nothing(fuzzer, reader, tmp_path):
    write_corpus(tmp_path, reader)
    seeded, reached = fuzz(fuzzer("native"), reader, tmp_path, "-runs=10000")
    assert reached > seeded > 50


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("reader", READERS)
def test_ten_minutes_find_nothing(fuzzer, reader, tmp_path):
    write_corpus(tmp_path, reader)
    for build in BUILDS:
        _, reached = fuzz(fuzzer(build), reader, tmp_path, "-max_total_time=300")
        assert reached > 100
