"""Worker threads for C calls. cffi releases the GIL during each, so they run side by side.

The library has no threads of its own: a second OpenMP runtime beside torch's can crash.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

T = TypeVar("T")

_MOST_THREADS = 1024  # a pool starts a thread only when all of its others are busy


def run_in_threads(task: Callable[[int], T], count: int) -> list[T]:
    """Return `[task(0), ..., task(count - 1)]`, computed at once. The caller runs the first."""
    others = [_pool(os.getpid()).submit(task, index) for index in range(1, count)]
    try:
        first = task(0)
    finally:
        wait(others)  # they may be using memory that the caller is about to free
    return [first, *(other.result() for other in others)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because a forked child inherits no threads."""
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix=f"stoker-{process}")
