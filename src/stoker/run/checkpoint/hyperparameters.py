"""Keeping a hyperparameter that the user has changed when a checkpoint is loaded over it.

Beside its state, a checkpoint holds each optimizer's and scheduler's hyperparameters as the script
constructed them. Where the script now constructs them otherwise, the new value is kept.
"""

import copy
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_NOT_HYPERPARAMETERS = ("params", "param_names", "_last_lr")


def hyperparameters_of(obj: object) -> Any:
    """The part of an optimizer's or scheduler's state that the script decides. Else None."""
    if isinstance(obj, Optimizer):
        groups = [
            {key: _copy(value) for key, value in group.items() if key not in _NOT_HYPERPARAMETERS}
            for group in obj.param_groups
        ]
        return {"param_groups": groups}
    if isinstance(obj, LRScheduler):
        return copy.deepcopy(obj.state_dict())
    return None


def apply_changes(state: Any, old: Any, new: Any, path: str, changes: list[str]) -> Any:
    """`state` with each value that differs between `old` and `new`. `changes` gains a line each."""
    if all(isinstance(part, dict) for part in (state, old, new)) and old.keys() <= state.keys():
        changed = copy.copy(state)
        for key in old.keys() & new.keys() - set(_NOT_HYPERPARAMETERS):
            changed[key] = apply_changes(state[key], old[key], new[key], f"{path}.{key}", changes)
        if "lr" in old and "lr" in new:
            changed["lr"] = _learning_rate(state, old, new)
            # A scheduler that is yet to be made would copy `lr` here. OneCycleLR sets its own.
            was_copy = state.get("initial_lr") == old.get("initial_lr", old["lr"])
            if was_copy and "initial_lr" not in new:
                changed["initial_lr"] = _copy(new["lr"])
        return changed
    are_lists = all(isinstance(part, list) for part in (state, old, new))
    if are_lists and len(state) == len(old) == len(new):
        parts = enumerate(zip(state, old, new, strict=True))
        return [apply_changes(*three, f"{path}[{index}]", changes) for index, three in parts]
    if _as_lists(old) == _as_lists(new):
        return state
    changes.append(f"{path}: {_as_lists(old)} -> {_as_lists(new)}")
    return _copy(new)


def _learning_rate(group: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> Any:
    """A schedule may have moved the learning rate since the start, so it changes in proportion."""
    old_base, new_base = (
        float(start.get("max_lr", start.get("initial_lr", start["lr"]))) for start in (old, new)
    )
    if old_base == new_base:
        return group["lr"]
    if not old_base or group["lr"] == old["lr"]:
        return _copy(new["lr"])
    return group["lr"] * (new_base / old_base)


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _as_lists(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_as_lists(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
