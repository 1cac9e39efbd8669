import gzip
import io
import random
from dataclasses import replace

import chess
import chess.pgn
import pytest

from tests.nnue.data.encoders import ENCODERS, encoded
from tests.nnue.data.games import binpack_keeps, open_back_ranks, random_games, turns_of
from tests.nnue.data.reading import described, epoch, positions_in, written
from tests.nnue.tools.commands import cutechess_game, info, lichess_game, line_of
from tests.nnue.train.runs import split_games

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
    for size in range(30, 260, 3):
        monkeypatch.setattr("stoker.nnue.data.files.BLOCK_BYTES", size)
        assert convert.lines(text, "--skip-bad") == wanted
        assert "1 damaged" in convert.said
        assert "line 16:" in convert.said


@pytest.mark.parametrize(
    ("old", "new", "line", "found"),
    [
        ("g4", "Ke3", 10, "a move that can't be played: 'Ke3"),
        ("g4", "O-O", 10, "a move that can't be played"),
        ("g4", "OOO", 10, "a word that is not a move"),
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


@pytest.mark.parametrize("form", SAVED_AS)
def test_blocks_find_the_games_however_they_are_saved(convert, form, monkeypatch):
    monkeypatch.setattr("stoker.nnue.data.files.BLOCK_BYTES", 61)
    monkeypatch.setattr("stoker.limits.PGN_GAME_BYTES", 400)
    monkeypatch.setattr("stoker.nnue.data.blocks._LOOKAHEAD_BYTES", 100)
    assert convert.lines(SAVED_AS[form](GAME * 12)) == LINES * 12


@pytest.mark.parametrize(
    ("comment", "score"),
    [
        ("+0.31", -31),
        ("0.00", 0),
        ("-1.20, White wins by adjudication", 120),
        ("+0.57 17/28 583 363004", -57),
        ("-M4 30/9 12 4000", 31996),
        ("+M3", -31997),
        ("(Nf3 Nc6) +0.25/9 3", -25),
        ("31/14", -31),
        ("-250/14 120", 250),
        ("d=14, sd=54, pv=Nc3 d6, wv=0.73,", 73),
        ("d=40, pd=e5,\nmt=92, wv=-M12, R50=49", -31988),
        ("[%eval 31,14] [%emt 0:00:02]", 31),
        ("+1.5 is my guess", None),
        ("1.e4", None),
        ("3.e4/3.d4", None),
        ("1/2", None),
        ("12/05/1997", None),
        ("2.5", None),
        ("#1 in the world", None),
        ("1997", None),
        ("unknown", None),
    ],
)
def test_each_style_of_comment(tmp_path, comment, score):
    """The comment follows Black's move, and `score` is White's."""
    path = written(
        tmp_path / "game", f'[Result "1-0"]\n1. e4 {{+9.99/1}} e5 {{{comment}}} 2. d4 1-0'
    )
    scores = [each for _, _, each, _ in described(positions_in(path)) if each is not None]
    assert scores == [999, score][: 1 + (score is not None)]


def test_games_without_scores_do_not_have_the_filter_blamed_alone(convert):
    assert "no comment in its first games holds a score" in convert.error(
        '[Result "1-0"]\n1. e4 {good} 1-0', "--filter"
    )


def test_castling_and_king_moves_are_legal_exactly_when_python_chess_says_so(tmp_path):
    rng, games, legal = random.Random(0), [], []
    for _ in range(700):
        board = open_back_ranks(
            chess.Board.from_chess960_pos(rng.choice([518, rng.randrange(960)]))
        )
        for square in chess.SquareSet(board.pawns | board.occupied_co[chess.BLACK]):
            board.remove_piece_at(square)
        for piece in "k" + "".join(rng.choices("rbnpN", k=2)):
            if not board.piece_at(square := rng.randrange(24)):
                board.set_piece_at(square, chess.Piece.from_symbol(piece))
        board.castling_rights &= chess.BB_RANK_1
        if not board.is_valid():
            continue
        names = [
            board.san(move).rstrip("+#").replace("x", "")
            for move in board.generate_legal_moves(board.kings)
        ]
        step = rng.choice(list(board.attacks(board.king(chess.WHITE))))
        for move in ("O-O", "O-O-O", f"K{chess.square_name(step)}"):
            games.append(f'[FEN "{board.fen()}"]\n1. {move} {{{len(games)}/1}} 1-0\n')
            if move in names:
                legal.append(len(games) - 1)
    found = positions_in(written(tmp_path / "games", "".join(games)), skip_bad=True)
    assert found["score"].tolist() == legal
    assert 200 < len(legal) < len(games) - 200


def test_other_comments_are_no_scores(convert):
    text = '[Result "1-0"]\n\n1. e4 {0.53s} e5 {1/2-1/2 was offered} 2. d4 {[%evaluation 3]} 1-0'
    assert "3 had no score and were left out" in convert.error(text)


def test_scores_for_white_are_noticed_and_can_be_read(convert):
    games = random_games()
    turned = [[t if t.board.turn else replace(t, score=-t.score) for t in game] for game in games]
    convert.lines(pgn_of(turned))
    assert "(--score-view) to white" in convert.said
    assert convert.lines(pgn_of(turned), "--score-view=white") == list(
        map(line_of, turns_of(games))
    )
    assert "Warning" not in convert.said


def test_training_reads_pgn_as_it_does_the_same_games_in_a_binpack(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.nnue.data.files.BLOCK_BYTES", 4096)
    pgn = written(tmp_path / "pgn", pgn_of(random_games()))
    expected = epoch(written(tmp_path / "binpack", encoded("binpack")), shuffle=False)
    assert epoch(pgn, shuffle=False) == expected
    assert sorted(epoch(pgn, shuffle_buffer=200, threads=2)) == sorted(expected)


def test_a_holdout_takes_whole_games_however_they_are_written(tmp_path):
    games = random_games()
    options = {"filter": False, "shuffle": False, "holdout": 0.5}
    each = [
        epoch(written(tmp_path / "one", pgn_of([g])), filter=False, shuffle=False) for g in games
    ]
    san = written(tmp_path / "san", pgn_of(games))
    held, trained = (epoch(san, part=part, **options) for part in ("holdout", "train"))
    is_held = [game[-1] in held for game in each]
    assert held == [n for game, out in zip(each, is_held, strict=True) if out for n in game]
    assert trained == [n for game, out in zip(each, is_held, strict=True) if not out for n in game]
    assert 8 < sum(is_held) < len(games) - 8
    uci = written(tmp_path / "uci", pgn_of(games, name=chess.Board.uci).replace("\n", "\r\n"))
    assert epoch(uci, part="holdout", **options) == held


def test_a_position_with_no_score_in_a_game_with_no_result_is_not_trained_on(tmp_path):
    path = written(tmp_path / "game", GAME.replace("0-1", "*"))
    assert len(epoch(path, filter=False)) == 3


@pytest.mark.parametrize("chess960", [False, True])
def test_pgn_becomes_the_same_games_in_viriformat(convert, chess960):
    games = random_games(1, 8, chess960=True) if chess960 else random_games()
    assert unscored_starts(convert(pgn_of(games), "--to", "viri")) == unscored_starts(
        ENCODERS["viri"](games)
    )
    assert f"in {len(games)} games" in convert.said


def unscored_starts(content):
    """The games, without the score of the starting record, which has no meaning."""
    return [game[:28] + game[30:] for game in split_games(content)]


@pytest.mark.parametrize("name", ["viri", "binpack", "plain"])
def test_other_games_become_viriformat_too(convert, name):
    assert unscored_starts(convert(encoded(name), "--to", "viri")) == unscored_starts(
        encoded("viri")
    )


def test_a_game_starts_after_its_book_moves_and_is_not_cut_by_a_missing_score(convert):
    games = convert(GAME.replace("{-M2/20 0.1s}", ""), "--to", "viri")
    assert len(split_games(games)) == 1
    assert convert.lines(games) == [LINES[0], LINES[1].replace("-31998", "32002"), LINES[2]]


def test_filtered_games_are_cut_where_positions_are_missing(convert):
    games = convert(pgn_of(random_games()), "--to", "viri", "--filter")
    assert "The filter cut the games" in convert.said
    kept = [line_of(turn) for turn in turns_of(random_games()) if binpack_keeps(turn)]
    assert convert.lines(games) == kept


def test_positions_without_moves_cannot_become_viriformat(convert):
    assert "found positions without moves" in convert.error(encoded("marlin"), "--to", "viri")
