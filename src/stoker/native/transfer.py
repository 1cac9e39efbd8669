"""Copies from the host to a GPU, for which neither the host nor the GPU's queued work waits."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor


class Transfer:
    """Tensors on their way to a device. Their originals may be changed or freed at once.

    Those from the host to a CUDA device go through pinned memory, on a stream of their own.
    Any others are moved as `Tensor.to` moves them.
    """

    def __init__(self, tensors: Iterable[Tensor], device: torch.device | str) -> None:
        self.device, originals = torch.device(device), list(tensors)
        self._copied: torch.cuda.Event | None = None
        if self.device.type != "cuda" or not all(map(_can_stage, originals)):
            self._tensors = [tensor.to(device) for tensor in originals]
            return
        stream = _side_stream(torch.cuda.current_stream(self.device).device)
        with torch.cuda.stream(stream):
            self._tensors = [
                _staged(each).to(stream.device, non_blocking=True) for each in originals
            ]
        self._copied = stream.record_event()

    def arrive(self) -> list[Tensor]:
        """The copies, which the work that is queued next on the current stream may use."""
        if self._copied is not None:
            stream = torch.cuda.current_stream(self._tensors[0].device)
            stream.wait_event(self._copied)
            for tensor in self._tensors:
                tensor.record_stream(stream)  # or a later copy could take its memory too soon
        return self._tensors


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`tensor.to(device)`, without the wait for all that the device has queued."""
    return Transfer([tensor], device).arrive()[0]


def _can_stage(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad


def _staged(tensor: Tensor) -> Tensor:
    """torch keeps a pool of pinned buffers, and lends none again before the copy from it ends."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(
        tensor
    )


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
