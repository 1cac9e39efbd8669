import gzip
import io
from dataclasses import replace

import chess
import chess.pgn
import pytest

from tests.nnue.data.games import binpack_keeps, random_games, turns_of
from tests.nnue.tools.commands import cutechess_game, info, lichess_game, line_of

GAME = """[Event "?"]
[Result "0-1"]

1. f3 {book} e5 {+0.61/14 0.2s} 2. g4 {-M2/20 0.1s}
Qh4# {+M1/245 0s, Black mates} 0-1

"""
LINES = [
    "rnbqkbnr/pppppppp/8/8/8/5P2/PPPPP1PP/RNBQKBNR b KQkq - 0 1 | -61 | 0.0",
    "rnbqkbnr/pppp1ppp/8/4p3/8/5P2/PPPPP1PP/RNBQKBNR w KQkq - 0 2 | -31998 | 0.0",
    "rnbqkbnr/pppp1ppp/8/4p3/6P1/5P2/PPPPP2P/RNBQKBNR b KQkq - 0 2 | -31999 | 0.0",
]
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1": lambda text: text.replace("?", "Réti").encode("latin-1"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no blank lines": lambda text: text.replace("\n\n", "\n").strip(),
    "one line": lambda text: text.replace("\n", " "),
    "title": lambda text: f"My games\n\n{text}",
    "no tags": lambda text: text.replace('[Event "?"]\n[Result "0-1"]\n\n', ""),
    "no result tag": lambda text: text.replace('"0-1"', '"*"'),
    "quotes in a tag": lambda text: text.replace("?", 'The "big" [one] \\"'),
    "tight numbers": lambda text: text.replace(". ", "."),
    "annotated": lambda text: text.replace("2. g4", "(1... d5 {)} (1... a6)) $2 ± ; (\n2. g4?? +-"),
    "fastchess": lambda text: text.replace("0.2s", '0.2s, tl=9.8s, n=1234, sd=20, pv="e7e5"'),
    "decimal comma": lambda text: text.replace("0.61", "0,61"),
    "closing remark": lambda text: text.replace("} 0-1", "} 0-1 {A short one}"),
}


def pgn_of(games, write=cutechess_game, **options):
    return "".join(write(game, **options) for game in games)


@pytest.mark.parametrize("chess960", [False, True])
@pytest.mark.parametrize("name", [chess.Board.san, chess.Board.lan, chess.Board.uci])
def test_an_engine_scores_the_position_before_its_move(convert, name, chess960):
    games = random_games(1, 8, chess960=True) if chess960 else random_games()
    assert convert.lines(pgn_of(games, name=name)) == list(map(line_of, turns_of(games)))
    assert "Warning" not in convert.said


def test_lichess_scores_the_position_after_the_move(convert, isa):
    games = random_games()
    wanted = [line_of(turn) for game in games for turn in game[1:]]
    assert convert.lines(pgn_of(games, lichess_game)) == wanted
    assert f"{len(games)} had no score and were left out" in convert.said


def test_eval_commands_mean_what_they_do_to_python_chess(convert):
    text = """[Result "0-1"]\n\n{ [%eval 0.2] } 1. f3 { [%clk 0:01:00] [%eval -0.57,22] }
    e5 { A fine move. } { [%eval #4] } 2. g4 { [%eval #-1] } Qh4# { [%eval #0] } 0-1"""
    game = chess.pgn.read_game(io.StringIO(text))
    assert convert.lines(text) == [
        f"{node.board().fen()} | {node.eval().white().score(mate_score=32000)} | 0.0"
        for node in [game, *game.mainline()]
    ]


def test_the_filter_sees_the_moves(convert):
    kept = [line_of(turn) for turn in turns_of(random_games()) if binpack_keeps(turn)]
    assert convert.lines(pgn_of(random_games()), "--filter") == kept


