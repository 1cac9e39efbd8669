"""The tools through the command line, in this process, and PGN as other programs write it."""

import json
import textwrap

import chess
from click.testing import CliRunner

from stoker.cli import main

RESULTS = {1.0: "1-0", 0.5: "1/2-1/2", 0.0: "0-1"}


def run(*arguments, status=0):
    result = CliRunner().invoke(main, ["nnue", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def info(*arguments):
    return [json.loads(line) for line in run("info", "--json", *arguments).stdout.splitlines()]


class Rewriter:
    """Runs `convert` or `shuffle` on some content. `said` is its last message."""

    def __init__(self, command, folder):
        self.command, self.input, self.output = command, folder / "input", folder / "output"

    def __call__(self, content, *options):
        self._run(content, options, status=0)
        return self.output.read_bytes()

    def lines(self, content, *options):
        return self(content, "--to", "text", *options).decode().splitlines()

    def error(self, content, *options):
        self.output.write_bytes(b"earlier")
        self._run(content, ("--to", "text", *options), status=1)
        assert self.output.read_bytes() == b"earlier"
        assert {path.name for path in self.output.parent.iterdir()} == {"input", "output"}
        return self.said

    def _run(self, content, options, status):
        self.input.write_bytes(content.encode() if isinstance(content, str) else content)
        result = run(self.command, self.input, "-o", self.output, *options, status=status)
        self.said = " ".join(result.stderr.split())


def line_of(turn):
    return f"{turn.board.fen()} | {turn.score} | {turn.result}"


def records_of(content):
    return [content[at : at + 32] for at in range(0, len(content), 32)]


def cutechess_game(game, name=chess.Board.san):
    words = []
    for turn in game:
        if turn.board.turn or not words:
            words.append(f"{turn.board.fullmove_number}{'.' if turn.board.turn else '...'}")
        words += [name(turn.board, turn.move), f"{{{turn.for_stm[0] / 100:+.2f}/12 0.31s}}"]
    return _with_tags(game, words)


def lichess_game(game):
    """Each comment scores the position that its move leads to, so the first has no score."""
    words = []
    for turn, following in zip(game, [*game[1:], None], strict=True):
        command = f"[%eval {following.score / 100}] " if following else ""
        number = f"{turn.board.fullmove_number}{'.' if turn.board.turn else '...'}"
        words += [number, f"{turn.board.san(turn.move)}?!", f"{{ {command}[%clk 0:03:00] }}"]
    return _with_tags(game, words)


def _with_tags(game, words):
    board, result = game[0].board, RESULTS[game[0].result]
    tags = {"Event": "?", "Result": result}
    if board.fen() != chess.STARTING_FEN:
        tags |= {"FEN": board.fen(), "Variant": "fischerandom" if board.chess960 else "Standard"}
    moves = textwrap.fill(" ".join([*words, result]), 80, break_on_hyphens=False)
    return "".join(f'[{key} "{value}"]\n' for key, value in tags.items()) + f"\n{moves}\n\n"
