"""Check a parameter group's settings and tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stoker.dtensors import is_dtensor
from stoker.errors import ConfigError
from stoker.optim.step import TYPE_NUMBERS

ParamGroup = dict[str, Any]

_UNSUPPORTED = ("amsgrad", "capturable", "differentiable")
_ALTERNATIVE = "or use torch.optim.AdamW for it"


def check_options(group: Mapping[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if group[name]:
            raise ConfigError(
                f"AdamW8bit does not support {name}=True. Turn it off, {_ALTERNATIVE}."
            )
    for name in ("lr", "eps", "weight_decay"):
        if not _is_number_below(group[name], math.inf):
            raise _unexpected(group, name, "a finite number, 0 or more")
    betas = group["betas"]
    is_pair = isinstance(betas, tuple | list) and len(betas) == 2
    if not (is_pair and all(_is_number_below(beta, 1) for beta in betas)):
        raise _unexpected(group, "betas", "two numbers, each at least 0 and below 1")
    if group["state_bits"] not in (8, 32):
        raise _unexpected(group, "state_bits", "8 or 32")


def check_tensors(group: ParamGroup, parameter: Tensor, gradient: Tensor) -> None:
    if gradient.layout is not torch.strided:
        raise ConfigError(
            f"AdamW8bit does not support sparse gradients, and {describe(group, parameter)} has "
            "one. Build its layer with sparse=False, or use torch.optim.SparseAdam for it."
        )
    if parameter.dtype not in TYPE_NUMBERS or gradient.dtype not in TYPE_NUMBERS:
        raise ConfigError(
            f"AdamW8bit takes float32, bfloat16 and float16, but {describe(group, parameter)} is "
            f"{parameter.dtype} with a {gradient.dtype} gradient. Convert it, {_ALTERNATIVE}."
        )
    if gradient.shape != parameter.shape or gradient.device != parameter.device:
        raise ConfigError(
            f"AdamW8bit found {describe(group, parameter)} on {parameter.device}, but its gradient "
            f"has shape {list(gradient.shape)} on {gradient.device}. "
            "Call zero_grad() after resizing or moving a parameter."
        )
    if is_dtensor(parameter) != is_dtensor(gradient):
        raise ConfigError(
            f"AdamW8bit found that only one of {describe(group, parameter)} and its gradient is a "
            "DTensor. Build the optimizer after sharding the model."
        )


def describe(group: ParamGroup, parameter: Tensor) -> str:
    """Name a parameter for a message."""
    index = next(index for index, each in enumerate(group["params"]) if each is parameter)
    name = repr(group["param_names"][index]) if "param_names" in group else f"{index} of its group"
    return f"parameter {name} (shape {list(parameter.shape)})"


def _is_number_below(value: Any, limit: float) -> bool:
    try:
        return bool(0 <= value < limit)
    except (TypeError, ValueError, RuntimeError):  # not a number, or an array of several
        return False


def _unexpected(group: Mapping[str, Any], name: str, expected: str) -> ConfigError:
    return ConfigError(f"AdamW8bit's {name} must be {expected}, but is {group[name]!r}.")
