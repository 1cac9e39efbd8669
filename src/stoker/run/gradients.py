"""Weighing each batch's loss, so that a step's gradient is the mean over its real samples."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from stoker.errors import StokerError
from stoker.run.distributed.group import Group, Meeting


class MeanGradient:
    """One pass over a step's batches.

    The step's number of samples is known only at its last batch. Earlier ones are weighed against
    a guess, and their gradients are corrected then, before DDP averages them, if it was wrong.
    """

    def __init__(
        self, group: Group, rounds: int, parameters: Callable[[], Iterable[torch.Tensor]]
    ) -> None:
        self.total: float | None = None  # samples on all ranks, once known
        self._group, self._rounds, self._parameters = group, rounds, parameters
        self._counts: dict[int, float] = {}  # by round: a batch may have several losses
        self._guess = 0.0  # of this rank's samples
        self._earlier: dict[torch.Tensor, torch.Tensor] = {}  # gradients from before this pass
        self._witness: torch.Tensor | None = None  # a parameter that an earlier batch has reached

    @property
    def is_partial(self) -> bool:
        return self.total is None and bool(self._counts)

    def backward(self, loss: torch.Tensor, count: float, round_: int, is_last: bool) -> None:
        self._note(count, round_)
        if is_last and self.total is None:
            self._settle()
        if not count:
            _Weightless.apply(loss).backward()  # type: ignore[no-untyped-call]
            return
        if self.total is None and not self._guess:
            self._begin(count)
        weight = count / (self.total / self._group.world_size if self.total else self._guess)
        torch.autograd.backward(loss if weight == 1 else loss * weight)
        if self.total is None and self._witness is None:
            self._witness = next((p for p in self._parameters() if p.grad is not None), None)

    def finish(self) -> None:
        """Complete the mean if the loop skipped its last batch."""
        if self.is_partial:
            if self._group.world_size > 1:
                raise StokerError(
                    "run.backward was not called for this step's last batch, where the ranks "
                    "share their gradients. To leave a batch out, pass count=0."
                )
            self._settle()

    def _note(self, count: float, round_: int) -> None:
        if self.total is None and self._witness is not None and self._witness.grad is None:
            raise StokerError(
                "The gradients were cleared between two batches of one step. optimizer.step() and "
                "zero_grad() belong after `for batch in step`, not inside it."
            )
        if (first := self._counts.setdefault(round_, count)) != count:
            raise StokerError(
                f"run.backward got count={first:g} and then count={count:g} for one batch. Give a "
                "mean over other things a `for batch in step` of its own."
            )

    def _begin(self, count: float) -> None:
        self._guess = count * self._rounds
        self._earlier = {p: p.grad for p in self._parameters() if p.grad is not None}
        for parameter in self._earlier:
            parameter.grad = None

    def _settle(self) -> None:
        (self.total,) = self._group.add_up(Meeting.BACKWARD, sum(self._counts.values()))
        if self._guess and self._guess * self._group.world_size != self.total:
            gradients = [p.grad for p in self._parameters() if p.grad is not None]
            if not gradients:
                raise StokerError(
                    "run.backward can't find the gradients that it has to weigh. Pass the model "
                    "to run.wrap."
                )
            for gradient in gradients:
                gradient.mul_(self._guess * self._group.world_size / self.total)
        for parameter, earlier in self._earlier.items():
            parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)


class _Weightless(torch.autograd.Function):
    """A backward pass that joins DDP's exchange, but gives no gradient.

    Zeros wouldn't do: the mean of no samples is NaN, and zero times that is NaN too. They would
    also wake the optimizer for parameters that only a filler used.
    """

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        return None
