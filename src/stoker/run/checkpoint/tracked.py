"""The objects whose state goes into every checkpoint."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from stoker.errors import CheckpointError, StokerError
from stoker.run.checkpoint.hyperparameters import retune, settings_of
from stoker.run.checkpoint.serialize import Packer, unpack
from stoker.run.checkpoint.states import StateAccess, state_access
from stoker.run.checkpoint.store import Checkpoint

_CPU = torch.device("cpu")


class _Entry(NamedTuple):
    thing: object
    access: StateAccess
    settings: object
    loops_before: int  # calls of `Run.steps` that began before it was tracked


class Tracked:
    def __init__(self, device: torch.device) -> None:
        self.entries: dict[str, _Entry] = {}
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._device = device

    def add(self, name: str, thing: object, loops_before: int) -> None:
        entry = _Entry(thing, state_access(name, thing), settings_of(thing), loops_before)
        if not isinstance(thing, nn.Module):  # whose lazy layers have no tensors yet
            Packer().pack(entry.access.get(), name)  # to fail now rather than at the first save
        self.entries[name] = entry
        things = [entry.thing for entry in self.entries.values()]
        self.modules = [thing for thing in things if isinstance(thing, nn.Module)]
        self.optimizers = [thing for thing in things if isinstance(thing, Optimizer)]

    def optimized(self) -> list[torch.Tensor]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    def pack(self, packer: Packer) -> dict[str, Any]:
        return {
            name: {
                "class": type(entry.thing).__name__,
                "state": packer.pack(entry.access.get(), name),
                "settings": packer.pack(entry.settings, f"{name} settings"),
                "loops_before": entry.loops_before,
            }
            for name, entry in self.entries.items()
        }

    def restore(self, name: str, checkpoint: Checkpoint) -> list[str]:
        """Put the saved state back. Returns the settings that the script has changed since."""
        entry, saved = self.entries[name], checkpoint.state["tracked"][name]
        # A module copies what it loads, and a second copy on the GPU might not fit.
        device = _CPU if isinstance(entry.thing, nn.Module) else self._device
        state = unpack(saved["state"], checkpoint.tensors, device)
        changes: list[str] = []
        try:
            if entry.settings is not None:
                if saved.get("class", now := type(entry.thing).__name__) != now:
                    changes.append(f"{name}: {saved['class']} -> {now}")
                then = unpack(saved["settings"], checkpoint.tensors, device)
                state = retune(state, then, entry.settings, name, changes)
            entry.access.put(state)
        except (StokerError, RuntimeError, ValueError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"{checkpoint.path} doesn't fit what is tracked as {name}: {str(error).strip()}\n"
                "Change it back, or start again (--restart, or another folder)."
            ) from error
        return sorted(changes)

    def diverged(self) -> str | None:
        """The name of a trained weight that is NaN or has overflowed, if there is one."""
        for name, entry in self.entries.items():
            weights = (
                entry.thing.named_parameters(name) if isinstance(entry.thing, nn.Module) else ()
            )
            for path, weight in weights:
                trained = weight.requires_grad and weight.is_floating_point() and weight.numel()
                # Minus infinity is let through, as some models forbid a choice with it.
                if trained and not weight.detach().max() < math.inf:
                    return path
        return None
