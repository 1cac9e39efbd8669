"""The models of a run, each kept equal on all ranks by DistributedDataParallel."""

import inspect
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Replicas:
    def __init__(self, device: torch.device, world_size: int) -> None:
        self.models: list[nn.Module] = []
        self._device, self._world_size = device, world_size
        self._parallel: list[DistributedDataParallel] = []
        self._buffers: list[tuple[nn.Module, str]] = []  # by name, as a module may replace one

    def wrap(self, model: nn.Module, options: dict[str, Any]) -> nn.Module:
        self.models.append(model.to(self._device))
        if self._world_size == 1 or self.adopt(model):
            return model
        stored = model.state_dict(keep_vars=True)
        self._buffers += [(model, name) for name, _ in model.named_buffers() if name in stored]
        self.share_buffers()
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return model
        parallel = DistributedDataParallel(model, **_ddp_defaults() | options)
        self._parallel.append(parallel)
        return parallel

    def adopt(self, model: nn.Module) -> bool:
        """Take charge of any DDP that is in `model` already, and tell if there is one."""
        found = [part for part in model.modules() if isinstance(part, DistributedDataParallel)]
        self._parallel += [part for part in found if part not in self._parallel]
        return bool(found)

    def hold_gradients(self, stack: ExitStack) -> None:
        """Until `stack` closes, passes leave their gradients on this rank."""
        for model in self._parallel:
            stack.enter_context(model.no_sync())

    def fill_sparse_gradients(self) -> None:
        """DDP takes a missing dense gradient for zeros, but fails on a missing sparse one."""
        for layer in (layer for model in self._parallel for layer in model.modules()):
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
                weight = layer.weight
                if weight.requires_grad and weight.grad is None:
                    rows = weight.new_empty((1, 0), dtype=torch.long)
                    weight.grad = torch.sparse_coo_tensor(
                        rows, weight.detach()[:0], weight.shape, check_invariants=False
                    )

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are the ones that a checkpoint holds."""
        by_type = defaultdict(list)
        for model, name in self._buffers:
            buffer = model.get_buffer(name).detach()
            by_type[buffer.dtype].append(buffer)
        for buffers in by_type.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            dist.broadcast(flat.view(torch.uint8), 0)
            parts = flat.split([buffer.numel() for buffer in buffers])
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.copy_(part.view_as(buffer))


def _ddp_defaults() -> dict[str, Any]:
    """Settings under which several ranks do as one would.

    Looking for unused parameters also stops DDP from laying its buckets out anew after a process's
    first step, which would make a resumed run add its gradients in another order.

    Buffers are shared after each step rather than in each forward pass, so that evaluation
    needs no other rank.
    """
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {
        "find_unused_parameters": True,
        "forward_sync_buffers" if renamed else "broadcast_buffers": False,
    }
