"""The training loop behind `Run.steps`. It owns the counters of a run.

    for step in run.steps(data):    # `steps` reads the first batch and seeds the RNGs
        for batch in step:          # `_batches` yields this rank's share of the step
            run.backward(loss)      # `backward` weights the loss, for a mean over all ranks
        optimizer.step()            # back in `steps`: count the step, then log, save or stop

With 3 batches a step on 2 ranks, rank 0 gets batches 0 and 2. Rank 1 gets batch 1 and a filler, a
repeated batch with no weight, so that both make the same number of backward passes. In the last of
those the ranks add up their sample counts and average their gradients.

No checkpoint holds the global RNGs. They are seeded from the run's seed and the step's number, so
a resumed run draws what an unbroken one does.
"""

import math
import signal
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import compress, count
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from stoker.config.schema import RunSettings
from stoker.data.rng import derive_seed, seed_random
from stoker.errors import CheckpointError, StokerError
from stoker.native import gpu
from stoker.run.batch_source import Microbatch
from stoker.run.checkpoint.checkpointer import Checkpointer
from stoker.run.checkpoint.snapshots import Diverged, State
from stoker.run.checkpoint.tracked import TrackedObjects
from stoker.run.checks.loop_checks import LoopChecks
from stoker.run.checks.repeated_steps import RepeatedSteps
from stoker.run.checks.untracked import UntrackedCheck
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.strategy import Strategy
from stoker.run.gradients import MeanGradient
from stoker.run.logs import MetricsLog, TextLog
from stoker.run.loop_state import LoopState
from stoker.run.observer import Observer
from stoker.run.signals import STOP_SIGNALS, Stopped, StopRequest
from stoker.terminal import Progress

T = TypeVar("T")


class Step(Generic[T]):
    """This rank's share of one step's batches. Iterating again gives the same batches.

    Attributes:
        number: from 1, counted over the whole run.
        epoch: from 0, counted over this call of `Run.steps`.
    """

    def __init__(self, number: int, epoch: int, batches: Callable[[], Iterator[T]]) -> None:
        self.number, self.epoch, self._batches = number, epoch, batches

    def __iter__(self) -> Iterator[T]:
        return self._batches()


@dataclass
class Counters:
    """The progress of the whole run, equal on all ranks. Every checkpoint holds it."""

    step: int = 0  # finished steps
    samples: float = 0.0
    seconds: float = 0.0
    loss_sum: float = 0.0  # over the samples since the loss was last logged
    samples_at_log: float = 0.0


@dataclass
class _StepState(Generic[T]):
    number: int
    unread: Iterator[Microbatch[T]]
    microbatches: list[Microbatch[T]] = field(default_factory=list)  # read so far
    is_first: bool = False  # of its loop, in this process
    passes: int = 0  # how often the user has begun `for batch in step`
    gradient: MeanGradient | None = None  # of the current pass
    index: int | None = None  # of the microbatch that `backward` applies to
    is_in_batch: bool = False  # whether the body of `for batch in step` is running
    samples: float = 0.0  # on all ranks, once the last microbatch has had its backward pass
    wants_save: bool = False

    @property
    def is_consumed(self) -> bool:
        """Whether the user is done with the last microbatch."""
        return bool(self.microbatches) and self.microbatches[-1].is_last and not self.is_in_batch


