"""A module's tensors: naming them for a file, replacing them, and building them on the meta device.

Every use of nn.Module's private attributes in this package is here.
"""

import copy
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from stoker.dtensors import fsdp_modules, is_dtensor, local
from stoker.errors import WeightsError
from stoker.messages import shorten
from stoker.weights.names import WRAPPER_PARTS, join


def plain_state(module: nn.Module) -> dict[str, Any]:
    """The `state_dict`, with the names that the unwrapped module would have."""
    return {plain_name(module, key): value for key, value in module.state_dict().items()}


def plain_name(module: nn.Module, key: str) -> str:
    """A `state_dict` key without the parts that DDP and torch.compile add, at any depth."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")  # slow to import; absent if unused
    compiled = (compiler.OptimizedModule,) if compiler else ()
    kept = []
    owner: object = module
    for part in key.split("."):
        is_wrapper = isinstance(owner, (DistributedDataParallel, DataParallel, *compiled))
        if not (is_wrapper and part in WRAPPER_PARTS):
            kept.append(part)
        owner = getattr(owner, part, None)
    return ".".join(kept)


def separate(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Contiguous CPU tensors that share no memory, as safetensors requires, with few copies."""
    separated, storages = {}, set()
    for name, tensor in tensors.items():
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        storage = dense.untyped_storage().data_ptr()
        separated[name] = dense.clone() if storage in storages else dense
        storages.add(storage)
    return separated


@dataclass(eq=False)
class ModuleTensor:
    """One parameter or buffer. A tied one has several names and owners."""

    tensor: torch.Tensor
    path: str
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # in the state_dict: none if not persistent
    untied: bool = False  # `tensor` stays with the ModuleTensor that this was split from

    def untie(self, module: nn.Module, name: str) -> "ModuleTensor":
        """Split `name` off as a new ModuleTensor. The module changes only on its `assign`."""
        prefix, _, attribute = name.rpartition(".")
        owner = (module.get_submodule(prefix), attribute)
        self.names.remove(name)
        self.owners = [other for other in self.owners if other != owner]
        return ModuleTensor(self.tensor, name, [owner], [name], untied=True)

    def assign(self, value: torch.Tensor) -> None:
        """A tensor that has values keeps its identity, so optimizers still hold the right one."""
        old = self.tensor
        if isinstance(old, nn.UninitializedParameter | nn.UninitializedBuffer):
            old.materialize(value.shape, value.device, value.dtype)
        if old.is_meta or value.is_meta or self.untied:
            self._replace(value)
        elif (old.dtype, old.device) == (value.dtype, value.device) and 0 not in old.stride():
            with torch.no_grad():
                local(old).copy_(local(value))
                torch.autograd.graph.increment_version(old)  # a DTensor has its own
        else:
            old.grad, old.data = None, value

    def _replace(self, value: torch.Tensor) -> None:
        """Avoids setattr, which inside `empty_weights` would move a parameter to meta again."""
        old = self.tensor
        parameter = _parameter_like(old, value) if isinstance(old, nn.Parameter) else None
        for module, attribute in self.owners:
            if attribute in module._parameters:
                module._parameters[attribute] = parameter
            else:
                module._buffers[attribute] = value if parameter is None else parameter


def module_tensors(module: nn.Module) -> tuple[list[ModuleTensor], list[str]]:
    """Each distinct tensor, and the names of any state that is neither a parameter nor a buffer."""
    state = module.state_dict(keep_vars=True)  # first, as it makes FSDP put its shards back
    targets: dict[int, ModuleTensor] = {}
    for prefix, owner in module.named_modules():
        for attribute, tensor in (owner._parameters | owner._buffers).items():
            if tensor is not None:
                new = ModuleTensor(tensor, join(prefix, attribute))
                targets.setdefault(id(tensor), new).owners.append((owner, attribute))
    extra_state = []
    for name, value in state.items():
        if id(value) in targets:
            targets[id(value)].names.append(name)
        else:
            extra_state.append(name)
    return list(targets.values()), extra_state


