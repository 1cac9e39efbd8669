"""Import a module of the user's that a config names."""

import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType

from stoker.errors import ConfigError


class MissingModule(ConfigError):
    """The caller adds which setting named it."""


def import_users_module(name: str, folders: Iterable[Path]) -> ModuleType:
    """The module may be installed, in one of `folders`, or in the working folder."""
    places = dict.fromkeys(str(each.absolute()) for each in (*folders, Path()))
    sys.path[:0] = [each for each in places if each not in sys.path]
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # an import inside the user's module, whose traceback says more than we can
        where = " or ".join(places)
        raise MissingModule(f"no module {name} is installed, or in {where}.") from None
