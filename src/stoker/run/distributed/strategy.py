"""`Strategy`: how a run's models are spread over its ranks."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from stoker.dtensors import fsdp_modules, is_dtensor
from stoker.errors import ConfigError, StokerError
from stoker.run.distributed.average import average_gradients, no_rows
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.sharded_models import (
    ShardedModels,
    fsdp_roots,
    require_no_pipeline,
)
from stoker.run.gradients import MeanGradient, ShardedMeanGradient
from stoker.weights.module_state import plain_name, plain_state

Parameters = Callable[[], Iterable[torch.Tensor]]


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

    def mean_gradient(self, microbatches: int, parameters: Parameters) -> MeanGradient:
        """For one pass over a step's microbatches."""
        return MeanGradient(self._group, microbatches, parameters)

    def accumulate(self, *, sync: bool) -> AbstractContextManager[None]:
        """The context of a microbatch. With `sync`, its backward pass averages over the ranks."""
        return nullcontext()

    def prepare_empty_backward(self) -> None:
        """Prepare a backward pass that syncs, although this rank has no sample for it."""

    def backward(self, *, sync: bool) -> AbstractContextManager[None]:
        """The context of one backward pass. With `sync`, it leaves all gradients averaged."""
        return nullcontext()

    def reshard(self) -> None:
        """Make each model hold its own parameters, and not copies that were gathered to run it."""

    def stored_parameter(self, parameter: torch.Tensor) -> torch.Tensor:
        """The parameter that an optimizer knows, for one that is in the graph of a loss."""
        return parameter

    def replicated_parameters(self) -> dict[str, nn.Parameter]:
        """Those that must be equal on all ranks, by a name for messages."""
        return {}

    def replicated_buffers(self) -> list[torch.Tensor]:
        """Those for which rank 0's values serve every rank."""
        return []

    def sync_buffers(self) -> None:
        """Give every rank the buffers that a checkpoint would hold."""

    def count_unsynced_gradients(self, parameters: Iterable[torch.Tensor]) -> int:
        """How many gradients should be equal on all ranks, and are not. Every rank calls it."""
        return 0

    def is_sharded(self, obj: object) -> bool:
        """Whether `obj` is an optimizer of which each rank holds only some parameters' state."""
        optimizers = sys.modules.get("torch.distributed.optim")  # slow to import; absent if unused
        return optimizers is not None and isinstance(obj, optimizers.ZeroRedundancyOptimizer)

    def get_state(self, obj: nn.Module | Optimizer) -> dict[str, Any]:
        """This rank's `state_dict`, whose names are the same under every strategy."""
        if isinstance(obj, nn.Module):
            return plain_state(obj)
        return _local_state(obj) if self.is_sharded(obj) else obj.state_dict()

    def set_state(self, obj: nn.Module | Optimizer, state: dict[str, Any]) -> list[str]:
        """Load a whole state. Returns the names that a module saves, but does not load."""
        if isinstance(obj, Optimizer):
            obj.load_state_dict(state)
            return []
        own = obj.state_dict()  # reused for its metadata, which has the layers' versions
        keys = {plain_name(obj, key): key for key in own}
        own.clear()
        own.update({keys.get(name, name): value for name, value in state.items()})
        try:
            obj.load_state_dict(own)
        except RuntimeError:
            if state.keys() != keys.keys():
                raise
            ignored = obj.load_state_dict(own, strict=False).unexpected_keys
            return [plain_name(obj, key) for key in ignored]
        return []


