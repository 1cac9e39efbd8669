"""Models that the user has passed through `fully_shard` (FSDP2).

A module's parameters are DTensors. FSDP swaps them for gathered copies while the module runs, and
autograd sees only those. It matches the ranks' collectives by their order alone, so ranks that run
different modules would mix different layers' weights, or wait for ever.
"""

import gc
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoker.dtensors import fsdp_modules, is_dtensor, local, mesh_problem
from stoker.errors import ConfigError, SetupError, StokerError
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.heap import HeapTrimmer

_Slot = tuple[nn.Module, str]  # a layer, and the name of one of its parameters


def fsdp_roots(model: nn.Module) -> list[Any]:
    """Those of `fsdp_modules` that lie in no other."""
    modules = fsdp_modules(model)
    inner = {part for each in modules for part in fsdp_modules(each)[1:]}
    return [each for each in modules if each not in inner]


class ShardedModels:
    """All of a run's sharded models. Every rank makes the same calls."""

    def __init__(self, group: Group) -> None:
        self.modules: dict[Any, list[_Slot]] = {}  # each FSDP module, and what it shards
        self.checks_every_call = True  # until a gradient is complete; then the outermost ones
        self._group = group
        self._shards: dict[_Slot, Tensor] = {}
        self._shard_of: dict[Tensor, Tensor] = {}  # by gathered copy
        self._hooks: dict[Any, Callable[..., None]] = {}  # what precedes each call of a module
        self._calls = 0  # a checksum of the modules that have run, in order
        self._is_in_backward = False
        self._heap = HeapTrimmer()

    def add(self, root: nn.Module) -> None:
        """`root` is an outermost FSDP module."""
        if not hasattr(root, "set_reduce_scatter_unused_params"):
            raise SetupError(
                f"A sharded model needs torch 2.13 or later, and this is {torch.__version__}."
            )
        new = [each for each in fsdp_modules(root) if each not in self.modules]
        for module in new:
            module.reshard()
        for name, parameter in root.named_parameters():
            _require_data_parallel(name, parameter, self._group.world_size)
        for module in new:
            before = partial(self._before_forward, len(self.modules), module is root)
            self.modules[module] = list(_own_slots(module))
            self._hooks[module] = hook = torch.compiler.disable(before)
            module.register_forward_pre_hook(hook, prepend=True)  # before FSDP's, which gathers
        self.find_shards()
        self._heap.allow_for(sum(local(each).nbytes for each in self.parameters() if each.is_cpu))
        for parameter in root.parameters():
            _copy_first_replica(parameter)

    def reshard(self) -> None:
        """After a forward pass with no backward pass, the outermost module keeps its copies.

        `parameters()` would give those, which have no gradients, and the model would go on using
        them after the optimizer's next step.
        """
        for module in self.modules:
            module.reshard()

    def find_shards(self) -> None:
        """For each step again, as loading weights may have replaced them."""
        self.reshard()
        self._shards = {slot: getattr(*slot) for slots in self.modules.values() for slot in slots}
        for module, hook in self._hooks.items():
            _hook_other_methods(module, hook)

    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys(self._shards.values()))

    def shard_of(self, parameter: Tensor) -> Tensor:
        """The DTensor that `parameter` is a gathered copy of, or else `parameter`."""
        return self._shard_of.get(parameter, parameter)

    def find_copies(self) -> None:
        """Before a backward pass. FSDP is asked, as a module holds them only while it runs."""
        for module in self.modules:
            for group in module._get_fsdp_state()._fsdp_param_groups:
                for each in group.fsdp_params:
                    if (copy := getattr(each, "_unsharded_param", None)) is not None:
                        self._shard_of[copy] = each.sharded_param

    @contextmanager
    def backward(self, *, has_samples: bool) -> Iterator[None]:
        """Around a backward pass. It adds the mean of the ranks' gradients to the shards'."""
        for module in self.modules:
            # Otherwise each rank would keep a whole gradient, where it can't be rescaled.
            module.set_requires_gradient_sync(True, recurse=False)
            module.set_gradient_divide_factor(None)  # the number of ranks
            module.set_reduce_scatter_unused_params(True, recurse=False)
        lacking = [shard for shard in dict.fromkeys(self._shard_of.values()) if shard.grad is None]
        used: set[Tensor] = set()

        def receive(shard: Tensor, gradient: Tensor | None) -> Tensor | None:
            self._heap.trim_if_grown()
            if not has_samples:
                return zeros_or_none(gradient)
            if gradient is not None:
                used.add(shard)
            return None

        with ExitStack() as stack:
            for copy, shard in self._shard_of.items():
                if copy.requires_grad:
                    stack.enter_context(copy.register_hook(partial(receive, shard)))
            self._is_in_backward = True
            stack.callback(setattr, self, "_is_in_backward", False)
            yield
        self._drop_unused([shard for shard in lacking if shard.grad is not None], used)

    def _drop_unused(self, shards: list[Tensor], used: set[Tensor]) -> None:
        """FSDP gave zeros to those that no rank used, and an optimizer would step them."""
        if not shards:
            return
        own = [shard in used for shard in shards]
        (ranks_that_used_all,) = self._group.all_reduce_sum(SyncPoint.BACKWARD, all(own))
        if not ranks_that_used_all:
            by_rank = self._group.all_gather(SyncPoint.BACKWARD, own)
            for shard, *is_used in zip(shards, *by_rank, strict=True):
                if not any(is_used):
                    shard.grad = None

    def _before_forward(self, index: int, is_outermost: bool, *_: object) -> None:
        # The gradient of a cast from an earlier call would arrive after FSDP has reduced the rest.
        torch.clear_autocast_cache()
        self._heap.trim_if_grown()
        if self._is_in_backward:  # gradient checkpointing runs a module again
            return
        self._calls = zlib.crc32(index.to_bytes(4), self._calls)
        if is_outermost or self.checks_every_call:
            self.require_same_calls(SyncPoint.FORWARD, int(torch.is_grad_enabled()))

    def require_same_calls(self, point: SyncPoint, detail: int) -> None:
        """Compare the ranks' calls so far, and a number that must be equal too."""
        own = zlib.crc32(detail.to_bytes(4), self._calls)
        total, ranks = self._group.all_reduce_sum(point, own, 1)
        if total != own * ranks:
            raise StokerError(
                "The ranks ran different parts of a sharded model, or ran it a different number of "
                "times, and FSDP would mix one layer's weights with another's. Every rank must run "
                "the same fully_shard modules and call run.backward, for fillers too. For layers "
                "that depend on the data, apply fully_shard only to a module around them."
            )


