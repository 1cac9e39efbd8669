"""Worker threads for C calls. cffi releases the GIL during each, so they run in parallel.

The library has no threads of its own, since a second OpenMP runtime beside torch's can crash. After
each operation torch's workers spin for milliseconds, on the cores that other threads would need.
So the calls run on torch's own OpenMP workers where possible, and on a thread pool otherwise.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from cffi import FFI

T = TypeVar("T")
Team = Callable[[Callable[[], None]], None]  # calls a function on each thread of an OpenMP team

MAX_THREADS = 1024  # a pool starts a thread only when all of its others are busy


def run_in_threads(task: Callable[[int], T], count: int) -> list[T]:
    """Return `[task(0), ..., task(count - 1)]`, computed in parallel. None may wait for another.

    It returns or raises only once all have ended, since they may use the caller's memory.
    """
    if count == 1:
        return [task(0)]
    results: dict[int, T] = {}
    errors: list[BaseException] = []
    waiting = iter(range(count))

    def work() -> None:
        try:
            for index in waiting:
                results[index] = task(index)
        except BaseException as error:  # an exception can't propagate through C
            errors.append(error)

    if team := _openmp_team():
        team(work)
    else:
        _run_in_pool(work, count)
    if errors:
        raise errors[0]
    return [results[index] for index in range(count)]


@cache
def _openmp_team() -> Team | None:
    """torch's OpenMP threads, through the entry point that gcc's `omp parallel` compiles to."""
    import torch

    if sys.platform != "linux" or "backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    ffi: Any = FFI()
    ffi.cdef("void GOMP_parallel(void (*)(void *), void *, unsigned threads, unsigned flags);")
    try:
        runtime = ffi.dlopen(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        entry = ffi.callback("void(void *)", lambda handle: ffi.from_handle(handle)())
    except (OSError, MemoryError):  # cffi raises MemoryError if the system forbids callbacks
        return None
    if not hasattr(runtime, "GOMP_parallel"):
        return None

    def team(work: Callable[[], None]) -> None:
        # Always the whole team: asking for fewer threads would end the others.
        runtime.GOMP_parallel(entry, ffi.new_handle(work), torch.get_num_threads(), 0)

    return team


def _run_in_pool(work: Callable[[], None], count: int) -> None:
    others = [_pool(os.getpid()).submit(work) for _ in range(1, count)]
    work()
    wait(others)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because a forked child inherits no threads."""
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix=f"stoker-{process}")
