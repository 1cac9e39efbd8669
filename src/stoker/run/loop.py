"""The one training loop: hand out a step, then log, save or stop as all ranks agree."""

import signal
import time
from collections.abc import Generator, Iterator, Mapping
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import torch

from stoker.config.schema import RunSettings
from stoker.errors import StokerError
from stoker.native import gpu
from stoker.run.checkpoint.checkpointer import Keeper
from stoker.run.checkpoint.tracked import Tracked
from stoker.run.distributed.group import Meeting
from stoker.run.logs import Journal, MetricsLog
from stoker.run.loop_checks import Slips
from stoker.run.loops import Draw, Loop
from stoker.run.signals import STOP_SIGNALS, StopRequest
from stoker.run.steps import Stage, Step, StepWork
from stoker.terminal import Progress

T = TypeVar("T")


class Stepper:
    def __init__(
        self, stage: Stage, tracked: Tracked, keeper: Keeper, journal: Journal, metrics: MetricsLog
    ) -> None:
        self.first_step = stage.meter.step  # of this process
        self._stage, self._meter = stage, stage.meter
        self._tracked, self._keeper = tracked, keeper
        self._journal, self._metrics = journal, metrics
        self._work: StepWork[Any] | None = None
        self._rate: float | torch.Tensor | None = None  # that the last step was taken with
        self._slips = Slips(stage, tracked, journal)
        self._stop = StopRequest(announce=stage.group.rank == 0)

    @property
    def is_in_step(self) -> bool:
        return self._work is not None

    def run(
        self, loop: Loop[T], settings: RunSettings, unit: str
    ) -> Generator[Step[T], None, None]:
        if self.is_in_step:
            raise StokerError("Another run.steps is still under way. Finish it, or close() it.")
        asked = loop.batches_per_step
        self._slips.before_loop(loop.source)
        is_current = self._keeper.begin(loop)
        if is_current and loop.batches_per_step != asked and loop.size_was_given:
            self._journal.warn(
                f"Keeping batches_per_step={loop.batches_per_step} from the checkpoint, rather "
                f"than {asked}. To change it, use another folder."
            )
        try:
            if is_current:
                yield from self._steps(loop, settings, unit)
        finally:  # after a break too, as a resume that skips this loop can't know of it
            self._stage.reseed("after loop", self._keeper.loops_begun)
        loop.seal()

    def backward(self, loss: torch.Tensor, count: float, scaled: torch.Tensor) -> None:
        if self._work is None:
            raise StokerError("Call run.backward inside `for step in run.steps(...)`.")
        if self._tracked.optimizers:
            self._rate = self._tracked.optimizers[0].param_groups[0].get("lr")
        self._slips.before_backward()
        self._work.backward(loss, count, scaled)
        if self._work.samples:
            self._slips.after_whole_gradient()

    def log(self, metrics: Mapping[str, object], *, replace: bool = True) -> None:
        if not (self._keeper.is_catching_up and self._keeper.loops_begun):
            step = self._work.number if self._work else self._meter.step
            self._metrics.write(self._meter.position(step), metrics, replace=replace)

    def save(self) -> Path | None:
        if self._work is None and self._keeper.repeats_save():
            return self._keeper.newest
        begun = self._work is not None and self._work.is_begun
        if self._work and begun:
            # The rest of the step may change the state again, so its end saves in any case.
            self._work.wants_save = True
            if not self._work.is_handed_out:
                return None
        self._metrics.sync()
        return self._keeper.save(ahead=begun)

    def _steps(
        self, loop: Loop[T], settings: RunSettings, unit: str
    ) -> Generator[Step[T], None, None]:
        shown = self._stage.group.rank == 0
        progress = Progress("Training", loop.total_steps(), unit, completed=loop.steps, show=shown)
        with self._stop, progress:
            for draws in loop:
                work = yield from self._step(loop, draws)
                if self._meter.step == self.first_step + 1:
                    self._review_first_step(loop)
                self._end_step(work, settings)
                progress.note = self._metrics.note
                progress.advance(units=round(work.samples))
            self._end_loop()

    def _step(
        self, loop: Loop[T], draws: Iterator[Draw[T]]
    ) -> Generator[Step[T], None, StepWork[T]]:
        if self._meter.step == self.first_step > 0:
            self._journal.say(f"Resuming from step {self.first_step:,}.")
        work = self._work = StepWork(self._stage, loop, draws)
        try:
            yield Step(work, loop.epochs)
            work.finish()
        finally:
            # Also after a break or an error. Neither says if the step is whole: nothing is saved.
            self._work = None
            if work.is_handed_out:
                loop.count_step()
                self._meter.step += 1
                self._keeper.move_on()
        return work

    def _review_first_step(self, loop: Loop[Any]) -> None:
        several = max(loop.batches_per_step, self._stage.group.world_size) > 1
        self._slips.after_first_step(needs_weighing=several)
        for choice in gpu.choices():
            self._journal.record(str(choice))

    def _end_step(self, work: StepWork[Any], settings: RunSettings) -> None:
        step, minutes = self._meter.step, settings.checkpoint_minutes
        overdue = minutes is not None and time.monotonic() - self._keeper.saved_at >= 60 * minutes
        wanted, stop_signal = self._agree(Meeting.STEP_END, work.wants_save or overdue)
        self._stage.replicas.share_buffers()
        if step % settings.log_every == 0:
            self._log_loss()
        every = settings.checkpoint_every
        if wanted or stop_signal or (every and step % every == 0):
            self._save()
        self._exit_if(stop_signal)

    def _end_loop(self) -> None:
        self._log_loss()
        if self._keeper.saved_step < self._meter.step:
            self._save()
        self._exit_if(self._agree(Meeting.LOG, save=False)[1])  # one that came during that save

    def _agree(self, meeting: Meeting, save: bool) -> tuple[bool, int | None]:
        """Clocks and signals differ between ranks. What one of them wants, all do."""
        own = [self._stop.signal == number for number in STOP_SIGNALS]
        saves, *votes = self._stage.group.add_up(meeting, save, *own)
        return saves > 0, next(compress(STOP_SIGNALS, votes), None)

    def _exit_if(self, stop_signal: int | None) -> None:
        if stop_signal:
            self._stop.signal = None
            self._journal.say(
                f"Stopped by {signal.Signals(stop_signal).name} and saved at step "
                f"{self._meter.step:,}. The same command carries on from there."
            )
            raise SystemExit(128 + stop_signal)

    def _save(self) -> None:
        self._metrics.sync()
        self._keeper.save()

    def _log_loss(self) -> None:
        if (loss := self._meter.take_loss()) is not None:
            rate = {} if self._rate is None else {"lr": self._rate}
            self.log({"loss": loss} | rate, replace=False)
