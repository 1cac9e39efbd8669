"""The folder of a `stoker train` run: its default name, --restart, and its stored config."""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath

from pydantic import BaseModel

from stoker.config import FreeForm
from stoker.config.merge import read_layers
from stoker.config.stored import to_stored_yaml
from stoker.errors import CheckpointError, ConfigError
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.launch import was_restarted
from stoker.run.folder import RunFolder, move_aside
from stoker.run.logs import TextLog
from stoker.run.recipe import Recipe, flatten
from stoker.writing import write_atomically

_UNSET = object()


class RecipeFolder(RunFolder):
    """Holds the run's config too, and refuses a resume under a config that may not change."""

    def __init__(self, recipe: Recipe, *, restart: bool) -> None:
        super().__init__((recipe.run.dir or _default_path(recipe)).absolute())
        self._recipe, self._restart = recipe, restart

    def claim(self, group: Group, log: TextLog) -> None:
        # After a failure torchrun repeats the command, --restart included, and that must resume.
        (relaunched,) = group.all_reduce_sum(SyncPoint.START, was_restarted())

        def claim_on_rank_zero() -> None:
            is_run = self.was_started() or self.has_results()
            if self.config.exists() and not is_run:
                raise ConfigError(
                    f"{self} holds a config.yaml, but no run. The run would write over that file: "
                    "set run.dir to another folder."
                )
            aside = self._move_aside() if is_run and self._restart and not relaunched else None
            self._make_and_lock()
            if aside:
                log.say(f"Moved the earlier run to {aside}")
            self._check_and_write_config(log)

        group.on_rank_zero(claim_on_rank_zero)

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

    def _check_and_write_config(self, log: TextLog) -> None:
        recipe = self._recipe
        changes = dict(self._changes()) if self.config.exists() and self.has_results() else {}
        if refused := [line for key, line in changes.items() if not recipe.is_adjustable(key)]:
            raise CheckpointError(
                "\n  ".join([f"{self} holds a run with other settings:", *refused])
                + "\nChange them back, set another run.dir, or pass --restart to move it aside."
            )
        log.say(f"Run folder: {self}")
        for key, line in changes.items():
            if key != "run.dir":
                log.say(f"Changed {line}")
        run = recipe.settings["run"] | {"dir": str(self)}
        write_atomically(self.config, to_stored_yaml(recipe.settings | {"run": run}))

    def _changes(self) -> Iterator[tuple[str, str]]:
        old = dict(flatten(FreeForm.of(read_layers(self.config, ()))))
        new = dict(flatten(self._recipe.settings))
        gained = _keys_at_default(self._recipe) - old.keys()
        for key in old | new:
            then, now = old.get(key, _UNSET), new.get(key, _UNSET)
            if then != now and key not in gained:
                yield key, f"{key}: {_show(then)} -> {_show(now)}"


def _default_path(recipe: Recipe) -> Path:
    """A name such as runs/nnue-games-hidden256-screlu-3fa9c1d2, which a resume doesn't change."""
    fixed = {key: value for key, value in flatten(recipe.settings) if not recipe.is_adjustable(key)}
    chosen = {key: fixed[key] for key in fixed.keys() - _keys_at_default(recipe)}
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
    if earlier := min(Path("runs").glob(f"*-{digest}"), default=None):
        return earlier  # the words before the hash may differ
    data = [key for key in ("data.train", "data") if key in fixed]
    rest = [key for key in fixed if key.startswith("model")] or sorted(fixed)
    main = [key for key in dict.fromkeys([*data, *rest]) if key not in ("recipe", "seed")]
    words = [word for key in main if (word := _word(key, fixed[key]))][:3]
    name = "-".join([re.split(r"[.:]", recipe.name)[-2:][0], *words, digest])
    return Path("runs", re.sub(r"[^\w.-]+", "_", name))


def _keys_at_default(recipe: Recipe) -> set[str]:
    """Left out of names and comparisons, so that a run resumes when its schema gains a key."""
    if not isinstance(recipe.config, BaseModel):
        return set()
    dump = partial(recipe.config.model_dump, mode="json", by_alias=True)
    return dict(flatten(dump())).keys() - dict(flatten(dump(exclude_defaults=True))).keys()


def _word(key: str, value: object) -> str:
    if isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str):
        path = PurePath(value)
        return (path.parent.name if "*" in path.name else path.name.partition(".")[0])[:24]
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return f"{key.rpartition('.')[2][:16]}{value:g}" if is_number else ""


def _show(value: object) -> str:
    return "not set" if value is _UNSET or value is None else json.dumps(value, ensure_ascii=False)
