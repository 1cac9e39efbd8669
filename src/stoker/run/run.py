"""`Run`: what a training script needs around its own loop."""

import math
import os
import socket
import traceback
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, TypeVar
from weakref import WeakSet

import torch
from pydantic import ValidationError
from torch import nn
from torch.utils.data import DataLoader

from stoker.config.schema import RunSettings
from stoker.data import ShardedLoader, shard
from stoker.data.rng import seed_everything
from stoker.data.sharded_loader import LoaderStack
from stoker.errors import ConfigError, StokerError
from stoker.run.checkpoint.checkpointer import Keeper
from stoker.run.checkpoint.tracked import Tracked
from stoker.run.distributed.gather import gather
from stoker.run.distributed.group import Group, Meeting
from stoker.run.distributed.launch import end_with_launcher
from stoker.run.distributed.strategy import Replicas
from stoker.run.folder import lock_folder
from stoker.run.logs import Journal, Metric, MetricsLog
from stoker.run.loop import Stepper
from stoker.run.loops import Loop, Source
from stoker.run.meter import Diverged, Meter
from stoker.run.placement import take_device, thread_count
from stoker.run.steps import Stage, Step

T = TypeVar("T")


class Run:
    """A training run in the folder `dir`. Opening it again carries on from its last checkpoint.

    It picks the device, seeds everything, and joins the other processes if a launcher started
    several. The settings are those of a config's `run` section; see docs/loops.md.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        *,
        seed: int = 0,
        device: str | torch.device = "auto",
        threads: int | Literal["auto"] = "auto",
        checkpoint_every: int | None = 1000,
        checkpoint_minutes: float | None = None,
        keep: int = 3,
        log_every: int = 10,
        bf16: bool = False,
        timeout: float = 600.0,
        tensorboard: bool = False,
    ) -> None:
        self._settings = _checked(
            dir=dir,
            device=str(device),
            threads=threads,
            checkpoint_every=checkpoint_every,
            checkpoint_minutes=checkpoint_minutes,
            keep=keep,
            log_every=log_every,
            bf16=bf16,
            timeout=timeout,
            tensorboard=tensorboard,
        )
        seed_everything(seed)
        self.dir, self.seed = Path(dir).expanduser().absolute(), int(seed)
        self._group = Group(self._settings.timeout)
        self.rank, self.world_size = self._group.rank, self._group.world_size
        self.device = take_device(self._settings.device, self._group.seat)
        self._meter = Meter(self._group)
        self._replicas = Replicas(self.device, self.world_size)
        self._tracked = Tracked(self.device)
        self._journal = Journal(self.dir, self.rank, self.world_size)
        self._shards = LoaderStack()
        # Held weakly, so that a break ends a loop at once.
        self._loops: WeakSet[Generator[Step[Any], None, None]] = WeakSet()
        self._held, self._is_over = ExitStack(), False
        try:
            self._open()
        except BaseException as error:
            self._release(error, record=False)  # the folder may be another run's
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for loop in list(self._loops):  # one that was left while a variable still held it
            loop.close()
        if isinstance(error, Diverged):
            kept = self._keeper.newest
            where = f"The last good checkpoint is {kept}." if kept else "Nothing was saved yet."
            error.args = (f"{error} {where} Lower the learning rate, or check the data.",)
        elif error is None and self._keeper.loops_begun:
            self._tell_how_it_stands()
        self._release(error, record=True)

    @property
    def step(self) -> int:
        """How many steps are finished, counting those before a resume."""
        return self._meter.step

    @property
    def metrics(self) -> dict[str, Metric]:
        """The last value that was logged under each name, on rank 0."""
        return dict(self._metrics.latest)

    def wrap(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        """Move `model` to the device and, on several ranks, put it in DistributedDataParallel."""
        return self._replicas.wrap(model, ddp_options)

    def shard(self, loader: Iterable[T], **options: Any) -> ShardedLoader[T]:
        """`stoker.shard` with this run's rank, world size and seed. Checkpoints hold its place."""
        own: dict[str, Any] = {"rank": self.rank, "world_size": self.world_size, "seed": self.seed}
        sharded = shard(loader, **own | options)
        self._shards.include(sharded)
        # Loaders are known by the order of their making, which must hold on a resume and any rank.
        if not (self._stepper.is_in_step or options.keys() & {"rank", "world_size"}):
            self._keeper.follow(sharded)
        return sharded

    def track(self, **things: object) -> None:
        """Put each thing in every checkpoint from now on, and restore it from the last one."""
        for name, thing in things.items():
            self._keeper.track(name, thing)
            if isinstance(thing, nn.Module):
                self._replicas.adopt(thing)

    def steps(
        self,
        source: Source[T],
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batches_per_step: int | None = None,
        checkpoint_every: int | None = None,
        unit: str = "samples",
    ) -> Iterator[Step[T]]:
        """The steps that are left of `epochs` or `steps`, whichever ends first.

        A step is `batches_per_step` consecutive batches of the one-process sequence, by default
        one for each rank. Iterate it for this rank's share. With no length, the loop runs until
        you leave it. `unit` is what the progress bar calls the things that `backward` counts.
        """
        self._require_open()
        if isinstance(source, DataLoader) or not isinstance(source, Source):
            raise ConfigError(
                f"run.steps expected sharded data with a state_dict, found a "
                f"{type(source).__name__}. Pass it through run.shard first."
            )
        _check_counts(epochs=epochs, steps=steps, batches_per_step=batches_per_step)
        settings = self._settings
        if checkpoint_every is not None:
            settings = _checked(**dict(settings) | {"checkpoint_every": checkpoint_every})
        loop = Loop(source, epochs, steps, batches_per_step, self.world_size)
        self._loops.add(running := self._stepper.run(loop, settings, unit))
        return running

    def backward(
        self,
        loss: torch.Tensor,
        *,
        count: float | torch.Tensor = 1,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Add the gradient of `loss`, the mean over the current batch's `count` samples.

        After the step's last batch, the gradient is the mean over the samples of all its batches
        on all ranks. A filler gets no weight. A loss that is not finite stops the run.
        """
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise ConfigError(f"run.backward expected a mean loss as a tensor, found {found}.")
        if not 0 <= (count := float(count)) < math.inf:
            raise ConfigError(f"run.backward: expected a count of 0 or more, found {count}.")
        self._stepper.backward(loss, count, scaler.scale(loss) if scaler else loss)

    def gather(self, value: Any) -> Any:
        """Join the ranks' results for the batch just given, in order and without fillers.

        Tensors, arrays and lists are concatenated, and dicts and tuples are joined field by field.
        Anything else gives a list. Every rank must call it, and gets the same result.
        """
        self._require_open()
        return gather(self._group, value, self._shards.top_is_filler())

    def log(self, **metrics: object) -> None:
        """Add rank 0's numbers to the current step's row of metrics.jsonl."""
        self._require_open()
        self._stepper.log(metrics)

    def print(self, *values: object, force: bool = False) -> None:
        """Write to standard error and log.txt on rank 0, or with `force` on every rank."""
        self._journal.say(" ".join(map(str, values)), force=force)

    def save(self) -> Path | None:
        """Take a checkpoint, and return its folder. Every rank must call it.

        Amid a step's batches, it returns None and leaves the saving to the step's end.
        """
        self._require_open()
        return self._stepper.save()

    def _tell_how_it_stands(self) -> None:
        if self.step == self._stepper.first_step > 0:
            self.print(f"This run had already finished, at step {self.step:,}.")
        elif self.step > (saved := self._keeper.saved_step):
            self.print(
                f"The loop was left at step {self.step:,}, and checkpoints reach step {saved:,}. "
                "To keep the rest, call run.save() after a break."
            )

    def _require_open(self) -> None:
        if self._is_over:
            raise StokerError("This run is over. Use it inside its `with stoker.Run(...)` block.")

    def _open(self) -> None:
        settings, group = self._settings, self._group
        end_with_launcher()
        self._held.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(thread_count(settings.threads, group.seat))
        group.connect(self.device)
        if len(set(seeds := group.collect(Meeting.START, self.seed))) > 1:
            raise ConfigError(
                f"seed: expected the same on every rank, found {seeds}. Don't add the rank to it: "
                "each batch gets a seed of its own."
            )
        self._claim_folder()
        self._journal.record(
            f"Started by process {os.getpid()} on {socket.gethostname()}: {self.world_size} x "
            f"{self.device.type}, {torch.get_num_threads()} threads, torch {torch.__version__}."
        )
        stage = Stage(
            self.seed,
            self.device,
            settings.bf16,
            group,
            self._replicas,
            self._meter,
            self._parameters,
        )
        self._keeper = Keeper(self.dir, settings.keep, stage, self._tracked, self._journal)
        self._metrics = MetricsLog()
        group.on_first(lambda: self._metrics.open(self.dir, self.step, settings.tensorboard))
        self._held.callback(self._metrics.close)
        self._stepper = Stepper(stage, self._tracked, self._keeper, self._journal, self._metrics)

    def _claim_folder(self) -> None:
        def lock() -> None:
            self._held.callback(lock_folder(self.dir).release)

        self._group.on_first(lock)

    def _parameters(self) -> Iterable[torch.Tensor]:
        modules = [*self._replicas.models, *self._tracked.modules]
        found = [
            parameter for module in dict.fromkeys(modules) for parameter in module.parameters()
        ]
        return dict.fromkeys([*found, *self._tracked.optimized()])

    def _release(self, error: BaseException | None, *, record: bool) -> None:
        explained = self._group.explain(error) if isinstance(error, Exception) else error
        if record and isinstance(explained, Exception):
            shown = explained if isinstance(explained, StokerError) else traceback.format_exc()
            self._journal.record(f"Error: {shown}".rstrip(), force=True)
        self._is_over = True
        self._held.close()
        self._group.close(failed=error is not None)
        if explained is not None and explained is not error:
            raise explained from error


def _checked(**settings: object) -> RunSettings:
    try:
        return RunSettings.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise ConfigError(f"{name}: {problem['msg']}, found {settings[name]!r}.") from None


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) > 0):
            raise ConfigError(f"{name}: expected a whole number above 0, found {count!r}.")
