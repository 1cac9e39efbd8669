"""A module's tensors, each once, with every place that holds it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from stoker.weights.empty import like
from stoker.weights.names import join


@dataclass(eq=False)
class Slot:
    """One parameter or buffer. A tied one has several names and holders."""

    tensor: torch.Tensor
    path: str
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # in the state_dict: none if not persistent
    untied: bool = False  # its tensor stays with another slot

    def untie(self, module: nn.Module, name: str) -> "Slot":
        """Give up `name` to a new slot. The module changes only when that is `put`."""
        prefix, _, attribute = name.rpartition(".")
        holder = (module.get_submodule(prefix), attribute)
        self.names.remove(name)
        self.holders = [other for other in self.holders if other != holder]
        return Slot(self.tensor, name, [holder], [name], untied=True)

    def put(self, value: torch.Tensor) -> None:
        """A tensor that has values keeps its identity, so optimizers still hold the right one."""
        old = self.tensor
        if isinstance(old, nn.UninitializedParameter | nn.UninitializedBuffer):
            old.materialize(value.shape, value.device, value.dtype)
        if old.is_meta or value.is_meta or self.untied:
            self._replace(value)
        elif (old.dtype, old.device) == (value.dtype, value.device) and 0 not in old.stride():
            with torch.no_grad():
                old.copy_(value)
        else:
            old.grad, old.data = None, value

    def _replace(self, value: torch.Tensor) -> None:
        """Not by setattr, which inside `empty_weights` would empty the parameter again."""
        parameter = like(self.tensor, value) if isinstance(self.tensor, nn.Parameter) else None
        for module, attribute in self.holders:
            if attribute in module._parameters:
                module._parameters[attribute] = parameter
            else:
                module._buffers[attribute] = value if parameter is None else parameter


def slots_of(module: nn.Module) -> tuple[list[Slot], list[str]]:
    """The slots, and the names of any state that is neither a parameter nor a buffer."""
    slots: dict[int, Slot] = {}
    for prefix, holder in module.named_modules():
        for attribute, tensor in (holder._parameters | holder._buffers).items():
            if tensor is not None:
                slot = slots.setdefault(id(tensor), Slot(tensor, join(prefix, attribute)))
                slot.holders.append((holder, attribute))
    strays = []
    for name, value in module.state_dict(keep_vars=True).items():
        if id(value) in slots:
            slots[id(value)].names.append(name)
        else:
            strays.append(name)
    return list(slots.values()), strays


def initial_values(module: nn.Module, layer: nn.Module) -> dict[str, torch.Tensor]:
    """What a layer of `module` would give its own tensors at the start. Neither is touched."""
    if (initialise := _initialiser(module, layer)) is None:
        return {}
    own = {id(tensor) for tensor in (layer._parameters | layer._buffers).values()}
    unset = {
        id(tensor): _unset(tensor, "cpu" if id(tensor) in own else "meta")
        for tensor in (*layer.parameters(), *layer.buffers())
    }
    initialise(twin := copy.deepcopy(layer, unset))
    made = (*twin.named_parameters(recurse=False), *twin.named_buffers(recurse=False))
    return {name: t.detach() for name, t in made if not (t.is_meta or t.isnan().any())}


def _initialiser(module: nn.Module, layer: nn.Module) -> Callable[[nn.Module], object] | None:
    """torch's `reset_parameters`, or the `_init_weights` of a transformers model."""
    models = [m for m in module.modules() if hasattr(m, "_init_weights") and layer in m.modules()]
    of_the_model = getattr(models[-1], "_init_weights", None) if models else None
    of_attention = getattr(type(layer), "_reset_parameters", of_the_model)
    return getattr(type(layer), "reset_parameters", of_attention)


def _unset(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """NaN shows which tensors an initialiser leaves out. No mark says "initialised" any more."""
    data = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device=device)
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
