"""Taking the state of each kind of thing that a run can track, and putting it back."""

import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from stoker.errors import ConfigError
from stoker.optim import AdamW8bit
from stoker.optim.convert import to_torch
from stoker.weights.module_state import plain_name, plain_state


class StateAccess(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]


def state_access(name: str, thing: Any) -> StateAccess:
    match thing:
        case nn.Module():
            return StateAccess(partial(plain_state, thing), partial(_load_module, thing))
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


def _load_module(module: nn.Module, saved: Mapping[str, Any]) -> None:
    state = module.state_dict()  # reused for the layers' version numbers, which hang on it
    own_names = {plain_name(module, key): key for key in state}
    state.clear()
    state.update({own_names.get(name, name): value for name, value in saved.items()})
    module.load_state_dict(state)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch would take another optimizer's state without a word, and fail a step later."""
    own, other = optimizer.param_groups[0].keys(), saved["param_groups"][0].keys()
    converts = isinstance(optimizer, AdamW8bit) and "betas" in other
    if isinstance(optimizer, torch.optim.AdamW) and "state_bits" in other:
        saved = to_torch(saved, optimizer.param_groups)
    elif not converts and own - other - {"initial_lr"} and other - own - {"initial_lr"}:
        raise ValueError(
            f"it was an optimizer with {sorted(other - own)}, not {sorted(own - other)}"
        )
    optimizer.load_state_dict(saved)


def _load_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if saved.shape != tensor.shape:
        raise ValueError(f"its shape was {list(saved.shape)}, and is {list(tensor.shape)}")
    tensor.detach().copy_(saved)
