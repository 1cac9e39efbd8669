"""SparseLinear in plain PyTorch: the kernels' oracle, and the path for devices without a kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from stoker.nnue.model.activations import activate
from stoker.nnue.model.architecture import Activation


def sparse_linear_twin(
    indices: Tensor, weight: Tensor, bias: Tensor, activation: Activation | None
) -> Tensor:
    """`indices` is [size, slots]."""
    size, slots = indices.shape
    starts = torch.arange(size, device=indices.device) * slots
    listed = indices.flatten().long()
    is_on = (listed >= 0).to(weight.dtype)
    sums = functional.embedding_bag(
        listed.clamp(min=0), weight, starts, mode="sum", per_sample_weights=is_on
    )
    return activate(sums + bias, activation)
