from pathlib import Path
from typing import Any

import click

from stoker.cli.nnue.options import open_for_rewriting, rewriting_options
from stoker.nnue.tools.convert import TARGETS, Conversion, convert
from stoker.terminal import say


@click.command("convert")
@click.option(
    "--to",
    required=True,
    type=click.Choice(list(TARGETS), case_sensitive=False),
    help="The format to write.",
)
@rewriting_options
def command(output: Path, to: str, keep_incomplete: bool, **reading: Any) -> None:
    """Convert training data of any format, PGN included.

    Each INPUT is a file, a folder or a glob. Positions keep their order, and none is filtered out
    unless you ask. At the end, it says what the new format could not hold. Only viri
    (viriformat) keeps the games' moves.

    \b
    stoker nnue convert games.pgn -o games.vf --to viri
    """
    files, settings = open_for_rewriting(output=output, **reading)
    conversion = Conversion(files, TARGETS[to], settings, keep_incomplete)
    convert(conversion, output)
    say(conversion.summary(output))
