import gzip
import subprocess
import sys

import chess
import pytest

from stoker.nnue import BatchLoader
from stoker.reading import open_bytes
from tests.nnue.data.encoders import ENCODERS, encoded
from tests.nnue.data.games import binpack_keeps, random_games, turns_of, viri_keeps
from tests.nnue.tools.commands import info, line_of, run

KINGS = "4k3/8/8/8/8/8/8/4K3"
REAL_FILES = ["bullet_batch.bf", "cwtch_splat.marlin", "cwtch_1.vf", "chess960_random.vf"]


@pytest.mark.parametrize("target", ["bullet", "marlin", "text"])
@pytest.mark.parametrize("source", ["marlin", "viri", "binpack", "plain", "text"])
def test_the_output_is_what_python_chess_gives(convert, isa, source, target):
    assert convert(encoded(source), "--to", target) == encoded(target)


@pytest.mark.parametrize("source", ["bullet", "forge"])
def test_formats_without_colours_are_written_with_white_to_move(convert, source):
    assert convert(encoded(source), "--to", "bullet") == encoded("bullet")
    for line, turn in zip(convert.lines(encoded(source)), turns_of(random_games()), strict=True):
        board = turn.board if turn.board.turn else turn.board.mirror()
        assert line == "{} w - - 0 1 | {} | {}".format(board.board_fen(), *turn.for_stm)
    assert "White to move" in convert.said


@pytest.mark.parametrize("target", ["marlin", "text"])
def test_chess960_keeps_its_castling_rights(convert, target):
    games = random_games(1, 8, chess960=True)
    assert convert(ENCODERS["viri"](games), "--to", target) == ENCODERS[target](games)


def test_an_inner_rook_is_named_by_its_file(convert):
    fen = "rr2k1rr/8/8/8/8/8/8/RR2K1RR w GQkb - 0 1"
    assert chess.Board(fen, chess960=True).fen() == fen
    assert convert.lines(f"{fen} | 1 | 0.5") == [f"{fen} | 1 | 0.5"]


@pytest.mark.parametrize(("source", "keeps"), [("viri", viri_keeps), ("binpack", binpack_keeps)])
def test_filter_is_the_default_one_of_training(convert, source, keeps):
    turns = turns_of(random_games())
    kept = [line_of(turn) for turn in turns if keeps(turn)]
    assert convert.lines(encoded(source), "--filter") == kept
    assert f"{len(turns) - len(kept):,} left out by the filter" in convert.said
    assert "--filter" not in convert.said


def test_rules_apply_to_any_format(convert):
    turns = turns_of(random_games())
    kept = [line_of(turn) for turn in turns if abs(turn.score) <= 50 and not turn.board.is_check()]
    assert convert.lines(encoded("text"), "--rule=max_score=50", "--rule=skip_checks=true") == kept
    assert len(convert.lines(encoded("text"), "--filter")) == len(turns)
    assert "no default filter" in convert.said


@pytest.mark.parametrize(
    ("rule", "message"),
    [("max_scor=1", "one of min_ply"), ("min_ply", "NAME=VALUE"), ("max_score=x", "max_score=x")],
)
def test_a_bad_rule_is_named(convert, rule, message):
    assert message in convert.error(encoded("text"), "--rule", rule)


def test_what_bullet_cannot_hold_is_counted(convert):
    boards = [turn.board for turn in turns_of(random_games())]
    mates = sum(abs(turn.score) > 10000 for turn in turns_of(random_games()))
    convert(encoded("viri"), "--to", "bullet")
    assert f"{sum(bool(b.castling_rights) for b in boards):,} lost their castling" in convert.said
    assert f"{sum(b.has_legal_en_passant() for b in boards)} lost their en passant" in convert.said
    assert f"{mates} with mate scores" in convert.said
    assert "no colours" in convert.said
    assert "give --filter" in convert.said


def test_incomplete_positions_are_counted_or_kept(convert):
    fen = f"{KINGS} b - - 300 9"
    lines = "".join(f"{fen} | {label}\n" for label in ("7 | 0.8", "- | 1.0", "- | 0.0", "5 | -"))
    assert convert.lines(lines) == [f"{fen} | 7 | 1.0"]
    assert "2 had no score and were left out" in convert.said
    assert "1 had no result and were left out" in convert.said
    assert "1 had a result that was rounded" in convert.said

    labels = [line.split(" | ", 1)[1] for line in convert.lines(lines, "--keep-incomplete")]
    assert labels == ["7 | 1.0", "0 | 1.0", "0 | 0.0", "5 | 0.5"]
    assert "2 without a score got 0" in convert.said
    assert "1 without a result became draws" in convert.said

    assert convert(lines, "--to", "marlin")[25] == 255
    assert "1 had their half-move clock cut" in convert.said


