"""Chess evaluation networks: their data, their training and their export to engines."""

from typing import TYPE_CHECKING

from stoker.lazy import lazy_exports

if TYPE_CHECKING:
    from stoker.nnue.batch import SparseBatch
    from stoker.nnue.loader import BatchLoader
    from stoker.nnue.network import Network
    from stoker.nnue.sparse_linear import SparseLinear

__all__ = ["BatchLoader", "Network", "SparseBatch", "SparseLinear"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "batch": ["SparseBatch"],
        "loader": ["BatchLoader"],
        "network": ["Network"],
        "sparse_linear": ["SparseLinear"],
    },
)
