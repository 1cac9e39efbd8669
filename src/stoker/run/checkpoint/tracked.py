"""The objects that a run tracks, and how the state of each kind is read and loaded."""

import math
import random
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from stoker.errors import ConfigError
from stoker.optim import AdamW8bit
from stoker.optim.convert import to_torch
from stoker.run.checkpoint.hyperparameters import apply_changes, hyperparameters_of
from stoker.run.checkpoint.serialize import Packer, same_state, unpack
from stoker.run.distributed.strategy import Strategy

_CPU = torch.device("cpu")


class TrackedObject:
    """`loops_before` counts the calls of `Run.steps` that began before it was tracked."""

    def __init__(
        self, name: str, obj: object, loops_before: int, strategy: Strategy, device: torch.device
    ) -> None:
        self.name, self.obj, self.loops_before = name, obj, loops_before
        self._get_state, self._set_state = _accessors(name, obj, strategy)
        self._hyperparameters = hyperparameters_of(obj)
        # A module copies what it loads, and a second copy on the GPU might not fit.
        self._load_device = _CPU if isinstance(obj, nn.Module) else device
        self._placement_at_load: object = None
        if not isinstance(obj, nn.Module):  # whose lazy layers have no tensors yet
            Packer().pack(self._get_state(), name)  # to fail now rather than at the first save

    def pack(self, packer: Packer) -> dict[str, Any]:
        return {
            "class": type(self.obj).__name__,
            "state": packer.pack(self._get_state(), self.name),
            "settings": packer.pack(self._hyperparameters, f"{self.name} settings"),
            "loops_before": self.loops_before,
        }

    def load(self, saved: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> list[str]:
        """Load what `pack` gave. Returns the hyperparameters that the script has changed since."""
        state = unpack(saved["state"], tensors, self._load_device)
        changes: list[str] = []
        if self._hyperparameters is not None:
            if saved.get("class", kind := type(self.obj).__name__) != kind:
                changes.append(f"{self.name}: {saved['class']} -> {kind}")
            old = unpack(saved["settings"], tensors, self._load_device)
            state = apply_changes(state, old, self._hyperparameters, self.name, changes)
        # Loading an optimizer also casts its state to the device and type of its parameters.
        placement = [(each.device, each.dtype) for each in _parameters_of(self.obj)]
        if placement != self._placement_at_load or not same_state(state, self._get_state()):
            self._set_state(state)
            self._placement_at_load = placement
        return sorted(changes)


class TrackedObjects(dict[str, TrackedObject]):
    """By name. Add to it with `add`."""

    def __init__(self, strategy: Strategy, device: torch.device) -> None:
        self.device, self._strategy = device, strategy
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []

    def add(self, name: str, obj: object, loops_before: int) -> TrackedObject:
        self[name] = TrackedObject(name, obj, loops_before, self._strategy, self.device)
        objects = [each.obj for each in self.values()]
        self.modules = [each for each in objects if isinstance(each, nn.Module)]
        self.optimizers = [each for each in objects if isinstance(each, Optimizer)]
        return self[name]

    def optimized_parameters(self) -> list[torch.Tensor]:
        return [each for optimizer in self.optimizers for each in _parameters_of(optimizer)]

    def parameters(self) -> Iterable[torch.Tensor]:
        """Of the wrapped models, the tracked modules and the tracked optimizers, each once."""
        modules = dict.fromkeys([*self._strategy.models, *self.modules])
        of_modules = [parameter for module in modules for parameter in module.parameters()]
        return dict.fromkeys([*of_modules, *self.optimized_parameters()])

    def find_diverged_weight(self) -> str | None:
        """The name of a trained weight that holds NaN or infinity, if there is one."""
        for name, tracked in self.items():
            if not isinstance(tracked.obj, nn.Module):
                continue
            for path, weight in tracked.obj.named_parameters(name):
                trained = weight.requires_grad and weight.is_floating_point() and weight.numel()
                # Minus infinity is allowed, as some models mask a choice with it.
                if trained and not weight.detach().max() < math.inf:
                    return path
        return None


def _parameters_of(optimizer: object) -> list[torch.Tensor]:
    groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def _accessors(
    name: str, obj: Any, strategy: Strategy
) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """The functions that get and set the state of `obj`."""
    match obj:
        case nn.Module():
            return partial(strategy.get_state, obj), partial(strategy.set_state, obj)
        case Optimizer():
            return partial(strategy.get_state, obj), partial(_load_optimizer, obj, strategy)
        case object(state_dict=get_state, load_state_dict=set_state):
            return get_state, set_state
        case torch.Tensor():
            return obj.detach, partial(_load_tensor, obj)
        case torch.Generator() | np.random.RandomState():
            return obj.get_state, obj.set_state
        case np.random.Generator(bit_generator=bits):
            return lambda: bits.state, partial(setattr, bits, "state")
        case random.Random():
            return obj.getstate, obj.setstate
        case dict():
            return obj.copy, obj.update
    raise ConfigError(
        f"run.track: {name} is a {type(obj).__name__}. Expected something with state_dict and "
        "load_state_dict, a tensor, a random generator, or a dict, which can hold plain values."
    )


def _load_optimizer(optimizer: Optimizer, strategy: Strategy, saved: dict[str, Any]) -> None:
    """torch would accept the state of another kind of optimizer, and fail a step later."""
    own, other = optimizer.param_groups[0].keys(), saved["param_groups"][0].keys()
    converts = isinstance(optimizer, AdamW8bit) and "betas" in other
    if isinstance(optimizer, torch.optim.AdamW) and "state_bits" in other:
        saved = to_torch(saved, optimizer.param_groups)
    elif not converts and own - other - {"initial_lr"} and other - own - {"initial_lr"}:
        raise ValueError(
            f"it was an optimizer with {sorted(other - own)}, not {sorted(own - other)}"
        )
    strategy.set_state(optimizer, saved)


def _load_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if saved.shape != tensor.shape:
        raise ValueError(f"its shape was {list(saved.shape)}, and is {list(tensor.shape)}")
    tensor.detach().copy_(saved)
