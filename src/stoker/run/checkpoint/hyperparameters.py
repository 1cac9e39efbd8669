"""Letting a changed hyperparameter outlive the state that is restored over it.

A checkpoint also holds each optimizer's and scheduler's settings as the script made them. Where
the script now makes them otherwise, the user has changed something, and the new value wins.
"""

import copy
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_NOT_SETTINGS = ("params", "param_names", "_last_lr")


def settings_of(thing: object) -> Any:
    """The part of the state that the script decides, or None where there is no telling."""
    if isinstance(thing, Optimizer):
        groups = [
            {key: _copy(value) for key, value in group.items() if key not in _NOT_SETTINGS}
            for group in thing.param_groups
        ]
        return {"param_groups": groups}
    if isinstance(thing, LRScheduler):
        return copy.deepcopy(thing.state_dict())
    return None


def retune(state: Any, then: Any, now: Any, path: str, changes: list[str]) -> Any:
    """`state` with whatever differs between `then` and `now`, each described in `changes`."""
    if all(isinstance(part, dict) for part in (state, then, now)) and then.keys() <= state.keys():
        retuned = copy.copy(state)
        for key in then.keys() & now.keys() - set(_NOT_SETTINGS):
            retuned[key] = retune(state[key], then[key], now[key], f"{path}.{key}", changes)
        if "lr" in then and "lr" in now:
            retuned["lr"] = _rate(state, then, now)
            if "initial_lr" in state and "initial_lr" not in now:  # the scheduler is yet to be made
                retuned["initial_lr"] = _copy(now["lr"])
        return retuned
    are_lists = all(isinstance(part, list) for part in (state, then, now))
    if are_lists and len(state) == len(then) == len(now):
        parts = enumerate(zip(state, then, now, strict=True))
        return [retune(*three, f"{path}[{index}]", changes) for index, three in parts]
    if _plain(then) == _plain(now):
        return state
    changes.append(f"{path}: {_plain(then)} -> {_plain(now)}")
    return _copy(now)


def _rate(group: dict[str, Any], then: dict[str, Any], now: dict[str, Any]) -> Any:
    """A schedule may have moved the rate since the start, so it changes in proportion."""
    old, new = (
        float(start.get("max_lr", start.get("initial_lr", start["lr"]))) for start in (then, now)
    )
    if old == new:
        return group["lr"]
    return _copy(now["lr"]) if not old or group["lr"] == then["lr"] else group["lr"] * (new / old)


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
