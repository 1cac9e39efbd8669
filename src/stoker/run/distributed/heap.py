"""Giving the system the memory that FSDP has freed on the CPU.

FSDP allocates several buffers of a layer's size each time it runs one. glibc keeps freed blocks of
up to 32 MiB, and seldom reuses them for aligned ones, so a rank would grow by the whole model.
"""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path

_MIN_BYTES = 8 << 20  # of shards: a smaller model is not worth the calls
_SHARE_OF_SHARDS = 0.25  # by which a process may grow between two trims


class HeapTrimmer:
    """Trims only when the process passes its largest size so far, as reuse then faults pages in."""

    def __init__(self) -> None:
        self._slack = self._largest = 0

    def allow_for(self, shard_bytes: int) -> None:
        """`shard_bytes` are those of this rank's parameters in host memory."""
        if shard_bytes >= _MIN_BYTES and sys.platform == "linux":
            with suppress(OSError, AttributeError):  # no /proc, or a C library such as musl
                self._trim = ctypes.CDLL(None).malloc_trim
                self._largest, self._slack = _resident(), int(shard_bytes * _SHARE_OF_SHARDS)

    def trim_if_grown(self) -> None:
        if self._slack and _resident() > self._largest + self._slack:
            self._trim(ctypes.c_size_t(0))
            self._largest = max(self._largest, _resident())


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
