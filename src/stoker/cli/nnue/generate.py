from pathlib import Path
from typing import Any

import click

from stoker.cli.nnue.engine_options import (
    DEFAULT_NODES,
    POSITIVE,
    choose_openings,
    count_jobs,
    engine_settings,
    game_options,
    uci_options,
)
from stoker.cli.signals import exit_on_signals
from stoker.lazy import require_extra
from stoker.messages import warn
from stoker.terminal import say
from stoker.writing import refuse_overwriting


@click.command("generate", context_settings={"show_default": True})
@click.option("--engine", required=True, metavar="PATH", help="A UCI engine's program.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The viriformat file to write.",
)
@click.option("--games", default=1000, type=POSITIVE, metavar="N", help="How many games to play.")
@game_options
@uci_options
@exit_on_signals()
def command(output: Path, games: int, **given: Any) -> None:
    """Make training data: a UCI engine plays itself, and the games are written as viriformat.

    After a stop, the same command carries on.

    \b
    stoker nnue generate --engine ./engine -o games.vf --games 1000 --nodes 5000
    """
    require_extra("chess", "stoker nnue generate")
    from stoker.nnue.play.game import BLACK_WON, DRAWN, WHITE_WON, Adjudication, Limit
    from stoker.nnue.play.generate import WINNING_SCORE, SelfPlay, generate

    engine = engine_settings(given["engine"], given["options"], given["timeout"])
    refuse_overwriting(output, filter(None, [Path(engine.program), given["book"]]))
    if (net := engine.value_of("EvalFile")) and not Path(net).exists():
        warn(f"EvalFile: found no file {net}, so the engine may play with its own net.")
    settings = SelfPlay(
        engine,
        Limit(given["depth"], given["nodes"] or (None if given["depth"] else DEFAULT_NODES)),
        Adjudication(given["max_plies"], given["resign"], WINNING_SCORE),
        choose_openings(given, games),
    )
    counts = generate(settings, output, games, count_jobs(given["jobs"]))
    say(
        f"Wrote {games:,} games with {counts.positions:,} positions to {output}. "
        f"White won {counts.results[WHITE_WON]:,}, Black won {counts.results[BLACK_WON]:,}, "
        f"and {counts.results[DRAWN]:,} were drawn."
    )
