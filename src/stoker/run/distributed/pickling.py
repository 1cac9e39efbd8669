"""Sending an object that holds GPU tensors, such as a dataclass, to the other ranks."""

import io
import pickle
from typing import Any

import torch

from stoker.dtensors import is_dtensor


class ForOtherRanks:
    """Unpickles as `value`, with its GPU tensors on the receiver's own GPU.

    Plain pickle would put them on the sender's, which the receiver may not even see.
    """

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[object, ...]:
        _Pickler(file := io.BytesIO()).dump(self._value)
        return pickle.loads, (file.getvalue(),)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor) or obj.is_cpu or obj.is_meta:
            return NotImplemented
        if isinstance(obj, torch.nn.Parameter) or is_dtensor(obj):  # its data comes here next
            return NotImplemented
        return _on_current_device, (obj.detach().cpu(), obj.device.type)


def _on_current_device(tensor: torch.Tensor, device_type: str) -> torch.Tensor:
    return tensor.to(device_type)
