from dataclasses import replace
from pathlib import Path

import click

from stoker.errors import ConfigError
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
@click.option(
    "--layout",
    metavar="NAME|FILE.yaml",
    help="bullet, float, float-transposed, float-tail, integer-tail, stockfish15, or your own.",
)
@click.option(
    "--custom-features",
    multiple=True,
    metavar="MODULE:NAME",
    help="Import a feature set of your own that a net to convert has. Repeat it for more.",
)
def command(
    run: Path,
    output: Path,
    allow_overflow: bool,
    layout: str | None,
    custom_features: tuple[str, ...],
    **chosen: int | None,
) -> None:
    """Write a run's network as an engine loads it: by default, in the layout of bullet.

    RUN is a run's folder, finished or not, one of its checkpoints, or a net that is to get another
    layout. The options default to the export section of its config.

    \b
    stoker nnue export runs/first -o first.nnue
    """
    from stoker.nnue.export.choice import name_or_path
    from stoker.nnue.export.exporter import export
    from stoker.nnue.export.file import describe_net, read_net
    from stoker.nnue.train.load import find_weights, load_network, network_of, read_run_config
    from stoker.run.folder import RunFolder

    weights = find_weights(run)
    folder = RunFolder.containing(weights)
    if not folder.config.is_file() and (described := describe_net(weights, custom_features)):
        network = network_of(read_net(weights, described))
        constants, choice = described.constants, described.layout
    else:
        config = read_run_config(weights)
        if config.model.custom_head:
            raise ConfigError(
                f"{run} has a model.custom_head, which no layout holds. Write your engine's file "
                f"from the float weights in {weights}."
            )
        network = load_network(weights, config)
        constants, choice = config.constants, config.export.layout
        allow_overflow |= config.export.allow_overflow
    choice = name_or_path(layout) if layout else choice
    given = {name: value for name, value in chosen.items() if value is not None}
    if given and choice != "bullet":
        raise ConfigError(
            f"--{min(given)} is for the layout bullet. Another layout states its own factors."
        )
    constants = replace(constants, **given)
    refuse_overwriting(output, [weights, *folder.irreplaceable_files()])
    say(f"Exporting {weights}")
    report = export(network, constants, choice, output, allow_overflow=allow_overflow)
    click.echo(printable(report))
