import re
from pathlib import Path
from typing import Any

import click

from stoker.cli.nnue.engine_options import engine_settings, eval_options, uci_options
from stoker.cli.nnue.net_options import describe, find_net, net_options
from stoker.cli.signals import exit_on_signals
from stoker.lazy import require_extra
from stoker.nnue.export.file import read_net
from stoker.terminal import printable


@click.command("check", context_settings={"show_default": True})
@click.argument("net", type=click.Path(path_type=Path))
@click.option("--engine", required=True, metavar="PATH", help="A UCI engine's program.")
@eval_options
@click.option(
    "--eval-unit",
    type=click.FloatRange(1e-6, 1e6),
    metavar="N",
    help="Multiply what the engine prints by this, to get the net's units.  "
    "[default: 1, or a pawn if it prints decimals]",
)
@click.option(
    "--tolerance",
    default=1,
    type=click.IntRange(0, 30_000),
    metavar="N",
    help="The difference to allow, in the net's units, beside the rounding of what is printed.",
)
@uci_options
@net_options
@click.pass_context
@exit_on_signals()
def command(
    context: click.Context,
    /,
    net: Path,
    engine: str,
    options: tuple[str, ...],
    timeout: int,
    net_option: str | None,
    eval_command: str | None,
    eval_pattern: re.Pattern[str] | None,
    eval_unit: float | None,
    tolerance: int,
    **description: Any,
) -> None:
    """Compare an engine's static evaluations with stoker's. Exits with 1 if they differ.

    NET is an exported net or a run's folder. One that has no JSON file is described by the options
    from --activation on, as for `stoker nnue eval`.
    """
    require_extra("chess", "stoker nnue check")
    from stoker.nnue.play.check import CheckSettings, check_net

    uci = engine_settings(engine, options, timeout)
    settings = CheckSettings(uci, net_option, eval_command, eval_pattern, eval_unit, tolerance)
    path = find_net(net)
    verdict = check_net(read_net(path, describe(path, description)), path, settings)
    click.echo(printable(verdict.text))
    context.exit(0 if verdict.agrees else 1)
