"""Any network, layer by layer: SparseLinear, then ordinary PyTorch.

In float64, or on a device that has no kernel, this is all plain PyTorch: the fused kernel's twin.
`weights` are always each layer's weight and then its bias, from the input to the output.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.model.activations import activate
from stoker.nnue.model.architecture import MOST_PIECES, OWN_KING, Architecture
from stoker.nnue.model.sparse_linear import sparse_linear


def evaluate(architecture: Architecture, weights: Sequence[Tensor], batch: SparseBatch) -> Tensor:
    activation, buckets = architecture.activation, architecture.output_buckets
    values = sparse_linear(_rows(architecture, batch), weights[0], weights[1], activation)
    if architecture.pairwise:
        first_half, second_half = values.chunk(2, dim=2)  # of [size, 2 sides, hidden]
        values = first_half * second_half
    values = values.flatten(1)
    heads = _heads(architecture, batch)[:, None, None] if buckets > 1 else None
    for depth, (weight, bias) in enumerate(zip(weights[2::2], weights[3::2], strict=True)):
        values = functional.linear(activate(values, activation) if depth else values, weight, bias)
        if heads is not None:
            values = values.unflatten(1, (buckets, -1)).take_along_dim(heads, dim=1).squeeze(1)
    return values.squeeze(1)


def losses(output: Tensor, target: Tensor, power: float) -> Tensor:
    error = output.to(torch.promote_types(output.dtype, target.dtype)).sigmoid() - target
    return error.square() if power == 2 else error.abs().pow(power)


def _rows(architecture: Architecture, batch: SparseBatch) -> Tensor:
    """The rows of the input weights that each side sums: [size, 2, slots], padded with -1."""
    inputs = torch.stack([batch.stm, batch.nstm], dim=1).int()
    if not (architecture.mirror or architecture.king_buckets):
        return inputs
    past_first = inputs - OWN_KING
    kings = past_first.where(past_first >= 0, 63).amin(dim=2, keepdim=True).clamp(max=63)
    offset, flip = _tables(architecture, inputs.device)[0][kings].unbind(-1)
    return torch.where(inputs < 0, inputs, offset + (inputs ^ flip))


def _heads(architecture: Architecture, batch: SparseBatch) -> Tensor:
    pieces = (batch.stm >= 0).sum(dim=1, dtype=torch.int32).clamp(max=MOST_PIECES)
    return _tables(architecture, pieces.device)[1][pieces]


@lru_cache(maxsize=16)
def _tables(architecture: Architecture, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each king square's view and each piece count's head, copied to a device only once."""
    views = [architecture.king_view(king) for king in range(64)]
    heads = [architecture.output_bucket(pieces) for pieces in range(MOST_PIECES + 1)]
    return torch.tensor(views, dtype=torch.int32, device=device), torch.tensor(heads, device=device)
