"""`Run`, the public object. It checks arguments, sets a run up, and passes the work on."""

import math
import os
import socket
import threading
import traceback
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, overload
from weakref import WeakSet, WeakValueDictionary

import torch
from pydantic import ValidationError
from torch import nn

from stoker.config.schema import RunSettings
from stoker.data import ShardedLoader, shard
from stoker.data.rng import seed_everything
from stoker.data.sharded_loader import LoaderStack
from stoker.dtensors import gathered, is_dtensor
from stoker.errors import ConfigError, StokerError
from stoker.messages import first_problem
from stoker.run.batch_source import BatchSource, NumberSource, StatefulLoader, batch_source
from stoker.run.checkpoint.checkpointer import Checkpointer
from stoker.run.checkpoint.named import check_name
from stoker.run.checkpoint.rollback import apply_resume_from
from stoker.run.checkpoint.snapshots import Diverged
from stoker.run.checkpoint.store import FolderStore
from stoker.run.checkpoint.tracked import TrackedObjects
from stoker.run.devices import (
    deterministic_algorithms,
    may_use_gpu,
    ranks_on_gpus,
    take_device,
    thread_count,
)
from stoker.run.distributed import slurm
from stoker.run.distributed.gather import gather
from stoker.run.distributed.group import Group, SyncPoint
from stoker.run.distributed.launch import end_with_launcher
from stoker.run.distributed.strategy import choose_strategy
from stoker.run.folder import RunFolder
from stoker.run.loggers.choose import choose_loggers, recorded_config
from stoker.run.loggers.logger import Logger, Metric, Status
from stoker.run.logs import MetricsLog, TextLog
from stoker.run.loop import Step, TrainingLoop
from stoker.run.loop_state import LoopState
from stoker.run.signals import Stopped
from stoker.run.verify.recorder import Recorder, choose_observer

T = TypeVar("T")

