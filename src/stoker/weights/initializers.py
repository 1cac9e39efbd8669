"""Init hints: how `VarBuilder.fresh` fills a tensor. Stored weights ignore them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from stoker.errors import ConfigError

Init: TypeAlias = Callable[[torch.Tensor, torch.Generator], object]
"""Fills a tensor in place, and draws only from the generator."""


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