@dataclass
class TrainingLoop:
    settings: RunSettings
    seed: int
    device: torch.device
    group: Group
    strategy: Strategy
    tracked: TrackedObjects
    checkpointer: Checkpointer
    text_log: TextLog
    metrics: MetricsLog
    observer: Observer = field(default_factory=Observer)

    def __post_init__(self) -> None:
        self.counters = Counters(**self.checkpointer.resumed_counters)
        self.first_step = self.counters.step  # where this process began
        self._started = time.monotonic() - self.counters.seconds
        self._loops: list[LoopState[Any]] = []  # a script may call `Run.steps` several times
        self._step: _StepState[Any] | None = None
        self._local_loss: float | torch.Tensor = 0.0  # this rank's sum, not yet in the counters
        self._finite_until = self.first_step  # every loss up to this step was checked
        self._learning_rate: float | torch.Tensor | None = None  # of the last step
        self._checks = LoopChecks(self.strategy, self.tracked, self.text_log)
        self.untracked = UntrackedCheck(self.tracked, self.text_log)
        self._repeated = RepeatedSteps(self.metrics, self.text_log, self.first_step, self.device)
        self._stop = StopRequest(announce=self.group.rank == 0)

    @property
    def is_in_step(self) -> bool:
        return self._step is not None

    def steps(
        self, loop: LoopState[T], checkpoint_every: int | None, unit: str
    ) -> Generator[Step[T], None, None]:
        self._begin_loop(loop)
        try:
            if not self.checkpointer.replay.skips_loop:
                with self._stop, self.untracked, self._progress_bar(loop, unit) as bar:
                    for microbatches in loop.remaining_steps():
                        step = self._begin_step(loop, microbatches)
                        step.wants_save = self.observer.begin_step(self, loop)
                        try:
                            yield Step(step.number, loop.epochs, partial(self._batches, loop, step))
                            self.checkpointer.end_body()
                            self._finish_reading(step)
                        finally:
                            self._count_step(loop, step)
                        self._log_save_or_stop(loop, step, checkpoint_every)
                        bar.note = self.metrics.note
                        bar.advance(units=round(step.samples))
                    self._end_loop()
        finally:  # so that the code after a loop draws alike, however the loop ended
            self._reseed("after loop", len(self._loops))
            self.checkpointer.join()
        loop.close()

    def _begin_loop(self, loop: LoopState[Any]) -> None:
        if self.is_in_step:
            raise StokerError("Another run.steps is still under way. Finish it, or close() it.")
        self._checks.before_loop(loop.source.loader)
        if self._loops:
            self._loops[-1].close()  # it may have been left by a break
        self._loops.append(loop)
        if (saved := self.checkpointer.begin_loop(loop.length)) is None:
            return
        try:
            loop.load_state_dict(saved)
        except CheckpointError as error:
            raise CheckpointError(f"{self.checkpointer.newest}: {error}") from error
        if self.checkpointer.replay.skips_loop:
            return
        asked, kept = loop.asked_batches_per_step, saved["batches_per_step"]
        if loop.batches_per_step != kept:
            self.text_log.say(f"Changed batches_per_step: {kept} -> {asked}")
            self.metrics.dropped.clear()  # other batches get other random numbers, and so losses
        elif asked not in (None, kept):
            self.text_log.warn(
                f"Keeping batches_per_step={kept} from the checkpoint, rather than {asked}. To "
                "change it, use another folder."
            )

    def _begin_step(
        self, loop: LoopState[T], microbatches: Iterator[Microbatch[T]]
    ) -> _StepState[T]:
        if self.counters.step == self.first_step > 0:
            self.text_log.say(f"Resuming from step {self.first_step:,}.")
        self.metrics.begin_step()  # before the seeding, as a logger may draw random numbers
        self._step = step = _StepState(self.counters.step + 1, microbatches)
        if not loop.has_stepped:
            loop.has_stepped = step.is_first = True
            self._repeated.begin_loop(self.settings, self.group, self.tracked, loop.length)
        self._reseed(step.number)
        return step

    def _batches(self, loop: LoopState[T], step: _StepState[T]) -> Iterator[T]:
        """One pass of `for batch in step`."""
        rank, world_size, bf16 = self.group.rank, self.group.world_size, self.settings.bf16
        step.passes += 1
        expected = math.ceil(loop.batches_per_step / world_size)
        step.gradient = gradient = self.strategy.mean_gradient(expected, self.tracked.parameters)
        for index in count():
            if index == len(step.microbatches):
                step.microbatches.append(next(step.unread))
            microbatch, step.index = step.microbatches[index], index
            # A batch's seed follows from its index among the batches of all ranks, so it doesn't
            # depend on the world size. Batch 0 goes on drawing from the step's own seed.
            if (global_index := index * world_size + rank) > 0:
                self._reseed(step.number, step.passes, global_index)
            self.observer.batch(global_index, microbatch)
            with (
                self.strategy.accumulate(sync=microbatch.is_last),
                torch.autocast(self.device.type, torch.bfloat16) if bf16 else nullcontext(),
            ):
                loop.source.begin_batch(microbatch)
                step.is_in_batch = True
                try:
                    yield microbatch.batch
                finally:
                    step.is_in_batch = False
                    loop.source.end_batch()
            if microbatch.is_last:
                break
        gradient.finish()
        self._count_samples(step, gradient)
        if gradient.total is not None:  # so that an evaluation finds one model on all ranks
            self.strategy.sync_buffers()
        if index > 0:  # a step's only batch stays current, for `(batch,) = step`
            step.index = None
        self._reseed(step.number, step.passes, "over")  # from here, all ranks draw alike

    def backward(self, loss: torch.Tensor, samples: float, scaled_loss: torch.Tensor) -> None:
        """`scaled_loss` is `loss` after a GradScaler, if there is one."""
        if (step := self._step) is None:
            raise StokerError("Call run.backward inside `for step in run.steps(...)`.")
        self._read_learning_rate()
        self._checks.before_backward(step.number)
        if step.index is None or step.gradient is None:
            raise StokerError("Call run.backward inside `for batch in step`, for each batch.")
        bf16, microbatch = self.settings.bf16, step.microbatches[step.index]
        if bf16 and not step.is_in_batch:
            raise StokerError(
                "bf16 covers the body of `for batch in step`: compute the loss there."
            )
        samples = 0 if microbatch.is_filler else samples
        if samples:
            self._add_loss(loss, samples)
            self.observer.loss(loss, samples)
        elif microbatch.is_last:
            self.strategy.prepare_empty_backward()
        no_autocast = torch.autocast(self.device.type, enabled=False) if bf16 else nullcontext()
        with no_autocast, self.strategy.backward(sync=microbatch.is_last):
            if step.is_first:
                self.untracked.add_parameters_of(loss, self.strategy.stored_parameter)
            step.gradient.add(scaled_loss, samples, step.index, microbatch.is_last)
        self._count_samples(step, step.gradient)
        if step.samples:
            self._checks.after_whole_gradient()

    def count_loss(self, loss: torch.Tensor, samples: float, on_all_ranks: float) -> None:
        """In place of `backward`, for a step's only batch, where a kernel keeps the gradients."""
        if (step := self._step) is None or step.samples:
            raise StokerError("count_loss is for a step of one batch on each rank.")
        self._read_learning_rate()
        step.samples = float(on_all_ranks)
        self.counters.samples += step.samples
        if samples:
            self._add_loss(loss, samples)
            self.observer.loss(loss, float(samples))
        self._checks.after_whole_gradient()

    def _read_learning_rate(self) -> None:
        if self.tracked.optimizers:
            self._learning_rate = self.tracked.optimizers[0].param_groups[0].get("lr")

    def _finish_reading(self, step: _StepState[Any]) -> None:
        if step.gradient and step.gradient.is_partial:
            raise StokerError(
                f"Step {step.number:,} left `for batch in step` before its last batch, so its "
                "gradient was not the step's mean. To leave a batch out, pass count=0."
            )
        step.microbatches += step.unread
        step.is_in_batch = False

    def _count_step(self, loop: LoopState[Any], step: _StepState[Any]) -> None:
        """A break or an error counts a consumed step too, but never saves: it may be half done."""
        self._step = None
        self.strategy.reshard()
        if step.is_consumed:
            loop.count_step()
            self.counters.step += 1
            self.metrics.end_step(step.number, round(self.counters.samples))
            if step.number == self.first_step + 1:
                self.checkpointer.end_resume()

    def _log_save_or_stop(
        self, loop: LoopState[Any], step: _StepState[Any], checkpoint_every: int | None
    ) -> None:
        if step.number == self.first_step + 1:
            batches = max(loop.batches_per_step, self.group.world_size)  # with the fillers
            self._checks.after_first_step(several_batches=batches > 1)
            for choice in gpu.choices():
                self.text_log.record(str(choice))
        if self.observer.end_step():
            self._stop.signal = signal.SIGTERM
        self.untracked.after_step(step.number, is_first=step.is_first)
        minutes = self.settings.checkpoint_minutes or math.inf
        is_overdue = time.monotonic() - self.checkpointer.saved_at >= 60 * minutes
        wants_save, stop_signal = self._vote(SyncPoint.STEP_END, step.wants_save or is_overdue)
        self.strategy.sync_buffers()
        if step.number % self.settings.log_every == 0:
            self._log_mean_loss(SyncPoint.STEP_END)
        self._repeated.compare(step.number)
        self.checkpointer.poll()
        if wants_save or stop_signal or (checkpoint_every and step.number % checkpoint_every == 0):
            self._save(wait=bool(stop_signal))
        elif step.is_first:
            self.checkpointer.try_save(*self._state())
        self._exit_on(stop_signal)

    def _end_loop(self) -> None:
        self._log_mean_loss(SyncPoint.LOOP_END)
        self.checkpointer.wait()
        if self.checkpointer.saved_step < self.counters.step:
            self._save(wait=True)
        _, stop_signal = self._vote(SyncPoint.LOOP_END, False)  # it may come during that save
        self._exit_on(stop_signal)

    def log(self, metrics: Mapping[str, object], *, overwrite: bool = True) -> None:
        if not self.checkpointer.replay.skips_loop:  # else an earlier start has logged this
            step = self._step.number if self._step else self.counters.step
            progress = step, round(self.counters.samples), self._seconds()
            self.metrics.write(progress, metrics, overwrite=overwrite)

    def save(self, name: str | None, *, wait: bool) -> Path | None:
        """`Run.save`, which may be called between loops or anywhere in a step."""
        step, checkpointer = self._step, self.checkpointer
        if step is not None or not checkpointer.replay_save(name):
            checkpointer.names.update([name] if name else [])
            if step is not None:
                step.wants_save = True  # only the state between two steps resumes exactly
                if step.microbatches and not step.is_consumed:
                    return None
            self._save(wait=wait, with_current_step=bool(step and step.microbatches))
        newest = checkpointer.newest if wait else None
        return newest.with_name(name) if newest and name else newest

    def _save(self, *, wait: bool, with_current_step: bool = False) -> None:
        if with_current_step and (self.counters.step + 1) % self.settings.log_every == 0:
            self._log_mean_loss(SyncPoint.SAVE)  # or a resume would count these losses again
        self.metrics.flush()
        self.strategy.reshard()
        self._reduce_loss(SyncPoint.SAVE)
        state = self._state(with_current_step)
        self.checkpointer.save(*state, background=not wait, within_step=self.is_in_step)

    def _state(self, with_current_step: bool = False) -> tuple[State, list[State], object]:
        """The counters, the state of each loop, and the current loader."""
        step = self.counters.step + with_current_step
        counters = asdict(replace(self.counters, step=step, seconds=self._seconds()))
        loops: list[State] = [loop.state_dict() for loop in self._loops[:-1]]
        loops += [loop.state_dict(with_current_step=with_current_step) for loop in self._loops[-1:]]
        loader = self._loops[-1].source.loader if self._loops else None
        return counters, loops, loader

    def _vote(self, point: SyncPoint, wants_save: bool) -> tuple[bool, int | None]:
        """Whether any rank wants to save, and any rank's stop signal. Their clocks differ."""
        if self.group.world_size == 1:
            return wants_save, self._stop.signal
        own = [self._stop.signal == number for number in STOP_SIGNALS]
        saves, *signals = self.group.all_reduce_sum(point, wants_save, *own)
        return saves > 0, next(compress(STOP_SIGNALS, signals), None)

    def _exit_on(self, stop_signal: int | None) -> None:
        if stop_signal:
            self._stop.signal = None
            self.text_log.say(
                f"Stopped by {signal.Signals(stop_signal).name} and saved at step "
                f"{self.counters.step:,}. The same command carries on from there."
            )
            raise Stopped(128 + stop_signal)

    def _count_samples(self, step: _StepState[Any], gradient: MeanGradient) -> None:
        if gradient.total and not step.samples:  # a second pass has the same samples
            step.samples = gradient.total
            self.counters.samples += gradient.total

    def _add_loss(self, loss: torch.Tensor, samples: float) -> None:
        """A loss on a GPU stays there until `_reduce_loss`, so that the host never waits for it."""
        if not loss.is_cpu:
            self._local_loss = self._local_loss + loss.detach().float() * samples
        elif math.isfinite(value := loss.item()):
            self._local_loss += value * samples
        else:
            raise Diverged(f"The loss of step {self.counters.step + 1:,} is not finite: {value}.")

    def _reduce_loss(self, point: SyncPoint) -> None:
        (total,) = self.group.all_reduce_sum(point, float(self._local_loss))
        if not math.isfinite(total):
            raise Diverged(f"A loss after step {self._finite_until:,} is not finite: {total}.")
        self.counters.loss_sum += total
        self._local_loss, self._finite_until = 0.0, self.counters.step

    def _log_mean_loss(self, point: SyncPoint) -> None:
        self._reduce_loss(point)
        counters = self.counters
        loss_sum, samples = counters.loss_sum, counters.samples - counters.samples_at_log
        counters.loss_sum, counters.samples_at_log = 0.0, counters.samples
        if samples:
            lr = {} if self._learning_rate is None else {"lr": self._learning_rate}
            self.log({"loss": loss_sum / samples} | lr, overwrite=False)

    def _reseed(self, *key: int | str) -> None:
        seed = derive_seed(self.seed, *key)
        seed_random(seed)
        if self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)

    def _progress_bar(self, loop: LoopState[Any], unit: str) -> Progress:
        show = self.group.rank == 0
        return Progress("Training", loop.total_steps(), unit, completed=loop.steps, show=show)
