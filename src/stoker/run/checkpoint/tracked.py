"""The objects that a run tracks, and how the state of each kind is read and loaded."""

import copy
import math
import random
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker.dtensors import local
from stoker.errors import CheckpointError, ConfigError, StokerError
from stoker.run.checkpoint.containers import Container, fill_tensor
from stoker.run.checkpoint.format import Checkpoint
from stoker.run.checkpoint.hyperparameters import (
    add_scheduler_settings,
    apply_changes,
    hyperparameters_of,
)
from stoker.run.checkpoint.modules import load_module, module_state
from stoker.run.checkpoint.optimizers import dtypes_if_mixed, load_optimizer, parameters_of
from stoker.run.checkpoint.placement import OptimizerPlacement, Placement
from stoker.run.checkpoint.serialize import Keys, Packer, is_plain, same_state, unpack
from stoker.run.checkpoint.trainable import Named, ParamGroups
from stoker.run.distributed.strategy import Strategy
from stoker.weights.module_state import plain_name

_CPU = torch.device("cpu")


class TrackedObject:
    """`loops_before` counts the calls of `Run.steps` that began before it was tracked."""

    def __init__(
        self, name: str, obj: object, loops_before: int, strategy: Strategy, device: torch.device
    ) -> None:
        self.name, self.obj, self.loops_before = name, obj, loops_before
        self.is_sharded = strategy.is_sharded(obj)
        self.container: Container | None = None
        self._groups: ParamGroups | None = None
        self.state, self._set_state = self._accessors(obj, strategy)
        self.hyperparameters = self._as_constructed = hyperparameters_of(obj)
        # A module or a shard copies what it loads, and a second copy on the GPU might not fit.
        self._copies = isinstance(obj, nn.Module) or self.is_sharded
        self._device = device
        self.start: str | None = None  # see `ranks.note_starts`
        # Of the last load:
        self.entry: Mapping[str, Any] = {}
        self.changes: list[str] = []  # hyperparameters that the script now sets otherwise
        self.casts: list[tuple[Keys, torch.dtype, torch.dtype]] = []  # see `Placement`
        self.loaded_rates: list[Any] = []
        self._parameter_types: list[tuple[torch.device, torch.dtype, type]] = []
        # Fail now rather than at the first save. A module's lazy layers have no tensors yet.
        if not isinstance(obj, nn.Module):
            Packer().pack(self.state(), name)

    @property
    def has_saved_class(self) -> bool:
        return bool(self.entry.get("class", kind := type(self.obj).__name__) == kind)

    @property
    def has_converted_parameters(self) -> bool:
        """Whether an optimizer's parameters have another dtype or device than at its last load."""
        types = _types_of_parameters(self.obj)
        return len(types) == len(self._parameter_types) and types != self._parameter_types

    def add_scheduler(self, scheduler: LRScheduler) -> None:
        self.hyperparameters = add_scheduler_settings(self._as_constructed, scheduler)

    def named_tensors(self) -> Named:
        """Those that could be trained. An optimizer's belong to something else."""
        if isinstance(self.obj, nn.Module):
            return _named_parameters(self.name, self.obj)
        if self.container:
            return {self.name + path: each for path, each in self.container.tensors().items()}
        return {self.name: self.obj} if isinstance(self.obj, torch.Tensor) else {}

    def pack(self, packer: Packer, parameters: Named) -> dict[str, Any]:
        state = self.state()
        entry = {
            "class": type(self.obj).__name__,
            "state": packer.pack(state, self.name),
            "settings": packer.pack(self.hyperparameters, f"{self.name} settings"),
            "loops_before": self.loops_before,
        }
        if self.container:
            entry["history"] = self.container.history(parameters)
        if isinstance(self.obj, Optimizer) and (dtypes := dtypes_if_mixed(self.obj, state)):
            entry["dtypes"] = dtypes
        if self._groups and (names := self._groups.changed_names(parameters)):
            entry["groups"], removed = names, self._groups.removed()
            states = {name: removed[p] for name, p in parameters.items() if p in removed}
            entry["removed"] = packer.pack(states, f"{self.name} removed")
        return entry

    def load(
        self,
        checkpoint: Checkpoint,
        entry: Mapping[str, Any],
        parameters: Callable[[], Named],
        *,
        in_place: bool = True,
    ) -> None:
        """Load the saved state, unless that was done and the object has not changed since.

        A hyperparameter that the script now sets otherwise keeps its new value.
        """
        was_loaded, self.entry, self.start, changes = bool(self.entry), entry, None, []
        read = partial(unpack, tensors=checkpoint.tensors, device=self._device)
        try:
            if self._groups and "groups" in entry:
                groups = {"param_groups": read(entry["state"]["param_groups"])}
                self._groups.restore(entry["groups"], parameters(), groups)
            # An optimizer's state follows its parameters to another device or dtype.
            types = _types_of_parameters(self.obj)
            may_skip = was_loaded and types == self._parameter_types
            place = self._placement(entry, parameters, was_loaded=may_skip, in_place=in_place)
            state = read(entry["state"], device=_CPU if self._copies else self._device, place=place)
            if self.hyperparameters is not None:
                if not self.has_saved_class:
                    changes.append(f"{self.name}: {entry['class']} -> {type(self.obj).__name__}")
                old, new = read(entry["settings"]), self.hyperparameters
                if self._groups and "groups" in entry:
                    old, new = self._groups.aligned(old), self._groups.aligned(new)
                state = apply_changes(state, old, new, self.name, changes)
            may_skip = may_skip and in_place and not place.has_written
            is_same = may_skip and same_state(state, self.state(), any_device=self._copies)
            if self.container:
                self.container.fill(state, entry.get("history", {}), parameters(), is_same=is_same)
            elif not is_same:
                self._set_state(state)
        except (StokerError, RuntimeError, ValueError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"{checkpoint.path} doesn't fit what is tracked as {self.name}: "
                f"{str(error).strip()}\n"
                "Change it back, or start again (--restart, or another folder)."
            ) from error
        self.changes, self._parameter_types = sorted(changes), types
        if not is_same and place.were_overwritten():
            self.load(checkpoint, entry, parameters, in_place=False)
        self.casts = place.casts if isinstance(place, Placement) else []
        if isinstance(self.obj, Optimizer):
            self.loaded_rates = [copy.deepcopy(group.get("lr")) for group in self.obj.param_groups]
            if entry.get("removed"):
                place = OptimizerPlacement(named := parameters(), {}, is_8bit=_is_8bit(entry))
                removed = read(entry["removed"], place=place)
                self.obj.state.update({named[n]: removed[n] for n in removed if n in named})

    def _load_optimizer(
        self, optimizer: Optimizer, strategy: Strategy, state: dict[str, Any]
    ) -> None:
        dtypes = self.entry.get("dtypes", ()) if self.has_saved_class else ()
        load_optimizer(optimizer, strategy, state, dtypes)

    def _placement(
        self,
        entry: Mapping[str, Any],
        parameters: Callable[[], Named],
        *,
        was_loaded: bool,
        in_place: bool,
    ) -> Placement | OptimizerPlacement:
        if isinstance(self.obj, Optimizer):
            by_index, own = dict(enumerate(parameters_of(self.obj))), was_loaded and self.state()
            return OptimizerPlacement(by_index, own, is_8bit=_is_8bit(entry))
        own = self.state()  # which also makes FSDP put its shards back
        fillable = self._fillable(entry) if in_place else lambda _: None
        return Placement(own, fillable, cache(lambda: list(parameters().values())))

    def _fillable(self, entry: Mapping[str, Any]) -> Callable[[Keys], object]:
        """Finds the tensor that loading a value of the state is known to copy it into."""
        if isinstance(module := self.obj, nn.Module):
            named = [
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            ]
            by_keys: dict[Keys, object] = {(plain_name(module, n),): each for n, each in named}
            return by_keys.get
        if self.container:
            kept = self.container.kept_tensors(entry.get("history", {}))
            return lambda keys: kept.get("".join(f"[{key!r}]" for key in keys))
        return lambda keys: None if keys else self.obj

    def _accessors(
        self, obj: Any, strategy: Strategy
    ) -> tuple[Callable[[], Any], Callable[[Any], object]]:
        """The functions that get and set the state of `obj`."""
        match obj:
            case nn.Module():
                return partial(module_state, obj, strategy), partial(load_module, obj, strategy)
            case Optimizer():
                self._groups = groups = ParamGroups(obj)
                return partial(groups.state_dict, strategy), partial(
                    self._load_optimizer, obj, strategy
                )
            case object(state_dict=get_state, load_state_dict=set_state):
                return get_state, set_state
            case torch.Tensor():
                return obj.detach, partial(fill_tensor, obj)
            case torch.Generator() | np.random.RandomState():
                return obj.get_state, obj.set_state
            case np.random.Generator(bit_generator=bits):
                return lambda: bits.state, partial(setattr, bits, "state")
            case random.Random():
                return obj.getstate, obj.setstate
            case dict() | list():
                self.container = Container(obj)
                return obj.copy, lambda _: None  # `load` fills it, as that takes more than a state
        raise ConfigError(
            f"run.track: {self.name} is a {type(obj).__name__}. Expected something with state_dict "
            "and load_state_dict, a tensor, a random generator, or a dict or list, which can hold "
            "plain values."
        )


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
        return [each for optimizer in self.optimizers for each in parameters_of(optimizer)]

    def parameters(self) -> Iterable[torch.Tensor]:
        """Of the wrapped models, the tracked modules and the tracked optimizers, each once."""
        modules = dict.fromkeys([*self._strategy.models, *self.modules])
        of_modules = [parameter for module in modules for parameter in module.parameters()]
        return dict.fromkeys([*of_modules, *self.optimized_parameters()])

    def named_tensors(self) -> dict[str, torch.Tensor]:
        """Of the tracked objects and the wrapped models, by names that hold on any world size."""
        named = {name: t for each in self.values() for name, t in each.named_tensors().items()}
        for index, model in enumerate(self._strategy.models, 1):
            named |= _named_parameters(f"wrapped model {index}", model)
        return named

    def with_optimized(self, named: Named) -> dict[str, torch.Tensor]:
        """`named`, and the parameters that only an optimizer gives access to."""
        known = set(named.values())
        return dict(named) | {
            f"parameter {index} of {name}": parameter
            for name, each in self.items()
            for index, parameter in enumerate(parameters_of(each.obj))
            if parameter not in known
        }


def find_diverged_weight(parameters: Named) -> str | None:
    """The name of a trained weight that holds NaN or infinity on this rank, if there is one."""
    names = {weight: name for name, weight in reversed(list(parameters.items()))}
    for weight, name in reversed(names.items()):
        is_trained = weight.requires_grad and weight.is_leaf and weight.is_floating_point()
        if not is_trained or is_lazy(weight) or not is_plain(shard := local(weight).detach()):
            continue
        if shard.numel() and not all(map(math.isfinite, shard.aminmax())):
            return name
    return None


def _types_of_parameters(optimizer: object) -> list[tuple[torch.device, torch.dtype, type]]:
    return [(each.device, each.dtype, type(each)) for each in parameters_of(optimizer)]


def _named_parameters(prefix: str, module: nn.Module) -> dict[str, torch.Tensor]:
    return {f"{prefix}.{plain_name(module, name)}": p for name, p in module.named_parameters()}


def _is_8bit(entry: Mapping[str, Any]) -> bool:
    return any("state_bits" in group for group in entry["state"].get("param_groups", ()))
