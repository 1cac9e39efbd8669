"""Import the feature sets and the head that a config names as `package.module:name`."""

import re
from pathlib import Path

from stoker.config.user_code import MissingModule, import_users_module
from stoker.errors import ConfigError


def import_named(reference: str, folder: Path | None = None) -> object:
    """The module may be installed, in `folder`, or in the working folder."""
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", reference) or ".py:" in reference:
        raise ConfigError(
            f"Expected package.module:name, such as my_net:OUTPOSTS, found {reference!r}."
        )
    module_name, _, name = reference.partition(":")
    try:
        module = import_users_module(module_name, [folder or Path()])
    except MissingModule as error:
        raise ConfigError(
            f"{reference}: {error} Work in the module's folder, or add that to PYTHONPATH."
        ) from None
    if not hasattr(module, name):
        raise ConfigError(f"{reference}: {module.__file__} has no {name}.")
    return getattr(module, name)
