from dataclasses import replace
from pathlib import Path

import click

from stoker.terminal import printable, say
from stoker.writing import refuse_overwriting


@click.command("export")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="NET",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The net to write. NET.json, beside it, states its layout.",
)
@click.option("--qa", type=int, help="The integer for 1.0 in the accumulators.")
@click.option("--qb", type=int, help="The integer for 1.0 in the output weights.")
@click.option("--qc", type=int, help="Replaces --qb in a net with further layers.")
@click.option(
    "--allow-overflow", is_flag=True, help="Write a net that 16-bit sums or products can't hold."
)
def command(run: Path, output: Path, allow_overflow: bool, **chosen: int | None) -> None:
    """Write a run's network in 16-bit integers, in the layout of bullet.

    RUN is a run's folder, finished or not, or one of its checkpoints. The options default to the
    export section of its config.
    """
    from stoker.nnue.export.exporter import export
    from stoker.nnue.train.load import find_weights, load_network, read_run_config
    from stoker.run.folder import RunFolder

    weights = find_weights(run)
    config = read_run_config(weights)
    given = {name: value for name, value in chosen.items() if value is not None}
    constants = replace(config.constants, **given)
    refuse_overwriting(output, [weights, *RunFolder.containing(weights).irreplaceable_files()])
    say(f"Exporting {weights}")
    allowed = allow_overflow or config.export.allow_overflow
    report = export(load_network(weights, config), constants, output, allow_overflow=allowed)
    click.echo(printable(report))
