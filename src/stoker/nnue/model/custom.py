"""Import the feature sets and the head that a config names as `package.module:name`."""

import re
import sys
from importlib import import_module
from pathlib import Path

from stoker.errors import ConfigError


def import_named(reference: str, folder: Path | None = None) -> object:
    """The module may be installed, in `folder`, or in the working folder."""
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", reference) or ".py:" in reference:
        raise ConfigError(
            f"Expected package.module:name, such as my_net:OUTPOSTS, found {reference!r}."
        )
    module_name, _, name = reference.partition(":")
    folders = dict.fromkeys(str(each.absolute()) for each in (folder or Path(), Path()))
    sys.path[:0] = [each for each in folders if each not in sys.path]
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # an import inside the user's module, whose traceback says more than we can
        raise ConfigError(
            f"{reference}: no module {module_name} is installed, or in {' or '.join(folders)}. "
            "Work in the module's folder, or add that to PYTHONPATH."
        ) from None
    if not hasattr(module, name):
        raise ConfigError(f"{reference}: {module.__file__} has no {name}.")
    return getattr(module, name)
