"""What the NVIDIA driver says about its cards. Asking needs no torch, and takes no GPU memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import pynvml

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Card:
    """A GPU, or a MIG slice of one. None stands for what the driver can't tell."""

    uuid: str
    name: str | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None
    other_processes: int | None = None
    capability: tuple[int, int] | None = None


def all_cards() -> list[Card | None]:
    """In NVML's order, which need not be CUDA's. None keeps the place of a card that is lost."""
    with _session():
        count = _ask(pynvml.nvmlDeviceGetCount) or 0
        return [_read(_ask(pynvml.nvmlDeviceGetHandleByIndex, index)) for index in range(count)]


def find_card(uuid: str, *, is_in_use_here: bool = False) -> Card | None:
    """In a container the driver gives the host's process ids, so it can't tell which is ours."""
    with _session():
        return _read(_ask(pynvml.nvmlDeviceGetHandleByUUID, uuid), is_in_use_here)


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None without a driver."""
    with _session():
        version = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
    return (version // 1000, version % 1000 // 10) if version else None


@contextmanager
def _session() -> Iterator[None]:
    """NVML counts its users. If it fails to start, each query in the block fails too."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield
        return
    try:
        yield
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(query: Callable[..., _Answer], *arguments: object) -> _Answer | None:
    try:
        return query(*arguments)
    except pynvml.NVMLError:  # not supported, not permitted, or the card fell off the bus
        return None


def _read(handle: object, is_in_use_here: bool = False) -> Card | None:
    uuid = None if handle is None else _ask(pynvml.nvmlDeviceGetUUID, handle)
    if uuid is None:
        return None
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    is_listed = is_in_use_here or any(each.pid == os.getpid() for each in processes or ())
    return Card(
        uuid,
        name=_ask(pynvml.nvmlDeviceGetName, handle),
        free_bytes=None if memory is None else memory.free,
        total_bytes=None if memory is None else memory.total,
        other_processes=None if processes is None else max(0, len(processes) - is_listed),
        capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
    )
