"""Giving a changed schedule the learning rates of a run that had it from the start.

Most of torch's schedulers compute each rate from the one before, so new settings on top of an old
state give neither schedule: a cosine that has reached zero stays there. Instead, the schedulers
are set back to their start, and stepped as often as they had been.

The same is first done with the old settings. If that doesn't give the saved rate, the script did
more than step them, and the new rate keeps the same ratio to its schedule.
"""

import copy
import math
import re
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import (
    LambdaLR,
    LRScheduler,
    MultiplicativeLR,
    ReduceLROnPlateau,
    SequentialLR,
)

from stoker.run.checkpoint.format import Checkpoint
from stoker.run.checkpoint.serialize import unpack
from stoker.run.checkpoint.tracked import TrackedObjects

State = dict[str, Any]


class _Schedule(NamedTuple):
    """A tracked scheduler and three of its states."""

    scheduler: LRScheduler
    saved: State
    old_start: State | None  # as the checkpoint's script made it; None if of another class
    new_start: State


def restore_schedules(
    tracked: TrackedObjects, checkpoint: Checkpoint, *, has_new_length: bool
) -> Iterator[str]:
    """Follow the changed settings of each loaded optimizer and its schedulers. Yields warnings."""
    loaded = [each for each in tracked.values() if each.entry]
    for owner in loaded:
        if not isinstance(optimizer := owner.obj, Optimizer):
            continue
        own = [
            (each, each.obj)
            for each in loaded
            if isinstance(each.obj, LRScheduler)
            and not isinstance(each.obj, ReduceLROnPlateau)  # its rates follow from no settings
            and getattr(each.obj, "optimizer", None) is optimizer
        ]
        has_new_rate = any(re.search(r"(lr|momentum): ", change) for change in owner.changes)
        is_changed = has_new_rate or any(each.changes for each, _ in own)
        if len(own) == 1 and not is_changed and type(only := own[0][1]) is MultiplicativeLR:
            yield from _compare_factors(own[0][0].name, only)
        if not own or not (is_changed or has_new_length):
            continue
        read = partial(unpack, tensors=checkpoint.tensors, device=tracked.device)
        schedules = [
            _Schedule(
                scheduler,
                read(each.entry["state"]),
                read(each.entry["settings"]) if each.has_saved_class else None,
                each.hyperparameters,
            )
            for each, scheduler in own
        ]
        saved = read(owner.entry["state"]["param_groups"])
        groups = zip(optimizer.param_groups, owner.loaded_rates, strict=False)
        set_by_hand = [(group, float(group["lr"])) for group, lr in groups if group["lr"] != lr]
        first = schedules[0]
        if len(schedules) == 1 and type(first.scheduler) is LambdaLR and first.old_start:
            _reevaluate(first.scheduler, saved, first.saved["_last_lr"])
        elif len(schedules) == 1 and not is_changed and (part := _current_lambda(first)):
            _reevaluate(part, saved, first.saved["_last_lr"])
        elif is_changed and not _reschedule(optimizer, saved, schedules):
            yield (
                f"The schedule of {owner.name} has changed, and stepping "
                f"{' and '.join(each.name for each, _ in own)} from the start doesn't give the "
                "saved learning rate. The rates may not be those of a run that had the new "
                f"schedule all along. The next is {float(optimizer.param_groups[0]['lr']):.4g}."
            )
        for group, rate in set_by_hand:
            _set_rate(group, rate)


def _reschedule(
    optimizer: Optimizer, saved: Sequence[State], schedules: Sequence[_Schedule]
) -> bool:
    """Move a loaded optimizer, whose groups were `saved`, to the new schedules.

    Returns whether the rates are surely those of a run that had them from the start.
    """
    loaded = [_options(group) for group in optimizer.param_groups]
    states = [copy.deepcopy(each.scheduler.state_dict()) for each in schedules]
    old_starts = [each.old_start for each in schedules if _is_alike(each.old_start, each.new_start)]
    found = expected = [float(group["lr"]) for group in saved]
    try:
        if len(old_starts) == len(schedules):
            expected = _replay(optimizer, saved, schedules, old_starts)
        _replay(optimizer, loaded, schedules, [each.new_start for each in schedules])
    except (AttributeError, LookupError, TypeError, ValueError):  # say, `step` takes an argument
        for group, options in zip(optimizer.param_groups, loaded, strict=True):
            _set_options(group, options)
        for schedule, state in zip(schedules, states, strict=True):
            schedule.scheduler.load_state_dict(state)
        return False
    is_sure = True
    for group, was, replayed in zip(optimizer.param_groups, found, expected, strict=True):
        if not math.isclose(was, replayed, rel_tol=1e-6):
            is_sure = False
            group["lr"] *= was / replayed if replayed else 1
    return is_sure


