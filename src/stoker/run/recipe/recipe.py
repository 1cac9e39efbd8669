"""From a config's name to the function that trains it, and the settings that it trains with."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from stoker.config import FreeForm
from stoker.config.interpolation import Resolver
from stoker.config.merge import merge_layers, resolve, warn_of_typos
from stoker.config.schema import Adjustable, LaunchSettings, RunSettings
from stoker.config.user_code import MissingModule, import_users_module
from stoker.config.validate import schema_defaults, validate
from stoker.config.yaml_io import Setting, to_yaml
from stoker.errors import ConfigError

if TYPE_CHECKING:
    from stoker.run.run import Run

# Named, not imported: recipes import this package, and checking a config needs no torch.
_BUILT_IN = {
    "nnue": ("stoker.nnue.train.recipe:train", "stoker.nnue.train.config:NnueConfig"),
    "esm": ("stoker.esm.train.recipe:train", "stoker.esm.train.config:EsmConfig"),
}
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+")
_SCRIPT = re.compile(r"(?:.*[/\\])?(\w+)\.py(:\w+)?")
# In a recipe whose schema doesn't mark them, the settings that may change are known by name.
_LENGTH = re.compile(r"(.*\.)?(steps|epochs)")
_LEARNING_RATE = re.compile(r"(.*\.)?(lr|learning_rate)")
_TRAINING_SECTION = re.compile(r"train|optim|sched|fit|tun|loop|phase|stage", re.IGNORECASE)


@dataclass(frozen=True)
class Recipe:
    """A function and its config, checked and resolved."""

    name: str  # as the config gives it
    seed: int
    run: RunSettings
    config: BaseModel | FreeForm  # the function's second argument
    settings: dict[str, Any]  # the same as plain data, with defaults filled in

    def train(self, run: "Run") -> None:
        function = _BUILT_IN[self.name][0] if self.name in _BUILT_IN else self.name
        resolve_name(function)(run, self.config)

    def to_yaml(self) -> str:
        return to_yaml(self.settings)

    def is_adjustable(self, key: str) -> bool:
        """Whether the setting with this dotted key may change when the run resumes."""
        if self._is_marked(key):
            return True
        if self.names_the_run(key):
            return False
        return self.is_length(key) if _LENGTH.fullmatch(key) else True

    def names_the_run(self, key: str) -> bool:
        """Whether a setting is in the hash of a default folder's name. It then can't change."""
        by_name = key.startswith("run.") or _LENGTH.fullmatch(key) or _LEARNING_RATE.fullmatch(key)
        has_marks = isinstance(self.config, LaunchSettings)
        return not (self._is_marked(key) or (by_name and not has_marks))

    def may_add_steps(self, key: str, old: object, new: object) -> bool:
        """Whether a change of an adjustable setting could give a finished run more to do."""
        if _LENGTH.fullmatch(key) or (self.name, key) == ("nnue", "train.superbatches"):
            return not (isinstance(old, Real) and isinstance(new, Real) and new < old)
        if (self.name, key) == ("nnue", "train.stages"):
            return _stage_lengths(old) != _stage_lengths(new)
        is_known = self.name in _BUILT_IN or key.startswith("optim.")
        return not (is_known or _LEARNING_RATE.fullmatch(key))

    def keys_at_default(self) -> set[str]:
        """Left out of names and comparisons, so that a run resumes when its schema gains a key."""
        of_run = RunSettings.model_fields.keys() - self.run.model_dump(exclude_defaults=True).keys()
        keys = {f"run.{key}" for key in of_run}
        if isinstance(self.config, BaseModel):
            dump = partial(self.config.model_dump, mode="json", by_alias=True)
            keys |= dict(flatten(dump())).keys() - dict(flatten(dump(exclude_defaults=True))).keys()
        return keys

    def is_length(self, key: str) -> bool:
        """`train.steps` is the run's length. Beside it, `diffusion.steps` is something else."""
        if not _LENGTH.fullmatch(key) or key.startswith(("model.", "data.")):
            return False
        others = [name for name, _ in flatten(self.settings) if _LENGTH.fullmatch(name)]
        return _is_about_training(key) or not any(map(_is_about_training, others))

    def _is_marked(self, key: str) -> bool:
        section: object = self.config
        for name in key.split("."):
            if not isinstance(section, BaseModel):
                break
            if is_marked_adjustable(type(section), name):
                return True
            section = getattr(section, name, None)
        return False


