import json
import os
import warnings
from pathlib import Path

import click

from stoker.cli.overrides import ConfigCommand, bundled_configs_help
from stoker.cli.processes import as_rank, nproc_option, run_in_processes
from stoker.config.yaml_io import escaped
from stoker.errors import StokerWarning
from stoker.run.distributed.launch import RankInfo, end_with_launcher
from stoker.run.folder import RunFolder
from stoker.run.recipe.as_text import as_started
from stoker.run.recipe.recipe import load_recipe
from stoker.run.recipe.record import RunRecord
from stoker.terminal import surviving_closed_output


@click.command("train", cls=ConfigCommand, epilog=bundled_configs_help())
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@nproc_option("Train on N processes of this machine. With GPUs, each takes one.")
@click.option(
    "--max-restarts",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="After a failure, carry on from the last checkpoint, up to N times.",
)
@click.option("--restart", is_flag=True, help="Move the earlier run aside, and start from step 0.")
def command(
    config: str, overrides: tuple[str, ...], nproc: int, max_restarts: int, restart: bool
) -> None:
    """Train from a config, or carry on where the run stopped.

    CONFIG is a YAML file, a run's folder, or the name of a bundled config. KEY=VALUE overrides one
    of its settings, which `stoker config CONFIG` lists. Ctrl-C saves and stops, and the same
    command resumes, on any number of processes.

    \b
    stoker train nnue-demo
    stoker train mine.yaml optim.lr=3e-4 run.dir=runs/slow --nproc 4
    """
    overrides = (*_own_folder(Path(config)), *overrides)
    if nproc > 1 or max_restarts > 0:
        with warnings.catch_warnings(action="ignore", category=StokerWarning):
            load_recipe(config, *overrides)  # so that a mistake is reported once, and at once
        flags = ["--restart"] * restart
        run_in_processes(["train", *flags, "--", config, *overrides], nproc, max_restarts)
    with as_rank() as ranks:
        _train(config, overrides, restart, ranks)


def _own_folder(config: Path) -> list[str]:
    """A run that is named by its folder carries on there, also after a move or a copy."""
    folder = RunFolder(config.parent if config == RunFolder(config.parent).config else config)
    if not (folder.config.is_file() and folder.checkpoints.is_dir()):
        return []
    moved = [("run.dir", str(folder)), *RunRecord(folder).moved_paths()]
    return [f"{key}={json.dumps(escaped(value), ensure_ascii=False)}" for key, value in moved]


def _train(config: str, overrides: tuple[str, ...], restart: bool, ranks: RankInfo) -> None:
    end_with_launcher()
    if ranks.rank and "RANK" in os.environ:  # the tasks of srun may each have another config
        warnings.simplefilter("ignore", StokerWarning)  # rank 0 gives the same ones
    recipe = load_recipe(config, *overrides)
    recipe = recipe if restart else as_started(recipe, config, *overrides)
    from stoker.run.recipe.folder import train  # imports torch, which a bad config needn't wait for

    with surviving_closed_output():
        train(recipe, restart=restart)
