"""Chess evaluation networks: their data, their training and their export to engines."""

from typing import TYPE_CHECKING

from stoker.lazy import lazy_exports

if TYPE_CHECKING:
    from stoker.nnue.data.batch import SparseBatch
    from stoker.nnue.data.loader import BatchLoader
    from stoker.nnue.model.feature_sets import FeatureSet
    from stoker.nnue.model.network import Network
    from stoker.nnue.model.sparse_linear import SparseLinear

__all__ = ["BatchLoader", "FeatureSet", "Network", "SparseBatch", "SparseLinear"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "data.batch": ["SparseBatch"],
        "data.loader": ["BatchLoader"],
        "model.feature_sets": ["FeatureSet"],
        "model.network": ["Network"],
        "model.sparse_linear": ["SparseLinear"],
    },
)
