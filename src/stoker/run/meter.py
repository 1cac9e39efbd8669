"""How far a run has come, and its mean loss since that was last logged."""

import math
import time
from collections.abc import Mapping

import torch

from stoker.errors import StokerError
from stoker.run.distributed.group import Group, Meeting


class Diverged(StokerError):
    """The loss or the weights are no longer finite."""


class Meter:
    def __init__(self, group: Group) -> None:
        self.step = 0
        self.samples = 0.0
        self._group = group
        self._started = time.monotonic()
        self._loss_sum = self._samples_at_log = 0.0
        self._own_sum: float | torch.Tensor = 0.0  # this rank's, not yet in the sum above
        self._checked_step = 0

    def position(self, step: int) -> dict[str, float]:
        seconds = round(time.monotonic() - self._started, 3)
        return {"step": step, "samples": round(self.samples), "seconds": seconds}

    def add_loss(self, loss: torch.Tensor, count: float) -> None:
        """A loss on a GPU stays there until `collect`, so that the host never waits for it."""
        if not loss.is_cpu:
            self._own_sum = self._own_sum + loss.detach().float() * count
        elif math.isfinite(value := loss.item()):
            self._own_sum += value * count
        else:
            raise Diverged(f"The loss of step {self.step + 1:,} is not finite: {value}.")

    def collect(self, meeting: Meeting) -> None:
        """Bring all ranks' losses together, and raise if one was not finite."""
        (added,) = self._group.add_up(meeting, float(self._own_sum))
        if not math.isfinite(added):
            raise Diverged(f"A loss after step {self._checked_step:,} is not finite: {added}.")
        self._loss_sum += added
        self._own_sum, self._checked_step = 0.0, self.step

    def take_loss(self) -> float | None:
        """The mean over the samples since the last call, if there were any."""
        self.collect(Meeting.LOG)
        samples = self.samples - self._samples_at_log
        mean = self._loss_sum / samples if samples else None
        self._loss_sum, self._samples_at_log = 0.0, self.samples
        return mean

    def state_dict(self) -> dict[str, float]:
        return self.position(self.step) | {
            "samples": self.samples,
            "loss_sum": self._loss_sum,
            "samples_at_log": self._samples_at_log,
        }

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.step = self._checked_step = int(state["step"])
        self.samples, self._started = state["samples"], time.monotonic() - state["seconds"]
        self._loss_sum, self._samples_at_log = state["loss_sum"], state["samples_at_log"]
