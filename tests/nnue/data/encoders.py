"""Writers of every format, from the formats' descriptions. They share no code with the readers."""

import struct
from functools import cache
from itertools import pairwise

import chess

from tests.nnue.data.games import random_games, turns_of


def nibbles(codes):
    return sum(code << 4 * place for place, code in enumerate(codes)).to_bytes(16, "little")


def pieces_of(board):
    return sorted(board.piece_map().items())


def bullet_record(turn, their_offset=8):
    board = turn.board if turn.board.turn else turn.board.mirror()
    codes = [p.piece_type - 1 + their_offset * (not p.color) for _, p in pieces_of(board)]
    score, result = turn.for_stm
    ours, theirs = board.king(chess.WHITE), board.king(chess.BLACK)
    kings = (ours, theirs ^ 56) if their_offset == 8 else (ours + 1, theirs + 1)
    return struct.pack(
        "<Q16shBBB3x", board.occupied, nibbles(codes), score, int(2 * result), *kings
    )


def marlin_record(turn):
    board = turn.board
    codes = [
        (6 if board.clean_castling_rights() >> square & 1 else piece.piece_type - 1)
        + 8 * (not piece.color)
        for square, piece in pieces_of(board)
    ]
    side_and_target = 128 * (not board.turn) + (
        board.ep_square if board.has_legal_en_passant() else 64
    )
    counters = board.halfmove_clock, board.fullmove_number
    label = turn.score, int(2 * turn.result)
    return struct.pack(
        "<Q16sBBHhBx", board.occupied, nibbles(codes), side_and_target, *counters, *label
    )


def king_takes_rook(turn):
    """The move's destination, as both game formats write it."""
    board, move = turn.board, turn.move
    if board.chess960 or not board.is_castling(move):
        return move.to_square
    return (move.from_square & 56) + (7 if move.to_square > move.from_square else 0)


def viri_move(turn):
    board, move = turn.board, turn.move
    kind = 3 if move.promotion else 2 if board.is_castling(move) else board.is_en_passant(move)
    promotion = move.promotion - 2 if move.promotion else 0
    return move.from_square | king_takes_rook(turn) << 6 | promotion << 12 | kind << 14


def viri_game(game):
    entries = [struct.pack("<Hh", viri_move(turn), turn.score) for turn in game]
    return b"".join([marlin_record(game[0]), *entries, bytes(4)])


def zigzag(value):
    value = (value + 32768) % 65536 - 32768
    return 2 * value if value >= 0 else -2 * value - 1


def binpack_code(board, square, piece):
    if board.has_legal_en_passant() and square == board.ep_square ^ 8:
        return 12
    if board.clean_castling_rights() >> square & 1:
        return 13 if piece.color else 14
    if piece == chess.Piece(chess.KING, chess.BLACK) and not board.turn:
        return 15
    return 2 * (piece.piece_type - 1) + (not piece.color)


def binpack_stem(turn, further):
    board, move = turn.board, turn.move
    kind = 1 if move.promotion else 2 if board.is_castling(move) else 3 * board.is_en_passant(move)
    packed = (
        kind << 14 | move.from_square << 8 | king_takes_rook(turn) << 2 | (move.promotion or 2) - 2
    )
    codes = nibbles(binpack_code(board, *placed) for placed in pieces_of(board))
    score, result = turn.for_stm
    ply = zigzag(int(2 * result) - 1) << 14 | board.ply()
    return struct.pack(
        ">Q16sHHHHH",
        board.occupied,
        codes,
        packed,
        zigzag(score),
        ply,
        board.halfmove_clock,
        further,
    )


def index_bits(index, choices):
    return format(index, f"0{(choices - 1).bit_length()}b") if choices > 1 else ""


def binpack_move_bits(turn):
    board, move = turn.board.copy(), turn.move
    if not board.has_legal_en_passant():
        board.ep_square = None
    ours = list(chess.SquareSet(board.occupied_co[board.turn]))
    options = board.generate_pseudo_legal_moves(chess.BB_SQUARES[move.from_square])
    steps = sorted({(m.to_square, m.promotion) for m in options if not board.is_castling(m)})
    if move.from_square == board.king(board.turn):
        rights = board.clean_castling_rights() & board.occupied_co[board.turn]
        steps += [(rook, None) for rook in chess.SquareSet(rights)]
    step = steps.index((king_takes_rook(turn), move.promotion))
    return index_bits(ours.index(move.from_square), len(ours)) + index_bits(step, len(steps))


def score_bits(code):
    more = code >> 4
    return format(16 * bool(more) + code % 16, "05b") + (score_bits(more) if more else "")


def binpack_chain(game):
    bits = "".join(
        binpack_move_bits(turn) + score_bits(zigzag(turn.for_stm[0] + last.for_stm[0]))
        for last, turn in pairwise(game)
    )
    bits += "0" * (-len(bits) % 8)
    return binpack_stem(game[0], len(game) - 1) + int(bits or "0", 2).to_bytes(len(bits) // 8)


def chunk(payload):
    return b"BINP" + struct.pack("<I", len(payload)) + payload


def binpack(games, games_per_chunk=10):
    starts = range(0, len(games), games_per_chunk)
    return b"".join(
        chunk(b"".join(map(binpack_chain, games[at : at + games_per_chunk]))) for at in starts
    )


def plain_entry(turn):
    score, result = turn.for_stm
    return (
        f"fen {turn.board.fen()}\nmove {turn.move.uci()}\nscore {score}\n"
        f"ply {turn.board.ply()}\nresult {int(2 * result) - 1}\ne\n"
    ).encode()


def text_line(turn):
    return f"{turn.board.fen()} | {turn.score} | {turn.result}\n".encode()


def each_turn(encode):
    return lambda games: b"".join(map(encode, turns_of(games)))


ENCODERS = {
    "bullet": each_turn(bullet_record),
    "forge": each_turn(lambda turn: bullet_record(turn, their_offset=6)),
    "marlin": each_turn(marlin_record),
    "viri": lambda games: b"".join(map(viri_game, games)),
    "binpack": binpack,
    "plain": each_turn(plain_entry),
    "text": each_turn(text_line),
}


@cache
def encoded(name):
    """The default `random_games` in this format."""
    return ENCODERS[name](random_games())
