"""Noticing learning rates that follow a schedule whose state is in no checkpoint.

An optimizer shows nothing of a `ReduceLROnPlateau`, of a second scheduler or of a script's own
counter. So its rates are compared, at each update and at the end of each step, with what its
tracked schedulers would have made of them. A script that computes them from the step's number
differs from those too, but it assigns them every time, and goes on after a resume where it was.
"""

import copy
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from stoker.run.checkpoint.tracked import TrackedObjects
from stoker.run.logs import TextLog

# The part of a loop that ends when the rates are read.
Phase = Literal["before the update", "after the update", "between loops"]
_Epochs = dict[LRScheduler, int]  # how often each of an optimizer's schedulers has stepped

# Each computes a rate from the one before, and so carries on whatever else has done to it.
_RECURSIVE = (
    lr_scheduler.ConstantLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.StepLR,
)
_ADVICE = (
    "If the script computes it from step.number or from tracked state, a resume is exact. If it "
    "comes from a scheduler, such as ReduceLROnPlateau, or from a counter, pass that to run.track: "
    "otherwise it starts anew when the run resumes."
)


class LearningRateCheck:
    """It says nothing of an optimizer that `is_accounted_for` in another way."""

    def __init__(
        self, tracked: TrackedObjects, log: TextLog, is_accounted_for: Callable[[Optimizer], bool]
    ) -> None:
        self._tracked, self._log, self._is_accounted_for = tracked, log, is_accounted_for
        self._histories: dict[Optimizer, _History] = {}
        self._reported: set[str] = set()
        self._steps = 0  # in this process

    def begin_loop(self) -> None:
        earlier, self._histories = self._histories if self._steps else {}, {}
        for name, each in self._tracked.items():
            if isinstance(optimizer := each.obj, Optimizer):
                if optimizer in earlier:
                    self._histories[optimizer] = earlier[optimizer]
                    self._compare(optimizer, "between loops", "between two loops")
                else:
                    self._histories[optimizer] = _History(name, optimizer, self._epochs(optimizer))

    def after_update(self, optimizer: Optimizer) -> None:
        if history := self._histories.get(optimizer):
            history.has_updated = True
            self._compare(optimizer, "before the update", "at the start of a step")

    def after_step(self, step: int) -> None:
        for optimizer, history in self._histories.items():
            has_updated, history.has_updated = history.has_updated, False
            phase: Phase = "after the update" if has_updated else "before the update"
            self._compare(optimizer, phase, f"in step {step:,}")
            if self._steps < 2:
                self._compare_with_first_steps(optimizer, step)
        self._steps += 1

    def _compare(self, optimizer: Optimizer, phase: Phase, when: str) -> None:
        history = self._histories[optimizer]
        if history.name in self._reported:
            return
        was_set = history.was_set.get(phase, True)
        old, stepped = history.advance(phase, self._epochs(optimizer))
        if not stepped and old == history.rates:
            return
        expected = _expected_rates(old, stepped, optimizer)
        pairs = zip(expected, history.rates, strict=False)
        if not (changes := [pair for pair in pairs if not math.isclose(*pair, rel_tol=1e-6)]):
            return
        history.is_unexplained = True
        (rate, found), *_ = changes
        if stepped:
            change = f"is {found:.4g} {when}, where its tracked scheduler gives {rate:.4g}"
        elif found < rate and not was_set:
            change = (
                f"fell from {rate:.4g} to {found:.4g} {when}, and no tracked scheduler did that"
            )
        else:
            return
        # At the start of a step, a script's own `if step.number == 1000:` is the likely cause.
        self._report(optimizer, change, is_warning=bool(stepped) or phase != "before the update")

    def _compare_with_first_steps(self, optimizer: Optimizer, step: int) -> None:
        """The rates after steps 1 and 2 are kept in log.txt, where every later start finds them."""
        history = self._histories[optimizer]
        history.first_rates.append(history.rates)
        if len(history.first_rates) < 2 or history.first_rates[0] == history.rates:
            return
        prefix = f"Learning rates of {history.name} after steps 1 and 2: "
        record = prefix + repr(history.first_rates)
        if step == 2:
            self._log.record(record)
        elif history.is_unexplained and self._log.last_record(prefix) == record:
            change = "went back to its values of steps 1 and 2 when the run resumed"
            self._report(optimizer, change, is_warning=True)

    def _report(self, optimizer: Optimizer, change: str, *, is_warning: bool) -> None:
        if (name := self._histories[optimizer].name) not in self._reported:
            self._reported.add(name)
            if not self._is_accounted_for(optimizer):
                tell = self._log.warn if is_warning else self._log.say
                tell(f"The learning rate of {name} {change}. {_ADVICE}")

    def _epochs(self, optimizer: Optimizer) -> _Epochs:
        return {
            obj: _epoch(obj)
            for each in self._tracked.values()
            if isinstance(obj := each.obj, LRScheduler)
            and getattr(obj, "optimizer", None) is optimizer
        }


