"""Checking settings against a pydantic schema, and saying where each mistake was made."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, RootModel, ValidationError
from pydantic_core import ErrorDetails

from stoker.config.merge import bundled_configs
from stoker.config.outline import Outline
from stoker.config.schema import RecipeConfig, WrittenText
from stoker.config.tree import Keys, Setting, dotted
from stoker.errors import ConfigError

_Schema = TypeVar("_Schema", bound=BaseModel)
_MOST_MISTAKES_SHOWN = 5
_OWN_WORDS = ("value_error", "assertion_error")
_TEXT_WANTED = ("string_type", "path_type", "literal_error")


def validate(root: Setting, schema: type[_Schema]) -> _Schema:
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise ConfigError(f"schema: expected a pydantic model's class, found {schema!r}.")
    if issubclass(schema, RecipeConfig):
        root = _with_one_length(root)
    try:
        config = _build(root, schema)
    except ValidationError as error:
        raise ConfigError(_explain(error.errors(), root, Outline.of(schema))) from None
    for keys, setting in _ignored(config, root, ()):
        raise setting.error(_unknown(keys, Outline.of(schema)))
    return config


def _build(root: Setting, schema: type[_Schema]) -> _Schema:
    try:
        return schema.model_validate(_plain(root, (), as_text=()))
    except ValidationError as error:
        # In `dir: 2024` or `column: no`, what looked like a number or a flag was meant as text.
        wanted = [problem for problem in error.errors() if problem["type"] in _TEXT_WANTED]
    return schema.model_validate(_plain(root, (), {_locate(root, each)[0] for each in wanted}))


def _ignored(value: object, setting: Setting, keys: Keys) -> Iterator[tuple[Keys, Setting]]:
    """The keys that pydantic dropped in silence, from models that didn't choose an `extra`."""
    read: dict[object, object] = {}
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
            for alias in (name, *aliases):
                read[getattr(alias, "path", [alias])[0]] = getattr(value, name)
    elif isinstance(value, dict | list | tuple):
        read = dict(value.items() if isinstance(value, dict) else enumerate(value))
    is_silent = isinstance(value, BaseModel) and "extra" not in value.model_config
    for key, child in setting.children.items():
        if key in read:
            yield from _ignored(read[key], child, (*keys, key))
        elif is_silent and not isinstance(value, RootModel):
            yield (*keys, key), child


def _with_one_length(root: Setting) -> Setting:
    """`train.epochs` in a later layer replaces `train.steps` in an earlier one, and vice versa."""
    train = root.children.get("train")
    if train is None or train.value is None:
        return replace(root, value=root.children | {"train": replace(train or root, value={})})
    lengths = train.only(["steps", "epochs"]).children
    ranks = {key: each.source.rank for key, each in lengths.items() if each.value is not None}
    if len(set(ranks.values())) < 2:
        return root
    earlier = min(ranks, key=ranks.__getitem__)
    return replace(root, value=root.children | {"train": train.without(earlier)})


def _plain(setting: Setting, keys: Keys, as_text: Collection[Keys]) -> object:
    value = setting.value
    if isinstance(value, dict | list):
        items = {k: _plain(child, (*keys, k), as_text) for k, child in setting.children.items()}
        return items if isinstance(value, dict) else list(items.values())
    if isinstance(value, str) or (value is not None and keys in as_text):
        text = WrittenText(setting.text)
        text.folder = setting.source.folder
        return text
    return value


def _locate(root: Setting, problem: ErrorDetails) -> tuple[Keys, Setting]:
    """Follow a problem's location, which pydantic pads with the names of a union's members."""
    keys: Keys = ()
    setting = root
    for key in problem["loc"]:
        if key in setting.children:
            keys, setting = (*keys, key), setting.children[key]
    return keys, setting


def _explain(problems: list[ErrorDetails], root: Setting, outline: Outline) -> str:
    # Each member of a union complains. The one that got deepest, or has words of its own, is meant.
    found: dict[Keys, tuple[ErrorDetails, Setting]] = {}
    for problem in sorted(problems, key=lambda each: each["type"] not in _OWN_WORDS):
        keys, setting = _locate(root, problem)
        if problem["type"] == "missing" and isinstance(problem["loc"][-1], str):
            keys = (*keys, problem["loc"][-1])
        found.setdefault(keys, (problem, setting))
    parents = {keys[:length] for keys in found for length in range(len(keys))}
    found = {keys: found[keys] for keys in found if keys not in parents}
    # A mistyped key is likely the very one that is missing.
    unknown = [keys for keys in found if found[keys][0]["type"] == "extra_forbidden"]
    mistakes = unknown or list(found)
    lines = [
        f"{found[keys][1].place}: {_mistake(keys, *found[keys], outline)}"
        for keys in mistakes[:_MOST_MISTAKES_SHOWN]
    ]
    if more := len(mistakes) - len(lines):
        lines.append(f"There are {more} more.")
    return "\n".join(lines)


def _mistake(keys: Keys, problem: ErrorDetails, setting: Setting, outline: Outline) -> str:
    kind = problem["type"]
    if kind == "extra_forbidden":
        return _unknown(keys, outline)
    if kind == "missing" and not isinstance(setting.value, list):
        while required := outline.at(keys).required:
            keys = (*keys, required[0])
        expected = outline.at(keys).describe()
        if Path(setting.source.name) in bundled_configs().values():  # not the user's to edit
            return f"{dotted(keys)} is missing. Add {dotted(keys)}=... to the command."
        return f"{dotted(keys)} is missing." + (f" Set it to {expected}." if expected else "")
    subject = f"{dotted(keys)}: " if keys else ""
    if kind in _OWN_WORDS:
        return f"{subject}{str(problem['ctx']['error']).rstrip('.')}."
    expected = outline.at(keys).describe()
    if not expected or (expected in ("text", "a path") and kind not in _TEXT_WANTED):
        return f"{subject}{problem['msg']}, found {setting.show()}."
    inside = ", ".join(dotted((*keys, key)) for key in outline.at(keys).keys)
    advice = f" Set its keys: {inside}." if inside else ""
    return f"{subject}expected {expected}, found {setting.show()}.{advice}"


def _unknown(keys: Keys, outline: Outline) -> str:
    return f"unknown key {dotted(keys)}. {_nearest(keys, outline)}"


def _nearest(keys: Keys, outline: Outline) -> str:
    """A like key in the same section, or else in another, or else all that the section has."""
    section, name = keys[:-1], str(keys[-1]).lower()
    beside = {key: (*section, key) for key in outline.at(section).keys}
    anywhere = {str(known[-1]): known for known in outline.walk()}
    if "." in name:
        return "In a file, write each part of a dotted key as a section of its own."
    for known, cutoff in ((beside, 0.8), (anywhere, 0.8), (beside, 0.5)):
        if near := get_close_matches(name, known, n=1, cutoff=cutoff):
            return f"Did you mean {dotted(known[near[0]])}?"
    return f"The keys here are {', '.join(beside)}."