# Open runs of one process that no `with` block will close, by thread and folder. Running a
# notebook's cell again opens the folder again, while the earlier run still holds it.
_unmanaged: WeakValueDictionary[tuple[int, Path], "Run"] = WeakValueDictionary()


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
        wandb: bool | str = False,
        mlflow: bool | str = False,
        loggers: Sequence[Logger | str] = (),
        config: object = None,
        deterministic: bool = False,
        resume_from: int | str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(resume_from, os.PathLike):
            resume_from = str(Path(resume_from).expanduser().absolute())
        self._settings = _checked(
            dir=dir,
            device=str(device),
            threads=threads,
            checkpoint_every=checkpoint_every,
            checkpoint_minutes=checkpoint_minutes,
            keep=keep,
            resume_from=resume_from,
            log_every=log_every,
            bf16=bf16,
            timeout=timeout,
            tensorboard=tensorboard,
            wandb=wandb,
            mlflow=mlflow,
            deterministic=deterministic,
        )
        self._observer = choose_observer()
        is_trial = isinstance(self._observer, Recorder)
        self._loggers = choose_loggers(self._settings, loggers, is_trial=is_trial)
        self._resume_from = None if is_trial else self._settings.resume_from  # a trial starts anew
        dir = self._observer.folder(dir)
        self.dir = Path(dir).expanduser().absolute()
        self._place = threading.get_ident(), self.dir.resolve()
        if earlier := _unmanaged.get(self._place):
            earlier.close()  # before the seeding, as closing a loop seeds too
        seed_everything(seed)
        self.seed = int(seed)
        self._config = recorded_config(config, self.seed, self._settings) if self._loggers else {}
        # `stoker train` passes a RunFolder that also checks and stores its config.
        folder = dir if isinstance(dir, RunFolder) else RunFolder(self.dir)
        self._group = Group(self._settings.timeout)
        self._metrics = MetricsLog()
        self._loaders = LoaderStack()
        # What `steps` has returned. Held weakly, so that a break closes a generator at once.
        self._generators: WeakSet[Generator[Step[Any], None, None]] = WeakSet()
        self._cleanup, self._is_closed = ExitStack(), False
        self._status: Status = "finished"
        try:
            self._open(folder)
        except BaseException as error:
            self._close(error, record=False)  # the folder may be another run's
            raise
        self.rank, self.world_size = self._group.rank, self._group.world_size
        self.device = self._loop.device
        if self.world_size == 1:
            _unmanaged[self._place] = self

    def _open(self, folder: RunFolder) -> None:
        settings, group = self._settings, self._group
        end_with_launcher()
        if settings.deterministic:
            self._cleanup.enter_context(deterministic_algorithms(self.seed))
        group.connect(self.dir, on_gpu=group.world_size > 1 and may_use_gpu(settings.device))
        device = take_device(settings.device, ranks_on_gpus(settings.device, group))
        self._log = log = TextLog(folder.log, group.rank, group.world_size)
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(thread_count(settings.threads, group))
        if len(set(seeds := group.all_gather(SyncPoint.START, self.seed))) > 1:
            raise ConfigError(
                f"seed: expected the same on every rank, found {seeds}. Don't add the rank to it: "
                "each batch gets a seed of its own."
            )
        self._cleanup.callback(folder.unlock)
        folder.claim(group, log, lambda: apply_resume_from(folder, self._resume_from, log))
        log.record(
            f"Started by process {os.getpid()} on {socket.gethostname()}: {group.world_size} x "
            f"{device.type}, {torch.get_num_threads()} threads, torch {torch.__version__}."
        )
        slurm.record_job(log)
        self._strategy = strategy = choose_strategy(group, device)
        tracked = TrackedObjects(strategy, device)
        store = FolderStore(folder, settings.keep, group, log)
        self._cleanup.callback(store.staging.free)
        self._checkpointer = checkpointer = Checkpointer(
            store, tracked, group, strategy, log, self.seed
        )
        self._loop = TrainingLoop(
            settings, self.seed, device, group, strategy, tracked, checkpointer, log, self._metrics
        )
        self._loop.observer = self._observer
        self._cleanup.callback(lambda: self._metrics.close(self._status))
        group.on_rank_zero(lambda: self._metrics.open(folder, self.step))
        self._metrics.open_loggers(self._loggers, self._config, log.warn)

    def __enter__(self) -> Self:
        self._require_open()
        _unmanaged.pop(self._place, None)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._is_closed:
            return
        _unmanaged.pop(self._place, None)
        for generator in list(self._generators):  # left by a break while a variable held it
            generator.close()
        checkpointer = self._checkpointer
        try:
            checkpointer.wait()
        except Exception as failure:  # which was reported when it happened
            if not isinstance(error, Exception):
                self._close(failure, record=True)
                raise
        if isinstance(error, Diverged):
            kept = checkpointer.newest
            where = f"The last good checkpoint is {kept}." if kept else "Nothing was saved yet."
            error.args = (f"{error} {where} Lower the learning rate, or check the data.",)
        elif error is None and checkpointer.replay.point.loops > 0:
            if self.step == self._loop.first_step > 0:
                self.print(f"This run had already finished, at step {self.step:,}.")
            elif self.step > (saved := checkpointer.saved_step):
                self.print(
                    f"The loop was left at step {self.step:,}, and checkpoints reach step "
                    f"{saved:,}. To keep the rest, call run.save() after a break."
                )
        self._close(error, record=True)

    def close(self) -> None:
        """End the run as its `with` block would, for one that has none. It takes no checkpoint."""
        self.__exit__(None, None, None)

    @property
    def step(self) -> int:
        """How many steps are finished, counting those before a resume."""
        return self._loop.counters.step

    @property
    def metrics(self) -> dict[str, Metric]:
        """The last value that was logged under each name, on rank 0."""
        return dict(self._metrics.latest)

    def wrap(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        """Move `model` to the device and, on several ranks, put it in DistributedDataParallel."""
        return self._strategy.wrap(model, ddp_options)

    def shard(self, loader: Iterable[T], **options: Any) -> ShardedLoader[T]:
        """`stoker.shard` with this run's rank, world size and seed. Checkpoints hold its state."""
        own: dict[str, Any] = {"rank": self.rank, "world_size": self.world_size, "seed": self.seed}
        sharded = shard(loader, **own | options)
        self._loaders.include(sharded)
        if "seed" in options:
            self._loaders.seeding.add_seeded(sharded)
        else:
            step = self.step + 1 if self._loop.is_in_step else None
            group = "own ranks" if options.keys() & {"rank", "world_size"} else ""
            self._loaders.seeding.add(sharded, step=step, group=group)
        # A checkpoint knows a loader by the order of creation, which must hold on every rank.
        if not (self._loop.is_in_step or options.keys() & {"rank", "world_size"}):
            self._checkpointer.track_side_loader(sharded)
        return sharded

    def track(self, **things: object) -> None:
        """Put each thing in every checkpoint from now on, and restore it from the last one."""
        for name, thing in things.items():
            self._checkpointer.track(name, thing)
            if isinstance(thing, nn.Module):
                self._strategy.adopt(thing)

    @overload
    def steps(
        self,
        source: StatefulLoader[T],
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batches_per_step: int | None = None,
        checkpoint_every: int | None = None,
        unit: str = "samples",
    ) -> Iterator[Step[T]]: ...

    @overload
    def steps(
        self,
        *,
        steps: int | None = None,
        batches_per_step: int | None = None,
        checkpoint_every: int | None = None,
        unit: str = "samples",
    ) -> Iterator[Step[int]]: ...

    def steps(
        self,
        source: StatefulLoader[Any] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batches_per_step: int | None = None,
        checkpoint_every: int | None = None,
        unit: str = "samples",
    ) -> Iterator[Step[Any]]:
        """The steps that are left of `epochs` or `steps`, whichever ends first.

        A step is `batches_per_step` consecutive batches of the one-process sequence, by default
        one for each rank. Iterate it for this rank's share. With no length, the loop runs until
        you leave it. `unit` is what the progress bar calls the things that `backward` counts.

        With no `source`, a batch is its number in the loop, and you draw its samples yourself.
        """
        self._require_open()
        _check_counts(epochs=epochs, steps=steps, batches_per_step=batches_per_step)
        batches: BatchSource[Any]
        if source is not None:
            batches = batch_source(source, batches_per_step, self.world_size)
            self._loaders.seeding.lead(source)
        elif epochs is None:
            batches = NumberSource(self.rank, self.world_size, self._loaders)
        else:
            raise ConfigError("A loop with no loader has no epochs. Pass a loader, or steps=N.")
        if checkpoint_every is None:
            checkpoint_every = self._settings.checkpoint_every
        checkpoint_every = _checked(checkpoint_every=checkpoint_every).checkpoint_every
        loop = LoopState(batches, epochs or math.inf, steps or math.inf, batches_per_step)
        self._generators.add(generator := self._loop.steps(loop, checkpoint_every, unit))
        return generator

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
        self._loop.backward(loss, count, scaler.scale(loss) if scaler else loss)

    def gather(self, value: Any) -> Any:
        """Join the ranks' results for the batch just given, in order and without fillers.

        Tensors, arrays and lists are concatenated, and dicts and tuples are joined field by field.
        Anything else gives a list. Every rank must call it, and gets the same result.
        """
        self._require_open()
        return gather(self._group, value, self._loaders.top_is_filler())

    def barrier(self) -> None:
        """Wait until every rank has called this, for up to the run's `timeout`."""
        self._require_open()
        self._group.barrier()

    def rank_zero_first(self) -> AbstractContextManager[None]:
        """A block that the other ranks begin once rank 0 has ended it, as to fill a cache."""
        self._require_open()
        return self._group.rank_zero_first()

    def log(self, **metrics: object) -> None:
        """Add rank 0's numbers to the current step's row of metrics.jsonl."""
        self._require_open()
        # Rank 0 can't read a DTensor, such as a sharded weight's norm, without the others.
        self._loop.log({k: gathered(v) if is_dtensor(v) else v for k, v in metrics.items()})

    def print(self, *values: object, force: bool = False) -> None:
        """Write to standard error and log.txt on rank 0, or with `force` on every rank."""
        self._log.say(" ".join(map(str, values)), force=force)

    def save(self, name: str | None = None, *, wait: bool = True) -> Path | None:
        """Take a checkpoint, and return its folder once it is durable. Every rank must call it.

        With a `name`, such as "best", it is also kept as checkpoints/NAME until that name is saved
        again. Without `wait`, it is written in the background, and None is returned. Amid a step's
        batches, it returns None and leaves the saving to the step's end.
        """
        self._require_open()
        if name is not None:
            check_name(name)
        return self._loop.save(name, wait=wait)

    def _require_open(self) -> None:
        if self._is_closed:
            raise StokerError("This run is over. Use it inside its `with` block, or open it again.")

    def _close(self, error: BaseException | None, *, record: bool) -> None:
        explained = self._group.explain(error) if isinstance(error, Exception) else error
        if record and isinstance(explained, Exception):
            shown = explained if isinstance(explained, StokerError) else traceback.format_exc()
            self._log.record(f"Error: {shown}".rstrip(), force=True)
        if record:
            self._checkpointer.close(explained)
        self._is_closed, self._status = True, _status_after(error)
        self._cleanup.close()
        self._group.close(failed=not isinstance(error, Stopped | None))
        if explained is not None and explained is not error:
            raise explained from error


def _status_after(error: BaseException | None) -> Status:
    if isinstance(error, Stopped | KeyboardInterrupt):
        return "stopped"
    return "failed" if (error.code if isinstance(error, SystemExit) else error) else "finished"


def _checked(**settings: object) -> RunSettings:
    try:
        return RunSettings.model_validate(settings)
    except ValidationError as error:
        problem = first_problem(error)
        name = problem.key.partition(".")[0]
        raise ConfigError(f"{name}: {problem.message}, found {settings[name]!r}.") from None


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) > 0):
            raise ConfigError(f"{name}: expected a whole number above 0, found {count!r}.")
