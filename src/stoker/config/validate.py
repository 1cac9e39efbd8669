"""Check settings against a pydantic schema. Each error gets its file, line, key and advice."""

import json
from collections.abc import Collection, Iterator
from dataclasses import fields, is_dataclass, replace
from difflib import get_close_matches
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, TypeGuard, TypeVar

from pydantic import BaseModel, PydanticUserError, RootModel, ValidationError
from pydantic_core import ErrorDetails

from stoker.config.merge import bundled_configs
from stoker.config.schema import ConfigText, RecipeConfig
from stoker.config.yaml_io import Key, Keys, Setting, dotted
from stoker.errors import ConfigError
from stoker.messages import warn

_Schema = TypeVar("_Schema", bound=BaseModel)
_MAX_ERRORS_SHOWN = 5
_CUSTOM_ERRORS = ("value_error", "assertion_error")  # raised by a validator, with its own message
_TEXT_WANTED = ("string_type", "path_type", "literal_error")
_MAX_HINT_DEPTH = 4  # ends the search for a key in a schema that contains itself
_HYDRA_KEYS = ("hydra", "_target_", "_partial_", "_recursive_", "_convert_", "_args_")
_TYPE_NAMES = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "object": "a section",
    "null": "null",
}
_BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
    "multipleOf": "a multiple of",
}


def validate(root: Setting, schema: type[_Schema]) -> _Schema:
    if not _is_model(schema):
        raise ConfigError(f"schema: expected a pydantic model's class, found {schema!r}.")
    if issubclass(schema, RecipeConfig):
        root = _with_one_length(root)
    try:
        config = _build(root, schema)
    except ValidationError as error:
        raise ConfigError(_explain(error.errors(), root, JsonSchema(schema))) from None
    for keys, setting, is_refused in _ignored_keys(config, root, ()):
        known = JsonSchema(schema)
        if is_refused:
            raise setting.error(_unknown(keys, known))
        if (siblings := list(known.keys_below(keys[:-1]))) and keys not in siblings:
            warn(f"{setting.place}: {_unknown(keys, known)} It is ignored.")
    return config


def schema_defaults(root: Setting, *schemas: type[BaseModel] | None) -> Setting:
    """The schemas' default values, for references to keys that `root` doesn't set."""
    found: dict[Key, Setting] = {}
    for schema in filter(_is_model, schemas):
        found |= _defaults(schema, root.children, root, _MAX_HINT_DEPTH)
    return replace(root, value=found)


def _defaults(
    schema: type[BaseModel], written: dict[Key, Setting], root: Setting, depth: int
) -> dict[Key, Setting]:
    """A key that is `written` loses its default whole. A section then has those of its class."""
    found: dict[Key, Setting] = {}
    for name, field in schema.model_fields.items():
        key = field.alias or name
        is_built = field.is_required() or field.default_factory is field.annotation
        if _is_model(field.annotation) and (is_built or key in written) and depth:
            below = written[key].children if key in written else {}
            found[key] = replace(root, value=_defaults(field.annotation, below, root, depth - 1))
        elif key not in written and (setting := _as_setting(field.default, root)):
            found[key] = setting
    return found


def _as_setting(value: object, root: Setting) -> Setting | None:
    """None for what a config can't spell, such as pydantic's mark for no default."""
    if isinstance(value, BaseModel | dict):
        children = {key: _as_setting(child, root) for key, child in dict(value).items()}
        return replace(root, value={key: child for key, child in children.items() if child})
    if isinstance(value, list | tuple):
        items = [item for each in value if (item := _as_setting(each, root))]
        return replace(root, value=items) if len(items) == len(value) else None
    if isinstance(value, Enum | PurePath):
        return _as_setting(value.value if isinstance(value, Enum) else str(value), root)
    if isinstance(value, str | int | float | None):
        return replace(root, value=value, text=str(value))
    return None


def _is_model(schema: object) -> TypeGuard[type[BaseModel]]:
    return isinstance(schema, type) and issubclass(schema, BaseModel)


def _build(root: Setting, schema: type[_Schema]) -> _Schema:
    try:
        return schema.model_validate(_plain(root, (), as_text=()))
    except ValidationError as error:
        # In `dir: 2024` or `column: no`, what looked like a number or a boolean was meant as text.
        wanted = [problem for problem in error.errors() if problem["type"] in _TEXT_WANTED]
    return schema.model_validate(_plain(root, (), {_locate(root, each)[0] for each in wanted}))


