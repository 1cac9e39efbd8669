"""Imports that are deferred until first use: a package's exports, and optional dependencies."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec

from stoker.errors import SetupError

_EXTRAS = {
    "chess": "chess",
    "mlflow": "mlflow",
    "wandb": "wandb",
    "hdf5": "h5py",
    "plot": "matplotlib",
    "tensorboard": "tensorboardX",
}


def lazy_exports(
    package: str, modules: Mapping[str, Sequence[str]], subpackages: Sequence[str] = ()
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package. `modules` gives each module's exports."""
    module_of = {name: module for module, names in modules.items() for name in names}

    def get(name: str) -> object:
        if name in subpackages:
            return import_module(f"{package}.{name}")
        if name in module_of:
            return getattr(import_module(f"{package}.{module_of[name]}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get, lambda: sorted([*module_of, *subpackages])


def require_extra(extra: str, purpose: str) -> None:
    """Raise, with the pip command to run, unless the extra's package is installed."""
    package = _EXTRAS[extra]
    if find_spec(package) is None:
        raise SetupError(f"{purpose} needs {package}. Install it with: pip install {package}")
