"""`RunRecord`: the settings that a `stoker train` run was trained with, and whether it finished."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

from stoker.config import FreeForm
from stoker.config.merge import read_layers
from stoker.run.folder import RunFolder
from stoker.run.recipe import Recipe, flatten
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
    """Reads a folder that holds a config.yaml, as it is at first use."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    @cached_property
    def settings(self) -> dict[str, object]:
        """By dotted key."""
        return dict(flatten(FreeForm.of(read_layers(self._folder.config, ()))))

    @cached_property
    def is_finished(self) -> bool | None:
        """Whether the recipe returned, with no step since. None if the folder doesn't say."""
        with suppress(FileNotFoundError, ValueError):
            match json.loads(self._folder.status.read_bytes()):
                case {"finished_at_step": step}:
                    return bool(step == self._folder.newest_step())
        # Without a status, only a chess run can be seen to have reached its end.
        if self._folder.net.exists():
            return self._folder.latest_weights() == self._folder.weights
        return None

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

    def moved_paths(self) -> Iterator[tuple[str, object]]:
        """The stored settings whose files have moved or been copied with the run, and to where."""
        for key, value in self.settings.items():
            paths = value if isinstance(value, list) else [value]
            moved = [new if _exists(new := self._relocated(path)) else path for path in paths]
            if moved != paths and key != "run.dir":
                yield key, moved if isinstance(value, list) else moved[0]

    def _is_same(self, old: object, new: object) -> bool:
        if isinstance(old, list) and isinstance(new, list):
            return len(old) == len(new) and all(map(self._is_same, old, new))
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


def _exists(pattern: object) -> bool:
    if not isinstance(pattern, str) or not Path(pattern).is_absolute():
        return False
    return os.path.lexists(pattern) or any(glob.iglob(pattern, recursive=True))  # noqa: PTH207
