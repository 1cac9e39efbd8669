from pathlib import Path
from typing import Any

import click

from stoker.errors import ConfigError
from stoker.lazy import require_extra
from stoker.terminal import say
from stoker.writing import refuse_overwriting

_POSITIVE = click.IntRange(min=1)
_DEFAULT_NODES = 5000


@click.command("generate", context_settings={"show_default": True})
@click.option("--engine", required=True, metavar="PATH", help="A UCI engine's program.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The viriformat file to write.",
)
@click.option("--games", default=1000, type=_POSITIVE, help="How many games to play.")
@click.option("--depth", type=_POSITIVE, help="Search each move to this depth.")
@click.option(
    "--nodes", type=_POSITIVE, help=f"Nodes for each move: {_DEFAULT_NODES} without --depth."
)
@click.option(
    "--random-plies",
    default=8,
    type=click.IntRange(0, 100),
    help="Open with this many random plies, or one more.",
)
@click.option(
    "--resign",
    default=1000,
    type=_POSITIVE,
    help="A side loses once it is this far behind for four plies.",
)
@click.option(
    "--max-plies",
    default=400,
    type=_POSITIVE,
    help="Stop a game here, and adjudicate it by its last score.",
)
@click.option("--option", "options", multiple=True, metavar="NAME=VALUE", help="Set a UCI option.")
@click.option(
    "--jobs", type=click.IntRange(1, 1024), help="Engines to run at once: one a core by default."
)
@click.option("--seed", default=0, help="Another seed gives other openings.")
@click.option("--timeout", default=60, type=_POSITIVE, help="Seconds to wait for each move.")
def command(
    engine: str, output: Path, games: int, jobs: int | None, options: tuple[str, ...], **rules: Any
) -> None:
    """Play games with a UCI engine from random openings, and write them as viriformat."""
    require_extra("chess", "stoker nnue generate")
    import joblib

    from stoker.nnue.tools.datagen import BLACK_WON, DRAWN, WHITE_WON, SelfPlaySettings, generate

    if not rules["depth"] and not rules["nodes"]:
        rules["nodes"] = _DEFAULT_NODES
    if Path(engine).is_file():  # rather than a name to find on the PATH
        engine = str(Path(engine).absolute())
    refuse_overwriting(output, [Path(engine)])
    settings = SelfPlaySettings(engine, dict(map(_split_option, options)), **rules)
    counts = generate(settings, output, games, jobs or joblib.cpu_count())
    say(
        f"Wrote {games:,} games with {counts.positions:,} positions to {output}. "
        f"White won {counts.results[WHITE_WON]:,}, Black won {counts.results[BLACK_WON]:,}, "
        f"and {counts.results[DRAWN]:,} were drawn."
    )


def _split_option(option: str) -> tuple[str, str]:
    name, equals, value = option.partition("=")
    if not equals:
        raise ConfigError(f"--option takes NAME=VALUE, such as Hash=16, not {option!r}.")
    return name.strip(), value.strip()
