"""A training runtime for PyTorch.

Names load on first use, so importing stoker neither imports torch nor changes anything.
"""

from typing import TYPE_CHECKING

from stoker.lazy import lazy_exports

if TYPE_CHECKING:
    from stoker import esm, nnue
    from stoker.config import load_config
    from stoker.data import shard
    from stoker.data.rng import seed_everything
    from stoker.errors import StokerError, StokerWarning
    from stoker.optim import AdamW8bit
    from stoker.run.devices import free_gpus, pick_device
    from stoker.run.loggers.logger import Logger
    from stoker.run.parallel_map import parallel_map
    from stoker.run.run import Run
    from stoker.weights import VarBuilder, empty_weights, load_weights, save_weights

__all__ = [
    "AdamW8bit",
    "Logger",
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

__version__ = "0.2.0"

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "data": ["shard"],
        "errors": ["StokerError", "StokerWarning"],
        "optim": ["AdamW8bit"],
        "config": ["load_config"],
        "run.run": ["Run"],
        "run.loggers.logger": ["Logger"],
        "run.devices": ["free_gpus", "pick_device"],
        "run.parallel_map": ["parallel_map"],
        "data.rng": ["seed_everything"],
        "weights": ["VarBuilder", "empty_weights", "load_weights", "save_weights"],
    },
    subpackages=["errors", "esm", "nnue", "weights"],
)
