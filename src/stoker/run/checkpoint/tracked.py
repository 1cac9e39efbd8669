"""The objects that a run tracks, and how the state of each kind is read and loaded."""

import math
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from stoker.errors import CheckpointError, ConfigError, StokerError
from stoker.optim import AdamW8bit
from stoker.optim.convert import to_torch
from stoker.run.checkpoint.hyperparameters import apply_changes, hyperparameters_of
from stoker.run.checkpoint.serialize import Packer, same_state, unpack
from stoker.run.checkpoint.store import Checkpoint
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
        self._device, self._is_loaded = device, False
        self._parameter_types: list[tuple[torch.device, torch.dtype]] = []  # at the last load
        # Fail now rather than at the first save. A module's lazy layers have no tensors yet.
        if not isinstance(obj, nn.Module):
            Packer().pack(self._get_state(), name)

    def state(self) -> Any:
        return self._get_state()

    def pack(self, packer: Packer) -> dict[str, Any]:
        return {
            "class": type(self.obj).__name__,
            "state": packer.pack(self._get_state(), self.name),
            "settings": packer.pack(self._hyperparameters, f"{self.name} settings"),
            "loops_before": self.loops_before,
        }

    def load(self, checkpoint: Checkpoint) -> list[str]:
        """Load the saved state, unless that was done and the object has not changed since.

        A hyperparameter that the script now sets otherwise keeps its new value, and is returned.
        """
        saved, changes = checkpoint.state["tracked"][self.name], []
        # A module copies what it loads, and a second copy on the GPU might not fit.
        is_module = isinstance(self.obj, nn.Module)
        state = checkpoint.tracked_state(self.name, _CPU if is_module else self._device)
        # Loading an optimizer also casts its state to the device and dtype of its parameters.
        types = [(each.device, each.dtype) for each in _parameters_of(self.obj)]
        try:
            if self._hyperparameters is not None:
                if saved.get("class", kind := type(self.obj).__name__) != kind:
                    changes.append(f"{self.name}: {saved['class']} -> {kind}")
                old = unpack(saved["settings"], checkpoint.tensors, self._device)
                state = apply_changes(state, old, self._hyperparameters, self.name, changes)
            may_skip = self._is_loaded and types == self._parameter_types
            if not (may_skip and same_state(state, self._get_state(), any_device=is_module)):
                self._set_state(state)
        except (StokerError, RuntimeError, ValueError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"{checkpoint.path} doesn't fit what is tracked as {self.name}: "
                f"{str(error).strip()}\n"
                "Change it back, or start again (--restart, or another folder)."
            ) from error
        self._is_loaded, self._parameter_types = True, types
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
