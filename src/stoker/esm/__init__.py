"""ESM-2 protein language models: embeddings, fine-tuning and predictions."""

from typing import TYPE_CHECKING

from stoker.esm.architecture import MODELS

if TYPE_CHECKING:
    from stoker.esm.model import Esm2

__all__ = ["MODELS", "Esm2"]


def __getattr__(name: str) -> object:
    """Load the model on first use, because checking a config or a file has no need of torch."""
    if name != "Esm2":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stoker.esm.model import Esm2

    return Esm2
