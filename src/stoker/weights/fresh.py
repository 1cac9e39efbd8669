"""Sources that hold nothing, and make each tensor when it is asked for."""

import hashlib
import threading

import torch

from stoker.errors import WeightsError
from stoker.weights.files.sources import Request
from stoker.weights.initializers import Constant, Init
from stoker.weights.names import shape_mismatch


class Zeros:
    label = "zeros"

    def make(
        self, name: str, shape: tuple[int, ...] | None, init: Init | None, request: Request
    ) -> torch.Tensor:
        zero = torch.zeros((), device="cpu")
        return request.copy_of(zero.expand(_require_shape(name, shape)), name)


class Fresh:
    """Values depend on the seed and the name alone: not on order, device or the global seed."""

    label = "fresh weights"

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._lock = threading.RLock()
        self.made: dict[str, torch.Tensor] = {}

    def make(
        self, name: str, shape: tuple[int, ...] | None, init: Init | None, request: Request
    ) -> torch.Tensor:
        with self._lock:
            if name not in self.made:
                dtype = request.dtype_for(torch.get_default_dtype())
                drawn = self._draw(name, _require_shape(name, shape), init, dtype)
                self.made[name] = drawn.to(request.device, dtype)
            tensor = self.made[name]
        if shape is not None and shape != tensor.shape:
            raise WeightsError(f"{name} was made before: {shape_mismatch(shape, tensor.shape)}.")
        if request.shard:
            return request.copy_of(tensor, name)
        return tensor.to(request.device, request.dtype_for(tensor.dtype))

    def _draw(
        self, name: str, shape: tuple[int, ...], init: Init | None, dtype: torch.dtype
    ) -> torch.Tensor:
        # Random values are drawn in one dtype, so that every other gets them rounded.
        exact = isinstance(init, Constant)
        tensor = torch.zeros(shape, dtype=dtype if exact else torch.float32, device="cpu")
        if init:
            digest = hashlib.sha256(f"{self._seed}:{name}".encode()).digest()
            init(tensor, torch.Generator().manual_seed(int.from_bytes(digest[:8], "little")))
        return tensor


def _require_shape(name: str, shape: tuple[int, ...] | None) -> tuple[int, ...]:
    if shape is None or any(size < 0 for size in shape):
        raise WeightsError(f"{name} is not stored, so it needs a shape to be made: found {shape}.")
    return shape
