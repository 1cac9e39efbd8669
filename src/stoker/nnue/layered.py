"""Any network, layer by layer: SparseLinear, then ordinary PyTorch.

In float64, or on a device that has no kernel, this is all plain PyTorch: the fused kernel's twin.
`weights` are always each layer's weight and then its bias, from the input to the output.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from stoker.nnue.activations import activate
from stoker.nnue.architecture import MOST_PIECES, Architecture
from stoker.nnue.batch import SparseBatch
from stoker.nnue.sparse_linear import sparse_linear

_OWN_KING = 5 * 64
_CHUNK_FLOATS = 1 << 19  # of accumulators, so that they and their gradients stay in cache


def evaluate(architecture: Architecture, weights: Sequence[Tensor], batch: SparseBatch) -> Tensor:
    heads = _heads(architecture, batch) if architecture.output_buckets > 1 else 0
    return _evaluate(architecture, weights, _rows(architecture, batch), heads)


def losses(output: Tensor, target: Tensor, power: float) -> Tensor:
    error = output.to(torch.promote_types(output.dtype, target.dtype)).sigmoid() - target
    return error.square() if power == 2 else error.abs().pow(power)


def chunked_step(
    architecture: Architecture, weights: Sequence[Tensor], batch: SparseBatch, power: float
) -> tuple[Tensor, list[Tensor]]:
    """The mean loss and its gradients, found a cache-sized chunk at a time."""
    leaves = [weight.detach().requires_grad_() for weight in weights]
    rows, total = _rows(architecture, batch), weights[0].new_zeros(())
    for head, positions in _chunks(architecture, batch, len(weights[0])):
        output = _evaluate(architecture, leaves, rows.index_select(0, positions), head)
        loss = losses(output, batch.target[positions], power).sum() / max(batch.size, 1)
        loss.backward()
        total += loss.detach()
    return total, [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]


def _chunks(
    architecture: Architecture, batch: SparseBatch, input_rows: int
) -> Iterator[tuple[int, Tensor]]:
    """Positions that share a head, so that no other head need be computed."""
    # Each chunk makes a whole gradient of the input weights, so it must be large beside them.
    size = max(_CHUNK_FLOATS // (2 * architecture.hidden), input_rows)
    heads = _heads(architecture, batch)
    for head in heads.unique().tolist():
        for positions in torch.nonzero(heads == head).flatten().split(size):
            yield head, positions


def _evaluate(
    architecture: Architecture, weights: Sequence[Tensor], rows: Tensor, heads: Tensor | int
) -> Tensor:
    values = sparse_linear(rows, weights[0], weights[1], architecture.activation)  # [size, 2, H]
    if architecture.pairwise:
        first_half, second_half = values.chunk(2, dim=2)
        values = first_half * second_half
    values = values.flatten(1)
    for depth, (weight, bias) in enumerate(zip(weights[2::2], weights[3::2], strict=True)):
        inputs = activate(values, architecture.activation) if depth else values
        values = _bucketed_linear(inputs, weight, bias, heads, architecture.output_buckets)
    return values.squeeze(1)


def _bucketed_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor, heads: Tensor | int, buckets: int
) -> Tensor:
    """`heads` is the bucket of each position, or of them all."""
    width = len(weight) // buckets
    if isinstance(heads, int):
        own = slice(heads * width, (heads + 1) * width)
        return functional.linear(inputs, weight[own], bias[own])
    of_every_head = functional.linear(inputs, weight, bias).unflatten(1, (buckets, width))
    return of_every_head.take_along_dim(heads[:, None, None], dim=1).squeeze(1)


def _rows(architecture: Architecture, batch: SparseBatch) -> Tensor:
    """The rows of the input weights that each side sums: [size, 2, slots], padded with -1."""
    inputs = torch.stack([batch.stm, batch.nstm], dim=1).int()
    if not (architecture.mirror or architecture.king_buckets):
        return inputs
    past_first = inputs - _OWN_KING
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
