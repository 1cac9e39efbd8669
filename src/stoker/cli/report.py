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
    help="Draw the loss curves in this .png, .svg or .pdf. A chess run also gets its predicted "
    "scores and piece-square values. Needs matplotlib.",
)
def command(runs: tuple[Path, ...], output: Path | None) -> None:
    """Compare runs: their last metrics, and the settings in which they differ.

    Each RUN is a run's folder, which may still be training. Results of `stoker nnue match` that
    are stored there are listed too.

    \b
    stoker report runs/* -o curves.png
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
