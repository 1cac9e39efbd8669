"""Load and save weights: a builder for your own models, and a loader for any other module.

Exports are imported on first use, so that listing a safetensors file doesn't wait for torch.
"""

from typing import TYPE_CHECKING

from stoker.lazy import lazy_exports

if TYPE_CHECKING:
    from stoker.weights.builder import VarBuilder, embedding, layer_norm, linear
    from stoker.weights.files.weight_file import Backend
    from stoker.weights.initializers import Constant, Init, Kaiming, Normal, Uniform
    from stoker.weights.load import load_weights
    from stoker.weights.module_state import empty_weights
    from stoker.weights.report import LoadReport
    from stoker.weights.save import save_weights

__all__ = [
    "Backend",
    "Constant",
    "Init",
    "Kaiming",
    "LoadReport",
    "Normal",
    "Uniform",
    "VarBuilder",
    "embedding",
    "empty_weights",
    "layer_norm",
    "linear",
    "load_weights",
    "save_weights",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "builder": ["VarBuilder", "embedding", "layer_norm", "linear"],
        "files.weight_file": ["Backend"],
        "initializers": ["Constant", "Init", "Kaiming", "Normal", "Uniform"],
        "load": ["load_weights"],
        "module_state": ["empty_weights"],
        "report": ["LoadReport"],
        "save": ["save_weights"],
    },
)
