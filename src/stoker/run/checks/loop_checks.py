"""Warnings about mistakes in a user's loop that would raise nothing, but spoil a resume or DDP.

The costly checks run once, in a process's first steps.
"""

import math
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from stoker.data import ShardedLoader
from stoker.dtensors import local
from stoker.run.checkpoint.tracked import TrackedObjects
from stoker.run.distributed.strategy import Strategy
from stoker.run.logs import TextLog


class LoopChecks:
    def __init__(self, strategy: Strategy, tracked: TrackedObjects, log: TextLog) -> None:
        self._strategy, self._tracked, self._warn = strategy, tracked, log.warn
        self._uncleared: list[torch.Tensor] = []  # parameters with a gradient after the first step
        self._saw_gradient = False
        self._loaders: WeakSet[ShardedLoader[Any]] = WeakSet()  # that a loop has used
        # For each model, the name of each layer and its `training` in the loop's first step
        self._modes: dict[nn.Module, list[tuple[str, nn.Module, bool]]] = {}
        self._modes_checked: float = 0  # up to this step

    def before_loop(self, loader: object) -> None:
        self._modes.clear()
        if isinstance(loader, ShardedLoader) and loader not in self._loaders:
            self._loaders.add(loader)
            if loader.cursor and all(loader is not each.obj for each in self._tracked.values()):
                self._warn(
                    f"The data was read before run.steps, so its epoch starts at batch "
                    f"{loader.cursor}. To look at a batch, take it from the original loader."
                )

    def before_backward(self, step: int) -> None:
        if step > self._modes_checked:
            self._modes_checked = step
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
        if count := self._strategy.count_unsynced_gradients(self._tracked.parameters()):
            self._warn(
                f"The gradients of {count} parameters differ between ranks, so each will train its "
                "own copy. Pass their model to run.wrap, and call what that returns."
            )

    def after_first_step(self, *, several_batches: bool) -> None:
        if not (self._saw_gradient or self._strategy.models or self._tracked.optimizers):
            return  # a loop that trains nothing
        self._uncleared = list(filter(_has_gradient, self._tracked.optimized_parameters()))
        if several_batches and self._tracked.optimizers and not self._saw_gradient:
            self._warn(
                "A step went by without run.backward. Call it instead of loss.backward(), which "
                "adds up a step's batches rather than averaging them, and gives fillers weight."
            )

    def _compare_modes(self) -> None:
        for model in self._strategy.models:
            if model not in self._modes:
                layers = model.named_modules(prefix=type(model).__name__)
                self._modes[model] = [(name, layer, layer.training) for name, layer in layers]
            for name, layer, was_training in self._modes[model]:
                if layer.training != was_training:
                    self._modes_checked = math.inf  # one warning is enough
                    first, now = ("train", "eval") if was_training else ("eval", "train")
                    self._warn(
                        f"{name} began this loop in {first} mode and is now in {now} mode, which "
                        "no checkpoint holds. A resume is exact only if each step sets the modes "
                        "anew, with model.train() and then eval() for any frozen layer."
                    )
                    return


def _has_gradient(parameter: torch.Tensor) -> bool:
    return parameter.grad is not None and bool(local(parameter.grad).any())
