"""Any network, layer by layer: SparseLinear, then ordinary PyTorch.

In float64, or on a device that has no kernel, this is all plain PyTorch: the fused kernel's twin.
`weights` are always each layer's weight and then its bias, from the input to the output.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.model.activations import activate
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.sparse_linear import sparse_linear


def evaluate(architecture: Architecture, weights: Sequence[Tensor], batch: SparseBatch) -> Tensor:
    activation, buckets = architecture.activation, architecture.output_buckets
    rows = architecture.features.rows(torch.stack([batch.stm, batch.nstm], dim=1).int())
    values = sparse_linear(rows, weights[0], weights[1], activation)
    if architecture.pairwise:
        first_half, second_half = values.chunk(2, dim=2)  # of [size, 2 sides, hidden]
        values = first_half * second_half
    values = values.flatten(1)
    heads = architecture.heads(batch.stm)[:, None, None] if buckets > 1 else None
    for depth, (weight, bias) in enumerate(zip(weights[2::2], weights[3::2], strict=True)):
        values = functional.linear(activate(values, activation) if depth else values, weight, bias)
        if heads is not None:
            values = values.unflatten(1, (buckets, -1)).take_along_dim(heads, dim=1).squeeze(1)
    return values.squeeze(1)


def losses(output: Tensor, target: Tensor, power: float) -> Tensor:
    error = output.to(torch.promote_types(output.dtype, target.dtype)).sigmoid() - target
    return error.square() if power == 2 else error.abs().pow(power)
