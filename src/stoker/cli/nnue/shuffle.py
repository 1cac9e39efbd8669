from pathlib import Path
from typing import Any

import click

from stoker.cli.nnue.options import open_for_rewriting, rewriting_options
from stoker.nnue.tools.convert import POSITION_TARGETS
from stoker.nnue.tools.shuffle import plan_shuffle, shuffle
from stoker.terminal import say


@click.command("shuffle", context_settings={"show_default": True})
@click.option(
    "--to",
    type=click.Choice(list(POSITION_TARGETS), case_sensitive=False),
    help="The format to write: by default the input's, or bullet.",
)
@click.option(
    "--seed", default=0, type=click.IntRange(0, (1 << 32) - 1), help="Picks the order.", metavar="N"
)
@click.option(
    "--memory",
    default=1024,
    type=click.IntRange(1, 1 << 16),
    metavar="MIB",
    help="The most memory to hold positions in.",
)
@rewriting_options
def command(
    output: Path, to: str | None, seed: int, memory: int, keep_incomplete: bool, **reading: Any
) -> None:
    """Shuffle the positions of files of any size into one file.

    Each INPUT is a file, a folder or a glob. Data that doesn't fit in memory goes to temporary
    files beside the output. stoker's own training doesn't need this: it shuffles as it reads.
    """
    files, settings = open_for_rewriting(output=output, **reading)
    conversion = plan_shuffle(
        files, POSITION_TARGETS[to] if to else None, settings, keep_incomplete
    )
    shuffle(conversion, output, memory << 20, seed)
    say(conversion.summary(output))
