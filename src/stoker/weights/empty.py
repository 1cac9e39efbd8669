"""Build a module without memory or time for its parameters."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary


class _Emptier:
    """torch's hook serves the whole process, so it acts only for the threads that asked.

    They share one registration: torch walks its hooks unlocked, and fails if a second one comes
    or goes meanwhile.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handle: RemovableHandle | None = None
        self._threads: list[int] = []  # once for each block that is open
        self._stand_ins = WeakIdKeyDictionary()  # a parameter registered twice stays one

    def enter(self, thread: int) -> None:
        hook: Callable[..., Any] = self._empty  # torch's annotation forgets that it may return one
        with self._lock:
            self._handle = self._handle or register_module_parameter_registration_hook(hook)
            self._threads.append(thread)

    def leave(self, thread: int) -> None:
        with self._lock:
            self._threads.remove(thread)
            if self._handle and not self._threads:
                self._handle.remove()
                self._handle, self._stand_ins = None, WeakIdKeyDictionary()

    def _empty(self, module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        asked = threading.get_ident() in self._threads
        if not asked or parameter.is_meta or nn.parameter.is_lazy(parameter):
            return None
        empty = like(parameter, torch.empty_like(parameter, device="meta"))
        stand_in: nn.Parameter = self._stand_ins.setdefault(parameter, empty)
        return stand_in


_EMPTIER = _Emptier()


@contextmanager
def empty_weights() -> Iterator[None]:
    """Parameters that this thread gives to modules go to the meta device. Buffers stay real.

    `load_weights` then fills them. Other threads build their modules as usual.
    """
    thread = threading.get_ident()
    _EMPTIER.enter(thread)
    try:
        yield
    finally:
        _EMPTIER.leave(thread)


def like(parameter: nn.Parameter, data: torch.Tensor) -> nn.Parameter:
    """A parameter of the same class and attributes, with other data."""
    twin = torch.Tensor._make_subclass(type(parameter), data, parameter.requires_grad)
    vars(twin).update(vars(parameter))
    return twin
