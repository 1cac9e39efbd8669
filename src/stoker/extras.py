"""Packages that only some features need."""

from importlib.util import find_spec

from stoker.errors import SetupError

_PACKAGES = {"chess": "chess", "plot": "matplotlib", "tensorboard": "tensorboardX"}


def require_extra(extra: str, purpose: str) -> None:
    """Raise, with the command that installs it, unless the extra's package is there."""
    package = _PACKAGES[extra]
    if find_spec(package) is None:
        raise SetupError(f"{purpose} needs {package}. Install it with: pip install {package}")
