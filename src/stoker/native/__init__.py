"""The C core: choosing a build, loading it, and calling it from several threads."""

from stoker.native.library import Library, is_available, load, supported_isas
from stoker.native.threads import run_in_threads, share_work

__all__ = ["Library", "is_available", "load", "run_in_threads", "share_work", "supported_isas"]
