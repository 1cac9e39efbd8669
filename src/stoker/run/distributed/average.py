"""Averaging the gradients that DDP doesn't: of parameters unfrozen or added after `run.wrap`.

A new DDP would lose the user's hooks and options, and the script holds the old one.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist

from stoker.errors import StokerError
from stoker.run.distributed.group import Group, SyncPoint


def average_gradients(group: Group, parameters: Sequence[torch.Tensor]) -> None:
    """As under DDP, a gradient that some ranks lack counts as zeros. If all do, it stays None."""
    own = [None if each.grad is None else each.grad.is_sparse for each in parameters]
    by_rank = group.all_gather(SyncPoint.UNFROZEN, own)
    if len(set(counts := [len(each) for each in by_rank])) > 1:
        raise StokerError(
            f"The ranks have unfrozen different numbers of parameters: {counts}. Set requires_grad "
            "alike on every rank."
        )
    dense = defaultdict(list)
    for parameter, *is_sparse in zip(parameters, *by_rank, strict=True):
        if False in is_sparse:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = gradient.to_dense()
            dense[gradient.device, gradient.dtype].append(parameter.grad)
        elif True in is_sparse:
            gradient = no_rows(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = gradient / group.world_size
            dist.all_reduce(parameter.grad)
    for gradients in dense.values():
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(group.world_size)
        dist.all_reduce(flat)
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))


def no_rows(weight: torch.Tensor) -> torch.Tensor:
    """The sparse gradient of an embedding that was not used."""
    rows = weight.new_empty((1, 0), dtype=torch.long)
    return torch.sparse_coo_tensor(rows, weight.detach()[:0], weight.shape, check_invariants=False)
