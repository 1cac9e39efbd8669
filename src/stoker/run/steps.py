"""One optimizer step: its batches, their seeds and their losses."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count as count_up
from typing import Generic, TypeVar

import torch

from stoker.data import ShardedLoader
from stoker.data.rng import derive_seed, seed_random
from stoker.errors import StokerError
from stoker.run.distributed.group import Group
from stoker.run.distributed.strategy import Replicas
from stoker.run.gradients import MeanGradient
from stoker.run.loops import Draw, Loop
from stoker.run.meter import Meter

T = TypeVar("T")


@dataclass(frozen=True)
class Stage:
    """What every step of a run works with."""

    seed: int
    device: torch.device
    bf16: bool
    group: Group
    replicas: Replicas
    meter: Meter
    parameters: Callable[[], Iterable[torch.Tensor]]

    def reseed(self, *place: int | str) -> None:
        """Make the random state a function of the place, so that no resume or rank can shift it."""
        seed = derive_seed(self.seed, *place)
        seed_random(seed)
        if self.device.type == "mps":
            torch.mps.manual_seed(seed)


class Step(Generic[T]):
    """This rank's share of one step's batches. Iterating again gives the same ones.

    Attributes:
        number: from 1, counted over the whole run.
        epoch: from 0, counted over this call of `Run.steps`.
    """

    def __init__(self, work: "StepWork[T]", epoch: int) -> None:
        self.number, self.epoch, self._work = work.number, epoch, work

    def __iter__(self) -> Iterator[T]:
        return self._work.hand_out()


class StepWork(Generic[T]):
    """The run's side of a `Step`."""

    def __init__(self, stage: Stage, loop: Loop[T], draws: Iterator[Draw[T]]) -> None:
        self.number = stage.meter.step + 1
        self.samples = 0.0  # on all ranks
        self.wants_save = False
        self._is_lending = False
        self._stage, self._loop, self._unread = stage, loop, draws
        self._draws: list[Draw[T]] = []
        self._passes = 0
        self._round: int | None = None  # of the batch that `backward` is about
        self._gradient: MeanGradient | None = None
        stage.reseed(self.number)

    @property
    def is_begun(self) -> bool:
        return bool(self._draws)

    @property
    def is_handed_out(self) -> bool:
        """Whether the user is done with every batch."""
        return self.is_begun and self._draws[-1].is_last and not self._is_lending

    def hand_out(self) -> Generator[T, None, None]:
        stage, group = self._stage, self._stage.group
        self._passes += 1
        rounds = math.ceil(self._loop.batches_per_step / group.world_size)
        self._gradient = gradient = MeanGradient(group, rounds, stage.parameters)
        for round_ in count_up():
            if round_ == len(self._draws):
                self._draws.append(next(self._unread))
            draw, self._round = self._draws[round_], round_
            # The step's first batch is always rank 0's, and draws on from the step's own seed.
            if place := round_ * group.world_size + group.rank:
                stage.reseed(self.number, self._passes, place)
            with ExitStack() as stack:
                self._set_up(draw, stack)
                yield draw.batch
            if draw.is_last:
                break
        gradient.finish()
        self._count(gradient)
        if gradient.total is not None:  # so that an evaluation finds one model on all ranks
            stage.replicas.share_buffers()
        if round_:  # a step's only batch stays current, for `(batch,) = step`
            self._round = None
        stage.reseed(self.number, self._passes, "over")

    def backward(self, loss: torch.Tensor, count: float, scaled: torch.Tensor) -> None:
        if self._round is None or self._gradient is None:
            raise StokerError("Call run.backward inside `for batch in step`, for each batch.")
        draw, stage = self._draws[self._round], self._stage
        if stage.bf16 and not self._is_lending:
            raise StokerError(
                "bf16 covers the body of `for batch in step`: compute the loss there."
            )
        count = 0 if draw.is_filler else count
        if count:
            stage.meter.add_loss(loss, count)
        elif draw.is_last:
            stage.replicas.fill_sparse_gradients()
        with ExitStack() as stack:
            if stage.bf16:
                stack.enter_context(torch.autocast(stage.device.type, enabled=False))
            self._gradient.backward(scaled, count, self._round, draw.is_last)
        self._count(self._gradient)

    def finish(self) -> None:
        """Move the data to the step's end, wherever the loop left it."""
        if self._gradient and self._gradient.is_partial:
            raise StokerError(
                f"Step {self.number:,} left `for batch in step` before its last batch, so its "
                "gradient was not the step's mean. To leave a batch out, pass count=0."
            )
        self._draws += self._unread
        self._is_lending = False

    def _set_up(self, draw: Draw[T], stack: ExitStack) -> None:
        self._is_lending = True
        stack.callback(setattr, self, "_is_lending", False)
        if isinstance(source := self._loop.source, ShardedLoader):
            source.is_filler = draw.is_filler
            stack.callback(setattr, source, "is_filler", False)
        if not draw.is_last:
            self._stage.replicas.hold_gradients(stack)
        if self._stage.bf16:
            stack.enter_context(torch.autocast(self._stage.device.type, torch.bfloat16))

    def _count(self, gradient: MeanGradient) -> None:
        if gradient.total and not self.samples:
            self.samples = gradient.total
            self._stage.meter.samples += gradient.total
