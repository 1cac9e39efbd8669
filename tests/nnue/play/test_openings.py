from pathlib import Path

import chess
import pytest

from stoker import limits
from stoker.errors import DataError
from stoker.nnue.play.openings import Openings, read_book

E4 = "rnbqkbnr/pppppppp/8/8/4P3/8/PPPP1PPP/RNBQKBNR b KQkq -"
D5 = "rnbqkbnr/ppp1pppp/8/3p4/3P4/8/PPP1PPPP/RNBQKBNR w KQkq -"


def positions_of(content):
    Path("book").write_bytes(content if isinstance(content, bytes) else content.encode())
    openings = Openings(0, 0, book=read_book(Path("book"), 0, 1))
    return sorted(openings.draw(n, None).epd() for n in range(len(openings.book)))


@pytest.mark.parametrize(
    "content",
    [
        f"{E4}\n{D5}",
        f'\ufeff# a note\r\n\r\n {E4} 0 1\r\n{D5} bm c4; id "x";\r\n{E4} 3 9\r\n',
        f'"{E4} 0 1",0.3\n{D5} 0 2 | 12 | 0.5\n'.encode("utf-16"),
        '[Event "a"]\n\n1. e4 *\n\n[Event "b"]\n[Result "*"]\n\n1. d4 {a note}\n(1. c4) d5 *\n',
        'A title\n\n[Event "a"]\n1. e4 *\n[Event "b"]\n1.d4 d5 1/2-1/2',
        "1. e4\n1. d4 d5\n",
        f'[FEN "{E4} 0 1"]\n\n*\n\n[Event "b"]\n\n1. d4 d5 *',
        '[Event "a"]\n\n{ A study }\n1. e4 *\n\n[Event "{"]\n{ Not\n1. c4 }\n1. d4!? $1 1... d5= *',
        f'[fen "{E4} 0 1"]\n*\n1. d2-d4 ; a {{ note\nd7d5 ± ½-½',
    ],
)
def test_books_are_read_as_people_save_them(content):
    assert positions_of(content) == [D5, E4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "found none"),
        (f"{E4}\nhello", "line 2: .* doesn't start with a FEN"),
        (E4.replace("KQkq", "KQxq"), "castling rights"),
        (E4.replace("RNBQKBNR", "RNBQKBN1"), "castling rights"),
        ("8/8/8/8/8/8/8/4K3 w - -", "king"),
        ("7k/5Q2/6K1/8/8/8/8/8 b - -", "the game is over"),
        pytest.param(f"{E4} 0 {'9' * 2000}", "move number is above", id="long move number"),
        ('[Event "a"]\n1. e4 *\n\n[Event "b"]\n1. e4 Ke7 *', "line 4: .*illegal san"),
        ("1. e4 e5 2. ♘f3 *", "'♘f3' is not a move"),
        ("1. e4 e5 2. Sf3 *", "'Sf3' is not a move"),
        ("1. e4 e5 2. Nf9 Nc3 *", "'Nf9' is not a move"),
        ("1. e4 e5 * 1. d4 d5 *", r"'\*' is not a move"),
        ("1. e4 {open e5 *", "not closed"),
        ("1. e4 (1. d4 e5 *", "not closed"),
        ('[Variant "Atomic"]\n1. e4 *', "another variant"),
        (b"\x46\x3b\x96\x00\x16", "zero byte"),
    ],
)
def test_a_bad_book_is_refused_with_its_line(content, message):
    with pytest.raises(DataError, match=message):
        positions_of(content)


def test_a_book_has_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "BOOK_BYTES", 100)
    with pytest.raises(DataError, match="line 2: past the limit"):
        positions_of(f"{E4}\n{D5}")


def test_a_position_that_is_used_again_gets_random_moves():
    openings = Openings(0, 0, book=(f"{E4} 0 1", f"{D5} 0 2"))
    boards = [openings.draw(number, None) for number in range(30)]
    assert [len(board.move_stack) >= 4 for board in boards] == [False] * 2 + [True] * 28
    assert len({board.epd() for board in boards}) == 30


def test_only_double_chess960_gives_the_sides_different_back_ranks():
    def starts(variant):
        return [Openings(0, 2, variant).draw(number, None).root() for number in range(20)]

    single, double = starts("chess960"), starts("double-chess960")
    assert all(board.chess960_pos() is not None for board in single)
    assert len({board.fen() for board in single}) > 15
    assert all(board.chess960_pos() is None for board in double)
    assert all(board.is_valid() and board.castling_rights == board.rooks for board in double)
    assert not Openings(0, 0, book=(chess.STARTING_FEN,)).draw(0, None).chess960
    assert Openings(0, 0, book=(double[0].shredder_fen(),)).draw(0, None).chess960