@pytest.mark.parametrize("form", SAVED_AS)
def test_games_read_as_people_save_them(convert, form):
    assert convert.lines(SAVED_AS[form](GAME * 2)) == LINES * 2


def test_a_block_may_end_anywhere(convert, monkeypatch):
    drawn = GAME.replace("0-1", "1/2-1/2")
    text = "\ufeff".join(
        [GAME, drawn, GAME.replace("g4", "g5"), drawn.replace("1/2-1/2", "½-½"), GAME]
    )
    wanted = [f"{line[:-3]}{result}" for result in (0.0, 0.5, 0.5, 0.0) for line in LINES]
    for size in range(100, 260):
        monkeypatch.setattr("stoker.nnue.tools.pgn.BLOCK_BYTES", size)
        assert convert.lines(text, "--skip-bad") == wanted
        assert "1 damaged" in convert.said
        assert "line 16:" in convert.said


@pytest.mark.parametrize(
    ("old", "new", "line", "found"),
    [
        ("g4", "Ke3", 10, "a move that can't be played: 'Ke3"),
        ("g4", "O-O", 10, "a move that can't be played"),
        ("g4", "--", 10, "a word that is not a move"),
        ("g4", "♘h3", 10, "a word that is not a move"),
        ("} 0-1", "} a3 0-1", 11, "a move that can't be played"),  # it leaves the king in check
        ("} 0-1", "}", 11, "a game that ends without"),
        ("2. g4", "(2. g4", 10, "a game that ends without"),
        ("} 0-1", "} 1-0", 10, "a game that ends with another result"),
        ('Event "?"', "Event", 7, "a tag that is not like"),
        ('Event "?"', 'FEN "8/8 w"', 7, "a FEN whose board"),
        (
            'Event "?"]\n[Result "0-1"]\n\n1. f3',
            'FEN "7k/8/8/8/8/8/7K/R4R2 w"]\nRc1',
            8,
            "a move that two",
        ),
    ],
)
def test_a_bad_game_is_located_and_can_be_skipped(convert, old, new, line, found):
    text = GAME + GAME.replace(old, new) + GAME
    assert f"input, line {line}: expected PGN, found {found}" in convert.error(text)
    assert convert.lines(text, "--skip-bad") == LINES * 2


def test_a_file_that_starts_within_a_game_does_not_pass_for_one_with_a_title(convert):
    assert "line 1:" in convert.error(GAME[GAME.index("Qh4") :] + GAME)


def test_an_endless_game_is_refused(convert):
    assert "longer than the limit" in convert.error(GAME + "1. e4 {" + "x" * (5 << 20))


def test_other_variants_and_unfinished_games_are_counted(convert):
    crazyhouse = '[Variant "Crazyhouse"]\n[FEN "8/8/8/8/8/8/8/8[] w"]\n\n1. N@f3 {+1.00/2} 1-0\n\n'
    assert convert.lines(crazyhouse + GAME.replace("0-1", "*") + GAME) == LINES
    assert "1 games of other variants" in convert.said
    assert "3 had no result and were left out" in convert.said
    [facts] = info(convert.input)
    assert (facts["format"], facts["positions"], facts["other_variants"]) == ("pgn", 8, 1)


def test_other_comments_are_no_scores(convert):
    text = '[Result "1-0"]\n\n1. e4 {0.53s} e5 {1/2-1/2 was offered} 2. d4 {[%evaluation 3]} 1-0'
    assert "3 had no score and were left out" in convert.error(text)


def test_scores_for_white_are_noticed_and_can_be_read(convert):
    games = random_games()
    turned = [[t if t.board.turn else replace(t, score=-t.score) for t in game] for game in games]
    convert.lines(pgn_of(turned))
    assert "Give --score-view white" in convert.said
    assert convert.lines(pgn_of(turned), "--score-view=white") == list(
        map(line_of, turns_of(games))
    )
    assert "Warning" not in convert.said
