"""Exchanges between CPU ranks that cost less than gloo's all-reduce, for use in every step."""

import mmap
import os
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

_ALIGNMENT = 64
_POLL_SECONDS = 0.01


def from_each_rank(
    message: NDArray[Any], group: dist.ProcessGroup | None = None, *, poll: bool = True
) -> NDArray[Any]:
    """Every rank's short message, stacked. It takes one round, where a ring takes several.

    With `poll` it waits awake for a while, since a core that sleeps can take a millisecond to wake.
    That helps only under the batch scheduling that `--nproc` sets, so it is not done otherwise.
    """
    sent = torch.from_numpy(np.tile(message, (dist.get_world_size(group), 1)))
    received = torch.empty_like(sent)
    work = dist.all_to_all_single(received, sent, group=group, async_op=True)
    if poll and sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_BATCH:
        deadline = time.monotonic() + _POLL_SECONDS
        while not work.is_completed() and time.monotonic() < deadline:
            os.sched_yield()
    work.wait()
    return received.numpy()


class RankSums:
    """Adds up arrays over the ranks of the default group.

    Ranks that share a Linux machine read each other's terms from shared memory, which is several
    times faster than gloo's sockets. They still wait for each other in gloo, which sees failures.
    """

    def __init__(self) -> None:
        # By rank, two halves that calls use in turn, so that none overwrites what another rank
        # still reads. None once the ranks have found that they can't share memory.
        self._shared: list[NDArray[np.uint8]] | None = []
        self._half = 0

    def add(self, *arrays: NDArray[Any]) -> None:
        """Replace each flat array by its sum, with the same bits on every rank."""
        ends = np.cumsum([-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays])
        if self._shared is not None and not (self._shared and ends[-1] <= self._shared[0].shape[1]):
            self._shared = _share_memory(half_bytes=2 * int(ends[-1]) + _ALIGNMENT)
        if self._shared is None:
            for array in filter(len, arrays):
                dist.all_reduce(torch.from_numpy(array))
            return
        self._half = 1 - self._half
        terms = [
            [each[self._half, start:][: array.nbytes].view(array.dtype) for each in self._shared]
            for start, array in zip([0, *ends], arrays, strict=False)
        ]
        for array, by_rank in zip(arrays, terms, strict=True):
            by_rank[dist.get_rank()][:] = array
        from_each_rank(np.zeros(1, np.uint8))  # a barrier
        for array, (total, *others) in zip(arrays, terms, strict=True):
            for term in others:
                total = np.add(total, term, out=array)


def _share_memory(half_bytes: int) -> list[NDArray[np.uint8]] | None:
    """Each rank's memory, if all can map all of it. Having no name, it ends with the processes."""
    name, descriptor = f"stoker-{secrets.token_hex(8)}", None
    with suppress(AttributeError, OSError):  # only Linux has these
        descriptor = os.memfd_create(name)
        os.ftruncate(descriptor, 2 * half_bytes)
    try:
        places: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(places, (Path(f"/proc/{os.getpid()}/fd/{descriptor}"), name))
        shared = [memory for place in places if (memory := _map(*place)) is not None]
        has_all = from_each_rank(np.array([len(shared) == len(places)], np.uint8)).all()
        return shared if has_all else None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _map(path: Path, name: str) -> NDArray[np.uint8] | None:
    with suppress(OSError, ValueError):  # mmap raises the latter for an empty file
        if name in path.readlink().name:  # else the path is of another machine or container
            with path.open("r+b") as file:
                return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8).reshape(2, -1)
    return None
