"""Configs: YAML files, their `defaults` and dotted overrides, checked against a schema."""

import os
from typing import TypeVar, overload

from pydantic import BaseModel

from stoker.config.free_form import FreeForm
from stoker.config.merge import read_layers, warn_of_slips
from stoker.config.validate import validate

__all__ = ["load_config"]

_Schema = TypeVar("_Schema", bound=BaseModel)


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

    With a pydantic `schema`, the result is an instance of it. Without one, it is a dict whose
    keys are also attributes.
    """
    root = read_layers(path, overrides)
    if schema is not None:
        return validate(root, schema)
    warn_of_slips(root)
    return FreeForm.of(root)
