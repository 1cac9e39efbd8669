import json
import os
import sys
import warnings
from pathlib import Path

import click

from stoker.cli.overrides import ConfigCommand
from stoker.config.yaml_io import escaped
from stoker.errors import ConfigError, StokerError, StokerWarning
from stoker.run.distributed.launch import PeerError, RankInfo, end_with_launcher, launch
from stoker.run.folder import RunFolder
from stoker.run.recipe import load_recipe
from stoker.run.recipe_as_text import as_started
from stoker.run.recipe_record import RunRecord
from stoker.terminal import surviving_closed_output


@click.command("train", cls=ConfigCommand)
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--nproc",
    type=click.IntRange(1, 1024),
    default=1,
    metavar="N",
    help="Train on N processes of this machine, one to a GPU.",
)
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

    CONFIG is a file, a run's folder, or a bundled name such as nnue-demo. Ctrl-C saves and stops,
    and the same command resumes, on any number of processes.

    \b
    stoker train nnue-demo
    stoker train mine.yaml optim.lr=3e-4 run.dir=runs/slow --nproc 4
    """
    ranks, launches = RankInfo.from_environment(), nproc > 1 or max_restarts > 0
    if launches and "RANK" in os.environ:
        raise ConfigError(
            "RANK is set, so a launcher has started this process already. Give it the options "
            "instead: torchrun --nproc-per-node N --max-restarts N -m stoker train CONFIG"
        )
    if launches or ranks.world_size > 1:
        # torch's C++ warnings are stack traces for each lost socket, which bury the cause.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    overrides = (*_own_folder(Path(config)), *overrides)
    if launches:
        with warnings.catch_warnings(action="ignore", category=StokerWarning):
            load_recipe(config, *overrides)  # so that a mistake is reported once, and at once
        flags = ["--restart"] * restart
        sys.exit(launch(["train", *flags, "--", config, *overrides], nproc, max_restarts))
    try:
        _train(config, overrides, restart, ranks)
    except StokerError as error:
        if isinstance(error, PeerError) and ranks.local_rank:
            sys.exit(1)  # this machine's first process, or the one that failed, prints why
        if ranks.world_size > 1:
            raise StokerError(f"[rank {ranks.rank}] {error}") from error
        raise


def _own_folder(config: Path) -> list[str]:
    """A run that is named by its folder carries on there, also after a move or a copy."""
    folder = RunFolder(config.parent if config == RunFolder(config.parent).config else config)
    if not (folder.config.is_file() and folder.checkpoints.is_dir()):
        return []
    moved = [("run.dir", str(folder)), *RunRecord(folder).moved_paths()]
    return [f"{key}={json.dumps(escaped(value), ensure_ascii=False)}" for key, value in moved]


def _train(config: str, overrides: tuple[str, ...], restart: bool, ranks: RankInfo) -> None:
    end_with_launcher()
    if ranks.rank:
        warnings.simplefilter("ignore", StokerWarning)  # rank 0 gives the same ones
    recipe = load_recipe(config, *overrides)
    recipe = recipe if restart else as_started(recipe, config, *overrides)
    from stoker.run.recipe_folder import train  # imports torch, which a bad config needn't wait for

    with surviving_closed_output():
        train(recipe, restart=restart)