def _ignored_keys(
    value: object, setting: Setting, keys: Keys
) -> Iterator[tuple[Keys, Setting, bool]]:
    """The keys that pydantic may have dropped in silence, each with whether it is refused.

    A model that didn't choose an `extra` refuses a key that it lacks. The first release let the
    others pass: those of a dataclass or a TypedDict, and the name of a field that has an alias.
    """
    if isinstance(value, BaseModel):
        read = _values_by_key(value)
        is_silent = "extra" not in value.model_config and not isinstance(value, RootModel)
    elif is_dataclass(value):
        read, is_silent = {f.name: getattr(value, f.name, None) for f in fields(value)}, True
    elif isinstance(value, dict):
        read, is_silent = value, len(value) < len(setting.children)
    else:
        read, is_silent = dict(enumerate(value)) if isinstance(value, list | tuple) else {}, False
    for key, child in setting.children.items():
        if key in read:
            yield from _ignored_keys(read[key], child, (*keys, key))
        elif is_silent:
            is_refused = isinstance(value, BaseModel) and key not in type(value).model_fields
            yield (*keys, key), child, is_refused


def _values_by_key(model: BaseModel) -> dict[object, object]:
    """The value of each field, under each key that sets it."""
    read: dict[object, object] = {}
    by_name = any(map(model.model_config.get, ("populate_by_name", "validate_by_name")))
    for name, field in type(model).model_fields.items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias or name])
        for alias in [name] * by_name + aliases:
            read[getattr(alias, "path", [alias])[0]] = getattr(model, name)
    return read


def _with_one_length(root: Setting) -> Setting:
    """`train.epochs` in a later layer replaces `train.steps` in an earlier one, and vice versa."""
    train = root.children.get("train")
    if train is None or train.value is None:
        return replace(root, value=root.children | {"train": replace(train or root, value={})})
    lengths = train.only(["steps", "epochs", "superbatches", "stages"]).children
    layers = {key: each.origin.priority for key, each in lengths.items() if each.value is not None}
    if len(set(layers.values())) < 2:
        return root
    earlier = [key for key in layers if layers[key] < max(layers.values())]
    return replace(root, value=root.children | {"train": train.without(*earlier)})


def _plain(setting: Setting, keys: Keys, as_text: Collection[Keys]) -> object:
    """The tree as plain data. Scalars at the keys in `as_text` keep their spelling."""
    value = setting.value
    if isinstance(value, dict | list):
        items = {k: _plain(child, (*keys, k), as_text) for k, child in setting.children.items()}
        return items if isinstance(value, dict) else list(items.values())
    if isinstance(value, str) or (value is not None and keys in as_text):
        text = ConfigText(setting.text)
        text.folder = setting.origin.folder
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


def _explain(problems: list[ErrorDetails], root: Setting, schema: "JsonSchema") -> str:
    # Each member of a union reports an error. Keep the deepest, and prefer a custom message.
    found: dict[Keys, tuple[ErrorDetails, Setting]] = {}
    for problem in sorted(problems, key=lambda each: each["type"] not in _CUSTOM_ERRORS):
        keys, setting = _locate(root, problem)
        if problem["type"] == "missing" and isinstance(problem["loc"][-1], str):
            keys = (*keys, problem["loc"][-1])
        found.setdefault(keys, (problem, setting))
    parents = {keys[:length] for keys in found for length in range(len(keys))}
    found = {keys: found[keys] for keys in found if keys not in parents}
    # A mistyped key is likely the very one that is missing.
    unknown = [keys for keys in found if found[keys][0]["type"] == "extra_forbidden"]
    reported = unknown or list(found)
    lines = [
        f"{found[keys][1].place}: {_message(keys, *found[keys], schema)}"
        for keys in reported[:_MAX_ERRORS_SHOWN]
    ]
    if more := len(reported) - len(lines):
        lines.append(f"There are {more} more.")
    return "\n".join(lines)


def _message(keys: Keys, problem: ErrorDetails, setting: Setting, schema: "JsonSchema") -> str:
    kind = problem["type"]
    if kind == "extra_forbidden":
        return _unknown(keys, schema)
    if kind == "missing" and not isinstance(setting.value, list):
        while len(forms := schema.forms(keys)) == 1 and forms[0].get("required"):
            keys = (*keys, forms[0]["required"][0])
        if Path(setting.origin.name) in bundled_configs().values():  # not the user's to edit
            return f"{dotted(keys)} is missing. Add {dotted(keys)}=... to the command."
        expected = schema.describe(keys)
        return f"{dotted(keys)} is missing." + (f" Set it to {expected}." if expected else "")
    subject = f"{dotted(keys)}: " if keys else ""
    if kind in _CUSTOM_ERRORS:
        return f"{subject}{str(problem['ctx']['error']).rstrip('.')}."
    expected = schema.describe(keys)
    if not expected or (expected in ("text", "a path") and kind not in _TEXT_WANTED):
        return f"{subject}{problem['msg']}, found {setting.show()}."
    inside = ", ".join(map(dotted, schema.keys_below(keys)))
    advice = f" Set its keys: {inside}." if inside else ""
    return f"{subject}expected {expected}, found {setting.show()}.{advice}"