def zeros_or_none(gradient: Tensor | None) -> Tensor | None:
    """A hook for a batch without samples, whose mean may have NaN for a gradient."""
    return None if gradient is None else torch.zeros_like(gradient)


def _hook_other_methods(module: nn.Module, hook: Callable[[], None]) -> None:
    """A method from `register_fsdp_forward_method` gathers too, but runs none of torch's hooks."""
    for name, method in vars(module).items():
        code = getattr(method, "__code__", None) if type(method) is MethodType else None
        if code and code.co_qualname.startswith("register_fsdp_forward_method."):
            setattr(module, name, _preceded(method, hook))


def _preceded(method: Callable[..., object], hook: Callable[[], None]) -> Callable[..., object]:
    @wraps(method)
    def call(*arguments: object, **options: object) -> object:
        hook()
        return method(*arguments, **options)

    return call


def _require_data_parallel(name: str, parameter: Tensor, world_size: int) -> None:
    """Each rank gets batches of its own, which is right only if no layer is split among ranks."""
    if is_dtensor(parameter):
        mesh, (*others, _) = parameter.device_mesh, parameter.placements
        if mesh.size() != world_size or not all(each.is_replicate() for each in others):
            raise ConfigError(
                f"{name} has the placements {parameter.placements} on {mesh.size()} of "
                f"{world_size} ranks. stoker gives each rank its own batches, which is wrong for "
                "tensor, expert and pipeline parallelism. Use fully_shard alone, over all ranks."
            )
        if problem := mesh_problem(parameter):
            raise ConfigError(f"{name} is {problem}")


def require_no_pipeline() -> None:
    """A pipeline leaves no mark on its modules, so its stages are looked for among all objects."""
    if pipelining := sys.modules.get("torch.distributed.pipelining.stage"):
        for each in gc.get_objects():
            if issubclass(type(each), pipelining._PipelineStageBase) and each.group_size > 1:
                raise ConfigError(
                    "This process holds a pipeline stage. stoker gives each rank its own batches, "
                    "so the first stage would get one batch's inputs and the last another's "
                    "targets. Use fully_shard instead, over all ranks."
                )


def _own_slots(module: nn.Module) -> Iterator[_Slot]:
    """Those of `module` and its layers, but for the layers that have their own `fully_shard`."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if is_dtensor(parameter):
            yield module, name
    for child in module.children():
        if child not in fsdp_modules(child):
            yield from _own_slots(child)


def _copy_first_replica(parameter: Tensor) -> None:
    """Make HSDP's replicas start alike, as DDP does."""
    if is_dtensor(parameter) and (shard := local(parameter)).numel() and not shard.is_meta:
        for dim, placement in enumerate(parameter.placements):
            if placement.is_replicate():
                values = shard.to(parameter.device_mesh.device_type).contiguous()
                dist.broadcast(values, group=parameter.device_mesh.get_group(dim), group_src=0)
                shard.copy_(values)
