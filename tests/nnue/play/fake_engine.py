"""A UCI engine that plays random moves, rare kinds first, and scores material.

Its option Fault makes it misbehave. It writes each search to the file that Diary names. EvalFile
takes a net of (768x2hm -> 8)x2 -> (1)x4, which it evaluates with code of its own and with the
mistake that Bug names. Like real engines, it ignores a net that it can't read.
"""

import os
import random
import sys
import time
from array import array
from pathlib import Path

HIDDEN, HEADS = 8, 4
SIZE = 2 * 768 * HIDDEN + HIDDEN + HEADS * 2 * HIDDEN + HEADS
VALUES = dict(zip("pnbrqk", (100, 300, 300, 500, 900, 0), strict=True))
START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"
OPTIONS = dict.fromkeys(["Fault", "Diary", "EvalFile", "Bug", "Prints", "Seed"], "")


def pieces_of(fen):
    rows = fen.split()[0].split("/")[::-1]
    letters = "".join("." * int(c) if c.isdigit() else c for row in rows for c in row)
    return [(square, letter) for square, letter in enumerate(letters) if letter != "."]


def material(fen):
    lead = sum(VALUES[p.lower()] * (1 if p.isupper() else -1) for _, p in pieces_of(fen))
    return 17 + (lead if fen.split()[1] == "w" else -lead)


def load(path):
    content = Path(path).read_bytes() if Path(path).is_file() else b""
    return array("h", content[: 2 * SIZE]) if 0 <= len(content) - 2 * SIZE < 64 else None


def accumulate(net, pieces, white, bug):
    flip = 0 if white or bug == "no flip" else 56
    king = next(square for square, p in pieces if p == "kK"[white]) ^ flip
    flip ^= 7 if king % 8 > 3 and bug != "no mirror" else 0
    bucket = king >= (16 if bug == "king table" else 8)
    sums = list(net[2 * 768 * HIDDEN :][:HIDDEN])
    for square, p in pieces:
        kind = "pnbrqk".index(p.lower()) + 6 * (p.isupper() != white)
        row = HIDDEN * (768 * bucket + 64 * kind + (square ^ flip))
        sums = [total + net[row + i] for i, total in enumerate(sums)]
    return sums


def evaluate(net, fen, bug):
    if net is None:
        return material(fen)
    pieces, white = pieces_of(fen), fen.split()[1] == "w"
    sums = accumulate(net, pieces, white, bug) + accumulate(net, pieces, not white, bug)
    head = min((len(pieces) - (1 if bug == "bucket formula" else 2)) // 8, HEADS - 1)
    weights = net[2 * 768 * HIDDEN + HIDDEN :]
    own = weights[head::HEADS] if bug == "transposed" else weights[2 * HIDDEN * head :]
    total = sum(
        min(max(value, 0), 255) * (255 if bug == "crelu" else min(max(value, 0), 255)) * own[i]
        for i, value in enumerate(sums)
    )
    bias = weights[HEADS * 2 * HIDDEN + head] + 5000 * (bug == "one head" and head == 2)
    value = int((int(total / 255) + bias) * (300 if bug == "scale" else 400) / (255 * 64))
    if bug == "material":
        return value * (20000 + sum(VALUES[p.lower()] for _, p in pieces)) // 26000
    return {"tempo": value + 20, "sign": -value}.get(bug, value)


def print_evaluation(value, fen, style):
    white = value if fen.split()[1] == "w" else -value
    styles = {
        "": f"{value}",
        "pawns": f"Material: 12\nStatic eval: \x1b[32m{white / 100:+.2f}\x1b[0m (white side)",
        "raw": f"Scaled eval: {value // 2}\nRaw eval: {value}",
        "odd": f"[{value}]",
    }
    print(styles.get(style, "Unknown command"))


def choose_move(board, seed):
    moves = sorted(board.legal_moves, key=lambda move: move.uci())
    rare = [m for m in moves if m.promotion or board.is_castling(m) or board.is_en_passant(m)]
    may_castle = board.has_castling_rights(board.turn)
    stay = board.kings | board.rooks if may_castle else 0
    others = [move for move in moves if not stay >> move.from_square & 1]
    return random.Random(board.board_fen() + seed).choice(rare or others or moves)


def search(position, limits, net, options):
    import chess  # only now, so that an engine that just evaluates starts quickly

    board = chess.Board(position[0], chess960=options.get("UCI_Chess960") == "true")
    for move in position[1].split():
        board.push_uci(move)
    score, fault = evaluate(net, board.fen(), options["Bug"]), options["Fault"]
    if fault.startswith("late "):  # in games, but not in the checks before them
        fault = fault[5:] if board.fullmove_number > 5 else ""
    if options["Diary"]:
        with Path(options["Diary"]).open("a") as file:
            print(board.fen(shredder=board.chess960), score, *limits, sep="|", file=file)
    if fault == "crash":
        sys.exit(3)
    if fault == "stuck":  # deaf even to the end of its input
        Path(f"{os.getpid()}.pid").touch()
        time.sleep(600)
    if fault == "slow":
        time.sleep(0.5)
    if fault != "no score":
        print("info depth 1 score", "mate 3" if fault == "mate" else f"cp {score}")
    print("info depth 2 multipv 2 score cp 7777\ninfo string score cp 8888, bestmove a1a1")
    if fault != "no score":
        print("info depth 2 score cp 9999 lowerbound nodes 9")
    if fault != "hang":
        seed = str(time.time_ns()) if options["Seed"] == "clock" else options["Seed"]
        print("bestmove", "e4e4" if fault == "illegal" else choose_move(board, seed))


def main():
    options, net, position = dict(OPTIONS), None, (START, "")
    if len(sys.argv) > 1:  # a built-in net, and no option for another
        net = load(sys.argv[1])
        del options["EvalFile"]
    for line in sys.stdin:
        command, *words = line.split()
        if command == "uci":
            print(*(f"option name {name} type string default" for name in options), sep="\n")
            print("option name UCI_Chess960 type check default false")
            print("option name Hash type spin default 1 min 1 max 64\nuciok")
        elif command == "isready":
            print("readyok")
        elif command == "setoption":
            options[words[1]] = " ".join(words[3:])
            net = load(options["EvalFile"]) if words[1] == "EvalFile" else net
        elif command == "position":
            fen, _, moves = " ".join(words).partition(" moves ")
            position = START if fen == "startpos" else fen.removeprefix("fen "), moves
        elif command == ("raweval" if options["Prints"] == "raweval" else "eval"):
            value = evaluate(net, position[0], options["Bug"])
            print_evaluation(value, position[0], options["Prints"].removeprefix("raweval"))
        elif command == "go":
            search(position, words, net, options)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
