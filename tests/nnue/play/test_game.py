import random

import chess
import pytest

from stoker.nnue.play.board import Board, unpack_move
from stoker.nnue.play.game import BLACK_WON, DRAWN, WHITE_WON, Adjudication, adjudicate
from stoker.nnue.play.openings import Openings
from stoker.nnue.play.positions import spread_positions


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
        ("7k/8/6K1/8/8/1r6/8/N7 w", "Nxb3", [0], DRAWN),
        (chess.STARTING_FEN, "", [0] * 59, None),
        (chess.STARTING_FEN, "", [90] * 50 + [-10] * 10, DRAWN),
        (chess.STARTING_FEN, "", [90] * 79 + [-200], BLACK_WON),
        (chess.STARTING_FEN, "", [90] * 79 + [199], DRAWN),
    ],
)
def test_games_end_by_the_rules_or_by_their_scores(fen, moves, scores, result):
    board = Board(reference := chess.Board(fen))
    for move in moves.split():
        board.play(reference.push_san(move).uci())
    ending = adjudicate(board, scores, Adjudication(max_plies=80, resign=500, winning_score=200))
    assert (ending and ending.result) == result


def test_without_a_winning_score_a_game_that_is_cut_short_is_drawn():
    rules = Adjudication(max_plies=80, resign=1000)
    assert adjudicate(Board(chess.Board()), [900] * 79, rules) is None
    assert adjudicate(Board(chess.Board()), [900] * 80, rules).result == DRAWN


def end_of(board):
    ends = {
        "checkmate": board.is_checkmate(),
        "stalemate": board.is_stalemate(),
        "insufficient material": board.is_insufficient_material(),
        "fifty moves": board.halfmove_clock >= 100,
        "repetition": board.is_repetition(),
    }
    return next((name for name, holds in ends.items() if holds), None)


@pytest.mark.parametrize("games", [24, pytest.param(150, marks=pytest.mark.slow)])
def test_the_board_follows_python_chess(games):
    rng, ends, kinds = random.Random(0), set(), set()
    endgames = [board for board in spread_positions() if board.occupied.bit_count() < 7]
    for number in range(games):
        variant = ["standard", "double-chess960", None][number % 3]
        start = Openings(0, 0, variant).draw(number, None) if variant else rng.choice(endgames)
        reference = start.copy(stack=False)
        board, sent = Board(reference), reference.fen(shredder=start.chess960, en_passant="fen")
        while not board.end:
            moves = list(reference.legal_moves)
            for move in reference.pseudo_legal_moves:
                assert move in moves or board.play(move.uci()) is None
            rare = [m for m in moves if reference.is_castling(m) or reference.is_en_passant(m)]
            back = [
                m
                for m in moves
                if number % 8 == 2
                and reference.move_stack[-2:-1] == [chess.Move(m.to_square, m.from_square)]
            ]
            kings = [
                m
                for m in moves
                if reference.castling_rights
                and reference.piece_type_at(m.from_square) in (chess.KING, chess.ROOK)
            ]
            move = rng.choice(rare or back or [m for m in moves if m not in kings] or moves)
            packed = board.play(move.uci())
            assert reference.san(unpack_move(packed)) == reference.san(move)
            reference.push(move)
            sent += f" {move}" if "moves" in sent else f" moves {move}"
            if not reference.halfmove_clock:
                sent = reference.fen(shredder=start.chess960, en_passant="fen")
            assert (board.position, board.end) == (f"fen {sent}", end_of(reference))
            kinds.add(packed >> 14)
        ends.add(board.end)
    assert len(kinds) == 4 <= len(ends)
