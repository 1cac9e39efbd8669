"""Users' pickles from the first release name this module."""

from stoker.nnue.model.architecture import Architecture

__all__ = ["Architecture"]
