"""The C core: choosing a build, loading it, and calling it from several threads."""

from stoker.native.library import Library, load, supported_isas
from stoker.native.threads import run_in_threads

__all__ = ["Library", "load", "run_in_threads", "supported_isas"]
