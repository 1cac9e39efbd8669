"""ESM-2 protein language models: embeddings, variant scores, fine-tuning and predictions."""

from typing import TYPE_CHECKING

from stoker.lazy import lazy_exports

if TYPE_CHECKING:
    from stoker.esm.model.architecture import MODELS
    from stoker.esm.model.esm2 import Esm2

__all__ = ["MODELS", "Esm2"]

__getattr__, __dir__ = lazy_exports(
    __name__, {"model.architecture": ["MODELS"], "model.esm2": ["Esm2"]}
)
