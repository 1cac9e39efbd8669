"""The same training step in PyTorch alone. Each is handed decoded batches, so it reads no file."""

from abc import ABC, abstractmethod
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from stoker.nnue import SparseBatch

FEATURES = 768
MICRO_BATCH = 512


class Baseline(nn.Module):
    """`(768 -> hidden)x2 -> layers... -> 1` with SCReLU."""

    def __init__(self, hidden: int, layers: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(FEATURES, hidden) * (2 / FEATURES) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(hidden))
        widths = (2 * hidden, *layers, 1)
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(widths))


class Eager(Baseline, ABC):
    @abstractmethod
    def accumulate(self, indices: Tensor) -> Tensor:
        """One perspective's accumulators."""

    def find_gradients(self, batch: SparseBatch) -> None:
        values = torch.cat([self.accumulate(batch.stm), self.accumulate(batch.nstm)], dim=1)
        for layer in self.layers:
            values = layer(values.clamp(0, 1).square())
        functional.mse_loss(values.squeeze(1).sigmoid(), batch.target).backward()


class Dense(Eager):
    """Features made dense, and a matrix product: what most home-made trainers do."""

    def accumulate(self, indices: Tensor) -> Tensor:
        rows, slots = torch.nonzero(indices >= 0, as_tuple=True)
        dense = torch.zeros(len(indices), FEATURES)
        dense[rows, indices[rows, slots].long()] = 1
        return torch.addmm(self.bias, dense, self.weight)


class Bag(Eager):
    """Eager `embedding_bag`, with the padding left out."""

    def accumulate(self, indices: Tensor) -> Tensor:
        is_active = indices >= 0
        counts = is_active.sum(1)
        starts = counts.cumsum(0) - counts
        sums = functional.embedding_bag(indices[is_active].long(), self.weight, starts, mode="sum")
        return sums + self.bias


class Tuned(Baseline):
    """Micro-batches, a compiled head, and a second `embedding_bag` as the first one's backward."""

    @torch.no_grad()
    def find_gradients(self, batch: SparseBatch) -> None:
        [head] = self.layers
        parameters = (self.weight, self.bias, head.weight, head.bias)
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        weight, *others = (parameter.detach() for parameter in parameters)
        both = torch.stack([batch.stm, batch.nstm], dim=1)
        for indices, target in zip(
            both.split(MICRO_BATCH), batch.target.split(MICRO_BATCH), strict=True
        ):
            by_position, by_feature = _list_both_ways(indices.flatten(0, 1).numpy())
            sums = functional.embedding_bag(by_position[0], weight, by_position[1], mode="sum")
            deltas, *gradients = _head_gradients(sums, *others, target, batch.size)
            of_weight = functional.embedding_bag(by_feature[0], deltas, by_feature[1], mode="sum")
            torch._foreach_add_(totals, [of_weight, *gradients])
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.grad = total


def _list_both_ways(indices: np.ndarray) -> list[tuple[Tensor, Tensor]]:
    """The indices and offsets of each position's features, and of each feature's positions."""
    cells = np.flatnonzero(indices >= 0)
    listed, owners = indices.ravel()[cells], cells >> 5
    order = listed.argsort(kind="stable")  # a radix sort, for 16 bits
    lists = []
    for members, keys, bags in (listed, owners, len(indices)), (owners[order], listed, FEATURES):
        counts = np.bincount(keys, minlength=bags)
        lists.append((torch.from_numpy(members).long(), torch.from_numpy(counts.cumsum() - counts)))
    return lists


@torch.compile(dynamic=False)
def _head_gradients(
    sums: Tensor, bias: Tensor, head_weight: Tensor, head_bias: Tensor, target: Tensor, size: int
) -> tuple[Tensor, ...]:
    """The mean loss's gradients: of the sums, and then of the three parameters."""
    clamped = (sums + bias).clamp(0, 1).view(len(target), -1)
    predicted = ((clamped.square() * head_weight).sum(1) + head_bias).sigmoid()
    slope = (2 / size * (predicted - target) * predicted * (1 - predicted))[:, None]
    deltas = (2 * slope * head_weight * clamped * (clamped < 1)).view_as(sums)
    return deltas, deltas.sum(0), (slope * clamped.square()).sum(0, keepdim=True), slope.sum(0)
