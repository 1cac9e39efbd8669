"""Users' pickles from the first release name this module."""

from stoker.nnue.model.sparse_linear import SparseLinear

__all__ = ["SparseLinear"]
