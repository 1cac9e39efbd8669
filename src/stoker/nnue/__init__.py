"""Chess evaluation networks: their data, their training and their export to engines."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stoker.nnue.batch import SparseBatch
    from stoker.nnue.loader import BatchLoader
    from stoker.nnue.network import Network
    from stoker.nnue.sparse_linear import SparseLinear

__all__ = ["BatchLoader", "Network", "SparseBatch", "SparseLinear"]

# Loaded on first use, because the data tools and `eval` have no need of torch.
_HOMES = {
    "BatchLoader": "loader",
    "Network": "network",
    "SparseBatch": "batch",
    "SparseLinear": "sparse_linear",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
