"""`stoker train`: give a config its run folder, and resume or refuse the run that is there."""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath

from pydantic import BaseModel

from stoker.config import FreeForm
from stoker.config.merge import read_layers
from stoker.config.yaml_io import to_yaml
from stoker.errors import CheckpointError, ConfigError
from stoker.run.checkpoint.store import CheckpointStore
from stoker.run.distributed.group import Meeting
from stoker.run.distributed.launch import was_restarted
from stoker.run.folder import lock_folder, move_aside
from stoker.run.recipe import Recipe, flatten
from stoker.run.run import Run
from stoker.writing import write_atomically

_UNSET = object()


def train(recipe: Recipe, *, restart: bool) -> None:
    with _ConfiguredRun(recipe, restart) as run:
        recipe.train(run)


def default_folder(recipe: Recipe) -> Path:
    """A name such as runs/nnue-games-hidden256-screlu-3fa9c1d2, which a resume doesn't change."""
    fixed = {key: value for key, value in flatten(recipe.settings) if not recipe.is_adjustable(key)}
    chosen = {key: fixed[key] for key in fixed.keys() - _at_default(recipe)}
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
    if earlier := min(Path("runs").glob(f"*-{digest}"), default=None):
        return earlier  # perhaps under other words
    data = [key for key in ("data.train", "data") if key in fixed]
    rest = [key for key in fixed if key.startswith("model")] or sorted(fixed)
    main = [key for key in dict.fromkeys([*data, *rest]) if key not in ("recipe", "seed")]
    words = [word for key in main if (word := _word(key, fixed[key]))][:3]
    name = "-".join([re.split(r"[.:]", recipe.name)[-2:][0], *words, digest])
    return Path("runs", re.sub(r"[^\w.-]+", "_", name))


def _at_default(recipe: Recipe) -> set[str]:
    """A schema may gain such keys later, and its runs must then still be found and resumed."""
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


class _ConfiguredRun(Run):
    """A run whose folder also answers to a config."""

    def __init__(self, recipe: Recipe, restart: bool) -> None:
        self._recipe, self._restart = recipe, restart
        settings = dict(recipe.run)
        settings["dir"] = recipe.run.dir or default_folder(recipe)
        super().__init__(**settings, seed=recipe.seed)

    def _claim_folder(self) -> None:
        # torchrun repeats the command after a failure, and that must not start over again.
        (repeats,) = self._group.add_up(Meeting.START, was_restarted())
        self._group.on_first(lambda: self._clear_folder(self._restart and not repeats))
        super()._claim_folder()
        self._group.on_first(self._take_config)

    def _clear_folder(self, restart: bool) -> None:
        is_run = (self.dir / ".lock").exists() or (self.dir / "log.txt").exists()
        if not is_run and (self.dir / "config.yaml").exists() and not self._has_results():
            raise ConfigError(
                f"{self.dir} holds a config.yaml, but no run. The run would write over that file: "
                "set run.dir to another folder."
            )
        if restart and (is_run or self._has_results()):
            lock_folder(self.dir).release()  # refuses a live run
            self._refuse_moving_inputs()
            aside = move_aside(self.dir, "old")
            lock_folder(self.dir).release()
            self.print(f"Moved the earlier run to {aside}")

    def _refuse_moving_inputs(self) -> None:
        for key, value in flatten(self._recipe.settings):
            for text in value if isinstance(value, list) else [value]:
                inside = isinstance(text, str) and PurePath(text).is_relative_to(self.dir)
                if inside and not self._recipe.is_adjustable(key):
                    raise ConfigError(
                        f"--restart would move {self.dir} aside, and with it {key} ({text}). Set "
                        "run.dir to a new folder instead."
                    )

    def _has_results(self) -> bool:
        return bool(CheckpointStore(self.dir).paths()) or (self.dir / "model.safetensors").exists()

    def _take_config(self) -> None:
        path, recipe = self.dir / "config.yaml", self._recipe
        changes = dict(self._changes(path)) if path.exists() and self._has_results() else {}
        if refused := [line for key, line in changes.items() if not recipe.is_adjustable(key)]:
            raise CheckpointError(
                "\n  ".join([f"{self.dir} holds a run with other settings:", *refused])
                + "\nChange them back, set another run.dir, or pass --restart to move it aside."
            )
        self.print(f"Run folder: {self.dir}")
        for key, line in changes.items():
            if key != "run.dir":
                self.print(f"Changed {line}")
        run = recipe.settings["run"] | {"dir": str(self.dir)}
        write_atomically(path, to_yaml(recipe.settings | {"run": run}))

    def _changes(self, path: Path) -> Iterator[tuple[str, str]]:
        old = dict(flatten(FreeForm.of(read_layers(path, ()))))
        new = dict(flatten(self._recipe.settings))
        gained = _at_default(self._recipe) - old.keys()
        for key in old | new:
            then, now = old.get(key, _UNSET), new.get(key, _UNSET)
            if then != now and key not in gained:
                yield key, f"{key}: {_show(then)} -> {_show(now)}"


def _show(value: object) -> str:
    return "not set" if value is _UNSET or value is None else json.dumps(value, ensure_ascii=False)
