"""The activations in plain PyTorch."""

from torch import Tensor
from torch.nn import functional

from stoker.nnue.model.architecture import ACTIVATIONS, Activation


def activate(values: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return values
    ceiling, squared = ACTIVATIONS[activation]
    # Unlike clamp, hardtanh has no slope at its two corners, and nor have the kernels.
    clamped = functional.hardtanh(values, 0.0, ceiling)
    return clamped * clamped if squared else clamped
