"""Users' pickles from the first release name this module."""

from stoker.nnue.data.batch import SparseBatch

__all__ = ["SparseBatch"]
