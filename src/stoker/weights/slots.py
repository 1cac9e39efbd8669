"""A module's tensors, each once, with every place that holds it."""

import copy
from dataclasses import dataclass, field
from operator import methodcaller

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


def initial_values(layer: nn.Module) -> dict[str, torch.Tensor]:
    """What the layer's own `reset_parameters` gives its tensors. The layer is not touched."""
    if not hasattr(layer, "reset_parameters"):
        return {}
    unset = {id(tensor): _unset(tensor) for tensor in (*layer.parameters(), *layer.buffers())}
    twin = copy.deepcopy(layer, unset)
    methodcaller("reset_parameters")(twin)
    made = (*twin.named_parameters(), *twin.named_buffers())
    return {name: tensor.detach() for name, tensor in made if not tensor.isnan().any()}


def _unset(tensor: torch.Tensor) -> torch.Tensor:
    """NaN shows which tensors `reset_parameters` leaves out."""
    data = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu")
    return like(tensor, data) if isinstance(tensor, nn.Parameter) else data
