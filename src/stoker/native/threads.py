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
from typing import Any, NamedTuple, TypeVar

from cffi import FFI

T = TypeVar("T")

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

    if openmp := _openmp():
        openmp.run(openmp.call_handle, openmp.ffi.new_handle(work))
    else:
        _run_in_pool(work, count)
    if errors:
        raise errors[0]
    return [results[index] for index in range(count)]


def share_work(function: Any, argument: Any, count: int) -> None:
    """Call C's `void function(void *argument)` on at least `count` threads, with no Python between.

    The function hands out its own tasks, and must be content with any number of threads.
    """
    if count > 1 and (openmp := _openmp()):
        openmp.run(function, argument)
    else:
        _run_in_pool(lambda: function(argument), count)


class _OpenMp(NamedTuple):
    ffi: Any
    runtime: Any
    call_handle: Any  # a C function that calls the Python function behind a handle

    def run(self, function: Any, argument: Any) -> None:
        import torch

        # Always the whole team: asking for fewer threads would end the others.
        self.runtime.GOMP_parallel(function, argument, torch.get_num_threads(), 0)


@cache
def _openmp() -> _OpenMp | None:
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
    return _OpenMp(ffi, runtime, entry) if hasattr(runtime, "GOMP_parallel") else None


def _run_in_pool(work: Callable[[], None], count: int) -> None:
    others = [_pool(os.getpid()).submit(work) for _ in range(1, count)]
    work()
    wait(others)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because a forked child inherits no threads."""
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix=f"stoker-{process}")
