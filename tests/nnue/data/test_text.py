"""Text as people and tools save it."""

import re

import pytest

from stoker.errors import DataError, StokerWarning
from stoker.nnue import BatchLoader
from tests.nnue.data.encoders import encoded
from tests.nnue.data.reading import describe, described, positions_in, written

FEN4 = "rnbqkbnr/pppppppp/8/8/4P3/8/PPPP1PPP/RNBQKBNR b KQkq e3"
FEN = f"{FEN4} 0 1"
GOOD = f"{FEN} | 35 | 0.5\n"


@pytest.mark.parametrize(
    ("line", "score", "result"),
    [
        (f"{FEN} | 35 | 0.5", 35, 0.5),
        (f"{FEN}|-35|1", -35, 1),
        (f"{FEN} | 35 | [0.0]", 35, 0),
        (f"{FEN} | 35 | 1/2 | e7e5 | more", 35, 0.5),
        (f"{FEN} | 35.7 | 0.50", 36, 0.5),
        (f"{FEN} | 99999 | 1-0", 32767, 1),
        (f"{FEN} | 0.5 | 35", 35, 0.5),
        (f"{FEN} | | 1.0", None, 1),
        (f"{FEN} | 35 |", 35, None),
        (f"{FEN} | 35 | -1", 35, 0),
        (f"{FEN4} | 35 | 0.5", 35, 0.5),
        (f"{FEN4} 0 | 35 | 0.5", 35, 0.5),
        (f"{FEN4.removesuffix(' KQkq e3')} | 35 | 0.5", 35, 0.5),
        (f"{FEN.replace('KQkq', 'HAha')} | 35 | 0.5", 35, 0.5),
        (f"{FEN} [1.0] 35", 35, 1),
        (f"{FEN} [1.0] +35.2", 35, 1),
        (f"{FEN4} [0.0] -35", -35, 0),
        (f"{FEN} [0.5]", None, 0.5),
        (f"{FEN}; [0.5]", None, 0.5),
        (f"{FEN}; [0.6]", None, 0.6),
        (f"{FEN} [1-0]", None, 1),
        (f"{FEN} [1/2-1/2] 12", 12, 0.5),
        (f"{FEN} [½-½] \u221235", -35, 0.5),
        (f"{FEN} [0-1]", None, 0),
        (f'{FEN4} c9 "1-0";', None, 1),
        (f'{FEN} c9 "1/2-1/2";', None, 0.5),
        (f"{FEN4} c9 0-1", None, 0),
        (f'{FEN4} bm e5; id "a; c9 b"; ce 20; c9 "1-0";', -20, 1),
        (f"{FEN4} ce -20;", 20, None),
        (f"{FEN} 35 0.5", 35, 0.5),
        (f"{FEN} 1-0", None, 1),
        (f"{FEN},35,0.5", 35, 0.5),
        (f'"{FEN}";"35";"0,5"', 35, 0.5),
        (f'{FEN},35,"0,5"', 35, 0.5),
        (f'{FEN},"35,2",1', 35, 1),
        (f'"{FEN},35,0.5"', 35, 0.5),
        (f"{FEN}\t35\t0.5", 35, 0.5),
        (f"{FEN},35,N/A", 35, None),
        (f"{FEN},+35", 35, None),
        (f"{FEN},#-3", -32000, None),
    ],
    ids=lambda value: value.partition(" b")[2] if isinstance(value, str) else "",
)
def test_each_shape_of_line(line, score, result, tmp_path):
    path = written(tmp_path / "data", f"{line}\n{line}")
    assert described(positions_in(path)) == [describe(FEN, score, result)] * 2


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", " \t\n\n  "),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: "# a note\n" + text + "\n\x1a",
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["crlf", "cr", "blanks", "bom", "comment", "utf-16"],
)
@pytest.mark.parametrize("name", ["text", "plain"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, save, small_blocks, tmp_path):
    clean = positions_in(written(tmp_path / "clean", encoded(name)))
    saved = written(tmp_path / "saved", save(encoded(name).decode()))
    assert positions_in(saved).tobytes() == clean.tobytes()


@pytest.mark.parametrize("labels", [" | 35 | 0.5", " [1.0]", ",35,0.5", " 35 0.5"])
def test_a_fen_that_leaves_out_a_dash_is_refused(labels, tmp_path):
    """Its dash and its clock would read as a missing score and a loss."""
    path = written(tmp_path / "data", f"{FEN}{labels}\n4k3/8/8/8/8/8/8/3QK3 w  - 0 1{labels}\n")
    with pytest.raises(DataError, match="line 2: expected a FEN with both its castling"):
        positions_in(path)


@pytest.mark.parametrize("labels", [" [1.0] 35", " [1.0]", " 1-0", ";35;0.5", " -35 0.5"])
def test_a_clock_that_is_read_as_a_label_is_announced(labels, tmp_path):
    with pytest.warns(StokerWarning, match="seems to be its half-move clock"):
        positions_in(written(tmp_path / "data", f"{FEN4} 0{labels}\n{FEN4} 1{labels}\n"))


@pytest.mark.parametrize(
    "labels",
    [("35 [1.0]", "-35 [1.0]"), ("1-0", "0-1"), ("1", "0"), ("1.0", "0.5"), ("0,5", "1,0")],
)
@pytest.mark.filterwarnings("error::stoker.errors.StokerWarning")
def test_labels_after_four_fields_are_not_taken_for_a_clock(labels, tmp_path):
    text = "".join(f"{FEN4} {each}\n" for each in labels)
    assert len(positions_in(written(tmp_path / "data", text))) == 2


def test_a_heading_says_which_column_comes_first(tmp_path):
    path = written(tmp_path / "data", f"Games of 12/11/2024\n\nFEN,Result,Eval\n{FEN},1,0\n")
    assert described(positions_in(path)) == [describe(FEN, 0, 1)]


def test_zero_is_a_draw_in_a_file_that_has_minus_one(tmp_path):
    path = written(tmp_path / "data", "".join(f"{FEN} | 35 | {r}\n" for r in (0, 1, -1)))
    assert [result for *_, result in described(positions_in(path))] == [0.5, 1, 0]


def test_a_position_with_only_one_label_trains_on_it(tmp_path):
    path = written(tmp_path / "data", f"{FEN} | | 0.0\n{FEN} | 400 |\n{FEN} | 400 | 0.0\n")
    [batch] = BatchLoader(path, 3, wdl=0.25, shuffle=False)
    assert batch.target.tolist() == pytest.approx([1, 0.268941, 0.25 + 0.75 * 0.268941], abs=1e-6)


def test_plain_takes_keys_in_any_order_and_ignores_unknown_ones(tmp_path):
    entry = f"result 1\nscore 9\ndepth 7\nmove e7e5\nfen {FEN}\ne\n"
    assert described(positions_in(written(tmp_path / "data", entry))) == [describe(FEN, -9, 0)]


@pytest.mark.parametrize(
    ("line", "found"),
    [
        (f"{FEN} | high | 0.5", "a word where a number should be"),
        (f"{FEN} | 1,234 | 0.5", "a score that is not a number"),
        (f'{FEN},"1,000",0.5', "a score that is not a number"),
        (f"{FEN};1.234;0,5", "a score whose point could mark either"),
        (f"{FEN} | 35 | 2", "a result that is not from 0 to 1"),
        (f"{FEN} | 35", "one number where a score and a result should be"),
        (f"{FEN} [0.5 35", "a bracket that is not closed"),
        (FEN, "neither a score nor a result"),
        (GOOD.replace("/8/8/", "/8/"), "a FEN whose board is not eight ranks"),
        (GOOD.replace("4P3", "4P4"), "a FEN whose board is not eight ranks"),
        (GOOD.replace(" b ", " x "), "a FEN without w or b"),
        (GOOD.replace("QKB", "QQB"), "a board without exactly one king a side"),
        (GOOD.replace("RNBQ", "PNBQ"), "a pawn on the first or last rank"),
        (GOOD.replace("4P3", "3PP3"), "more than 32 pieces"),
        (GOOD[30:], "a FEN whose board is not eight ranks"),
    ],
    ids=lambda value: value[-20:],
)
@pytest.mark.parametrize("before", [0, 3])
def test_a_bad_line_is_named_even_if_it_is_the_first(line, found, before, tmp_path):
    path = written(tmp_path / "data", GOOD * before + line.rstrip() + "\n" + GOOD * 5)
    place = f"{path}, line {before + 1} (byte {before * len(GOOD)})"
    with pytest.raises(DataError, match=f"{re.escape(place)}: expected .*, found {found}"):
        positions_in(path)
    assert len(positions_in(path, skip_bad=True)) == before + 5


@pytest.mark.parametrize(
    ("good", "bad", "line", "found"),
    [
        ("move e7e5", "move e7e4", 8, "a move that can't be played"),
        ("score 9", "score high", 9, "a score that is not a number"),
        ("result 1", "result 0.5", 11, "a result other than -1, 0 or 1"),
        (f"fen {FEN}\n", "", 7, "an entry without a fen"),
        ("\ne\n", "\n", 7, "an entry that is cut short"),
    ],
)
def test_a_bad_plain_entry_is_named(good, bad, line, found, tmp_path):
    entry = f"fen {FEN}\nmove e7e5\nscore 9\nply 1\nresult 1\ne\n"
    path = written(tmp_path / "data", entry + entry.replace(good, bad))
    with pytest.raises(DataError, match=f"line {line} .*found {found}"):
        positions_in(path)


def test_plain_whose_ply_never_falls_is_still_cut_between_entries(tmp_path):
    entries = (f"fen {FEN}\nscore 9\nply {ply}\nresult 1\ne\n" for ply in range(20_000))
    positions = positions_in(written(tmp_path / "data", "".join(entries)))
    assert positions["ply"].tolist() == list(range(20_000))


@pytest.mark.parametrize(
    ("heading", "row", "score", "result"),
    [
        ("fen,ply,result", "{},12,1", None, 1),
        ("fen,score,is_check", "{},35,1", 35, None),
        ("fen,score", "{},1", 1, None),
        (",fen,score,result", "7,{},35,0.5", 35, 0.5),
        ("Unnamed: 0,FEN,Evaluation", "7,{},#-3", -32000, None),
        ("eval,fen", "#-3,{}", -32000, None),
        ("result,score,fen", "1,0,{}", 0, 1),
        ('"fen" "score" "result"', '"7" "{}" 35 0', 35, 0),  # as R writes it
        ("fen ply result", "{} 12 0.5", None, 0.5),
        ("id,event,fen,gameResult,eval_cp,eval_depth", '3,"Wijk, A ""B""",{},1-0,35,20', 35, 1),
        ("Position;Ply;Game result;Score", '"{}";12;"0,5";35', 35, 0.5),
        ("\tfen\tscore\tresult", "\t{}\t35\t", 35, None),
        ("# fen | depth | score | wdl", "{} | 9 | 35 | [0.0]", 35, 0),
        ("fen, score, result", "{} | 35 | 0.5 | e7e5", 35, 0.5),
        ("My games\n\nfen | ply | result\n--- | --- | ---", "{} | 1 | 1", None, 1),
        ("fen,line,depth,knodes,cp,mate", "{},e7e5 g1f3,30,900,,-4", -32000, None),
        ("fen,score", "{},1-0", None, 1),
        ("Scores and results, 2024", "{},35,0.5", 35, 0.5),
        ("Position evaluations", "{} 35 0.5", 35, 0.5),
        ("Stockfish eval dump", "{} | 35 | 0.5", 35, 0.5),
        ("", "7,{},35,0.5", 35, 0.5),
    ],
)
@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.filterwarnings("error::stoker.errors.StokerWarning")
def test_a_table_is_read_by_its_heading(heading, row, score, result, start, tmp_path):
    path = written(tmp_path / "data", start + f"{heading}\r\n" + f"{row.format(FEN)}\r\n" * 2)
    assert described(positions_in(path)) == [describe(FEN, score, result)] * 2


@pytest.mark.parametrize(
    ("heading", "warning", "score", "result"),
    [
        ("fen,ply,a,b", "so 'a', 'b' are read by their values", 35, 1),
        ("fen,ply,sf15,result", "the result from 'result', and ignoring 'sf15'", None, 1),
        ("fen,static_eval,score,result", "the score from 'score' .* ignoring 'static_eval'", 35, 1),
        ("fen,ply,Eval (side to move),result", "ignoring 'Eval .side to move.'", None, 1),
        ("state,ply,a,b", "so 'a', 'b' are read by their values", 35, 1),
        ("fen,ply,score", "the score from 'score', and ignoring column 4", 35, None),
    ],
)
def test_a_guess_about_columns_is_announced(heading, warning, score, result, tmp_path):
    with pytest.warns(StokerWarning, match=warning):
        positions = positions_in(written(tmp_path / "data", f"{heading}\n{FEN},12,35,1\n"))
    assert described(positions) == [describe(FEN, score, result)]


def test_of_two_fens_in_a_row_the_plainly_named_one_is_read(tmp_path):
    text = f"start_fen,fen,score,result\n4k3/8/8/8/8/8/8/R3K3 b - - 0 1,{FEN},35,1\n"
    with pytest.warns(StokerWarning, match="the FEN from 'fen' .* ignoring 'start_fen'"):
        positions = positions_in(written(tmp_path / "data", text))
    assert described(positions) == [describe(FEN, 35, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"35,{FEN},1\n", "Add a first line that names the columns"),
        (f"fen,score,result\n{FEN},1,35\n", "line 2 .* a result that is not from 0 to 1"),
        (f"fen,ply,result\n{FEN},1,1\n{FEN},1\n", "line 3 .* a row with too few columns"),
        (f"fen,score\n{FEN},35 1\n", "line 2 .* more than one value in a column"),
        (f"fen,ply,depth\n{FEN},1,1\n", "line 2 .* neither a score nor a result"),
        (f'{FEN4} bm e5; id "1";\n', "line 1 .* neither a score nor a result"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_table_that_cannot_be_trained_on(text, message, tmp_path):
    with pytest.raises(DataError, match=message):
        BatchLoader(written(tmp_path / "data", text), 1).next_batch()
