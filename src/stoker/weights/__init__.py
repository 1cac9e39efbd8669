"""Weights in and out of modules: a builder for your own models, and a loader for any other.

Names load on first use, so that listing a safetensors file doesn't wait for torch.
"""

from typing import TYPE_CHECKING

from stoker.lazy import lazy_exports

if TYPE_CHECKING:
    from stoker.weights.builder import VarBuilder
    from stoker.weights.empty import empty_weights
    from stoker.weights.hints import Constant, Init, Kaiming, Normal, Uniform
    from stoker.weights.layers import embedding, layer_norm, linear
    from stoker.weights.loading import load_weights
    from stoker.weights.report import LoadReport
    from stoker.weights.saving import save_weights
    from stoker.weights.sources import Backend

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
        "hints": ["Constant", "Init", "Kaiming", "Normal", "Uniform"],
        "layers": ["embedding", "layer_norm", "linear"],
        "loading": ["load_weights"],
        "report": ["LoadReport"],
        "saving": ["save_weights"],
        "sources": ["Backend"],
    },
)
