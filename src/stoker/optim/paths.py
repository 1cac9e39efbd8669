"""Give each update to the fastest path that can take it: C, Triton or the PyTorch twin."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stoker.optim import cpu, gpu
from stoker.optim import reference as twin
from stoker.optim.step import Update, pieces


def step(updates: Sequence[Update]) -> None:
    together: defaultdict[torch.device, list[Update]] = defaultdict(list)
    for update in updates:
        weights, gradient = update.weights, update.gradient
        if not (_has_memory(weights) and _has_memory(gradient)):
            twin.step([update])
        elif weights.is_contiguous() and gradient.is_contiguous():
            together[weights.device].append(update)
        else:
            for piece in pieces(update):
                _path_for(weights.device)([piece])
    for device, contiguous in together.items():
        _path_for(device)(contiguous)


def _path_for(device: torch.device) -> Callable[[Sequence[Update]], None]:
    if device.type == "cpu":
        return cpu.step
    return gpu.step if gpu.KERNEL.runs_on(device) else twin.step


def _has_memory(tensor: Tensor) -> bool:
    """Fake and meta tensors have no address, nor have the zeros that some backward passes give."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.data_ptr() != 0
