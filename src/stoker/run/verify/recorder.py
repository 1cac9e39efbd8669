"""`Recorder`: the observer in each process that `stoker verify` starts."""

import math
import os
import signal
import time
import zlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from stoker.data import ShardedLoader
from stoker.run.batch_source import Microbatch
from stoker.run.observer import Observer
from stoker.run.verify.fingerprint import fingerprints, sample_weights
from stoker.run.verify.records import PLAN_VARIABLE, Fingerprints, Plan, StepRecord
from stoker.run.verify.scratch import Scratch
from stoker.weights.module_state import plain_name

if TYPE_CHECKING:
    from stoker.run.loop import TrainingLoop
    from stoker.run.loop_state import LoopState

# Unless it is told how many steps to take, the first trial takes from 12 to 200. In between it
# stops after 5 seconds, but not before it is 3 steps past an epoch of up to 50.
_FEWEST_STEPS, _MOST_STEPS, _SECONDS = 12, 200, 5.0
_SHORT_EPOCH, _STEPS_PAST_EPOCH = 50, 3


def choose_observer() -> Observer:
    """The recorder if `stoker verify` started this process, and otherwise one that does nothing."""
    plan = os.environ.get(PLAN_VARIABLE)
    return _recorder(plan) if plan else Observer()


@cache
def _recorder(plan: str) -> "Recorder":
    return Recorder(Plan.from_json(plan))


class Recorder(Observer):
    """One for a process, however many runs its script makes."""

    _training: "TrainingLoop"
    _loop: "LoopState[Any]"
    _record: StepRecord
    _rng_state: torch.Tensor  # at the start of the step

    def __init__(self, plan: Plan) -> None:
        self._plan, self._scratch = plan, Scratch(Path(plan.scratch))
        self._folders: list[Path] = []  # of the runs so far
        self._steps = 0  # finished in this process
        self._first_step_ended = math.inf
        self._has_stopped = False

    def folder(self, asked: str | os.PathLike[str]) -> str | os.PathLike[str]:
        path = Path(asked).expanduser().absolute()
        self._folders.append(folder := self._scratch.run_folder(path))
        return asked if folder == path else folder

    def begin_step(self, training: "TrainingLoop", loop: "LoopState[Any]") -> bool:
        if self._has_stopped:  # the script caught the SystemExit, and would train to its end
            os._exit(128 + signal.SIGTERM)
        if self._steps == self._plan.copy_after and training.group.rank == 0:
            training.checkpointer.wait()
            self._scratch.keep_copy()
        # Between two steps of a loop no code of the script runs.
        before = self._record.after if self._steps and loop is self._loop else None
        self._training, self._loop, self._rng_state = training, loop, torch.get_rng_state()
        number, runs = training.counters.step + 1, len(self._folders)
        is_sharded = isinstance(loop.source.loader, ShardedLoader)
        self._record = StepRecord(
            name=f"step {number:,}" + f" of run {runs}" * (runs > 1),
            number=number,
            folder=str(self._folders[-1]),
            epoch=[number - loop.steps, loop.epochs],
            batches_per_step=loop.batches_per_step if is_sharded else None,
            max_processes=_max_processes(training.device),
            before=before or self._states(),
            weights_before=self._weights(),
        )
        return self._steps + 1 == self._plan.copy_after

    def batch(self, index: int, microbatch: Microbatch[Any]) -> None:
        if not microbatch.is_filler and str(index) not in self._record.batches:
            self._record.batches[str(index)] = fingerprints(microbatch.batch, "batch")

    def loss(self, loss: torch.Tensor, samples: float) -> None:
        self._record.losses.append([loss.item(), samples])
        if not (loss.is_cpu and torch.get_rng_state().equal(self._rng_state)):
            self._record.may_be_random = True
        self._record.modes = self._record.modes or self._modes()

    def end_step(self) -> bool:
        self._steps += 1
        self._first_step_ended = min(self._first_step_ended, time.monotonic())
        record, limit = self._record, self._plan.stop_after
        record.after, record.weights_after = self._states(), self._weights()
        record.shared, record.untracked = self._shared(), self._training.untracked.lost
        record.is_stop = self._has_seen_enough() if limit is None else self._steps >= limit
        record.append_to(self._scratch.records(self._training.group.rank))
        self._has_stopped = record.is_stop
        return record.is_stop

    def _has_seen_enough(self) -> bool:
        loop, total = self._loop, self._loop.total_steps() or math.inf
        if self._steps < _FEWEST_STEPS:
            return False
        # A script that ends by itself shows more: the code after its loop, and the files it writes.
        is_nearly_done = self._steps == loop.steps and total <= min(2 * loop.steps, _MOST_STEPS)
        if is_nearly_done or 1 < loop.steps == total:
            return False
        if self._steps >= _MOST_STEPS:
            return True
        epoch = math.ceil((loop.source.batches_per_epoch() or 0) / loop.batches_per_step)
        if epoch <= _SHORT_EPOCH and self._steps < epoch + _STEPS_PAST_EPOCH:
            return False
        return time.monotonic() - self._first_step_ended >= _SECONDS

    def _states(self) -> Fingerprints:
        return {
            path: text
            for name, tracked in self._training.tracked.items()
            for path, text in fingerprints(tracked.state(), name).items()
        }

    def _modules(self) -> dict[str, nn.Module]:
        tracked = self._training.tracked
        return {name: each.obj for name, each in tracked.items() if isinstance(each.obj, nn.Module)}

    def _weights(self) -> dict[str, list[float]]:
        return {name: sample_weights(parameter) for name, parameter in self._parameters().items()}

    def _shared(self) -> list[str]:
        """Not those of a model that is only tracked, such as an average that rank 0 alone keeps."""
        training = self._training
        trained = set(training.tracked.optimized_parameters())
        trained.update(each for model in training.strategy.models for each in model.parameters())
        parameters = self._parameters().items()
        return [name for name, each in parameters if each in trained and each.requires_grad]

    def _parameters(self) -> dict[str, torch.Tensor]:
        """Also of models that are wrapped or optimized, and that the script forgot to track."""
        names: dict[torch.Tensor, str] = {
            parameter: f"{name}/{plain_name(module, key)}"
            for name, module in self._modules().items()
            for key, parameter in module.named_parameters()
        }
        return {
            names.get(parameter, f"parameter {index + 1}"): parameter
            for index, parameter in enumerate(self._training.tracked.parameters())
            if not nn.parameter.is_lazy(parameter)
        }

    def _modes(self) -> Fingerprints:
        modes = {}
        for name, module in self._modules().items():
            layers = bytes(layer.training for layer in module.modules())
            weights = bytes(parameter.requires_grad for parameter in module.parameters())
            modes[f"which layers of {name} are in train mode"] = str(zlib.crc32(layers))
            modes[f"which weights of {name} have requires_grad"] = str(zlib.crc32(weights))
        return modes


def _max_processes(device: torch.device) -> int | None:
    return {"cpu": None, "cuda": torch.cuda.device_count()}.get(device.type, 1)
