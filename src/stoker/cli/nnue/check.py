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
    "--eval-view",
    type=click.Choice(["white", "stm"], case_sensitive=False),
    help="Whose evaluation the engine prints.  [default: whichever fits]",
)
@click.option(
    "--eval-unit",
    type=click.FloatRange(1e-6, 1e6),
    help="The net's units in a printed 1.  [default: 1, or a pawn if it prints decimals]",
)
@click.option(
    "--tolerance",
    default=1,
    type=click.IntRange(0, 30_000),
    help="The difference to allow, beside the rounding of what is printed.",
)
@uci_options
@net_options
@click.pass_context
@exit_on_signals()
def command(context: click.Context, /, net: Path, **given: Any) -> None:
    """Compare an engine's static evaluations with stoker's. Exits with 1 if they differ.

    NET is a quantised net or a run's folder. One that has no JSON file is described by the options
    from --activation on, as for `stoker nnue eval`.
    """
    require_extra("chess", "stoker nnue check")
    from stoker.nnue.play.check import CheckSettings, check_net

    settings = CheckSettings(
        engine_settings(*map(given.pop, ("engine", "options", "timeout"))),
        net_option=given.pop("net_option"),
        command=given.pop("eval_command"),
        pattern=given.pop("eval_pattern"),
        view=given.pop("eval_view"),
        unit=given.pop("eval_unit"),
        tolerance=given.pop("tolerance"),
    )
    path = find_net(net)
    verdict = check_net(read_net(path, describe(path, given)), path, settings)
    click.echo(printable(verdict.text))
    context.exit(0 if verdict.agrees else 1)
