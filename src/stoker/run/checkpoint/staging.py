"""The copy of a state that is written in the background, and how large it may be."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from stoker.run.checkpoint.tensor_bytes import bits

_ALIGNMENT = 64
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Staging:
    """One block, kept from save to save: new pages can take several times as long as the copy."""

    def __init__(self) -> None:
        self.free()

    def free(self) -> None:
        self.block = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy(self, tensors: Mapping[str, torch.Tensor], limit: float) -> dict[str, torch.Tensor]:
        """As many tensors as fit in `limit` bytes, in host memory, until the next call."""
        starts, end = {}, 0
        for name, tensor in tensors.items():
            if end + tensor.nbytes <= limit:
                starts[name] = end
                end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        if not end < len(self.block) <= 2 * end + _ALIGNMENT:
            self.free()
            self.block = torch.from_numpy(np.empty(end + _ALIGNMENT, np.uint8))  # on huge pages
        copies = {}
        for name, start in starts.items():
            tensor = tensors[name]
            own = self.block[start : start + tensor.nbytes]
            copies[name] = own.view(tensor.dtype).view(tensor.shape)
            bits(copies[name]).copy_(bits(tensor))
        return copies


def spare_memory() -> float:
    """The bytes that are free when this process is at its peak. Known only on Linux."""
    try:
        own = (_PROC / "self/status").read_text()
        free = min(1024 * _field((_PROC / "meminfo").read_text(), "MemAvailable"), *_cgroup_room())
        return max(0, free - 1024 * (_field(own, "VmHWM") - _field(own, "VmRSS")))
    except (OSError, LookupError):
        return math.inf


def _cgroup_room() -> Iterator[float]:
    """What each limit of a container or a SLURM job leaves. Cached files count as free."""
    yield math.inf
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):  # cgroup versions 2 and 1
            continue
        limit_file, prefix = ("limit_in_bytes", "total_") if controllers else ("max", "")
        own = Path(name.lstrip("/"))
        for folder in (_CGROUPS / controllers / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError, LookupError):  # no limit here
                usage = (folder / "memory.stat").read_text()
                used = _field(usage, "total_rss" if controllers else "anon")
                limit = int((folder / f"memory.{limit_file}").read_text())
                yield limit - used - _field(usage, f"{prefix}shmem")


def _field(text: str, name: str) -> int:
    return int(re.findall(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)[0])
