"""Weights in and out of modules: a builder for your own models, and a loader for any other.

Names load on first use, so that listing a safetensors file doesn't wait for torch.
"""

from typing import TYPE_CHECKING

from stoker.lazy import lazy_exports

if TYPE_CHECKING:
    from stoker.weights.builder import VarBuilder
    from stoker.weights.empty import empty_weights
    from stoker.weights.files.sources import Backend
    from stoker.weights.initializers import Constant, Init, Kaiming, Normal, Uniform
    from stoker.weights.layers import embedding, layer_norm, linear
    from stoker.weights.load import load_weights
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
        "builder": ["VarBuilder"],
        "empty": ["empty_weights"],
        "initializers": ["Constant", "Init", "Kaiming", "Normal", "Uniform"],
        "layers": ["embedding", "layer_norm", "linear"],
        "load": ["load_weights"],
        "report": ["LoadReport"],
        "save": ["save_weights"],
        "files.sources": ["Backend"],
    },
)
