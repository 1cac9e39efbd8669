"""Initializers, and the `fresh` and `zeros` sources, which create each tensor on request."""

import hashlib
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from stoker.errors import ConfigError, WeightsError
from stoker.messages import warn
from stoker.weights.files.weight_file import Request
from stoker.weights.names import shape_mismatch

Init: TypeAlias = Callable[[torch.Tensor, torch.Generator], object]
"""Fills a tensor in place, using only the RNG that it is given. Only `fresh` calls it."""

_FLOAT32_INTEGERS = 1 << 24  # float32 holds every integer up to this


@dataclass(frozen=True)
class Constant:
    value: float

    def __call__(self, tensor: torch.Tensor, generator: torch.Generator) -> None:
        tensor.fill_(self.value)


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.low <= self.high:
            raise ConfigError(f"Uniform: expected low <= high, found {self.low} and {self.high}.")

    def __call__(self, tensor: torch.Tensor, generator: torch.Generator) -> None:
        tensor.uniform_(self.low, self.high, generator=generator)


@dataclass(frozen=True)
class Normal:
    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        if not self.std >= 0:
            raise ConfigError(f"Normal: expected std >= 0, found {self.std}.")

    def __call__(self, tensor: torch.Tensor, generator: torch.Generator) -> None:
        tensor.normal_(self.mean, self.std, generator=generator)


@dataclass(frozen=True)
class Kaiming:
    """Mean 0 and deviation gain / sqrt(fan), for a weight of shape [out, in, *kernel].

    The default gain suits ReLU; `torch.nn.init.calculate_gain` gives the others.
    """

    distribution: Literal["normal", "uniform"] = "normal"
    mode: Literal["fan_in", "fan_out"] = "fan_in"
    gain: float = math.sqrt(2)

    def __post_init__(self) -> None:
        if self.distribution not in ("normal", "uniform") or self.mode not in ("fan_in", "fan_out"):
            raise ConfigError(f"Expected normal or uniform, and fan_in or fan_out; found {self}.")

    def __call__(self, tensor: torch.Tensor, generator: torch.Generator) -> None:
        outputs, inputs, *kernel = (*tensor.shape, 1, 1)
        fan = (inputs if self.mode == "fan_in" else outputs) * math.prod(kernel)
        std = self.gain / math.sqrt(max(fan, 1))
        bound = std * math.sqrt(3)
        draw = Normal(0, std) if self.distribution == "normal" else Uniform(-bound, bound)
        draw(tensor, generator)


class Zeros:
    label = "zeros"
    names = ()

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
        self._made: dict[str, torch.Tensor] = {}
        self.names = self._made.keys()

    def make(
        self, name: str, shape: tuple[int, ...] | None, init: Init | None, request: Request
    ) -> torch.Tensor:
        with self._lock:
            if name not in self._made:
                dtype = request.dtype_for(torch.get_default_dtype())
                drawn = self._draw(name, _require_shape(name, shape), init, dtype)
                self._made[name] = drawn.to(request.device, dtype)
            tensor = self._made[name]
        if shape is not None and shape != tensor.shape:
            raise WeightsError(f"{name} was made before: {shape_mismatch(shape, tensor.shape)}.")
        if request.shard:
            return request.copy_of(tensor, name)
        return tensor.to(request.device, request.dtype_for(tensor.dtype))

    def _draw(
        self, name: str, shape: tuple[int, ...], init: Init | None, dtype: torch.dtype
    ) -> torch.Tensor:
        # Random values are drawn in float32, so every dtype gets the same ones, rounded.
        exact = isinstance(init, Constant)
        tensor = torch.zeros(shape, dtype=dtype if exact else torch.float32, device="cpu")
        if init is None:
            return tensor
        digest = hashlib.sha256(f"{self._seed}:{name}".encode()).digest()
        result = init(tensor, torch.Generator().manual_seed(int.from_bytes(digest[:8], "little")))
        if not exact:
            _warn_of_lost_values(name, tensor, result, dtype)
        return tensor


def _warn_of_lost_values(
    name: str, filled: torch.Tensor, result: object, dtype: torch.dtype
) -> None:
    if (
        isinstance(result, torch.Tensor)
        and result.shape == filled.shape
        and result.untyped_storage().data_ptr() != filled.untyped_storage().data_ptr()
    ):
        warn(
            f"{name}: expected its initializer to fill the tensor in place, but it returned a new "
            "tensor, which is not used. Write `tensor.copy_(values)`."
        )
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if is_integer and (filled.abs() >= _FLOAT32_INTEGERS).any():
        warn(
            f"{name}: its initializer filled a float32 tensor, which rounds integers past "
            f"{_FLOAT32_INTEGERS:,}. Build this tensor yourself, or use a Constant."
        )


def _require_shape(name: str, shape: tuple[int, ...] | None) -> tuple[int, ...]:
    if shape is None or any(size < 0 for size in shape):
        raise WeightsError(f"{name} is not stored, so it needs a shape to be made: found {shape}.")
    return shape
