"""The kernels' arithmetic in plain PyTorch: their test oracle, and the path without a kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from stoker.nnue.model.architecture import ACTIVATIONS, Activation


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


def activate(values: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return values
    ceiling, squared = ACTIVATIONS[activation]
    # Unlike clamp, hardtanh has a gradient of zero at both bounds, as the kernels have.
    clamped = functional.hardtanh(values, 0.0, ceiling)
    return clamped * clamped if squared else clamped


def position_losses(output: Tensor, target: Tensor, power: float) -> Tensor:
    error = output.to(torch.promote_types(output.dtype, target.dtype)).sigmoid() - target
    return error.square() if power == 2 else error.abs().pow(power)
