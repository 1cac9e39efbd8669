"""Loading an optimizer, whose `load_state_dict` checks too little and alters some values.

torch casts every tensor of a parameter's state to that parameter's dtype, which rounds float32
master weights. It also turns a string into a generator's repr, and drops a deque's `maxlen`.
"""

import warnings
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from stoker.optim import AdamW8bit
from stoker.optim.convert import to_torch
from stoker.run.distributed.strategy import Strategy


def parameters_of(optimizer: object) -> list[torch.Tensor]:
    groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def dtypes_if_mixed(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> list[str]:
    """The dtype of each parameter, if any has state of another. Otherwise nothing.

    Nothing, too, if `state_dict` has other dtypes than the optimizer, which may rely on the cast.
    """
    parameters = parameters_of(optimizer)
    is_mixed = False
    for index, parameter in enumerate(parameters):
        held = Counter(_cast_dtypes(optimizer.state.get(parameter)))
        if Counter(_cast_dtypes(_saved_state(state_dict, index))) - held:
            return []
        is_mixed |= bool(held.keys() - {parameter.dtype})
    return [str(each.dtype) for each in parameters] if is_mixed else []


def load_optimizer(
    optimizer: Optimizer, strategy: Strategy, saved: dict[str, Any], dtypes: Sequence[str]
) -> None:
    """`dtypes` is from `dtypes_if_mixed`. The state of a parameter whose dtype differs is cast."""
    saved = _converted(optimizer, saved)
    with warnings.catch_warnings():
        if dtypes:
            warnings.filterwarnings("ignore", ".*currently casts non-step state", FutureWarning)
        strategy.set_state(optimizer, saved)
    for index, parameter in enumerate(parameters_of(optimizer)):
        if parameter in optimizer.state:
            is_unchanged = index < len(dtypes) and dtypes[index] == str(parameter.dtype)
            cast_to = parameter.dtype if is_unchanged else None
            loaded = optimizer.state[parameter]
            optimizer.state[parameter] = _as_saved(loaded, _saved_state(saved, index), cast_to)


def _converted(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """torch would accept the state of another kind of optimizer, and fail a step later."""
    own, other = optimizer.param_groups[0].keys(), saved["param_groups"][0].keys()
    converts = isinstance(optimizer, AdamW8bit) and "betas" in other
    if isinstance(optimizer, torch.optim.AdamW) and "state_bits" in other:
        return to_torch(saved, optimizer.param_groups)
    if not converts and own - other - {"initial_lr"} and other - own - {"initial_lr"}:
        raise ValueError(
            f"it was an optimizer with {sorted(other - own)}, not {sorted(own - other)}"
        )
    return saved


def _saved_state(state_dict: Mapping[str, Any], index: int) -> object:
    """None for a parameter without state, or an optimizer with a layout of its own."""
    by_index = state_dict.get("state")
    return by_index.get(index) if isinstance(by_index, Mapping) else None


def _cast_dtypes(state: object) -> Iterator[torch.dtype]:
    """Those of the tensors that torch casts: all but `step`."""
    if isinstance(state, torch.Tensor):
        yield state.dtype
    elif isinstance(state, Mapping):
        yield from _cast_dtypes([value for key, value in state.items() if key != "step"])
    elif isinstance(state, list | tuple | deque):
        for item in state:
            yield from _cast_dtypes(item)


def _as_saved(loaded: Any, saved: Any, cast_to: torch.dtype | None) -> Any:
    """`loaded`, without torch's changes. A tensor's cast is undone only if it was to `cast_to`."""
    match loaded, saved:
        case torch.Tensor(), torch.Tensor() if loaded.shape == saved.shape:
            return saved.to(loaded.device) if loaded.dtype == cast_to != saved.dtype else loaded
        case str(), str() if loaded.startswith("<generator object"):
            return saved
        case dict(), dict():
            for key in loaded.keys() & saved.keys() - {"step"}:
                loaded[key] = _as_saved(loaded[key], saved[key], cast_to)
        case _ if type(loaded) is type(saved) in (list, tuple, deque) and len(loaded) == len(saved):
            items = [_as_saved(*pair, cast_to) for pair in zip(loaded, saved, strict=True)]
            return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
    return loaded
