import json
from typing import Any

import click

from stoker.cli.nnue.options import perspective_options
from stoker.nnue.data.catalog import open_files
from stoker.nnue.data.files import shown_path
from stoker.nnue.data.settings import FilterSettings, ReadingSettings
from stoker.nnue.tools.info import file_row, show
from stoker.nnue.tools.inputs import ReadProgress, find_inputs
from stoker.nnue.tools.stats import DataStats, collect_stats


@click.command("info")
@click.argument("entries", nargs=-1, required=True, metavar="FILE...")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object a line, one a file.")
@perspective_options
def command(entries: tuple[str, ...], as_json: bool, **perspectives: Any) -> None:
    """Describe training data or PGN: its format, counts, results, scores and faults.

    Each FILE may also be a folder or a glob. Every record is read and checked.
    """
    settings = ReadingSettings(filter=FilterSettings(usual=False), skip_bad=True, **perspectives)
    files = open_files(find_inputs(entries), settings)
    total, rows, lines = DataStats(), [], []
    with ReadProgress("Reading", files) as progress:
        for file in files:
            stats, path = collect_stats(file, settings, progress), shown_path(file.path)
            if as_json:
                lines.append(json.dumps({"file": str(path), **stats.as_json()}))
            else:
                rows.append(file_row(path, stats))
                total.merge(stats)
    if as_json:
        click.echo("\n".join(lines))
    else:
        show(total, rows)
