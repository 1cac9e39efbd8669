"""The options that `generate`, `match` and `check` share."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.group import together
from stoker.errors import ConfigError
from stoker.messages import warn
from stoker.nnue.play.engine import EngineSettings

if TYPE_CHECKING:  # it needs python-chess, which --help does without
    from stoker.nnue.play.openings import Openings

POSITIVE = click.IntRange(min=1)
DEFAULT_NODES = 5000

_RANDOM_PLIES = 8


def _compile(_: click.Context, __: click.Parameter, text: str | None) -> re.Pattern[str] | None:
    if text is None:
        return None
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise click.BadParameter(f"expected a regular expression ({error}).") from None
    if pattern.groups != 1:
        raise click.BadParameter(r"expected one group around the number, as in 'Raw: (\S+)'.")
    return pattern


uci_options = together(
    click.option(
        "--option",
        "options",
        multiple=True,
        metavar="NAME=VALUE",
        help="Set a UCI option. Repeat it for more.",
    ),
    click.option(
        "--timeout",
        default=60,
        type=POSITIVE,
        metavar="SECONDS",
        help="How long to wait for each answer of the engine.",
    ),
)

eval_options = together(
    click.option(
        "--net-option",
        metavar="NAME",
        help="The UCI option that takes a net's path.  [default: EvalFile, or one like it]",
    ),
    click.option(
        "--eval-command",
        metavar="TEXT",
        help="The engine's command that prints a static evaluation.  [default: eval]",
    ),
    click.option(
        "--eval-pattern",
        metavar="REGEX",
        callback=_compile,
        help="Finds the evaluation in what that prints, as in 'Raw eval: (\\S+)'.",
    ),
)

game_options = together(
    click.option("--depth", type=POSITIVE, metavar="N", help="Search each move to this depth."),
    click.option(
        "--nodes",
        type=POSITIVE,
        metavar="N",
        help=f"Nodes to search for each move.  [default: {DEFAULT_NODES}, with no other limit]",
    ),
    click.option(
        "--book", type=click.Path(path_type=Path), help="Start from these openings: EPD or PGN."
    ),
    click.option(
        "--variant",
        default="standard",
        type=click.Choice(["standard", "chess960", "double-chess960"], case_sensitive=False),
        help="The start position.",
    ),
    click.option(
        "--random-plies",
        type=click.IntRange(0, 100),
        metavar="N",
        help="Open with this many random plies, or one more.  "
        f"[default: {_RANDOM_PLIES}, or 0 with --book]",
    ),
    click.option(
        "--max-opening-score",
        type=POSITIVE,
        metavar="CENTIPAWNS",
        help="Draw another opening if the engine's score for it is beyond this.",
    ),
    click.option(
        "--resign",
        default=1000,
        type=POSITIVE,
        metavar="CENTIPAWNS",
        help="A side loses once it is this far behind for four plies.",
    ),
    click.option(
        "--max-plies",
        default=400,
        type=POSITIVE,
        metavar="N",
        help="Stop and adjudicate a game here.",
    ),
    click.option(
        "--jobs",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Games to play at once.  [default: one for each core]",
    ),
    click.option("--seed", default=0, metavar="N", help="Another seed gives other openings."),
)


def engine_settings(program: str, options: Sequence[str], timeout: int) -> EngineSettings:
    if Path(program).is_file():  # rather than a name to find on the PATH
        program = str(Path(program).absolute())
    return EngineSettings(program, dict(map(_split_option, options)), timeout)


def _split_option(option: str) -> tuple[str, str]:
    name, equals, value = option.partition("=")
    if not equals:
        raise ConfigError(f"--option takes NAME=VALUE, such as Hash=16, not {option!r}.")
    return name.strip(), value.strip()


def choose_openings(given: dict[str, Any], wanted: int) -> "Openings":
    from stoker.nnue.play.openings import PLIES_AFTER_REUSE, Openings, read_book

    book = read_book(given["book"], given["seed"], wanted) if given["book"] else ()
    if (plies := given["random_plies"]) is None:
        plies = 0 if book else _RANDOM_PLIES
    if 0 < len(book) < wanted and plies < PLIES_AFTER_REUSE:
        warn(
            f"{given['book']} has {len(book):,} different openings, and {wanted:,} may be needed. "
            f"One that is used again gets {PLIES_AFTER_REUSE} random plies, so no game repeats."
        )
    return Openings(given["seed"], plies, given["variant"], book, given["max_opening_score"])


def count_jobs(given: int | None) -> int:
    import joblib  # whose count, unlike the standard library's, heeds a container's limit

    return given or int(joblib.cpu_count())
