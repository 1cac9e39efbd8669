"""The folder under runs/ for a config that has no `run.dir`. No torch.

A name is like nnue-games-hidden256-screlu-3fa9c1d2: the main settings, and a hash of those that
can't change. Further runs with that hash end in -2, -3 and so on. Stored runs are found by these
names, so the way they are made is fixed.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path, PurePath
from typing import NamedTuple

from stoker.errors import StokerError
from stoker.run.folder import RunFolder
from stoker.run.recipe.recipe import Recipe, flatten
from stoker.run.recipe.record import Change, RunRecord

_RUNS = Path("runs")


def default_folder(recipe: Recipe, *, restart: bool, without: Collection[Path]) -> Path:
    """The closest run that this config can carry on or restart, or else a new folder."""
    candidates = [
        (run.distance, -run.folder.newest_step(), run.folder.path)
        for run in _similar_runs(recipe)
        if run.is_compatible and (restart or run.has_steps_left) and run.folder.path not in without
    ]
    if candidates:
        return min(candidates)[-1]
    name = "-".join([*(word.text for word in _words(recipe)), _digest(recipe)])
    paths = (_RUNS / (name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def closest_other_run(recipe: Recipe) -> tuple[RunFolder, list[Change]] | None:
    """A run that the user may have meant to carry on, and how the config differs from it."""
    runs = (run for run in _similar_runs(recipe) if run.changes)
    meant = [run for run in runs if run.has_same_hash or run.is_compatible]
    closest = min(meant, key=lambda run: (run.distance, run.folder.path), default=None)
    return (closest.folder, closest.changes) if closest else None


class _SimilarRun(NamedTuple):
    folder: RunFolder
    has_same_hash: bool
    distance: tuple[int, int]  # the changes other than a longer length, and then all changes
    changes: list[Change]
    is_compatible: bool = True  # whether every change is of a setting that may change
    has_steps_left: bool = True  # unless it is known that the changes leave it none


def _similar_runs(recipe: Recipe) -> Iterator[_SimilarRun]:
    """The folders with this config's hash, or with a name that it had before the project moved."""
    digest = _digest(recipe)
    words = "-".join(".*" if word.is_path else re.escape(word.text) for word in _words(recipe))
    for folder in map(RunFolder, _RUNS.glob("*")):
        has_same_hash = bool(re.fullmatch(rf".*-{digest}(-\d+)?", folder.path.name))
        if not (has_same_hash or re.fullmatch(rf"{words}-[0-9a-f]{{8}}(-\d+)?", folder.path.name)):
            continue
        record = RunRecord(folder)
        try:
            changes = record.training_changes(recipe) if record.exists else None
        except (StokerError, OSError):
            if has_same_hash:  # taken, so that claiming it reports the damage
                yield _SimilarRun(folder, has_same_hash, (0, 0), [])
            continue
        if changes is not None:
            distance = sum(not recipe.may_add_steps(*change) for change in changes), len(changes)
            is_compatible = all(recipe.is_adjustable(change.key) for change in changes)
            has_steps_left = is_compatible and not record.has_no_step_for(recipe)
            yield _SimilarRun(
                folder, has_same_hash, distance, changes, is_compatible, has_steps_left
            )
        elif has_same_hash:  # nothing was saved there, so any settings will do
            yield _SimilarRun(folder, has_same_hash, (0, 1), [])


def _naming_settings(recipe: Recipe) -> dict[str, object]:
    return {key: value for key, value in flatten(recipe.settings) if recipe.names_the_run(key)}


def _digest(recipe: Recipe) -> str:
    settings = _naming_settings(recipe)
    chosen = {key: settings[key] for key in settings.keys() - recipe.keys_at_default()}
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]


class _Word(NamedTuple):
    text: str
    is_path: bool = False  # made from an absolute path, so a move may change it


def _words(recipe: Recipe) -> list[_Word]:
    """The recipe's name, and up to three of its main settings."""
    settings = _naming_settings(recipe)
    data = [key for key in ("data.train", "data") if key in settings]
    rest = [key for key in settings if key.startswith("model")] or sorted(settings)
    main = [key for key in dict.fromkeys([*data, *rest]) if key not in ("recipe", "seed")]
    words = [word for key in main if (word := _word(key, settings[key])).text][:3]
    words.insert(0, _Word(re.split(r"[.:]", recipe.name)[-2:][0]))
    return [word._replace(text=re.sub(r"[^\w.-]+", "_", word.text)) for word in words]


def _word(key: str, value: object) -> _Word:
    if isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str):
        path = PurePath(value)
        text = path.parent.name if "*" in path.name else path.name.partition(".")[0]
        return _Word(text[:24], path.is_absolute())
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return _Word(f"{key.rpartition('.')[2][:16]}{value:g}" if is_number else "")