def _compare_factors(name: str, scheduler: MultiplicativeLR) -> Iterator[str]:
    """A checkpoint holds nothing of its functions, so a new one shows only in their product."""
    parts = zip(scheduler.lr_lambdas, scheduler.base_lrs, scheduler.get_last_lr(), strict=False)
    for function, base, saved in parts:
        if not isinstance(function, FunctionType):  # an object may count its calls
            continue
        rate = math.prod(map(function, range(1, scheduler.last_epoch + 1)), start=float(base))
        if not math.isclose(rate, saved, rel_tol=1e-3):  # a tensor's product is in float32
            yield (
                f"The factors of {name} give a learning rate of {rate:.4g} by now, but the run "
                f"goes on from the saved {float(saved):.4g}. If you have changed its function and "
                "want the rates of a run that had it from the start, use a LambdaLR."
            )
            return


def _current_lambda(schedule: _Schedule) -> LambdaLR | None:
    """The part of a SequentialLR that is in charge, if it is a LambdaLR."""
    if not isinstance(schedule.scheduler, SequentialLR):
        return None
    index = bisect_right(schedule.saved["_milestones"], schedule.saved["last_epoch"])
    part = schedule.scheduler._schedulers[index]
    return part if type(part) is LambdaLR else None


def _reevaluate(scheduler: LambdaLR, saved: Sequence[State], last_rates: Sequence[Any]) -> None:
    """Take the rates from the scheduler's functions, of which a checkpoint holds nothing."""
    groups, functions = scheduler.optimizer.param_groups, scheduler.lr_lambdas
    parts = zip(groups, saved, last_rates, scheduler.base_lrs, functions, strict=False)
    for index, (group, saved_group, last_rate, base, function) in enumerate(parts):
        if saved_group["lr"] == last_rate:  # else the script has set it since
            rate = base * copy.deepcopy(function)(scheduler.last_epoch)  # an object may count calls
            _set_rate(group, rate)
            scheduler.get_last_lr()[index] = rate


def _replay(
    optimizer: Optimizer,
    groups: Sequence[State],
    schedules: Sequence[_Schedule],
    starts: Sequence[State | None],
) -> list[float]:
    for group, options in zip(optimizer.param_groups, groups, strict=True):
        _set_options(group, options)
        _set_rate(group, options["initial_lr"])
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
        for schedule, start in zip(schedules, starts, strict=True):
            schedule.scheduler.load_state_dict(copy.deepcopy(start or {}))
            _redo_first_step(schedule.scheduler, _steps(schedule.new_start))
        for schedule in schedules:
            for _ in range(_steps(schedule.saved) - _steps(schedule.new_start)):
                schedule.scheduler.step()
    return [float(group["lr"]) for group in optimizer.param_groups]


def _redo_first_step(scheduler: LRScheduler, epoch: int) -> None:
    """A scheduler's constructor takes a step, which sets the rate of the first update."""
    if parts := getattr(scheduler, "_schedulers", None):
        for part in parts[:1] if isinstance(scheduler, SequentialLR) else parts:
            _redo_first_step(part, epoch)
    else:
        scheduler.last_epoch = epoch - 1
        scheduler._initial_step()


def _steps(state: Mapping[str, Any]) -> int:
    return int(state["last_epoch"]) if "last_epoch" in state else _steps(state["_schedulers"][0])


def _is_alike(old: State | None, new: State) -> bool:
    """Whether two states are of the same kinds of scheduler, so that one loads as the other."""
    if old is None or old.keys() != new.keys():
        return False
    old_parts, new_parts = old.get("_schedulers", ()), new.get("_schedulers", ())
    return len(old_parts) == len(new_parts) and all(map(_is_alike, old_parts, new_parts))


def _options(group: Mapping[str, Any]) -> State:
    return copy.deepcopy({key: value for key, value in group.items() if key != "params"})


def _set_options(group: State, options: Mapping[str, Any]) -> None:
    parameters = group["params"]
    group.clear()
    group.update(_options(options), params=parameters)


def _set_rate(group: State, rate: float | torch.Tensor) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(float(rate))
    else:
        group["lr"] = float(rate)
