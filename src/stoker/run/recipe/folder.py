"""Calling a recipe in its folder, and what a changed config may do to the run that is there.

config.yaml is the record of what the newest checkpoint was trained with. So changed settings are
written only with the first checkpoint that has taken a step under them.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath

from stoker.config.stored import to_stored_yaml
from stoker.errors import CheckpointError, ConfigError
from stoker.run.distributed import slurm
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.launch import was_restarted
from stoker.run.folder import RunFolder, move_aside
from stoker.run.logs import TextLog
from stoker.run.recipe.default_folder import closest_other_run, default_folder
from stoker.run.recipe.recipe import Recipe, flatten
from stoker.run.recipe.record import Change, RunRecord, write_status
from stoker.run.run import Run
from stoker.writing import write_atomically


def train(recipe: Recipe, *, restart: bool) -> None:
    """Call the recipe with a run in its folder."""
    finished: list[Path] = []  # folders in which a new length turned out to leave no step
    while True:
        path = recipe.run.dir or default_folder(recipe, restart=restart, without=finished)
        folder = RecipeFolder(path.absolute(), recipe, restart=restart)
        settings = recipe.run.model_dump(exclude={"dir"})
        try:
            with Run(folder, seed=recipe.seed, config=recipe.settings, **settings) as run:
                try:
                    recipe.train(run)
                except SystemExit as end:  # with no error status, this is a return
                    if end.code:
                        raise
                if folder.finish(run):
                    return
        except Exception:
            folder.remove_if_unused()
            raise
        finished.append(path)


class RecipeFolder(RunFolder):
    def __init__(self, path: Path, recipe: Recipe, *, restart: bool) -> None:
        super().__init__(path)
        self._recipe, self._restart = recipe, restart
        self._new_folders: list[Path] = []  # that this start has made, innermost first
        self._is_config_written = False
        # What `claim` finds, on every rank:
        self._changes: list[Change] = []  # those that affect training
        self._first_step = 0
        self._was_finished: bool | None = False

    def claim(self, group: Group, log: TextLog, prepare: Callable[[], None]) -> None:
        # torchrun and SLURM repeat a command, --restart included, and that must resume.
        is_repeated = was_restarted() or slurm.is_back_in(log)
        (relaunched,) = group.all_reduce_sum(SyncPoint.START, is_repeated)

        def claim_on_rank_zero() -> tuple[list[Change], int, bool | None]:
            is_run = self.was_started() or self.has_results()
            if self.config.exists() and not is_run:
                raise ConfigError(
                    f"{self} holds a config.yaml, but no run. The run would write over that file: "
                    "set run.dir to another folder."
                )
            aside = self._move_aside() if is_run and self._restart and not relaunched else None
            new_folders = [path for path in (self.path, *self.path.parents) if not path.exists()]
            self._make_and_lock()
            self._new_folders = new_folders
            if aside:
                log.say(f"Moved the earlier run to {aside}")
            self._allowed_changes(RunRecord(self))  # so that a refused start changes nothing
            prepare()
            return self._check_config(log)

        self._changes, self._first_step, self._was_finished = group.on_rank_zero(claim_on_rank_zero)

    def before_checkpoint(self, step: int) -> None:
        super().before_checkpoint(step)
        if not self._is_config_written and (step > self._first_step or not self._changes):
            self._write_config()

    def finish(self, run: Run) -> bool:
        """Record that the recipe has returned. False if the config needs a new run instead."""
        if not (self._changes and 0 < run.step == self._first_step):
            if self._lock:  # which rank 0 holds
                write_status(self, finished=True)
            return True
        if self._was_finished is False:
            run.print(
                f"No step was left for the changed settings, so {self.config} omits them. To train "
                "with them, make the run longer, set another run.dir, or pass --restart."
            )
            return True
        if self._recipe.run.dir:
            raise self._finished_error(self._changes)
        return False

    def remove_if_unused(self) -> None:
        """After a failure, remove a folder that this start made and that holds no work."""
        own = {self.config, self.log, self.metrics, self.status, self.lock_file, self.tensorboard}
        own |= {self.lease_file, self.loggers}
        with suppress(OSError):
            if self._new_folders and set(self.path.iterdir()) <= own and not self._has_metrics():
                shutil.rmtree(self.path)
                for parent in self._new_folders[1:]:
                    parent.rmdir()

    def _has_metrics(self) -> bool:
        return self.metrics.exists() and self.metrics.stat().st_size > 0

    def _move_aside(self) -> Path:
        self._make_and_lock()  # refuses a live run
        self.unlock()
        for key, value in flatten(self._recipe.settings):
            for text in value if isinstance(value, list) else [value]:
                inside = isinstance(text, str) and PurePath(text).is_relative_to(self.path)
                if inside and not self._recipe.is_adjustable(key):
                    raise ConfigError(
                        f"--restart would move {self} aside, and with it {key} ({text}). Set "
                        "run.dir to a new folder instead."
                    )
        return move_aside(self.path, "old")

    def _allowed_changes(self, record: RunRecord) -> list[Change]:
        recipe = self._recipe
        changes = record.changes(recipe) if record.exists else []
        if refused := [change for change in changes if not recipe.is_adjustable(change.key)]:
            raise CheckpointError(
                _listed(f"{self} holds a run with other settings:", refused)
                + "\nChange them back, set another run.dir, or pass --restart to move it aside."
            )
        return changes

    def _check_config(self, log: TextLog) -> tuple[list[Change], int, bool | None]:
        recipe, record = self._recipe, RunRecord(self)
        changes = self._allowed_changes(record)
        of_training = [change for change in changes if change.affects_training]
        if of_training and record.has_no_step_for(recipe):
            raise self._finished_error(of_training)
        if self._new_folders and not (recipe.run.dir or self._restart):
            self._explain_new_run(log)
        log.say(f"Run folder: {self}")
        for change in changes:
            log.say(f"Changed {change}")
        for move in record.moves(recipe) if record.exists else []:
            log.say(f"Moved with the run, {move}")
        was_finished = bool(of_training) and record.is_finished(recipe)
        if not self.resume_step() and (of_training or not record.exists):
            self._write_config()
        return of_training, self.resume_step(), was_finished

    def _explain_new_run(self, log: TextLog) -> None:
        if closest := closest_other_run(self._recipe):
            folder, changes = closest
            heading = f"These settings can't carry on the run in {folder}, so they start a new one:"
            log.say(_listed(heading, changes) + _export_advice(folder, changes))

    def _write_config(self) -> None:
        run = self._recipe.settings["run"] | {"dir": str(self)}
        run.pop("resume_from", None)  # it is for one start, and no setting of the run
        write_status(self, finished=False)
        write_atomically(self.config, to_stored_yaml(self._recipe.settings | {"run": run}))
        self._is_config_written = True

    def _finished_error(self, changes: list[Change]) -> CheckpointError:
        heading = f"{self} holds a finished run, which has no step left for these settings:"
        return CheckpointError(
            _listed(heading, changes)
            + "\nMake the run longer, set another run.dir, or pass --restart to move it aside."
            + _export_advice(self, changes)
        )


def _listed(heading: str, changes: list[Change]) -> str:
    return "\n  ".join([heading, *map(str, changes)])


def _export_advice(folder: RunFolder, changes: list[Change]) -> str:
    if not (folder.net.exists() and any(change.key.startswith("export.") for change in changes)):
        return ""
    return (
        f"\nTo export its net again without training: stoker nnue export {folder} -o NET, with "
        "--qa, --qb, --qc or --layout."
    )
