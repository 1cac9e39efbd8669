"""Taking the state of each kind of thing that a run can track, and putting it back."""

import random
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from stoker.errors import ConfigError


class StateAccess(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]


def state_access(name: str, thing: Any) -> StateAccess:
    match thing:
        case nn.Module():
            return StateAccess(partial(_module_state, thing), partial(_load_module, thing))
        case torch.optim.Optimizer():
            return StateAccess(thing.state_dict, partial(_load_optimizer, thing))
        case object(state_dict=get, load_state_dict=put):
            return StateAccess(get, put)
        case torch.Tensor():
            return StateAccess(thing.detach, partial(_load_tensor, thing))
        case torch.Generator() | np.random.RandomState():
            return StateAccess(thing.get_state, thing.set_state)
        case np.random.Generator(bit_generator=bits):
            return StateAccess(lambda: bits.state, partial(setattr, bits, "state"))
        case random.Random():
            return StateAccess(thing.getstate, thing.setstate)
        case dict():
            return StateAccess(thing.copy, thing.update)
    raise ConfigError(
        f"run.track: {name} is a {type(thing).__name__}. Expected something with state_dict and "
        "load_state_dict, a tensor, a random generator, or a dict, which can hold plain values."
    )


def _module_state(module: nn.Module) -> dict[str, Any]:
    return {_plain_name(module, key): value for key, value in module.state_dict().items()}


def _load_module(module: nn.Module, saved: Mapping[str, Any]) -> None:
    state = module.state_dict()  # reused for the layers' version numbers, which hang on it
    own_names = {_plain_name(module, key): key for key in state}
    state.clear()
    state.update({own_names.get(name, name): value for name, value in saved.items()})
    module.load_state_dict(state)


def _plain_name(module: nn.Module, key: str) -> str:
    """A `state_dict` key without what DDP and torch.compile add to it, at any depth."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")  # slow to import, if nothing did yet
    compiled = (compiler.OptimizedModule,) if compiler else ()
    kept = []
    owner: object = module
    for part in key.split("."):
        is_wrapper = isinstance(owner, (DistributedDataParallel, DataParallel, *compiled))
        if not (is_wrapper and part in ("module", "_orig_mod")):
            kept.append(part)
        owner = getattr(owner, part, None)
    return ".".join(kept)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch would take another optimizer's state without a word, and fail a step later."""
    own, other = optimizer.param_groups[0].keys(), saved["param_groups"][0].keys()
    if own - other - {"initial_lr"} and other - own - {"initial_lr"}:
        raise ValueError(
            f"it was an optimizer with {sorted(other - own)}, not {sorted(own - other)}"
        )
    optimizer.load_state_dict(saved)


def _load_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if saved.shape != tensor.shape:
        raise ValueError(f"its shape was {list(saved.shape)}, and is {list(tensor.shape)}")
    tensor.detach().copy_(saved)
