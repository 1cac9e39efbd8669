"""`Observer`: the points at which `stoker verify` watches a run."""

import os
from typing import TYPE_CHECKING, Any

import torch

from stoker.run.batch_source import Microbatch

if TYPE_CHECKING:
    from stoker.run.loop import TrainingLoop
    from stoker.run.loop_state import LoopState


class Observer:
    """What a run tells an observer. The methods here serve an ordinary run, and do nothing."""

    def folder(self, asked: str | os.PathLike[str]) -> str | os.PathLike[str]:
        """The folder to use for a run that is being opened."""
        return asked

    def begin_step(self, training: "TrainingLoop", loop: "LoopState[Any]") -> bool:
        """Called before the user's code gets the step. Return True for a checkpoint at its end."""
        return False

    def batch(self, index: int, microbatch: Microbatch[Any]) -> None:
        """`index` is its place among the step's batches on all ranks."""

    def loss(self, loss: torch.Tensor, samples: float) -> None:
        """Called for each `Run.backward` that has weight."""

    def end_step(self) -> bool:
        """Return True to have the run save and stop, as it does on SIGTERM."""
        return False