def initial_values(module: nn.Module, layer: nn.Module) -> dict[str, torch.Tensor]:
    """The initial values of a layer's own tensors. A copy is initialised, not the layer."""
    if (initialise := _initializer(module, layer)) is None:
        return {}
    own = {id(tensor) for tensor in (layer._parameters | layer._buffers).values()}
    placeholders = {
        id(tensor): _placeholder(tensor, "cpu" if id(tensor) in own else "meta")
        for tensor in (*layer.parameters(), *layer.buffers())
    }
    initialise(copied := _copy_of(layer, placeholders))
    made = (*copied.named_parameters(recurse=False), *copied.named_buffers(recurse=False))
    return {name: t.detach() for name, t in made if not (t.is_meta or t.isnan().any())}


def _copy_of(layer: nn.Module, copies: dict[int, Any]) -> nn.Module:
    """FSDP refuses `deepcopy`, so its modules' copies share all but their tensors and layers."""
    for sharded in reversed(fsdp_modules(layer)):
        copies[id(sharded)] = copied = object.__new__(type(sharded))
        own = {key: vars(sharded)[key] for key in ("_parameters", "_buffers", "_modules")}
        vars(copied).update(vars(sharded) | copy.deepcopy(own, copies))
    return copy.deepcopy(layer, copies)


def _initializer(module: nn.Module, layer: nn.Module) -> Callable[[nn.Module], object] | None:
    """torch's `reset_parameters`, or the `_init_weights` of a transformers model."""
    models = [m for m in module.modules() if hasattr(m, "_init_weights") and layer in m.modules()]
    of_model = getattr(models[-1], "_init_weights", None) if models else None
    of_attention = getattr(type(layer), "_reset_parameters", of_model)
    return getattr(type(layer), "reset_parameters", of_attention)


def _placeholder(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """NaN shows which tensors the initializer skips. Flags that say "initialised" are dropped."""
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    like = whole if is_dtensor(tensor) else tensor
    data = torch.full_like(like, torch.nan if tensor.is_floating_point() else 0, device=device)
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


class _MetaDeviceHook:
    """Moves new parameters to the meta device, in the threads that are inside `empty_weights`.

    torch's hooks are process-wide, and the threads share one: torch iterates over its hooks
    without a lock, and fails if one is added or removed meanwhile.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handle: RemovableHandle | None = None
        self._threads: list[int] = []  # once for each block that is open
        self._meta_copies = WeakIdKeyDictionary()  # a parameter registered twice stays one

    @contextmanager
    def active_in(self, thread: int) -> Iterator[None]:
        hook: Callable[..., Any] = self._empty  # torch's annotation lacks the return value
        with self._lock:
            self._handle = self._handle or register_module_parameter_registration_hook(hook)
            self._threads.append(thread)
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(thread)
                if self._handle and not self._threads:
                    self._handle.remove()
                    self._handle, self._meta_copies = None, WeakIdKeyDictionary()

    def _empty(self, module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        is_inside = threading.get_ident() in self._threads
        if not is_inside or parameter.is_meta or nn.parameter.is_lazy(parameter):
            return None
        empty = _parameter_like(parameter, torch.empty_like(parameter, device="meta"))
        meta_copy: nn.Parameter = self._meta_copies.setdefault(parameter, empty)
        return meta_copy


_META_DEVICE_HOOK = _MetaDeviceHook()


class _NeedsValuesError(WeightsError, NotImplementedError):
    """Also of the class that torch raises, for callers that catch it and build as usual."""


@contextmanager
def empty_weights() -> Iterator[None]:
    """Parameters that this thread gives to modules go to the meta device. Buffers stay real.

    `load_weights` then fills them. Other threads build their modules as usual.
    """
    with _META_DEVICE_HOOK.active_in(threading.get_ident()):
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, WeightsError) or not re.search(r"\b[Mm]eta\b", str(error)):
                raise
            reason = shorten(str(error).partition("\n")[0], 120)
            raise _NeedsValuesError(
                "A layer needs its parameters' values while it is built, as "
                "parametrizations.orthogonal does, but inside empty_weights() they have none. "
                "Build that layer, or the model, outside empty_weights(): load_weights fills "
                f"both kinds. torch says: {reason}"
            ) from error


def _parameter_like(parameter: nn.Parameter, data: torch.Tensor) -> nn.Parameter:
    """A parameter of the same class and attributes, with other data."""
    if is_dtensor(data):
        return nn.Parameter(data, parameter.requires_grad)
    copied = torch.Tensor._make_subclass(type(parameter), data, parameter.requires_grad)
    vars(copied).update(vars(parameter))
    return copied
