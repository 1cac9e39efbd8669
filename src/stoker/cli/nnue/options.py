"""The options that the data tools share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from stoker.cli.group import together
from stoker.errors import ConfigError
from stoker.messages import first_problem
from stoker.nnue.data.catalog import open_files
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.settings import FilterSettings, ReadingSettings
from stoker.nnue.tools.inputs import find_inputs
from stoker.writing import refuse_overwriting

_PERSPECTIVE = click.Choice(["white", "stm"], case_sensitive=False)
_RULES = [name for name in FilterSettings.model_fields if name != "usual"]


perspective_options = together(
    click.option(
        "--score-view",
        type=_PERSPECTIVE,
        help="Whom a positive score favours in the input: White, or the side to move.",
    ),
    click.option(
        "--result-view",
        type=_PERSPECTIVE,
        help="Whose result the input gives. Both default to the format's own rule.",
    ),
)

rewriting_options = together(
    click.argument("inputs", nargs=-1, required=True, metavar="INPUT..."),
    click.option(
        "-o",
        "--output",
        required=True,
        type=click.Path(dir_okay=False, path_type=Path),
        help="The file to write. A name that ends in .zst or .gz compresses it.",
    ),
    click.option(
        "--filter",
        is_flag=True,
        help="Drop what training would from formats of whole games: openings, checks and captures.",
    ),
    click.option(
        "--rule",
        "rules",
        multiple=True,
        metavar="NAME=VALUE",
        help="Set a rule of the filter, such as max_score=3000. Repeat it for more. "
        f"The rules: {', '.join(_RULES)}.",
    ),
    click.option(
        "--keep-incomplete",
        is_flag=True,
        help="Write a missing score as 0, and a missing result as a draw.",
    ),
    click.option("--skip-bad", is_flag=True, help="Skip and count damaged records."),
    perspective_options,
)


def open_for_rewriting(
    inputs: Sequence[str], output: Path, filter: bool, rules: Sequence[str], **reading: Any
) -> tuple[list[DataFile], ReadingSettings]:
    settings = ReadingSettings(filter=_read_filter(filter, rules), **reading)
    paths = find_inputs(inputs)
    refuse_overwriting(output, paths)
    return open_files(paths, settings), settings


def _read_filter(use_default: bool, rules: Sequence[str]) -> FilterSettings:
    chosen: dict[str, object] = {"usual": use_default}
    for rule in rules:
        name, equals, value = map(str.strip, rule.partition("="))
        if not equals or name not in _RULES:
            raise ConfigError(
                f"--rule {rule}: expected NAME=VALUE, with one of {', '.join(_RULES)}."
            )
        chosen[name] = value
    try:
        return FilterSettings.model_validate(chosen)
    except ValidationError as error:
        problem = first_problem(error)
        given = f" {problem.key}={problem.found}" if problem.key else ""
        raise ConfigError(f"--rule{given}: {problem.message}.") from None
