"""Warning of parameters, optimizers and schedulers that take part in a step but are not tracked.

A parameter takes part if it is in the graph of a loop's first losses, or in an optimizer that
steps. Whether an object of the user's own holds it is seen from that object's state.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from stoker.run.checkpoint.optimizers import parameters_of
from stoker.run.checkpoint.serialize import identity_of, is_plain, same_state
from stoker.run.checkpoint.tracked import TrackedObjects
from stoker.run.checks.learning_rates import LearningRateCheck
from stoker.run.logs import TextLog

_OPTIMIZER = re.compile(r"the optimizer|another optimizer \(.*")


class UntrackedCheck:
    """Inside its context, it sees every optimizer that steps."""

    def __init__(self, tracked: TrackedObjects, log: TextLog) -> None:
        self._tracked, self._log = tracked, log
        self._optimizers: WeakSet[Optimizer] = WeakSet()  # that have stepped while untracked
        self._in_graph: dict[torch.Tensor, None] = {}
        self._checked: list[int] = []  # how many parameters each optimizer was training
        self._has_warned = False
        self.lost: list[str] = []  # what it has warned of, if that has state
        self._rates = LearningRateCheck(tracked, log, self._knows_scheduler_of)
        self._buffers: dict[str, torch.Tensor] = {}  # copies of unsaved ones, after a first step

    def __enter__(self) -> None:
        self._rates.begin_loop()
        self._hook = register_optimizer_step_post_hook(self._on_step)

    def __exit__(self, *_: object) -> None:
        self._hook.remove()
        self._optimizers.clear()

    def _on_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            if optimizer not in self._tracked.optimizers:
                self._optimizers.add(optimizer)
            self._rates.after_update(optimizer)

    def add_parameters_of(
        self, loss: torch.Tensor, stored: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """`stored` gives the parameter for a leaf of the graph, which may be a copy of one."""
        seen, pending = set(), [loss.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [before for before, _ in node.next_functions]
                if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                    self._in_graph[stored(leaf)] = None

    def after_step(self, step: int, *, is_first: bool) -> None:
        if is_first or self._buffers:
            self._check_buffers(is_first)
        self._check_training(is_first)
        self._rates.after_step(step)

    def _knows_scheduler_of(self, optimizer: Optimizer) -> bool:
        """Whether one has been warned of already, or is tracked in an object of the user's own."""
        own = (each.obj for each in self._tracked.values() if not isinstance(each.obj, LRScheduler))
        return (
            any("scheduler" in each for each in self.lost)
            or any(getattr(each, "optimizer", None) is optimizer for each in own)
            or _SavedState(self._tracked).count("last_epoch") > 0
        )

    def _check_buffers(self, is_first: bool) -> None:
        """A cache is made in the first step or changes its shape. A running total does neither."""
        before, now = self._buffers, _unsaved_buffers(self._tracked)
        self._buffers = {name: each.clone() for name, each in now.items()} if is_first else {}
        for name in () if is_first else sorted(before.keys() & now.keys()):
            if before[name].shape == now[name].shape and not same_state(before[name], now[name]):
                self._log.warn(
                    f"The buffer {name} changes from step to step, but is in no state_dict, and "
                    "starts anew when the run resumes. Register it with persistent=True."
                )
                return

    def _check_training(self, is_first: bool) -> None:
        """Reads the tracked states only in a loop's first step, and when more is being trained."""
        in_graph, self._in_graph = self._in_graph, {}
        if self._has_warned:
            return
        optimizers = self._tracked.optimizers
        if self._optimizers:
            optimizers = list(dict.fromkeys([*optimizers, *self._optimizers]))
        trained = list(map(_trained_by, optimizers))
        if (counts := sorted(map(len, trained))) == self._checked and not is_first:
            return
        self._checked = counts
        parameters = list(in_graph | {p: None for each in trained for p in each})
        if missing := list(_missing(self._tracked, parameters, optimizers)):
            self._has_warned = True
            # A resume loses nothing of an optimizer that has no state, such as a plain SGD.
            has_state = any(
                each.state for each in optimizers if each not in self._tracked.optimizers
            )
            self.lost = [each for each in missing if has_state or not _OPTIMIZER.fullmatch(each)]
            self._log.warn(
                f"run.track was not given {' or '.join(missing)}. What it isn't given is in no "
                "checkpoint, and starts anew when the run resumes."
            )


