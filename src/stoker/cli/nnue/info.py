import json
from typing import Any

import click

from stoker.cli.nnue.options import view_options
from stoker.nnue.data.files import find_files, shown_path
from stoker.nnue.data.settings import FilterSettings, ReadingSettings
from stoker.nnue.tools.info import Census, file_row, show, take_census
from stoker.nnue.tools.inputs import Intake, open_inputs


@click.command("info")
@click.argument("entries", nargs=-1, required=True, metavar="FILE...")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object a line, one a file.")
@view_options
def command(entries: tuple[str, ...], as_json: bool, **views: Any) -> None:
    """Describe training data or PGN: its format, counts, results, scores and faults.

    Each FILE may also be a folder or a glob. Every record is read and checked.
    """
    settings = ReadingSettings(filter=FilterSettings(usual=False), skip_bad=True, **views)
    files = open_inputs(find_files(entries), settings)
    total, rows, lines = Census(), [], []
    with Intake("Reading", files) as intake:
        for file in files:
            census, path = take_census(file, settings, intake), shown_path(file.path)
            if as_json:
                lines.append(json.dumps({"file": str(path), **census.as_json()}))
            else:
                rows.append(file_row(path, census))
                total.merge(census)
    if as_json:
        click.echo("\n".join(lines))
    else:
        show(total, rows)
