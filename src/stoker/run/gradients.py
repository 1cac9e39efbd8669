"""Weighting each microbatch's loss, so that a step's gradient is the mean over its samples."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from stoker.dtensors import is_dtensor, local
from stoker.errors import StokerError
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.sharded_models import ShardedModels, zeros_or_none


class MeanGradient:
    """Accumulates the gradient of one pass over a step's microbatches.

    The step's number of samples is known only at its last microbatch. Earlier losses are weighted
    by an estimate. If that was wrong, their gradients are rescaled before the ranks average them.
    """

    def __init__(
        self, group: Group, microbatches: int, parameters: Callable[[], Iterable[torch.Tensor]]
    ) -> None:
        self.total: float | None = None  # samples on all ranks, once known
        self._group, self._microbatches, self._parameters = group, microbatches, parameters
        self._counts: dict[int, float] = {}  # by microbatch, since one may have several losses
        self._estimate = 0.0  # of this rank's samples
        self._earlier: dict[torch.Tensor, torch.Tensor] = {}  # gradients from before this pass
        self._watched: torch.Tensor | None = None  # a parameter whose gradient reveals a zero_grad

    @property
    def is_partial(self) -> bool:
        return self.total is None and bool(self._counts)

    def add(self, loss: torch.Tensor, count: float, index: int, is_last: bool) -> None:
        """Backpropagate `loss`, the mean over the `count` samples of microbatch `index`."""
        self._record_count(count, index)
        if is_last and self.total is None:
            self._rescale_to_total()
        if self.total is None and not self._estimate:
            self._estimate = self._typical_count(count) * self._microbatches
            if self._estimate:
                self._set_earlier_gradients_aside()
        samples = self.total / self._group.world_size if self.total else self._estimate
        self._backward(loss, count / samples if count else 0)
        if count and self.total is None and self._watched is None:
            self._watched = next((p for p in self._parameters() if p.grad is not None), None)

    def _typical_count(self, count: float) -> float:
        return count

    def _backward(self, loss: torch.Tensor, weight: float) -> None:
        if weight:
            torch.autograd.backward(loss if weight == 1 else loss * weight)
        else:
            _NoGradient.apply(loss).backward()  # type: ignore[no-untyped-call]

    def finish(self) -> None:
        """Complete the mean if the user skipped the last microbatch."""
        if self.is_partial:
            if self._group.world_size > 1:
                raise StokerError(
                    "run.backward was not called for this step's last batch, where the ranks "
                    "share their gradients. To leave a batch out, pass count=0."
                )
            self._rescale_to_total()

    def _record_count(self, count: float, index: int) -> None:
        if self.total is None and self._watched is not None and self._watched.grad is None:
            raise StokerError(
                "The gradients were cleared between two batches of one step. optimizer.step() and "
                "zero_grad() belong after `for batch in step`, not inside it."
            )
        if (first := self._counts.setdefault(index, count)) != count:
            raise StokerError(
                f"run.backward got count={first:g} and then count={count:g} for one batch. For a "
                "loss with another count, use a second `for batch in step`."
            )

    def _set_earlier_gradients_aside(self) -> None:
        """They must not be rescaled with those of this pass."""
        self._earlier = {p: p.grad for p in self._parameters() if p.grad is not None}
        for parameter in self._earlier:
            parameter.grad = None

    def _rescale_to_total(self) -> None:
        (self.total,) = self._group.all_reduce_sum(SyncPoint.BACKWARD, sum(self._counts.values()))
        if self._estimate and self._estimate * self._group.world_size != self.total:
            gradients = [p.grad for p in self._parameters() if p.grad is not None]
            if not gradients:
                raise StokerError(
                    "run.backward can't find the gradients that it has to weight. Pass the model "
                    "to run.wrap."
                )
            for gradient in gradients:
                local(gradient).mul_(self._estimate * self._group.world_size / self.total)
        for parameter, earlier in self._earlier.items():
            parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)


class ShardedMeanGradient(MeanGradient):
    """With a sharded model, the ranks average their gradients in every backward pass.

    So they need one estimate, and a rank without samples has to send zeros.
    """

    def __init__(
        self,
        group: Group,
        microbatches: int,
        parameters: Callable[[], Iterable[torch.Tensor]],
        sharded: ShardedModels,
    ) -> None:
        super().__init__(group, microbatches, parameters)
        self._sharded = sharded

    def add(self, loss: torch.Tensor, count: float, index: int, is_last: bool) -> None:
        self._sharded.require_same_calls(SyncPoint.BACKWARD, index)
        super().add(loss, count, index, is_last)
        if is_last:
            self._sharded.checks_every_call = False
            self._sharded.reshard()

    def finish(self) -> None:
        self._sharded.reshard()
        super().finish()

    def _typical_count(self, count: float) -> float:
        (total,) = self._group.all_reduce_sum(SyncPoint.BACKWARD, count)
        return total / self._group.world_size

    def _backward(self, loss: torch.Tensor, weight: float) -> None:
        with self._sharded.backward(has_samples=bool(weight)):
            if weight:
                super()._backward(loss, weight)
            else:
                self._backward_zeros(loss)

    def _backward_zeros(self, loss: torch.Tensor) -> None:
        """Zeros may turn into NaN on their way, so they are made anew at each parameter."""
        replicated = [p for p in self._parameters() if p.requires_grad and not is_dtensor(p)]
        with ExitStack() as stack:
            for parameter in replicated:
                stack.enter_context(parameter.register_hook(zeros_or_none))
            torch.autograd.backward(loss, torch.zeros_like(loss))


class _NoGradient(torch.autograd.Function):
    """A backward pass that takes part in DDP's all-reduce, but gives no gradient.

    A weight of zero wouldn't do: the mean of no samples is NaN, and zero times NaN is NaN. A zero
    gradient would also make the optimizer step parameters that only a filler used.
    """

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        return None