def _unknown(keys: Keys, schema: "JsonSchema") -> str:
    """Suggest the closest key in the same section, or else in any, or else list the section's."""
    problem, name = f"unknown key {dotted(keys)}.", str(keys[-1]).lower()
    if name in _HYDRA_KEYS:
        return f"{problem} It is Hydra's, and stoker doesn't read it. Remove it."
    if "." in name:
        return f"{problem} In a file, write each part of a dotted key as a section of its own."
    siblings = {str(known[-1]): known for known in schema.keys_below(keys[:-1])}
    anywhere = {str(known[-1]): known for known in schema.keys_below((), _MAX_HINT_DEPTH)}
    for known, cutoff in ((siblings, 0.8), (anywhere, 0.8), (siblings, 0.5)):
        if near := get_close_matches(name, known, n=1, cutoff=cutoff):
            return f"{problem} Did you mean {dotted(known[near[0]])}?"
    return f"{problem} The keys here are {', '.join(siblings)}."


class JsonSchema:
    """A model's keys and their accepted values, read from its JSON Schema, whose form is stable."""

    def __init__(self, model: type[BaseModel]) -> None:
        try:
            self._root = model.model_json_schema()
        except PydanticUserError:  # a field of a type that JSON Schema can't express
            self._root = {"properties": {name: {} for name in model.model_fields}}

    def forms(self, keys: Keys) -> list[dict[str, Any]]:
        """The JSON Schema of each form that a setting may take: one, or one per union member."""
        nodes: list[object] = [] if keys else [self._root]
        for parent in self.forms(keys[:-1]) if keys else ():
            if isinstance(key := keys[-1], int):
                nodes += [*parent.get("prefixItems", [])[key : key + 1], parent.get("items")]
            nodes.append(parent.get("properties", {}).get(key, parent.get("additionalProperties")))
        return [form for node in nodes for form in self._expand(node)]

    def keys_below(self, keys: Keys, depth: int = 1) -> Iterator[Keys]:
        for form in self.forms(keys) if depth else ():
            for key in form.get("properties", ()):
                yield (*keys, key)
                yield from self.keys_below((*keys, key), depth - 1)

    def describe(self, keys: Keys) -> str:
        """Such as "a whole number (at least 1) or auto". Empty if the schema doesn't say."""
        found = dict.fromkeys(text for form in self.forms(keys) for text in self._words(form, keys))
        phrases = sorted(found, key=lambda text: ", each " in text)  # so "or" can't seem an item's
        return " or ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))

    def _expand(self, node: object) -> list[dict[str, Any]]:
        """Follow references, and split unions into their members."""
        if not isinstance(node, dict):
            return []
        if "$ref" in node:
            return self._expand(self._root["$defs"][node["$ref"].rpartition("/")[2]])
        members = node.get("anyOf") or node.get("oneOf") or ()
        bounds = {key: node[key] for key in node.keys() & _BOUNDS}
        return [form | bounds for member in members for form in self._expand(member)] or [node]

    def _words(self, form: dict[str, Any], keys: Keys) -> list[str]:
        if choices := [form["const"]] if "const" in form else form.get("enum"):
            return [each if isinstance(each, str) else json.dumps(each) for each in choices]
        if form.get("type") == "boolean":
            return ["true", "false"]
        if "pattern" in form:
            return [f"text such as {', '.join(form.get('examples', [form['pattern']]))}"]
        if str(form.get("format")).endswith("path"):
            return ["a path"]
        if form.get("type") == "array":
            return [self._describe_list(form, keys)]
        if form.get("type") not in _TYPE_NAMES:
            return []
        rules = [f"{words} {_number(form[key])}" for key, words in _BOUNDS.items() if key in form]
        return [_TYPE_NAMES[form["type"]] + (f" ({', '.join(rules)})" if rules else "")]

    def _describe_list(self, form: dict[str, Any], keys: Keys) -> str:
        low, high = form.get("minItems"), form.get("maxItems")
        if low and high:
            size = f" of {low}" if low == high else f" of {low} to {high}"
        else:
            size = f" of {low} or more" if low else f" of up to {high}" if high else ""
        items = [(*keys, index) for index in range(len(form.get("prefixItems", [None])))]
        is_nested = any(f.get("type") == "array" for item in items for f in self.forms(item))
        each = "" if is_nested else " or ".join(dict.fromkeys(map(self.describe, items)))
        return f"a list{size}, each {each}" if each else f"a list{size}"


def _number(value: float) -> str:
    return str(int(value)) if value == int(value) else f"{value:g}"