def _trained_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def _unsaved_buffers(tracked: TrackedObjects) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for name, each in tracked.items():
        if isinstance(module := each.obj, nn.Module):
            saved = module.state_dict().keys()
            unsaved = [pair for pair in module.named_buffers() if pair[0] not in saved]
            found |= {f"{name}.{path}": b for path, b in unsaved if _is_plain_tensor(b)}
    return found


def _missing(
    tracked: TrackedObjects, parameters: list[torch.Tensor], optimizers: list[Optimizer]
) -> Iterator[str]:
    saved = _SavedState(tracked)
    if lost := [each for each in parameters if not saved.has_parameter(each)]:
        names = {each: name for name, each in tracked.named_tensors().items()}
        first = names.get(lost[0], f"one of shape {list(lost[0].shape)}")
        some = f"{len(lost)} of the parameters that get gradients, such as {first}"
        yield "the model" if len(lost) == len(parameters) else some

    others = [each for each in optimizers if each not in tracked.optimizers]
    if unsaved := [each for each in others if not saved.has_optimizer(each)]:
        kinds = ", ".join(sorted(type(each).__name__ for each in unsaved))
        yield "the optimizer" if len(unsaved) == len(optimizers) else f"another optimizer ({kinds})"

    schedulers = [each.obj for each in tracked.values() if isinstance(each.obj, LRScheduler)]
    # torch's schedulers set this attribute on their optimizer's `step`.
    scheduled = {each for each in optimizers if hasattr(each.step, "_wrapped_by_lr_sched")}
    scheduled -= {getattr(each, "optimizer", None) for each in schedulers}
    if len(scheduled) > saved.count("last_epoch"):
        yield "another optimizer's scheduler" if schedulers else "the scheduler"


class _SavedState:
    """What a checkpoint would hold now."""

    def __init__(self, tracked: TrackedObjects) -> None:
        self._parameters = {t for each in tracked.values() for t in each.named_tensors().values()}
        self._optimized = set(tracked.optimized_parameters())
        self._memory: set[object] = set()
        self._of_own_objects: list[Any] = []  # every part of the state of the user's own classes
        for each in tracked.values():
            parts = list(_parts(each.state()))
            self._memory.update(identity_of(part) for part in parts if _is_plain_tensor(part))
            if not isinstance(each.obj, nn.Module | Optimizer | LRScheduler | torch.Tensor):
                self._of_own_objects += [] if each.container else parts

    def has_parameter(self, parameter: torch.Tensor) -> bool:
        return parameter in self._parameters or self._has_tensor(parameter)

    def has_optimizer(self, optimizer: Optimizer) -> bool:
        """It may be inside a tracked one, as in ZeroRedundancyOptimizer or Lookahead."""
        if state := [part for part in _parts(optimizer.state) if _is_plain_tensor(part)]:
            return all(map(self._has_tensor, state))
        is_inner = self._optimized.issuperset(parameters_of(optimizer))
        return is_inner or self.count("param_groups") > 0

    def count(self, key: str) -> int:
        return sum(isinstance(part, Mapping) and key in part for part in self._of_own_objects)

    def _has_tensor(self, tensor: torch.Tensor) -> bool:
        if is_plain(tensor) and identity_of(tensor) in self._memory:
            return True
        copies = (p for p in self._of_own_objects if torch.is_tensor(p) and p.shape == tensor.shape)
        return any(same_state(copy, tensor, any_device=True) for copy in copies)


def _is_plain_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and is_plain(value)


def _parts(state: object) -> Iterator[Any]:
    yield state
    if isinstance(state, Mapping | list | tuple):
        for item in state.values() if isinstance(state, Mapping) else state:
            yield from _parts(item)