class _History:
    """One optimizer's rates, when they were last read."""

    def __init__(self, name: str, optimizer: Optimizer, epochs: _Epochs) -> None:
        self.name, self._optimizer, self._epochs = name, optimizer, epochs
        self.was_set: dict[Phase, bool] = {}  # whether anything assigned them, the last time
        self.first_rates: list[list[float]] = []  # after this process's first two steps
        self.has_updated = False  # in this step
        self.is_unexplained = False  # whether they have ever changed, other than by a scheduler
        self._read()

    def advance(self, phase: Phase, epochs: _Epochs) -> tuple[list[float], _Epochs]:
        """Read again. Returns the rates before, and how often each scheduler has stepped since."""
        rates, objects, before, self._epochs = self.rates, self._objects, self._epochs, epochs
        found = self._read()
        self.was_set[phase] = any(map(operator.is_not, found, objects)) or rates != self.rates
        if epochs == before:
            return rates, {}
        if epochs.keys() != before.keys():  # a new scheduler's constructor sets the rates
            return self.rates, {}
        return rates, {
            each: now - before[each] for each, now in epochs.items() if now != before[each]
        }

    def _read(self) -> list[object]:
        """Returns the objects that the groups had for their rates."""
        found: list[object] = []
        self._objects: list[object] = []
        self.rates: list[float] = []
        for group in self._optimizer.param_groups:
            found.append(rate := group.get("lr"))
            if type(rate) is float:
                group["lr"] = rate = rate * 1.0  # a new object: even an equal assignment shows
            self._objects.append(rate)
            self.rates.append(_number(rate))
        return found


def _expected_rates(old: list[float], stepped: _Epochs, optimizer: Optimizer) -> list[float]:
    """What the schedulers that have stepped give by themselves. Empty if that is not known."""
    if not stepped:
        return old
    (scheduler, count), *others = stepped.items()
    if others or len(old) != len(optimizer.param_groups):
        return []
    if count != 1 or type(scheduler) not in _RECURSIVE:
        return list(map(_number, getattr(scheduler, "_last_lr", ())))
    groups = [group | {"lr": rate} for group, rate in zip(optimizer.param_groups, old, strict=True)]
    alone: Any = copy.copy(scheduler)
    alone.optimizer, alone._get_lr_called_within_step = SimpleNamespace(param_groups=groups), True
    return list(map(_number, alone.get_lr()))


def _epoch(scheduler: LRScheduler) -> Any:
    parts = getattr(scheduler, "_schedulers", None)  # a ChainedScheduler has no count of its own
    return getattr(scheduler, "last_epoch", _epoch(parts[0]) if parts else 0)


def _number(rate: object) -> float:
    """0 for what isn't read: no rate, or one on a GPU, for which the host would have to wait."""
    if isinstance(rate, (float, int)):
        return float(rate)
    if isinstance(rate, torch.Tensor) and rate.is_cpu and rate.numel() == 1:
        return rate.item()
    return 0.0