def load_recipe(path: str | os.PathLike[str], *overrides: str, as_text: bool = False) -> Recipe:
    """`path` is a config file, a run's folder, or a bundled name such as nnue-demo."""
    if Path(path).suffix.lower() == ".py":
        raise ConfigError(
            f"{path}: expected a YAML config, found a script. Start it with python or torchrun, or "
            f"write a config with `recipe: {Path(path).stem}:FUNCTION`."
        )
    root = merge_layers(path, overrides, as_text=as_text)
    named = root.children.get("recipe", Setting(None, root.origin))
    named = Resolver(root).target(named, ("recipe",))
    if (name := named.text.lower()) in _BUILT_IN:
        named = replace(named, value=name, text=name)
        root = replace(root, value=root.children | {"recipe": named})
    schema = _schema_of(named, root.origin.folder)
    root = resolve(root, schema_defaults(root, LaunchSettings, schema))
    declared = schema.model_fields if schema else {}
    own = root.without(*(key for key in LaunchSettings.model_fields if key not in declared))
    if schema is None:
        warn_of_typos(root)
    config = validate(own, schema) if schema else FreeForm.of(own)
    if isinstance(config, LaunchSettings):
        launch = config
    else:
        launch = validate(root.only(LaunchSettings.model_fields), LaunchSettings)
    if isinstance(config, BaseModel):
        settings = config.model_dump(mode="json", by_alias=True)
    else:
        settings = _plain(config)
        dict.update(config, recipe=launch.recipe, seed=launch.seed, run=launch.run)
    common = launch.model_dump(mode="json", include=set(LaunchSettings.model_fields))
    return Recipe(launch.recipe, launch.seed, launch.run, config, common | settings | common)


def flatten(settings: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each setting with its dotted key. A list counts as one value."""
    for key, value in dict(settings).items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _stage_lengths(stages: Any) -> list[list[object]]:
    return [list(map(stage.get, ("steps", "epochs", "superbatches"))) for stage in stages or ()]


def _is_about_training(key: str) -> bool:
    *sections, _ = key.split(".")
    return not sections or bool(_TRAINING_SECTION.search(sections[-1]))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(value[key]) for key in value}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def is_marked_adjustable(section: type[BaseModel], name: str) -> bool:
    """A subclass that only changes a setting's default keeps the mark of its parent."""
    fields = (each.model_fields for each in section.__mro__ if issubclass(each, BaseModel))
    return any(name in each and Adjustable in each[name].metadata for each in fields)


def _schema_of(named: Setting, folder: Path) -> type[BaseModel] | None:
    if named.text in _BUILT_IN:
        built_in: type[BaseModel] = resolve_name(_BUILT_IN[named.text][1])
        return built_in
    if script := _SCRIPT.fullmatch(named.text):
        raise named.error(
            f"recipe: expected a module's name, found the file {named.show()}. Write "
            f"{script[1]}{script[2] or ':FUNCTION'}, and keep the file beside the config."
        )
    if not _FUNCTION.fullmatch(named.text):
        expected = f"{', '.join(_BUILT_IN)} or package.module:function"
        raise named.error(f"recipe: expected {expected}, found {named.show()}.")
    function = _import_function(named, folder)
    try:
        signature = inspect.signature(function)
        signature.bind("run", "config")
    except TypeError:
        raise named.error(f"recipe: {named.text} must take two arguments: run, config.") from None
    hint = [*signature.parameters.values()][:2][-1].annotation
    if isinstance(hint, str):  # as under `from __future__ import annotations`
        names, hint = hint.split("."), inspect.getmodule(function)
        for name in names:
            hint = getattr(hint, name, None)
    return hint if isinstance(hint, type) and issubclass(hint, BaseModel) else None


def _import_function(named: Setting, folder: Path) -> Callable[..., object]:
    """The module may be installed, beside the config, or in the working folder."""
    module_name, _, name = named.text.partition(":")
    try:
        module = import_users_module(module_name, [named.origin.folder, folder])
    except MissingModule as error:
        raise named.error(f"recipe: {error}") from None
    function: object = getattr(module, name, None)
    if not callable(function):
        raise named.error(f"recipe: {module.__file__} has no function {name}.")
    return function
