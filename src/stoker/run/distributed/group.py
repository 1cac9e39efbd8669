"""The ranks of a run: their process group, its collectives, and the errors when one fails."""

import copy
import os
import re
import secrets
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from stoker.collectives import from_each_rank
from stoker.errors import SetupError, StokerError
from stoker.run.distributed.launch import PeerError, RankInfo, use_loopback
from stoker.run.distributed.pickling import ForOtherRanks
from stoker.run.distributed.slurm import LOOPBACK, FolderMarker, SlurmTask
from stoker.terminal import say

T = TypeVar("T")
_Store = Any  # torch exports its stores to Python, but not to type checkers

_MAX_VALUES = 8  # in one all_reduce_sum. All have one size, so that any two can be matched.
_is_one_run: dict[SlurmTask, bool] = {}  # what the tasks of srun turned out to be
_closed_groups: list[object] = []


class SyncPoint(Enum):
    """Where ranks wait for each other. Ranks at different points get an error, not a hang."""

    START = "at the start of the run"
    FORWARD = "running a sharded model, which all ranks must do together"
    BACKWARD = "in run.backward"
    UNFROZEN = "averaging the gradients of unfrozen parameters"
    STEP_END = "at the end of a step"
    LOOP_END = "at the end of run.steps"
    SAVE = "in run.save"
    GATHER = "in run.gather"
    BARRIER = "in run.barrier"
    RANK_ZERO_FIRST = "in run.rank_zero_first"


