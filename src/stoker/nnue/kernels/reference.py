"""The kernels' arithmetic in plain PyTorch: their test oracle, and the path without a kernel."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from stoker.nnue.model.architecture import ACTIVATIONS, Activation, LayerActivation

WinRate = tuple[float, float]  # the offset and the scaling of the win-rate model, in outputs
SIGMOID: WinRate = (0.0, 1.0)


def sparse_linear_reference(
    indices: Tensor, weight: Tensor, bias: Tensor, activation: Activation | None
) -> Tensor:
    """`indices` is [size, slots]."""
    size, slots = indices.shape
    starts = torch.arange(size, device=indices.device) * slots
    listed = indices.flatten().long()
    is_active = (listed >= 0).to(weight.dtype)
    sums = functional.embedding_bag(
        listed.clamp(min=0), weight, starts, mode="sum", per_sample_weights=is_active
    )
    return activate(sums + bias, activation)


def activate(values: Tensor, activation: LayerActivation | None) -> Tensor:
    if activation is None:
        return values
    if "+" in activation:
        parts = cast(list[LayerActivation], activation.split("+"))
        return torch.cat([activate(values, part) for part in parts], dim=-1)
    if activation == "csrelu":
        return functional.hardtanh(values, -1.0, 1.0).square()
    ceiling, squared = ACTIVATIONS[cast(Activation, activation)]
    # Unlike clamp, hardtanh has a gradient of zero at both bounds, as the kernels have.
    clamped = functional.hardtanh(values, 0.0, ceiling)
    return clamped * clamped if squared else clamped


def expected_result(output: Tensor, win_rate: WinRate) -> Tensor:
    """Half of one plus the chance of a win less that of a loss. With no offset, a sigmoid."""
    if win_rate == SIGMOID:
        return output.sigmoid()
    offset, scaling = win_rate
    win, loss = (((side - offset) / scaling).sigmoid() for side in (output, -output))
    return (1 + win - loss) / 2


def position_losses(
    output: Tensor, target: Tensor, power: float, win_rate: WinRate = SIGMOID
) -> Tensor:
    output = output.to(torch.promote_types(output.dtype, target.dtype))
    error = expected_result(output, win_rate) - target
    return error.square() if power == 2 else error.abs().pow(power)
