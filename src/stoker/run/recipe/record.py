"""`RunRecord`: the settings that a `stoker train` run was trained with, and whether it finished."""

import glob
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

from stoker.config import FreeForm
from stoker.config.merge import read_layers
from stoker.errors import StokerError
from stoker.run.folder import RunFolder
from stoker.run.recipe.recipe import Recipe, flatten
from stoker.writing import write_atomically

_STATUS_VERSION = 1


class Change(NamedTuple):
    key: str
    old: object
    new: object

    def __str__(self) -> str:
        old, new = (
            "not set" if value is None else json.dumps(value, ensure_ascii=False)
            for value in (self.old, self.new)
        )
        return f"{self.key}: {old} -> {new}"

    @property
    def affects_training(self) -> bool:
        return not self.key.startswith("run.")


class RunRecord:
    """Reads a run's folder. Where no record `exists`, there is nothing else to ask."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    @cached_property
    def settings(self) -> dict[str, object]:
        """By dotted key."""
        return dict(flatten(FreeForm.of(read_layers(self._folder.config, ()))))

    @cached_property
    def exists(self) -> bool:
        """Whether there is a config, and something was trained with it."""
        folder = self._folder
        return folder.config.is_file() and (folder.has_results() or bool(self._status))

    def is_finished(self, recipe: Recipe) -> bool | None:
        """Whether the recipe returned, with no step since. None if the folder doesn't say."""
        if self._status is not None:
            return self._status
        with suppress(StokerError, OSError, ValueError):  # a resume reports the damage
            return self._has_exported() if recipe.name == "nnue" else self._is_at_end(recipe)
        return None

    def has_no_step_for(self, recipe: Recipe) -> bool:
        """Whether it is certain, before `recipe` runs, that its changes would train nothing."""
        changes = self.training_changes(recipe)
        may_add_steps = any(recipe.may_add_steps(*change) for change in changes)
        return bool(changes and not may_add_steps and self.is_finished(recipe))

    def changes(self, recipe: Recipe) -> list[Change]:
        """How `recipe` differs from the stored settings. A path that moved with the run doesn't."""
        old, new = self.settings, dict(flatten(recipe.settings))
        ignored = recipe.keys_at_default() - old.keys() | {"run.dir"}
        return [
            Change(key, old.get(key), new.get(key))
            for key in old | new
            if key not in ignored
            and not (key in old and key in new and self._is_same(old[key], new[key]))
        ]

    def training_changes(self, recipe: Recipe) -> list[Change]:
        return [change for change in self.changes(recipe) if change.affects_training]

    def moves(self, recipe: Recipe) -> list[Change]:
        """The differences that `changes` passes over, since their paths moved with the run."""
        old = self.settings
        return [
            Change(key, old[key], new)
            for key, new in flatten(recipe.settings)
            if key != "run.dir" and old.get(key, new) != new and self._is_same(old[key], new)
        ]

    def moved_paths(self) -> Iterator[tuple[str, object]]:
        """The stored settings whose files have moved or been copied with the run, and to where."""
        for key, value in self.settings.items():
            moved = _map(lambda old: new if _exists(new := self._relocated(old)) else old, value)
            if moved != value and key != "run.dir":
                yield key, moved

    @cached_property
    def _status(self) -> bool | None:
        """Whether the status file says that the run has finished. Older folders have none."""
        with suppress(FileNotFoundError, ValueError):
            match json.loads(self._folder.status.read_bytes()):
                case {"finished_at_step": step}:
                    return bool(step == self._folder.newest_step())
        return None

    def _has_exported(self) -> bool:
        folder, length = self._folder, self.settings.get("train.steps")
        if isinstance(length, int) and folder.newest_step() < length:
            return False  # it was made longer, and killed before the next checkpoint
        return folder.net.exists() and folder.latest_weights() == folder.weights

    def _is_at_end(self, recipe: Recipe) -> bool | None:
        """True if the run has one loop and one length, which its newest checkpoint has reached."""
        lengths = [(k, v) for k, v in self.settings.items() if v and recipe.is_length(k)]
        checkpoints = list(self._folder.checkpoint_paths().values())
        if len(lengths) != 1 or not checkpoints:
            return None
        [(key, length)] = lengths
        # A folder with no status has checkpoints of format 1.
        match json.loads((checkpoints[-1] / "state.json").read_bytes()):
            case {"loops": [[dict(loop), *_]]} if loop.get(key.rpartition(".")[2]) == length:
                return True
        return None

    def _is_same(self, old: object, new: object) -> bool:
        if isinstance(old, list) and isinstance(new, list):
            return len(old) == len(new) and all(map(self._is_same, old, new))
        if isinstance(old, dict) and isinstance(new, dict):
            old, new = dict(old), dict(new)
            return old.keys() == new.keys() and all(self._is_same(old[k], new[k]) for k in old)
        return new in (old, self._relocated(old))

    def _relocated(self, value: object) -> object:
        """Where a path would be if it had been moved as the run's folder was."""
        then, now = PurePath(str(self.settings.get("run.dir"))), self._folder.path.absolute()
        if not (isinstance(value, str) and then.is_absolute()) or then == now:
            return value
        while then.name and then.name == now.name:
            then, now = then.parent, now.parent
        for escape in (str, glob.escape):  # a pattern has its folder escaped
            if PurePath(value).is_relative_to(old := escape(str(then))):
                return str(escape(str(now)) / PurePath(value).relative_to(old))
        return value


def write_status(folder: RunFolder, *, finished: bool) -> None:
    step = folder.newest_step() if finished else None
    status = {"version": _STATUS_VERSION, "finished_at_step": step}
    write_atomically(folder.status, json.dumps(status))


def _map(function: Callable[[object], object], value: object) -> object:
    """Apply `function` to each value within lists and dicts."""
    if isinstance(value, dict):
        return {key: _map(function, value[key]) for key in value}
    return [_map(function, item) for item in value] if isinstance(value, list) else function(value)


def _exists(pattern: object) -> bool:
    if not isinstance(pattern, str) or not Path(pattern).is_absolute():
        return False
    return os.path.lexists(pattern) or any(glob.iglob(pattern, recursive=True))  # noqa: PTH207
