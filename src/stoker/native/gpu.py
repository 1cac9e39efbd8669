"""Whether a Triton kernel or its PyTorch twin runs on a device.

Triton is optional, and a kernel may meet a card or a compiler that it has never met. So each
checks itself against its twin when it is first used on a device, and the twin takes over if it
cannot compile or disagrees.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module

import torch

from stoker.errors import StokerWarning

_TRITON_DEVICES = ("cuda",)  # ROCm's devices have this type too


@dataclass(frozen=True)
class Choice:
    """Which path does a kernel's work on a device. As text, it is a line for a log."""

    kernel: str
    device: torch.device
    triton_version: str | None = None  # None where the twin runs
    problem: str | None = None  # why it does, on a device that Triton serves

    def __str__(self) -> str:
        path = f"Triton {self.triton_version}" if self.triton_version else "plain PyTorch"
        reason = f" ({self.problem})" if self.problem else ""
        return f"{self.kernel} on {self.device}: {path}{reason}"


@dataclass(frozen=True)
class Kernel:
    """A Triton kernel, known by what it serves.

    `self_check(device)` runs the kernel and its twin on a small input, and raises if they differ.
    It imports the kernel's module itself, and leaves torch's global random generators alone.
    It runs outside the caller's modes, such as no_grad, autocast and activation checkpointing.
    """

    name: str
    self_check: Callable[[torch.device], None]

    def runs_on(self, device: torch.device) -> bool:
        return self.choice(device).triton_version is not None

    def choice(self, device: torch.device) -> Choice:
        """The path for the device. The first call runs the self-check, and warns if it fails."""
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if (self, device) not in _choices:
            choice = _choices[self, device] = self._choose(device)
            if choice.problem:
                warnings.warn(
                    f"{self.name} uses plain PyTorch on {device}, which is slower but as correct, "
                    f"because {choice.problem}.",
                    StokerWarning,
                    stacklevel=2,
                )
        return _choices[self, device]

    def _choose(self, device: torch.device) -> Choice:
        if device.type not in _TRITON_DEVICES:
            return Choice(self.name, device)
        try:
            version = import_module("triton").__version__
        except Exception as error:  # a broken install can raise anything, as can a compiler
            problem = f"Triton could not be imported: {_summary(error)}"
            return Choice(self.name, device, problem=problem)
        try:
            with ThreadPoolExecutor(1) as fresh:  # torch's modes and hooks belong to a thread
                fresh.submit(self.self_check, device).result()
        except Exception as error:
            problem = f"its Triton kernel failed a self-check: {_summary(error)}"
            return Choice(self.name, device, problem=problem)
        return Choice(self.name, device, version)


_choices: dict[tuple[Kernel, torch.device], Choice] = {}


def choices() -> list[Choice]:
    """The path of each kernel on each device where this process has used it."""
    return list(_choices.values())


def _summary(error: BaseException) -> str:
    """One line. Triton's errors quote the kernel's source, and end in what went wrong."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"{type(error).__name__}: {line.strip()[:200]}".rstrip(":. ")
