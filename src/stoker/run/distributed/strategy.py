"""`Strategy`: how a run's models are spread over its ranks."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from stoker.run.distributed.group import Group, SyncPoint
from stoker.weights.module_state import plain_name, plain_state


class Strategy:
    """What the training loop asks of any strategy. The methods here serve a single process."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.models: list[nn.Module] = []  # as they were passed to `wrap`
        self._group, self._device = group, device

    def wrap(self, model: nn.Module, options: dict[str, Any]) -> nn.Module:
        """Move `model` to the device, and return the module for the user to call."""
        self.models.append(model.to(self._device))
        return model

    def adopt(self, model: nn.Module) -> None:
        """Manage the parts of `model` that the user has distributed already."""

    def accumulate(self, *, sync: bool) -> AbstractContextManager[None]:
        """The context of a microbatch. With `sync`, its backward pass averages over the ranks."""
        return nullcontext()

    def prepare_empty_backward(self) -> None:
        """Prepare a backward pass that syncs, although this rank has no sample for it."""

    def sync_buffers(self) -> None:
        """Give every rank the buffers that a checkpoint would hold."""

    def count_unsynced_gradients(self, parameters: Iterable[torch.Tensor]) -> int:
        """How many gradients should be equal on all ranks, and are not. Every rank calls it."""
        return 0

    def get_state(self, obj: nn.Module | Optimizer) -> dict[str, Any]:
        """A `state_dict` whose names are the same under every strategy."""
        return plain_state(obj) if isinstance(obj, nn.Module) else obj.state_dict()

    def set_state(self, obj: nn.Module | Optimizer, state: dict[str, Any]) -> None:
        if isinstance(obj, nn.Module):
            own = obj.state_dict()  # reused for its metadata, which has the layers' versions
            keys = {plain_name(obj, key): key for key in own}
            own.clear()
            own.update({keys.get(name, name): value for name, value in state.items()})
            state = own
        obj.load_state_dict(state)


class DDP(Strategy):
    """Each rank holds a replica of the model, which DistributedDataParallel keeps equal."""

    def __init__(self, group: Group, device: torch.device) -> None:
        super().__init__(group, device)
        self._wrappers: list[DistributedDataParallel] = []
        self._buffers: list[tuple[nn.Module, str]] = []  # by name, as a module may replace one

    def wrap(self, model: nn.Module, options: dict[str, Any]) -> nn.Module:
        super().wrap(model, options)
        if self._group.world_size == 1:
            return model
        if _wrappers_in(model):
            self.adopt(model)
            return model
        stored = model.state_dict(keep_vars=True)
        self._buffers += [(model, name) for name, _ in model.named_buffers() if name in stored]
        self.sync_buffers()
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return model
        self._wrappers.append(DistributedDataParallel(model, **_ddp_defaults() | options))
        return self._wrappers[-1]

    def adopt(self, model: nn.Module) -> None:
        self._wrappers += [each for each in _wrappers_in(model) if each not in self._wrappers]

    @contextmanager
    def accumulate(self, *, sync: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in () if sync else self._wrappers:
                stack.enter_context(wrapper.no_sync())
            yield

    def prepare_empty_backward(self) -> None:
        """DDP takes a missing dense gradient for zeros, but fails on a missing sparse one."""
        for layer in (layer for wrapper in self._wrappers for layer in wrapper.modules()):
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
                weight = layer.weight
                if weight.requires_grad and weight.grad is None:
                    rows = weight.new_empty((1, 0), dtype=torch.long)
                    weight.grad = torch.sparse_coo_tensor(
                        rows, weight.detach()[:0], weight.shape, check_invariants=False
                    )

    def sync_buffers(self) -> None:
        """Broadcast the buffers of rank 0, in one message for each dtype."""
        by_dtype = defaultdict(list)
        for model, name in self._buffers:
            buffer = model.get_buffer(name).detach()
            by_dtype[buffer.dtype].append(buffer)
        for buffers in by_dtype.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            dist.broadcast(flat.view(torch.uint8), 0)
            parts = flat.split([buffer.numel() for buffer in buffers])
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.copy_(part.view_as(buffer))

    def count_unsynced_gradients(self, parameters: Iterable[torch.Tensor]) -> int:
        gradients = [parameter.grad for parameter in parameters]
        norms = [0.0 if each is None else float(each.abs().float().norm()) for each in gradients]
        by_rank = self._group.all_gather(SyncPoint.BACKWARD, norms)
        return sum(max(each) > 1.001 * min(each) for each in zip(*by_rank, strict=False))


def choose_strategy(group: Group, device: torch.device) -> Strategy:
    # A process group may have one rank, and still hold a DDP model that the user made.
    in_group = dist.is_available() and dist.is_initialized()
    return DDP(group, device) if in_group else Strategy(group, device)


def _wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    return [part for part in model.modules() if isinstance(part, DistributedDataParallel)]


def _ddp_defaults() -> dict[str, Any]:
    """The options under which several ranks train as one would.

    `find_unused_parameters` also stops DDP from rebuilding its buckets after a process's first
    step, which would make a resumed run add its gradients in another order.

    Buffers are synced after each step rather than in each forward pass, so that one rank can
    evaluate without the others.
    """
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {
        "find_unused_parameters": True,
        "forward_sync_buffers" if renamed else "broadcast_buffers": False,
    }
