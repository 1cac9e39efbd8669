import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import click

from stoker.cli.nnue.net_options import describe, find_net, net_options
from stoker.errors import DataError
from stoker.nnue.export.file import read_net
from stoker.nnue.model.features import features_of
from stoker.reading import lines_of


@click.command("eval")
@click.argument("net", type=click.Path(path_type=Path))
@click.argument("fens", nargs=-1, metavar="[FEN]...")
@net_options
def command(net: Path, fens: tuple[str, ...], **options: Any) -> None:
    """Evaluate each FEN, or each line of standard input, in an engine's integer arithmetic.

    Prints centipawns for the side to move, one a line. NET is an exported net or a run's folder.
    The file NET.json, which stoker writes beside a net, states its architecture. Without that file,
    state it with the options; the hidden size follows from the file's length. A net of Stockfish
    15.1 is recognised, and gives that engine's internal units.

    \b
    stoker nnue eval runs/first "4k3/8/8/8/8/8/8/3QK3 w - - 0 1"
    """
    path = find_net(net)
    evaluate = read_net(path, describe(path, options)).evaluator()
    for place, fen in _positions(fens):
        try:
            stm, nstm = features_of(fen)
        except DataError as error:
            remedy = "Put each FEN in quotes" if fens else "Give one FEN a line"
            raise DataError(f"{place}: {error}. {remedy}.") from error
        click.echo(evaluate(stm, nstm))


def _positions(fens: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each FEN, after the name by which a message points to it."""
    if fens:
        yield from ((f"FEN {number}", fen) for number, fen in enumerate(fens, 1))
        return
    stdin = sys.stdin.buffer
    if not isinstance(stdin, io.BufferedReader):  # a second buffer would hold typed lines back
        stdin = io.BufferedReader(cast(io.RawIOBase, stdin))
    for number, line in lines_of(stdin, "Standard input"):
        if line.strip() and not line.lstrip().startswith("#"):
            yield f"Standard input, line {number}", line
