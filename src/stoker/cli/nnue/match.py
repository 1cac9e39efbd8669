import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.nnue.engine_options import (
    DEFAULT_NODES,
    POSITIVE,
    choose_openings,
    count_jobs,
    engine_settings,
    eval_options,
    game_options,
    uci_options,
)
from stoker.cli.nnue.net_options import find_net
from stoker.cli.signals import exit_on_signals
from stoker.errors import ConfigError, WeightsError
from stoker.lazy import require_extra
from stoker.messages import warn
from stoker.terminal import printable, say

if TYPE_CHECKING:
    from stoker.nnue.play.sides import Side

_GAMES, _SPRT_GAMES = 1000, 40_000
_TIME_CONTROL = re.compile(r"(\d{1,6}(?:\.\d+)?)(?:\+(\d{1,6}(?:\.\d+)?))?")
_ELO = click.FloatRange(-1000, 1000)


def _read_time(_: click.Context, __: click.Parameter, text: str | None) -> list[float] | None:
    if text is None:
        return None
    if not (found := _TIME_CONTROL.fullmatch(text.replace(" ", ""))) or not float(found[1]):
        raise click.BadParameter(f"expected seconds and an increment, as in 8+0.08, not {text!r}.")
    return list(map(float, found.groups("0")))


@click.command("match", context_settings={"show_default": True})
@click.argument("nets", nargs=-1, metavar="[NET_A NET_B]")
@click.option(
    "--engine",
    "engines",
    required=True,
    multiple=True,
    metavar="PATH",
    help="A UCI engine's program. Give a second one for B.",
)
@click.option(
    "--games",
    type=POSITIVE,
    metavar="N",
    help=f"How many games to play.  [default: {_GAMES}, or {_SPRT_GAMES} with --sprt]",
)
@click.option(
    "--sprt",
    type=(_ELO, _ELO),
    metavar="ELO0 ELO1",
    help="Stop once A is shown to be nearer one of these logistic Elos, with 5% errors.",
)
@click.option(
    "--tc", metavar="SECONDS+INCREMENT", callback=_read_time, help="Play by time, such as 8+0.08."
)
@game_options
@uci_options
@click.option(
    "--option-a", multiple=True, metavar="NAME=VALUE", help="Set a UCI option for A only."
)
@click.option(
    "--option-b", multiple=True, metavar="NAME=VALUE", help="Set a UCI option for B only."
)
@eval_options
@click.option("--no-verify", is_flag=True, help="Don't check that the sides differ and have nets.")
@click.option(
    "-o",
    "--pgn",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file for the games.  [default: matches/ID.pgn, with an ID for the settings]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@exit_on_signals()
def command(as_json: bool, **given: Any) -> None:
    """Play two nets in one engine, or two engines, and give the Elo of A.

    Each NET is a net's file, a run's folder, or `builtin` for the engine's own. Each opening is
    played with both colours. After a stop, or with more --games, the same command carries on.

    \b
      stoker nnue match runs/new runs/old --engine ./engine --nodes 5000
      stoker nnue match --engine ./new --engine ./old --tc 8+0.08 --sprt 0 10
    """
    require_extra("chess", "stoker nnue match")
    from stoker.nnue.play.elo import Sprt
    from stoker.nnue.play.game import Adjudication, Limit, TimeControl
    from stoker.nnue.play.match import Match, play_match
    from stoker.nnue.play.match_result import format_result, result_as_json, save_in_runs
    from stoker.nnue.play.sides import verify_sides
    from stoker.nnue.play.static_eval import EvalReading

    sprt = Sprt(*given["sprt"]) if given["sprt"] else None
    if sprt and not sprt.elo0 < sprt.elo1:
        raise ConfigError("--sprt takes the lower Elo first, as in --sprt 0 10.")
    pairs = ((given["games"] or (_SPRT_GAMES if sprt else _GAMES)) + 1) // 2
    time = TimeControl(*given["tc"]) if given["tc"] else None
    nodes = given["nodes"] or (None if given["depth"] or time else DEFAULT_NODES)
    match = Match(
        _sides(given),
        Limit(given["depth"], nodes, time),
        Adjudication(given["max_plies"], given["resign"]),
        choose_openings(given, pairs),
    )
    if not given["no_verify"]:
        say("Checking that the sides differ, and have their nets.")
        reading = EvalReading(given["eval_command"] or "eval", given["eval_pattern"])
        match = replace(match, answers=verify_sides(*match.sides, match.short_limit, reading))
    elif ignored := [side for side in match.sides if side.net and not side.net_option]:
        warn(f"{ignored[0].net} is not given to the engine, which has no option for a net.")
    pgn = given["pgn"] or Path("matches", f"{match.id}.pgn")
    tally = play_match(match, pgn, pairs, sprt, count_jobs(given["jobs"]))
    save_in_runs(match, tally)
    if as_json:
        click.echo(json.dumps(result_as_json(match, tally, sprt, pgn)))
    else:
        click.echo(printable(format_result(match, tally, sprt, pgn)))


def _sides(given: dict[str, Any]) -> tuple["Side", "Side"]:
    from stoker.nnue.play.sides import BUILT_IN, make_side

    nets, programs = given["nets"] or (BUILT_IN, BUILT_IN), given["engines"]
    if len(nets) != 2 or len(programs) > 2:
        raise ConfigError(
            "Expected two nets or none, and one --engine or two. Found "
            f"{len(given['nets'])} and {len(programs)}."
        )
    programs, own_options = (programs * 2)[:2], (given["option_a"], given["option_b"])
    names = _names(nets, programs, [" ".join(options) for options in own_options])
    a, b = (
        make_side(
            name,
            engine_settings(program, [*given["options"], *options], given["timeout"]),
            None if net == BUILT_IN else _net_path(Path(net)),
            given["net_option"],
        )
        for name, net, program, options in zip(names, nets, programs, own_options, strict=True)
    )
    return a, b


def _names(*settings: Sequence[str]) -> list[str]:
    """Each side is named by what differs between them."""
    differing = [pair for pair in settings if pair[0] != pair[1]]
    a, b = (" ".join(pair[side] for pair in differing).strip() for side in (0, 1))
    return [a or "A", b or "B"]


def _net_path(given: Path) -> Path:
    if not (path := find_net(given)).is_file():
        raise WeightsError(f"{path}: expected a net, a run's folder or `builtin`, found no file.")
    return path
