"""A small training runtime for PyTorch.

Names load on first use, so importing stoker neither imports torch nor changes anything.
"""

from typing import TYPE_CHECKING

from stoker.lazy import lazy_exports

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

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "data": ["shard"],
        "errors": ["StokerError", "StokerWarning"],
        "optim": ["AdamW8bit"],
        "run.config": ["load_config"],
        "run.context": ["Run"],
        "run.devices": ["free_gpus", "pick_device"],
        "run.parallel": ["parallel_map"],
        "run.seeds": ["seed_everything"],
        "weights": ["VarBuilder", "empty_weights", "load_weights", "save_weights"],
    },
    subpackages=["errors", "esm", "nnue", "weights"],
)
