"""Slips in a loop that raise nothing, and would go unnoticed until a resume or a resize.

Those that cost time to look for are looked for once, in a process's first steps.
"""

import math
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker.data import ShardedLoader
from stoker.run.checkpoint.tracked import Tracked
from stoker.run.distributed.group import Meeting
from stoker.run.logs import Journal
from stoker.run.steps import Stage


class Slips:
    def __init__(self, stage: Stage, tracked: Tracked, journal: Journal) -> None:
        self._stage, self._tracked, self._warn = stage, tracked, journal.warn
        self._uncleared: list[torch.Tensor] = []
        self._saw_gradient = False
        self._sources: WeakSet[ShardedLoader[Any]] = WeakSet()
        self._modes: dict[nn.Module, bool] = {}  # whether each trained in the loop's first step
        self._modes_due: float = 0  # the step before which they are not compared again

    def before_loop(self, source: object) -> None:
        self._modes.clear()
        if isinstance(source, ShardedLoader) and source not in self._sources:
            self._sources.add(source)
            if source.cursor and all(source is not e.thing for e in self._tracked.entries.values()):
                self._warn(
                    f"The data was read before run.steps, so its epoch starts at batch "
                    f"{source.cursor}. To look at a batch, take it from the original loader."
                )

    def before_backward(self) -> None:
        if self._stage.meter.step >= self._modes_due:
            self._modes_due = self._stage.meter.step + 1
            self._compare_modes()
        uncleared, self._uncleared = self._uncleared, []
        if uncleared and all(map(_has_gradient, uncleared)):
            self._warn(
                "The last step's gradients were not cleared, and no checkpoint holds them. Call "
                "optimizer.zero_grad() in every step. To accumulate, set batches_per_step."
            )

    def after_whole_gradient(self) -> None:
        if self._saw_gradient:
            return
        self._saw_gradient = True
        if self._stage.group.world_size > 1 and (count := self._count_unshared()):
            self._warn(
                f"The gradients of {count} parameters differ between ranks, so each will train its "
                "own copy. Pass their model to run.wrap, and call what that returns."
            )

    def after_first_step(self, *, needs_weighing: bool) -> None:
        """`needs_weighing` says that a step has several batches, or that a rank has a filler."""
        if not (self._saw_gradient or self._stage.replicas.models or self._tracked.optimizers):
            return  # a loop that trains nothing
        self._uncleared = list(filter(_has_gradient, self._tracked.optimized()))
        if needs_weighing and self._tracked.optimizers and not self._saw_gradient:
            self._warn(
                "A step went by without run.backward. Call it instead of loss.backward(), which "
                "adds up a step's batches rather than averaging them, and gives fillers weight."
            )
        if missing := list(self._untracked()):
            self._warn(
                f"run.track was not given {' or '.join(missing)}. What it isn't given is in no "
                "checkpoint, and starts anew when the run resumes."
            )

    def _compare_modes(self) -> None:
        for model in self._stage.replicas.models:
            if self._modes.setdefault(model, model.training) != model.training:
                self._modes_due = math.inf
                now, first = ("train", "eval") if model.training else ("eval", "train")
                self._warn(
                    f"{type(model).__name__} began this loop in {first} mode and is now in {now} "
                    "mode, which no checkpoint holds. Call model.train() at the top of each step."
                )

    def _count_unshared(self) -> int:
        gradients = [parameter.grad for parameter in self._stage.parameters()]
        sizes = [0.0 if each is None else float(each.abs().float().norm()) for each in gradients]
        by_rank = self._stage.group.collect(Meeting.BACKWARD, sizes)
        return sum(max(each) > 1.001 * min(each) for each in zip(*by_rank, strict=False))

    def _untracked(self) -> Iterator[str]:
        things = [entry.thing for entry in self._tracked.entries.values()]
        known = nn.Module | Optimizer | LRScheduler
        if any(hasattr(thing, "state_dict") and not isinstance(thing, known) for thing in things):
            return  # an object of the user's own may hold any of them
        if not self._tracked.modules and not any(torch.is_tensor(thing) for thing in things):
            yield "the model"
        if not self._tracked.optimizers:
            yield "the optimizer"
        # torch's schedulers leave this mark on their optimizer.
        scheduled = (hasattr(o.step, "_wrapped_by_lr_sched") for o in self._tracked.optimizers)
        if any(scheduled) and not any(isinstance(thing, LRScheduler) for thing in things):
            yield "the scheduler"


def _has_gradient(parameter: torch.Tensor) -> bool:
    return parameter.grad is not None and bool(parameter.grad.any())
