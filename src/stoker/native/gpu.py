"""Choose between a Triton kernel and its PyTorch reference, for each device.

Triton is optional, and a kernel may run on a GPU or a compiler that it was never tested with. So
each is compared with its reference on first use, and the reference is used instead if the kernel
can't compile or disagrees.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch

from stoker.messages import warn

_TRITON_DEVICES = ("cuda",)  # ROCm's devices have this type too
_PYTORCH = "plain PyTorch"

# Triton 3.9 warns if this is left to its default, which 3.10 changes, and the bits with it.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}


@dataclass(frozen=True)
class Choice:
    """Whether Triton or the reference runs on a device. `str` gives a line for a log."""

    kernel: str
    device: torch.device
    triton_version: str | None = None  # None where the reference runs
    problem: str | None = None  # why Triton isn't used, on a device that it supports
    fallback: str = _PYTORCH

    def __str__(self) -> str:
        path = f"Triton {self.triton_version}" if self.triton_version else self.fallback
        reason = f" ({self.problem})" if self.problem else ""
        return f"{self.kernel} on {self.device}: {path}{reason}"


@dataclass(frozen=True)
class Kernel:
    """A Triton kernel, named for the class that uses it.

    `self_check(device)` raises if the kernel and its reference differ on a small input.
    It imports the kernel's module itself, and leaves torch's global RNGs alone.
    It runs outside the caller's modes, such as no_grad, autocast and activation checkpointing.
    """

    name: str
    self_check: Callable[[torch.device], None]
    fallback: str = _PYTORCH  # what runs in its place

    def runs_on(self, device: torch.device) -> bool:
        return self.choice(device).triton_version is not None

    def choice(self, device: torch.device) -> Choice:
        """The path for the device. The first call runs the self-check, and warns if it fails."""
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if (self, device) not in _choices:
            choice = _choices[self, device] = self._choose(device)
            if choice.problem:
                warn(
                    f"{self.name} uses {self.fallback} on {device}, which is slower but as "
                    f"correct, because {choice.problem}."
                )
        return _choices[self, device]

    def _choose(self, device: torch.device) -> Choice:
        choice = partial(Choice, self.name, device, fallback=self.fallback)
        if not has_triton_backend(device):
            return choice()
        try:
            version = import_module("triton").__version__
        except Exception as error:  # a broken install can raise anything, as can a compiler
            return choice(problem=f"Triton could not be imported: {_summary(error)}")
        try:
            with ThreadPoolExecutor(1) as fresh:  # torch's modes and hooks belong to a thread
                fresh.submit(self.self_check, device).result()
        except Exception as error:
            return choice(problem=f"its Triton kernel failed a self-check: {_summary(error)}")
        return choice(version)


_choices: dict[tuple[Kernel, torch.device], Choice] = {}


def has_triton_backend(device: torch.device) -> bool:
    return device.type in _TRITON_DEVICES


def choices() -> list[Choice]:
    """The path of each kernel on each device where this process has used it."""
    return list(_choices.values())


def _summary(error: BaseException) -> str:
    """One line. Triton's errors quote the kernel's source, and end with the cause."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"{type(error).__name__}: {line.strip()[:200]}".rstrip(":. ")
