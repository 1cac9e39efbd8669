"""Keeping a hyperparameter that the user has changed when a checkpoint is loaded over it.

Beside its state, a checkpoint holds each optimizer's and scheduler's hyperparameters as the script
constructed them. Where the script now constructs them otherwise, the new value is kept.
"""

import copy
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

_NOT_HYPERPARAMETERS = ("params", "param_names", "_last_lr")
# OneCycleLR keeps its settings in the optimizer's groups.
_ONE_CYCLE_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")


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


def add_scheduler_settings(hyperparameters: Any, scheduler: LRScheduler) -> Any:
    """An optimizer's hyperparameters, with those that a scheduler made later has put there."""
    if not _has_one_cycle(scheduler):
        return hyperparameters
    pairs = zip(scheduler.optimizer.param_groups, hyperparameters["param_groups"], strict=False)
    groups = [{k: _copy(now[k]) for k in _ONE_CYCLE_KEYS if k in now} | own for now, own in pairs]
    return {"param_groups": groups}


def without_rates(hyperparameters: Any) -> Any:
    """Without `_last_lr`, which depends on whether the optimizer had been restored."""
    if isinstance(hyperparameters, dict):
        return {k: without_rates(v) for k, v in hyperparameters.items() if k != "_last_lr"}
    if isinstance(hyperparameters, list):
        return [without_rates(item) for item in hyperparameters]
    return hyperparameters


def apply_changes(state: Any, old: Any, new: Any, path: str, changes: list[str]) -> Any:
    """`state` with each value that differs between `old` and `new`. `changes` gains a line each."""
    # A dict with other keys than names, such as MultiStepLR's milestones, is one value.
    if all(map(_has_names, (state, old, new))) and old.keys() <= state.keys():
        changed = copy.copy(state)
        old = {key: state[key] for key in _ONE_CYCLE_KEYS if key in state and key in new} | old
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
    is_by_group = path.endswith((".param_groups", ".base_lrs"))  # a run may have added groups
    if are_lists and len(old) == len(new) and (is_by_group or len(state) == len(old)):
        parts = enumerate(zip(state, old, new, strict=False))
        items = [apply_changes(*three, f"{path}[{index}]", changes) for index, three in parts]
        return items + state[len(items) :]
    if _as_lists(old) == _as_lists(new):
        return state
    changes.append(f"{path}: {_as_lists(old)} -> {_as_lists(new)}")
    return _copy(new)


def _learning_rate(group: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> Any:
    """A schedule may have moved the learning rate since the start, so it changes in proportion."""
    key = next(key for key in ("max_lr", "initial_lr", "lr") if key in old and key in new)
    old_base, new_base = float(old[key]), float(new[key])
    if old_base == new_base:
        return group["lr"]
    if not old_base or group["lr"] == old["lr"]:
        return _copy(new["lr"])
    return group["lr"] * (new_base / old_base)


def _has_names(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)


def _has_one_cycle(scheduler: LRScheduler) -> bool:
    parts = getattr(scheduler, "_schedulers", ())  # of a SequentialLR or a ChainedScheduler
    return isinstance(scheduler, OneCycleLR) or any(map(_has_one_cycle, parts))


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _as_lists(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_as_lists(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
