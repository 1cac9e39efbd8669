"""The folder of a `stoker train` run: which one it is, and what a changed config may do to it.

config.yaml is the record of what the newest checkpoint was trained with. So changed settings are
written only with the first checkpoint that has taken a step under them.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePath

from stoker.config.stored import to_stored_yaml
from stoker.errors import CheckpointError, ConfigError, StokerError
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.launch import was_restarted
from stoker.run.folder import RunFolder, move_aside
from stoker.run.logs import TextLog
from stoker.run.recipe import Recipe, flatten
from stoker.run.recipe_record import Change, RunRecord, write_status
from stoker.run.run import Run
from stoker.writing import write_atomically

_RUNS = Path("runs")


def train(recipe: Recipe, *, restart: bool) -> None:
    """Call the recipe with a run in its folder."""
    finished: list[Path] = []  # folders in which a new length turned out to leave no step
    while True:
        path = recipe.run.dir or _default_path(recipe, restart, finished)
        folder = RecipeFolder(path.absolute(), recipe, restart=restart)
        try:
            with Run(folder, seed=recipe.seed, **recipe.run.model_dump(exclude={"dir"})) as run:
                recipe.train(run)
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

    def claim(self, group: Group, log: TextLog) -> None:
        # After a failure torchrun repeats the command, --restart included, and that must resume.
        (relaunched,) = group.all_reduce_sum(SyncPoint.START, was_restarted())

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
            return self._check_config(log)

        self._changes, self._first_step, self._was_finished = group.on_rank_zero(claim_on_rank_zero)

    def before_checkpoint(self, step: int) -> None:
        if not self._is_config_written and (step > self._first_step or not self._changes):
            self._write_config()

    def finish(self, run: Run) -> bool:
        """Record that the recipe has returned. False if the config needs a new run instead."""
        if not (self._changes and 0 < run.step == self._first_step):
            if self._lock:  # which rank 0 holds
                write_status(self, finished=True)
            return True
        if self._was_finished is False:
            run.print(f"No step was left for the changed settings, so {self.config} omits them.")
            return True
        if self._recipe.run.dir:
            raise self._finished_error(self._changes)
        return False

    def remove_if_unused(self) -> None:
        """After a failure, remove a folder that this start made and that holds no work."""
        own = {self.config, self.log, self.metrics, self.status, self.lock_file, self.tensorboard}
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

    def _check_config(self, log: TextLog) -> tuple[list[Change], int, bool | None]:
        recipe, record = self._recipe, RunRecord(self)
        has_record = self.config.exists() and self.has_results()
        changes = record.changes(recipe) if has_record else []
        if refused := [change for change in changes if not recipe.is_adjustable(change.key)]:
            raise CheckpointError(
                "\n  ".join([f"{self} holds a run with other settings:", *map(str, refused)])
                + "\nChange them back, set another run.dir, or pass --restart to move it aside."
            )
        of_training = [change for change in changes if change.affects_training]
        if _leaves_no_step(recipe, record, of_training):
            raise self._finished_error(of_training)
        if self._new_folders and not recipe.run.dir and (first := _first_of_its_name(self.path)):
            log.say(f"These settings can't carry on the run in {first}, so they start a new one.")
        log.say(f"Run folder: {self}")
        for change in changes:
            log.say(f"Changed {change}")
        was_finished = has_record and record.is_finished
        if not self.newest_step() and (of_training or not has_record):
            self._write_config()
        return of_training, self.newest_step(), was_finished

    def _write_config(self) -> None:
        run = self._recipe.settings["run"] | {"dir": str(self)}
        write_status(self, finished=False)
        write_atomically(self.config, to_stored_yaml(self._recipe.settings | {"run": run}))
        self._is_config_written = True

    def _finished_error(self, changes: list[Change]) -> CheckpointError:
        heading = f"{self} holds a finished run, which has no step left for these settings:"
        return CheckpointError(
            "\n  ".join([heading, *map(str, changes)])
            + "\nMake the run longer, set another run.dir, or pass --restart to move it aside."
        )


def _leaves_no_step(recipe: Recipe, record: RunRecord, changes: list[Change]) -> bool:
    """Whether it is certain, before the recipe runs, that these changes would train nothing."""
    may_add_steps = any(recipe.may_add_steps(*change) for change in changes)
    return bool(changes) and not may_add_steps and bool(record.is_finished)


def _default_path(recipe: Recipe, restart: bool, finished: Collection[Path]) -> Path:
    """The run under runs/ that this config carries on, or else a new folder.

    A name is like nnue-games-hidden256-screlu-3fa9c1d2: the main settings, and a hash of those that
    can't change. Further runs with that hash end in -2, -3 and so on.
    """
    words, digest = _name(recipe)
    # A project that has moved has another hash and may have other words: paths go into both.
    recipe_word = re.escape(words.partition("-")[0])
    pattern = re.compile(rf"(.*-{digest}|{recipe_word}(-.*)?-[0-9a-f]{{8}})(-\d+)?")
    candidates = []
    for folder in map(RunFolder, _RUNS.glob("*")):
        if pattern.fullmatch(folder.path.name) and folder.path not in finished:
            distance = _distance(recipe, folder, digest in folder.path.name, restart)
            if distance is not None:
                candidates.append((distance, -folder.newest_step(), folder.path))
    if candidates:
        return min(candidates)[-1]
    paths = (_RUNS / (f"{words}-{digest}" + f"-{number}" * (number > 1)) for number in count(1))
    return next(path for path in paths if not path.exists())


def _first_of_its_name(path: Path) -> Path | None:
    match = re.fullmatch(r"(.*-[0-9a-f]{8})-\d{1,7}", path.name)
    return path.with_name(match[1]) if match else None


def _distance(
    recipe: Recipe, folder: RunFolder, has_digest: bool, restart: bool
) -> tuple[int, int] | None:
    """How far the config is from a folder's run, or None if it can't carry that run on.

    That is the number of changes other than a longer length, and then the number of all changes.
    """
    if not (folder.config.exists() and folder.has_results()):
        return (0, 1) if has_digest else None  # nothing was saved there, so any settings will do
    record = RunRecord(folder)
    try:
        changes = [change for change in record.changes(recipe) if change.affects_training]
    except StokerError:
        return (0, 0) if has_digest else None  # claiming it reports the damage
    if not all(recipe.is_adjustable(change.key) for change in changes):
        return None
    if not restart and _leaves_no_step(recipe, record, changes):
        return None
    return sum(not recipe.may_add_steps(*change) for change in changes), len(changes)


def _name(recipe: Recipe) -> tuple[str, str]:
    """The words and the hash of a default folder. Runs are found by them, so they can't change."""
    fixed = {key: value for key, value in flatten(recipe.settings) if recipe.names_the_run(key)}
    chosen = {key: fixed[key] for key in fixed.keys() - recipe.keys_at_default()}
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
    data = [key for key in ("data.train", "data") if key in fixed]
    rest = [key for key in fixed if key.startswith("model")] or sorted(fixed)
    main = [key for key in dict.fromkeys([*data, *rest]) if key not in ("recipe", "seed")]
    words = [word for key in main if (word := _word(key, fixed[key]))][:3]
    name = "-".join([re.split(r"[.:]", recipe.name)[-2:][0], *words])
    return re.sub(r"[^\w.-]+", "_", name), digest


def _word(key: str, value: object) -> str:
    if isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str):
        path = PurePath(value)
        return (path.parent.name if "*" in path.name else path.name.partition(".")[0])[:24]
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return f"{key.rpartition('.')[2][:16]}{value:g}" if is_number else ""
