"""Users' pickles from the first release name this module."""

from stoker.nnue.model.network import Network

__all__ = ["Network"]
