import gzip
import subprocess
import sys

import chess
import pytest
from click.testing import CliRunner

from stoker.cli import main
from stoker.nnue.export.choice import Constants
from stoker.nnue.export.file import write_net
from stoker.nnue.model.features import features_of
from tests.nnue.export.nets import ARCHITECTURES, MIRRORED_TABLE, random_fens, random_net

TABLE = " ".join(map(str, MIRRORED_TABLE))
NET = random_net(ARCHITECTURES["everything"], Constants(qa=181, qc=2048, scale=300))
FENS = random_fens()[::10]
EXPECTED = "".join(f"{NET.evaluator()(*features_of(fen))}\n" for fen in FENS)


def run_eval(*arguments, input=None):
    return CliRunner().invoke(main, ["nnue", "eval", *map(str, arguments)], input=input)


@pytest.fixture
def path(tmp_path):
    write_net(NET, tmp_path / "quantised.bin")
    return tmp_path / "quantised.bin"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pawnocchio_32", []),
        ("schoenemann_1024_ob8", ["--output-buckets=8"]),
        (
            "cwtch_4hm_512_ob8_sqrelu",
            ["--output-buckets=8", "--activation=sqrelu", f"--king-buckets={TABLE}"],
        ),
    ],
)
def test_real_nets_give_their_engines_evaluations(real_data, name, options):
    with gzip.open(real_data / f"chess/expected/{name}.evals.txt.gz", "rt") as file:
        fens, expected = zip(*(line.strip().split(" | ") for line in file), strict=True)
    result = run_eval(real_data / f"chess/{name}.bin", *options, input="\n".join(fens))
    assert len(expected) == 300
    assert tuple(result.stdout.split()) == expected


def test_the_layout_comes_from_the_json_or_from_options(path):
    assert run_eval(path, *FENS).stdout == EXPECTED
    assert run_eval(path.parent, *FENS).stdout == EXPECTED
    assert run_eval(path, *FENS, "--scale=400").stdout != EXPECTED
    path.with_name("quantised.bin.json").unlink()
    options = "--activation CReLU --output-buckets 8 --pairwise --layers 16,32"
    constants = "--qa 181 --qc 2048 --scale 300"
    table = f"--king-buckets={list(MIRRORED_TABLE)}"
    assert run_eval(path, *FENS, *options.split(), *constants.split(), table).stdout == EXPECTED


@pytest.mark.parametrize(
    "shape", ["{}", "  {}  \r", "\n# note\n{}", "{} | 35 | 0.5", '"{}"', '{} c9 "1-0";']
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lines_are_read_as_people_save_them(path, shape, encoding):
    text = "\n".join(shape.format(fen) for fen in FENS)
    assert run_eval(path, input=text.encode(encoding)).stdout == EXPECTED


def test_inputs_are_those_of_the_board():
    for fen in random_fens():
        board = chess.Board(fen)
        for view, inputs in zip([board.turn, not board.turn], features_of(fen), strict=True):
            pieces = (board if view == chess.WHITE else board.mirror()).piece_map().items()
            expected = [384 * (not p.color) + 64 * (p.piece_type - 1) + s for s, p in pieces]
            assert sorted(inputs) == sorted(expected)


@pytest.mark.parametrize(
    ("fen", "message"),
    [
        ("hello", "not eight ranks"),
        ("4k3/8/8/8/8/8/8/4K3", "without w or b after its board"),
        ("4k3/8/8/8/8/8/8/4K4 w", "eight squares (see rank 1)"),
        ("4k3/8/8/8/8/7x/8/4K3 w", "eight squares (see rank 3)"),
        ("8/8/8/8/8/8/8/3KK3 w", "one king a side: '8/8/8/8/8/8/8/3KK3 w'"),
        ("4k3/" + "pppppppp/" * 6 + "4K3 b", "more than 32 pieces"),
    ],
)
def test_a_bad_fen_is_refused_with_its_line(path, fen, message):
    result = run_eval(path, input=f"{FENS[0]}\n\n{fen}\n")
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: Standard input, line 3: expected ")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--king-buckets=0,1", "needs 32 entries"),
        ("--king-buckets=a,b", "expected whole numbers"),
        ("--output-buckets=0", "from 1 to 32"),
        ("--qa=0", "qa must be"),
    ],
)
def test_a_bad_option_is_refused(path, option, message):
    result = run_eval(path, FENS[0], option)
    assert result.exit_code != 0
    assert message in result.stderr


def test_a_missing_net_is_named(tmp_path):
    assert "nowhere.bin: No such file" in run_eval(tmp_path / "nowhere.bin", FENS[0]).stderr


def test_it_answers_each_line_at_once_and_without_torch(path):
    program = "import sys; sys.modules['torch'] = None; from stoker.cli import main; main()"
    command = [sys.executable, "-c", program, "nnue", "eval", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        for fen, expected in zip(FENS, EXPECTED.split(), strict=True):
            print(fen, file=it.stdin, flush=True)
            assert it.stdout.readline().strip() == expected
    assert it.returncode == 0
