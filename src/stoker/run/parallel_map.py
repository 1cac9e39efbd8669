"""Applying a function to many items on all cores."""

import copy
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, TypeVar

import joblib

from stoker.errors import ConfigError
from stoker.terminal import Progress

_Result = TypeVar("_Result")


def parallel_map(
    function: Callable[..., _Result],
    items: Iterable[Any],
    *,
    jobs: int | None = None,
    unpack: bool = False,
    kwargs: Mapping[str, object] | None = None,
    threads: bool = False,
    title: str | None = "Working",
) -> list[_Result]:
    """`[function(item, **kwargs) for item in items]`, in `jobs` processes or threads.

    `jobs` defaults to the cores that this process may use; -1 is the same, and -2 leaves one
    free. With `unpack`, the call is `function(*item, **kwargs)`. The bar counts finished items,
    and a `title` of None hides it. The first exception is raised with a note naming its item.
    """
    if jobs is not None and (not isinstance(jobs, int) or jobs == 0):
        raise ConfigError(f"jobs: expected a whole number other than 0, or None, found {jobs!r}.")
    total = len(items) if isinstance(items, Sized) else None
    workers = joblib.Parallel(
        n_jobs=_worker_count(jobs or -1, total),
        backend="threading" if threads else "loky",
        return_as="generator_unordered",
        mmap_mode="c",  # large arrays are shared, and copied only if a worker writes to them
    )
    call = joblib.delayed(_Call(function, unpack, kwargs or {}))
    results: dict[int, _Result] = {}
    with Progress(title or "", total, "items", show=title is not None) as progress:
        for index, result in workers(call(index, item) for index, item in enumerate(items)):
            results[index] = result
            progress.advance()
    return [results[index] for index in range(len(results))]


def _worker_count(jobs: int, items: int | None) -> int:
    """No more than there are items, since joblib would start them all."""
    count = jobs if jobs > 0 else int(joblib.cpu_count()) + 1 + jobs
    return max(1, count if items is None else min(count, items))


@dataclass
class _Call:
    function: Callable[..., object]
    unpack: bool
    kwargs: Mapping[str, object]
    caller: int = field(default_factory=os.getpid)

    def __call__(self, index: int, item: Any) -> tuple[int, object]:
        try:
            return index, self.function(*item if self.unpack else [item], **self.kwargs)
        except Exception as error:
            brief = reprlib.Repr()
            brief.maxstring = brief.maxother = 200
            note = f"parallel_map failed on item {index}: {brief.repr(item)}"
            error.add_note(note)
            if os.getpid() == self.caller or _survives_copying(error):
                raise
            raise RuntimeError(f"{error!r}\n{note}") from error


def _survives_copying(error: Exception) -> bool:
    """An exception with its own constructor may fail to unpickle, which would break the pool."""
    try:
        return hasattr(copy.copy(error), "__notes__")
    except Exception:
        return False
