"""Asynchronous copies to a GPU, which block neither the host nor the GPU's queued work."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor


class Transfer:
    """A copy of tensors to a device, started at once. The originals may then be changed or freed.

    Copies from the host to a CUDA device go through pinned memory, on a side stream. Any others
    use `Tensor.to`.
    """

    def __init__(self, tensors: Iterable[Tensor], device: torch.device | str) -> None:
        self.device, originals = torch.device(device), list(tensors)
        self._copied: torch.cuda.Event | None = None
        if self.device.type != "cuda" or not all(map(_can_pin, originals)):
            self._tensors = [tensor.to(device) for tensor in originals]
            return
        stream = _side_stream(torch.cuda.current_stream(self.device).device)
        with torch.cuda.stream(stream):
            self._tensors = [_pinned(t).to(stream.device, non_blocking=True) for t in originals]
        self._copied = stream.record_event()

    def result(self) -> list[Tensor]:
        """The copied tensors. The current stream waits for them; the host does not."""
        if self._copied is not None:
            stream = torch.cuda.current_stream(self._tensors[0].device)
            stream.wait_event(self._copied)
            for tensor in self._tensors:
                tensor.record_stream(stream)  # or a later copy could take its memory too soon
        return self._tensors


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`tensor.to(device)`, without waiting for the device's queued work."""
    return Transfer([tensor], device).result()[0]


def _can_pin(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad


def _pinned(tensor: Tensor) -> Tensor:
    """torch keeps a pool of pinned buffers, and reuses none before the copy from it ends."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
