"""A UCI engine that plays random moves, rare kinds first, and scores material.

Its option Fault makes it misbehave. It writes each search to the file that Diary names.
"""

import random
import sys
from pathlib import Path

import chess

VALUES = dict(zip(chess.PIECE_TYPES, (100, 300, 300, 500, 900, 0), strict=True))


def search(board):
    moves = sorted(board.legal_moves, key=chess.Move.uci)
    rare = [m for m in moves if m.promotion or board.is_castling(m) or board.is_en_passant(m)]
    may_castle = board.has_castling_rights(board.turn)
    stay = board.kings | board.rooks if may_castle else 0
    others = [move for move in moves if not stay >> move.from_square & 1]
    pieces = board.piece_map().values()
    score = sum(VALUES[p.piece_type] * (1 if p.color == board.turn else -1) for p in pieces)
    return random.Random(board.board_fen()).choice(rare or others or moves), score + 17


def answer(board, limits, fault, diary):
    move, score = search(board)
    if diary:
        with Path(diary).open("a") as file:
            print(board.fen(), score, *limits, sep="|", file=file)
    if fault == "crash":
        sys.exit(3)
    if fault != "no score":
        print("info depth 1 score", "mate 3" if fault == "mate" else f"cp {score}")
    if fault != "hang":
        print("bestmove", "e4e4" if fault == "illegal" else move)


def set_up(words):
    fen, _, moves = " ".join(words).partition(" moves ")
    board = chess.Board() if fen == "startpos" else chess.Board(fen.removeprefix("fen "))
    for move in moves.split():
        board.push_uci(move)
    return board


def main():
    options = {"Fault": "", "Diary": ""}
    for line in sys.stdin:
        command, *words = line.split()
        if command == "uci":
            print(*(f"option name {name} type string default" for name in options), sep="\n")
            print("uciok")
        elif command == "isready":
            print("readyok")
        elif command == "setoption":
            options[words[1]] = " ".join(words[3:])
        elif command == "position":
            board = set_up(words)
        elif command == "go":
            answer(board, words, options["Fault"], options["Diary"])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