def test_stockfish_s_mark_for_no_score_stays_until_it_is_filtered(convert):
    fen = f"{KINGS} b - - 0 30"
    plain = "".join(f"fen {fen}\nmove e8e7\nscore {n}\nply 59\nresult 0\ne\n" for n in (32002, 4))
    assert convert.lines(plain) == [f"{fen} | -32002 | 0.5", f"{fen} | -4 | 0.5"]
    assert "1 without a score kept the mark 32002" in convert.said
    assert convert.lines(plain, "--filter") == [f"{fen} | -4 | 0.5"]


@pytest.mark.parametrize("target", ["bullet", "marlin", "text"])
def test_that_mark_means_no_score_in_what_it_is_converted_to(convert, target):
    entries = [("w", 32002, -1), ("b", 32002, 0), ("b", 32000, -1)]
    plain = "".join(f"fen {KINGS} {t}\nscore {n}\nresult {r}\ne\n" for t, n, r in entries)
    converted = convert(plain, "--to", target)
    [batch] = BatchLoader(convert.output, 8, wdl=0, shuffle=False)
    assert batch.target.tolist() == [0, 0.5, 1]
    [described] = info(convert.output)
    assert (described["without_score"], described["mate_scores"]) == (2, 1)
    assert len(convert.lines(converted)) == 3
    assert "2 without a score kept the mark" in convert.said
    for rule in ("skip_unscored=true", "max_score=32000"):
        assert len(convert.lines(converted, "--rule", rule)) == 1


def test_an_empty_output_is_refused(convert):
    assert "--keep-incomplete" in convert.error(f'{KINGS} w - - c9 "1-0";\n')


def test_the_perspective_can_be_set(convert):
    fen = f"{KINGS} b - - 0 1"
    assert convert.lines(f"{fen} | 9 | 1.0", "--score-view=stm") == [f"{fen} | -9 | 1.0"]
    assert convert.lines(f"{fen} | 9 | 1.0", "--result-view=stm") == [f"{fen} | 9 | 0.0"]


def test_damage_leaves_no_output_unless_it_is_skipped(convert):
    content = encoded("marlin") * 10
    damaged = content[:-64] + b"\xff" * 32 + content[-32:]
    assert f"byte {len(content) - 64}" in convert.error(damaged)
    assert convert(damaged, "--to", "marlin", "--skip-bad") == content[:-64] + content[-32:]
    assert "1 damaged records" in convert.said


@pytest.mark.parametrize("command", ["convert", "shuffle"])
def test_an_input_is_never_overwritten(tmp_path, command):
    (tmp_path / "data").write_bytes(encoded("viri"))
    (tmp_path / "link").hardlink_to(tmp_path / "data")
    for entry, output in [("data", "data"), ("data", "link"), (".", "data"), ("da*", "data")]:
        result = run(command, tmp_path / entry, "-o", tmp_path / output, "--to=text", status=1)
        assert "also an input" in result.stderr
    assert (tmp_path / "data").read_bytes() == encoded("viri")


@pytest.mark.parametrize(("suffix", "magic"), [("gz", b"\x1f\x8b"), ("zst", b"\x28\xb5")])
def test_inputs_join_in_order_and_the_name_compresses(tmp_path, suffix, magic):
    (tmp_path / "b").write_bytes(gzip.compress(encoded("binpack")))
    (tmp_path / "a").write_text(line := f"{KINGS} w - - 0 1 | 0 | 0.5\n")
    output = tmp_path / f"out.{suffix}"
    run("convert", tmp_path / "b", tmp_path / "a", "-o", output, "--to", "TEXT")
    assert output.read_bytes().startswith(magic)
    with open_bytes(output) as file:
        assert file.read() == encoded("text") + line.encode()


def test_the_tools_do_not_import_torch():
    imports = "import sys; from stoker.cli.nnue import convert, info, shuffle"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("name", [*REAL_FILES, "small.binpack"])
def test_a_real_file_gives_its_expected_text(convert, real_data, name):
    def essence(line):  # writers differ on en passant and on move numbers
        words = line.split()
        return *words[:3], *words[-3:]

    folder = real_data / "chess"
    wanted = gzip.decompress((folder / "expected" / f"{name}.txt.gz").read_bytes()).decode()
    pairs = zip(convert.lines((folder / name).read_bytes()), wanted.splitlines(), strict=True)
    assert next((pair for pair in pairs if essence(pair[0]) != essence(pair[1])), None) is None


def test_real_bulletformat_survives_marlinformat_and_text(convert, real_data):
    original = content = (real_data / "chess" / "bullet_batch.bf").read_bytes()
    for target in ("marlin", "text", "bullet"):
        content = convert(content, "--to", target)
    assert content == original