class DDP(Strategy):
    """Each rank holds a replica of the model, which DistributedDataParallel keeps equal."""

    def __init__(self, group: Group, device: torch.device) -> None:
        super().__init__(group, device)
        self._wrappers: list[DistributedDataParallel] = []
        self._frozen: list[nn.Module] = []  # models that DDP refuses, having nothing to train
        self._in_buckets: set[torch.Tensor] = set()  # the parameters that a wrapper averages
        self._buffers: list[tuple[nn.Module, str]] = []  # by name, as a module may replace one

    def wrap(self, model: nn.Module, options: dict[str, Any]) -> nn.Module:
        super().wrap(model, options)
        if self._group.world_size == 1:
            return model
        if _wrappers_in(model):
            self.adopt(model)
            return model
        self._share_buffers(model)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            self._frozen.append(model)
            return model
        self.adopt(wrapper := DistributedDataParallel(model, **_ddp_defaults() | options))
        return wrapper

    def _share_buffers(self, model: nn.Module) -> None:
        stored = model.state_dict(keep_vars=True)
        self._buffers += [(model, name) for name, _ in model.named_buffers() if name in stored]
        self.sync_buffers()

    def adopt(self, model: nn.Module) -> None:
        for wrapper in _wrappers_in(model):
            if wrapper not in self._wrappers:
                self._wrappers.append(wrapper)
                self._in_buckets.update(p for p in wrapper.parameters() if p.requires_grad)

    @contextmanager
    def accumulate(self, *, sync: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in () if sync else self._wrappers:
                stack.enter_context(wrapper.no_sync())
            yield

    @contextmanager
    def backward(self, *, sync: bool) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "mark a variable ready only once" not in str(error):
                raise
            raise StokerError(
                "DistributedDataParallel got a parameter's gradient twice in one backward pass. "
                "With gradient checkpointing, pass use_reentrant=False (in transformers, as "
                "gradient_checkpointing_kwargs). Otherwise, use the model's parameters only inside "
                "its forward."
            ) from error
        if sync and self._group.world_size > 1:
            self._average_others()

    def _average_others(self) -> None:
        """DDP averages only what was trainable when it was made."""
        if set(map(id, self._in_buckets)).issuperset(map(id, _trainable_in(self._replicas()))):
            return
        trainable = (p for p in self.replicated_parameters().values() if p.requires_grad)
        if others := dict.fromkeys(p for p in trainable if p not in self._in_buckets):
            average_gradients(self._group, list(others))

    def replicated_parameters(self) -> dict[str, nn.Parameter]:
        found: dict[str, nn.Parameter] = {}
        for index, (model, ignored) in enumerate(self._replicas().items()):
            prefix = f"model {index + 1}'s " if index else ""
            named = model.named_parameters()
            found |= {prefix + name: each for name, each in named if name not in ignored}
        return found

    def replicated_buffers(self) -> list[torch.Tensor]:
        return [
            buffer
            for model, ignored in self._replicas().items()
            for name, buffer in model.named_buffers()
            if name not in ignored
        ]

    def _replicas(self) -> dict[nn.Module, Collection[str]]:
        """Each replicated model, and the names that DDP was told to leave alone."""
        return dict.fromkeys(self._frozen, ()) | {
            wrapper.module: wrapper.parameters_to_ignore for wrapper in self._wrappers
        }

    def prepare_empty_backward(self) -> None:
        """DDP takes a missing dense gradient for zeros, but fails on a missing sparse one."""
        for layer in (layer for wrapper in self._wrappers for layer in wrapper.modules()):
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
                weight = layer.weight
                if weight.requires_grad and weight.grad is None:
                    weight.grad = no_rows(weight)

    def sync_buffers(self) -> None:
        _broadcast(model.get_buffer(name) for model, name in self._buffers)

    def count_unsynced_gradients(self, parameters: Iterable[torch.Tensor]) -> int:
        gradients = [parameter.grad for parameter in parameters]
        norms = [0.0 if each is None else float(each.abs().float().norm()) for each in gradients]
        by_rank = self._group.all_gather(SyncPoint.BACKWARD, norms)
        return sum(max(each) > 1.001 * min(each) for each in zip(*by_rank, strict=False))


class FSDP(DDP):
    """Each rank holds a shard of the models that the user has passed through `fully_shard`.

    All else is replicated, as under `DDP`: other models, and parameters that `fully_shard` left.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        super().__init__(group, device)
        self._sharded = ShardedModels(group)
        self._sharded_names: dict[nn.Module, set[str]] = {}  # of each model's DTensors
        self._is_checked = False

    def wrap(self, model: nn.Module, options: dict[str, Any]) -> nn.Module:
        if not fsdp_modules(model):
            self._require_known(model.parameters())
            return super().wrap(model, options)
        if options:
            raise ConfigError(
                f"run.wrap: {', '.join(options)} is for DistributedDataParallel, and this model is "
                "sharded. Leave it out."
            )
        if meta := [name for name, each in _named_tensors(model) if each.is_meta]:
            raise ConfigError(
                f"run.wrap: {meta[0]} is still on the meta device. Fill the sharded model first, "
                "with stoker.load_weights, or with to_empty and your own initialisation."
            )
        self.models.append(model)
        self._add_sharded(model)
        return model

    def adopt(self, model: nn.Module) -> None:
        super().adopt(model)
        for root in fsdp_roots(model):
            if root not in self._sharded.modules:
                self._add_sharded(root)
        self._require_known(model.parameters())

    def _add_sharded(self, model: nn.Module) -> None:
        for root in fsdp_roots(model):
            self._sharded.add(root)
        self._require_known(model.parameters())
        self._sharded_names[model] = {n for n, p in model.named_parameters() if is_dtensor(p)}
        for _, tensor in _named_tensors(model):
            if not is_dtensor(tensor):
                tensor.data = tensor.data.to(self._device)
        if self._group.world_size > 1:
            _broadcast([each for each in model.parameters() if not is_dtensor(each)])
            self._share_buffers(model)

    def _require_known(self, parameters: Iterable[torch.Tensor]) -> None:
        """A DTensor that is not FSDP's would silently get a wrong gradient."""
        if any(fsdp_modules(wrapper) for wrapper in self._wrappers):
            raise ConfigError(
                "A sharded model is inside DistributedDataParallel. Apply fully_shard first, and "
                "then run.wrap. For replicas of a sharded model, give fully_shard a 2D mesh."
            )
        known = set(self._sharded.parameters())
        if other := [each for each in parameters if is_dtensor(each) and each not in known]:
            raise ConfigError(
                f"A parameter of shape {list(other[0].shape)} is a DTensor of no fully_shard model "
                "that was passed to run.wrap. stoker gives each rank its own batches, which is "
                "wrong for tensor parallelism. Use fully_shard alone, and call run.wrap after it."
            )

    def mean_gradient(self, microbatches: int, parameters: Parameters) -> MeanGradient:
        self._sharded.find_shards()
        if not self._is_checked:
            self._is_checked = True
            require_no_pipeline()
            self._require_known(parameters())
        if not self._sharded.modules:
            return super().mean_gradient(microbatches, parameters)

        def stored() -> Iterable[torch.Tensor]:
            return dict.fromkeys(map(self._sharded.shard_of, parameters()))

        return ShardedMeanGradient(self._group, microbatches, stored, self._sharded)

    @contextmanager
    def backward(self, *, sync: bool) -> Iterator[None]:
        self._sharded.find_copies()
        with super().backward(sync=sync):
            yield

    def reshard(self) -> None:
        self._sharded.reshard()

    def stored_parameter(self, parameter: torch.Tensor) -> torch.Tensor:
        if is_dtensor(parameter):  # of a model that the script has neither wrapped nor tracked
            self._require_known([parameter])
        return self._sharded.shard_of(parameter)

    def _replicas(self) -> dict[nn.Module, Collection[str]]:
        return super()._replicas() | self._sharded_names

    def count_unsynced_gradients(self, parameters: Iterable[torch.Tensor]) -> int:
        if self._group.world_size == 1:
            return 0
        stored = map(self._sharded.shard_of, parameters)
        return super().count_unsynced_gradients(each for each in stored if not is_dtensor(each))


def choose_strategy(group: Group, device: torch.device) -> Strategy:
    """One process may get a process group later: `fully_shard` makes one under a launcher."""
    return FSDP(group, device) if dist.is_available() else Strategy(group, device)


def _named_tensors(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _broadcast(tensors: Iterable[torch.Tensor]) -> None:
    """Give every rank the values of rank 0, in one message for each dtype."""
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor.detach())
    for alike in by_dtype.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        dist.broadcast(flat.view(torch.uint8), 0)
        parts = flat.split([tensor.numel() for tensor in alike])
        for tensor, part in zip(alike, parts, strict=True):
            tensor.copy_(part.view_as(tensor))


def _local_state(sharded: Any) -> dict[str, Any]:
    """A ZeroRedundancyOptimizer's own `state_dict` would first send all state to one rank."""
    groups = Optimizer.state_dict(sharded)["param_groups"]
    parameters = [parameter for group in sharded.param_groups for parameter in group["params"]]
    held = sharded.optim.state
    state = {index: held[each] for index, each in enumerate(parameters) if each in held}
    return {"state": state, "param_groups": groups}


def _trainable_in(models: Iterable[nn.Module]) -> list[torch.Tensor]:
    """For every step: `Module.parameters` takes several times as long, as it builds their names."""
    found: list[torch.Tensor | None] = []
    seen, modules = set(), list[Any](models)
    for module in modules:
        if module is not None and module not in seen:
            seen.add(module)
            modules += module._modules.values()
            found += module._parameters.values()
    return [each for each in found if each is not None and each.requires_grad]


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
