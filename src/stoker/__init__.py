"""A small training runtime for PyTorch.

Names load on first use, so importing stoker neither imports torch nor changes anything.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stoker import esm, nnue
    from stoker.data import shard
    from stoker.errors import StokerError, StokerWarning
    from stoker.optim import AdamW8bit
    from stoker.run.config import load_config
    from stoker.run.context import Run
    from stoker.run.devices import free_gpus, pick_device
    from stoker.run.parallel import parallel_map
    from stoker.run.seeds import seed_everything
    from stoker.weights import VarBuilder, empty_weights, load_weights, save_weights

__all__ = [
    "AdamW8bit",
    "Run",
    "StokerError",
    "StokerWarning",
    "VarBuilder",
    "empty_weights",
    "esm",
    "free_gpus",
    "load_config",
    "load_weights",
    "nnue",
    "parallel_map",
    "pick_device",
    "save_weights",
    "seed_everything",
    "shard",
]

__version__ = "0.1.0"

_SUBPACKAGES = ("errors", "esm", "nnue", "weights")
_HOMES = {
    "AdamW8bit": "optim",
    "Run": "run.context",
    "StokerError": "errors",
    "StokerWarning": "errors",
    "VarBuilder": "weights",
    "empty_weights": "weights",
    "free_gpus": "run.devices",
    "load_config": "run.config",
    "load_weights": "weights",
    "parallel_map": "run.parallel",
    "pick_device": "run.devices",
    "save_weights": "weights",
    "seed_everything": "run.seeds",
    "shard": "data",
}


def __getattr__(name: str) -> object:
    if name in _SUBPACKAGES:
        return import_module(f"stoker.{name}")
    if name in _HOMES:
        return getattr(import_module(f"stoker.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'stoker' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