class Group:
    """stoker's own collectives. They use a gloo group of their own, and so never wait for a GPU."""

    def __init__(self, timeout: float) -> None:
        self.ranks = RankInfo.from_environment()
        self._task: SlurmTask | None = None  # if srun alone has given this process its rank
        if dist.is_available() and dist.is_initialized():
            self.ranks = self.ranks._replace(rank=dist.get_rank(), world_size=dist.get_world_size())
        elif "RANK" not in os.environ:
            self._task = SlurmTask.from_environment()
            if self._task and _is_one_run.get(self._task) is False:
                self.ranks, self._task = RankInfo(), None
        self.rank, self.world_size = self.ranks.rank, self.ranks.world_size
        self._timeout = timedelta(seconds=timeout)
        self._gloo: dist.ProcessGroup | None = None
        self._polls = False  # which would hold up another thread of Python, such as a GPU's loader
        self._duplicates: list[Group] = []
        self._is_taking_turns = False  # within `rank_zero_first`
        self._store: _Store | None = None  # None too if the user made the process group

    def connect(self, folder: Path, *, on_gpu: bool) -> None:
        """Join the other ranks. Tasks of srun do so only if they open the same folder."""
        if task := self._task:
            folder, seconds = folder.resolve(), self._timeout.total_seconds()
            with FolderMarker(task, folder) as marker:
                is_one_run = task in _is_one_run or marker.is_shared(seconds)
                if is_one_run:
                    self._join(on_gpu)
                    is_one_run = len(set(self.all_gather(SyncPoint.START, folder))) == 1
            _is_one_run[task] = is_one_run
            if not is_one_run:
                say(f"Task {task.rank} of this srun is a run of its own, in {folder}.")
                self.close(failed=False)
                self.ranks, self.rank, self.world_size = RankInfo(), 0, 1
        elif self.world_size > 1:
            self._join(on_gpu)

    def _join(self, on_gpu: bool) -> None:
        self._polls = not on_gpu
        if not dist.is_initialized():
            self._store = self._empty_store()
            dist.init_process_group(
                "nccl" if on_gpu and dist.is_nccl_available() else "gloo",
                store=self._store,
                rank=self.rank,
                world_size=self.world_size,
                timeout=self._timeout,
            )
        self._gloo = dist.new_group(backend="gloo", timeout=self._timeout)

    def sharing(self, resource: object) -> RankInfo:
        """`ranks`, with as local ranks only those on this machine that pass the same `resource`."""
        keys = self.all_gather(SyncPoint.START, own := (socket.gethostname(), resource))
        place, count = keys[: self.rank].count(own), keys.count(own)
        return self.ranks._replace(local_rank=place, local_world_size=count)

    def barrier(self, point: SyncPoint = SyncPoint.BARRIER) -> None:
        self.all_reduce_sum(point)

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        if self._is_taking_turns:  # the end of an inner block must not let the other ranks begin
            yield
            return
        if self.rank:
            self.barrier(SyncPoint.RANK_ZERO_FIRST)
        self._is_taking_turns = True
        try:
            yield
        finally:
            self._is_taking_turns = False
        if self.rank == 0:
            self.barrier(SyncPoint.RANK_ZERO_FIRST)

    def duplicate(self) -> "Group":
        """The same ranks, for the collectives of another thread. It closes with this group."""
        self._duplicates.append(other := copy.copy(self))
        other._polls = False
        if self._gloo is not None:
            other._gloo = dist.new_group(backend="gloo", timeout=self._timeout)
        return other

    def close(self, *, failed: bool) -> None:
        gloo, self._gloo = self._gloo, None
        if gloo is None:
            return
        if not failed:
            self._publish_failure(
                f"rank {self.rank} has left the run. Every rank must take the same steps, and make "
                "the same calls to gather and save."
            )
        for other in self._duplicates:
            dist.destroy_process_group(other._gloo)
            other._gloo = None
        # NCCL's teardown waits for the other ranks, which after a failure may never come.
        ours = self._store is not None and not (failed and dist.get_backend() == "nccl")
        if ours:
            _retain(dist.group.WORLD)
        dist.destroy_process_group(None if ours else gloo)

    def all_reduce_sum(self, point: SyncPoint, *values: float) -> list[float]:
        """The sum of each value over the ranks."""
        if self._gloo is None:
            return list(values)
        padding = [0.0] * (_MAX_VALUES - len(values))
        one_hot = [each is point for each in SyncPoint]
        message = np.array([*values, *padding, *one_hot], np.float64)
        sums: list[float] = from_each_rank(message, self._gloo, poll=self._polls).sum(0).tolist()
        places = [
            f"{n:g} {at.value}" for at, n in zip(SyncPoint, sums[_MAX_VALUES:], strict=True) if n
        ]
        if len(places) > 1:
            raise StokerError(
                f"The ranks are out of step: {' and '.join(places)}. Every rank must make the "
                "same calls to backward, gather, save and barrier, for fillers too."
            )
        return sums[: len(values)]

    def all_gather(self, point: SyncPoint, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values = [value] * self.world_size
        if self._gloo is not None:
            self.barrier(point)
            dist.all_gather_object(values, ForOtherRanks(value), group=self._gloo)
        return values

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone. Every rank gets its result, or fails with it."""
        if self._gloo is None:
            return work()
        outcome: list[Any] = [None, None]  # the result, and what went wrong
        if self.rank == 0:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[1] = self._describe(error)
                raise
            finally:
                dist.broadcast_object_list(list(outcome), 0, group=self._gloo)
        else:
            dist.broadcast_object_list(outcome, 0, group=self._gloo)
        if outcome[1]:
            raise PeerError(f"Stopping, because {outcome[1]}")
        result: T = outcome[0]
        return result

    def broadcast_tensors(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Rank 0's CPU tensors, on every rank."""
        if self._gloo is None:
            return tensors
        layout = self.on_rank_zero(
            lambda: {name: (t.shape, t.dtype) for name, t in tensors.items()}
        )
        for name, (shape, dtype) in layout.items():
            if self.rank:
                tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
            if tensors[name].numel():  # as bytes, since gloo lacks many types
                dist.broadcast(tensors[name].view(-1).view(torch.uint8), 0, group=self._gloo)
        return tensors

    def gather_tensors(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """On rank 0, the tensors of all ranks, whose names must differ."""
        own = {name: (t.shape, t.dtype) for name, t in tensors.items() if self.rank}
        gathered = dict(tensors)
        for sender, layout in enumerate(self.all_gather(SyncPoint.SAVE, own)):
            for name, (shape, dtype) in layout.items() if self.rank in (0, sender) else ():
                buffer = torch.empty(shape, dtype=dtype, device="cpu")
                if self.rank == 0:
                    gathered[name] = buffer
                else:
                    buffer.copy_(tensors[name])
                if buffer.numel():
                    transfer = dist.send if self.rank else dist.recv
                    transfer(buffer.view(-1).view(torch.uint8), sender - self.rank, self._gloo)
        return gathered

    def explain(self, error: Exception) -> Exception:
        """The error to raise: this rank's own, which it publishes, or why it lost the others."""
        if self.world_size == 1 or isinstance(error, PeerError):
            return error
        text = str(error).lower()
        lost_contact = isinstance(error, dist.DistError) or (
            type(error) is RuntimeError and "gloo" in text
        )
        if not lost_contact:
            self._publish_failure(self._describe(error))
            return error
        with suppress(RuntimeError):
            if self._store is not None and self._store.check(["cause"]):
                return PeerError(f"Stopping, because {self._store.get('cause').decode()}")
        if "timed out" in text or "timeout" in text:
            return self._timed_out()
        # gloo puts its source file before what happened, and general advice after it.
        detail = re.sub(r"^\[\S+\] ", "", str(error)).partition(". ")[0]
        return PeerError(f"Stopping, because another rank died or can't be reached ({detail}).")

    def _publish_failure(self, cause: str) -> None:
        """Tell the other ranks why this one stops. Only the first cause published is kept."""
        with suppress(RuntimeError):  # the store may have gone with the rank that held it
            if self._store is not None:
                self._store.compare_set("cause", "", cause)

    def _describe(self, error: Exception) -> str:
        kind = "" if isinstance(error, StokerError) else f"{type(error).__name__}: "
        return f"rank {self.rank} failed: {kind}{error}".encode(errors="replace").decode()

    def _timed_out(self) -> SetupError:
        is_meeting = self._task and self._gloo is None
        return SetupError(
            f"Waited {self._timeout.total_seconds():g} s for the other ranks. If one of them needs "
            "longer, raise the run's timeout."
            + " If each task of srun is to run alone, set RANK=0 WORLD_SIZE=1."
            * bool(is_meeting)
        )

    def _empty_store(self) -> _Store:
        """A PrefixStore with a new prefix, in the launcher's store, which outlives restarts.

        The keys of an earlier attempt would send ranks to dead addresses, and restart counts differ
        between machines. So rank 0 draws a prefix, and each rank asks for it under a random key.
        """
        if self._task:  # two jobs on a node may get one port, and must not mix
            store = _prefixed(f"stoker/{self._task.step}", _srun_store(self._task, self._timeout))
        else:
            store = _prefixed("stoker", _launcher_store(self.ranks, self._timeout))
        name = secrets.token_hex(8)
        if self.rank:
            store.set(f"asks/{self.rank}", name)
            store.wait([f"answers/{name}"], self._timeout)
            name = store.get(f"answers/{name}").decode()
            store.add(f"{name}/joined", 1)
        deadline = time.monotonic() + self._timeout.total_seconds()
        while self.rank == 0 and store.add(f"{name}/joined", 0) < self.world_size - 1:
            if time.monotonic() > deadline:
                raise self._timed_out()
            for key in (f"asks/{rank}" for rank in range(1, self.world_size)):
                if store.check([key]):
                    store.set(f"answers/{store.get(key).decode()}", name)
            time.sleep(0.02)
        return _prefixed(name, store)


def _retain(group: object) -> None:
    """Hold a closed process group until a later run finds that nothing else does.

    A model in DDP may hold it while that waits for the garbage collector. If a forked worker of a
    DataLoader then freed it, the worker would join threads that it doesn't have, and crash.
    """
    earlier = [weakref.ref(each) for each in _closed_groups]
    _closed_groups[:] = [group]
    _closed_groups.extend(held for each in earlier if (held := each()) is not None)


def _prefixed(prefix: str, store: _Store) -> _Store:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


@cache  # rank 0 may be the store's server, which the process's next run needs as well
def _launcher_store(ranks: RankInfo, timeout: timedelta) -> _Store:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise SetupError(
            "RANK is set, but MASTER_ADDR or MASTER_PORT is not. Start the processes with "
            "torchrun, or unset RANK to run one."
        )
    store, _, _ = next(rendezvous("env://", ranks.rank, ranks.world_size, timeout=timeout))
    return store


@cache  # as above
def _srun_store(task: SlurmTask, timeout: timedelta) -> _Store:
    """srun has no store, so task 0 holds one. On one node it is closed to the network."""
    options: dict[str, Any] = {"is_master": task.rank == 0, "timeout": timeout}
    if task.address == LOOPBACK:
        use_loopback()
    try:
        if task.rank == 0 and task.address == LOOPBACK:
            options["master_listen_fd"] = socket.create_server((LOOPBACK, task.port)).detach()
        return dist.TCPStore(task.address, task.port, **options)  # type: ignore[attr-defined]
    except (OSError, dist.DistError) as error:
        raise SetupError(
            f"The {task.world_size} tasks of srun could not meet at {task.address}, port "
            f"{task.port}: {str(error).partition(os.linesep)[0].rstrip('.')}. Choose another place "
            "with MASTER_ADDR and MASTER_PORT, or set RANK=0 WORLD_SIZE=1 to run each task alone."
        ) from error
