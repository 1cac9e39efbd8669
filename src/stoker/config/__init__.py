"""Configs: YAML files, their `defaults` and dotted overrides, checked against a schema."""

import os
from difflib import get_close_matches
from typing import Any, Self, TypeVar, overload

from pydantic import BaseModel

from stoker.config.merge import merge_layers, resolve, warn_of_typos
from stoker.config.validate import schema_defaults, validate
from stoker.config.yaml_io import Key, Setting

__all__ = ["FreeForm", "load_config"]

_Schema = TypeVar("_Schema", bound=BaseModel)


class FreeForm(dict[Key, Any]):
    """A config without a schema: a dict whose keys are also attributes.

    A key wins over a method of the same name, so that `copy: false` doesn't read as true.
    """

    @classmethod
    def of(cls, section: Setting) -> Self:
        def convert(setting: Setting) -> object:
            if isinstance(setting.value, list):
                return [convert(item) for item in setting.value]
            return cls.of(setting) if isinstance(setting.value, dict) else setting.value

        return cls({key: convert(child) for key, child in section.children.items()})

    def __getattribute__(self, name: str) -> Any:
        if name in self and not name.startswith("__"):
            return self[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        near = get_close_matches(name, list(map(str, self)), n=1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise AttributeError(f"The config has no {name!r}.{hint}")

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __reduce__(self) -> tuple[type[Self], tuple[list[tuple[Key, object]]]]:
        return type(self), (list(dict.items(self)),)


@overload
def load_config(path: str | os.PathLike[str], *overrides: str, schema: None = None) -> FreeForm: ...
@overload
def load_config(
    path: str | os.PathLike[str], *overrides: str, schema: type[_Schema]
) -> _Schema: ...
def load_config(
    path: str | os.PathLike[str], *overrides: str, schema: type[BaseModel] | None = None
) -> BaseModel | FreeForm:
    """Read a YAML file over its `defaults`, then apply overrides such as "optim.lr=3e-4".

    `${a.b}` and `${oc.env:NAME}` are resolved last. With a pydantic `schema`, the result is an
    instance of it. Without one, it is a dict whose keys are also attributes.
    """
    merged = merge_layers(path, overrides)
    if schema is not None:
        return validate(resolve(merged, schema_defaults(merged, schema)), schema)
    root = resolve(merged)
    warn_of_typos(root)
    return FreeForm.of(root)
