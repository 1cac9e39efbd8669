"""The inner loader: a plain DataLoader with the user's workers, pinning and start method."""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.utils.data import DataLoader, get_worker_info


def needs_inner_loader(loader: object) -> TypeGuard[DataLoader[Any]]:
    """With neither workers nor pinning, an inner loader would only add time to each batch."""
    return isinstance(loader, DataLoader) and bool(loader.num_workers or loader.pin_memory)


def inner_loader(
    loader: DataLoader[Any], wrapper: Any, seed: int, tasks: Iterable[Any] | None = None
) -> DataLoader[Any]:
    """A loader over `wrapper`, a BatchFetcher or a StreamPass, whose items are whole batches.

    `wrapper.dataset` is the user's dataset. `wrapper.start_worker(id)` is called in each worker,
    and returns the worker id that the user's code should see.
    """
    workers = loader.num_workers
    return DataLoader(
        wrapper,
        batch_size=None,
        sampler=tasks,
        collate_fn=_unchanged,
        generator=torch.Generator().manual_seed(seed),  # or it would draw from the global RNG
        num_workers=workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=_WorkerInit(loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context if workers else None,
        prefetch_factor=loader.prefetch_factor if workers else None,
        persistent_workers=bool(workers and loader.persistent_workers and tasks is not None),
    )


@dataclass(frozen=True)
class _WorkerInit:
    """Makes `get_worker_info()` show the user's dataset, then calls their `worker_init_fn`."""

    worker_init_fn: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        _leave_signals_to_parent()
        info: Any = get_worker_info()
        wrapper = info.dataset
        new_id = wrapper.start_worker(worker)
        shown = {"dataset": wrapper.dataset, "id": new_id, "seed": info.seed - worker + new_id}
        for name, value in shown.items():
            object.__setattr__(info, name, value)  # WorkerInfo is frozen
        if self.worker_init_fn is not None:
            self.worker_init_fn(info.id)


def _leave_signals_to_parent() -> None:
    """Ctrl-C and torchrun signal a whole process group, but the parent may want to end its step.

    torch's workers still end when their parent does.
    """
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    elif os.getpgrp() != os.getpid():
        os.setpgid(0, 0)


def _unchanged(batch: Any) -> Any:
    return batch
