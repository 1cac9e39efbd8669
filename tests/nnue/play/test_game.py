import chess
import pytest

from stoker.nnue.play.game import BLACK_WON, DRAWN, WHITE_WON, Adjudication, adjudicate


@pytest.mark.parametrize(
    ("fen", "moves", "scores", "result"),
    [
        (chess.STARTING_FEN, "f3 e5 g4 Qh4", [0] * 4, BLACK_WON),
        ("7k/8/6K1/8/8/8/8/R7 w - - 99 80", "Ra8", [0], WHITE_WON),
        ("7k/8/6K1/8/8/8/8/R7 w - - 99 80", "Ra7", [900], DRAWN),
        ("7k/8/6K1/8/8/8/8/5Q2 w", "Qf7", [900], DRAWN),
        (chess.STARTING_FEN, "Nf3 Nf6 Ng1 Ng8 " * 2, [50] * 8, DRAWN),
        (chess.STARTING_FEN, "Nf3 Nf6 Ng1 Ng8", [50] * 4, None),
        (chess.STARTING_FEN, "", [0] + [500] * 4, WHITE_WON),
        (chess.STARTING_FEN, "", [-500] * 4, BLACK_WON),
        (chess.STARTING_FEN, "", [500, 500, 499, 500], None),
        (chess.STARTING_FEN, "", [500, None, 500, 500], None),
        (chess.STARTING_FEN, "", [None] * 70, None),
        ("7k/8/6K1/8/8/8/8/N7 w", "", [], DRAWN),
        (chess.STARTING_FEN, "", [0] * 59, None),
        (chess.STARTING_FEN, "", [90] * 50 + [-10] * 10, DRAWN),
        (chess.STARTING_FEN, "", [90] * 79 + [-200], BLACK_WON),
        (chess.STARTING_FEN, "", [90] * 79 + [199], DRAWN),
    ],
)
def test_games_end_by_the_rules_or_by_their_scores(fen, moves, scores, result):
    board = chess.Board(fen)
    for move in moves.split():
        board.push_san(move)
    ending = adjudicate(board, scores, Adjudication(max_plies=80, resign=500, winning_score=200))
    assert (ending and ending.result) == result


def test_without_adjudication_only_the_length_stops_a_game():
    rules = Adjudication(max_plies=80, resign=None)
    assert adjudicate(chess.Board(), [5000] * 79, rules) is None
    assert adjudicate(chess.Board(), [5000] * 80, rules).result == DRAWN
