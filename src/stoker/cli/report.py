from pathlib import Path

import click

from stoker.run.report.matches import format_matches
from stoker.run.report.plots import Panel, loss_panels, save_panels
from stoker.run.report.table import History, compare
from stoker.terminal import say


@click.command("report")
@click.argument("runs", nargs=-1, required=True, type=Path, metavar="RUN...")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the loss curves, and what chess runs learned, in this .png, .svg or .pdf.",
)
def command(runs: tuple[Path, ...], output: Path | None) -> None:
    """Compare runs: a table, the settings in which they differ, their matches, and curves.

    Each RUN is a run's folder. It may still be training.
    """
    histories = [History.read(run) for run in runs]
    matches = format_matches([run.folder for run in histories])
    click.echo("\n\n".join(filter(None, [compare(histories), matches])))
    if output:
        save_panels(loss_panels(histories) + _chess_panels(histories), output)
        say(f"Wrote {output}.")


def _chess_panels(histories: list[History]) -> list[Panel]:
    folders = [run.folder for run in histories if run.settings.get("recipe") == "nnue"]
    if not folders:
        return []
    from stoker.nnue.tools.plots import chess_panels  # only now, because it imports torch

    return chess_panels(folders)
