"""`RunFolder`: what a run's folder holds, and the lock that admits one live run. No torch."""

import re
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Self

from filelock import BaseFileLock, Timeout

from stoker.errors import ConfigError, SetupError
from stoker.run import lock
from stoker.weights.files.header import read_errors, read_header
from stoker.writing import remove_partials

if TYPE_CHECKING:
    from stoker.run.distributed.group import Group
    from stoker.run.logs import TextLog

PROGRESS_KEYS = ("step", "samples", "seconds")  # the first keys of each row of metrics.jsonl
PROVISIONAL = ".provisional"  # marks a checkpoint from inside a step, which doesn't count yet

_CHECKPOINT_NAME = re.compile(r"step-(\d+)(?:-(\d+))?")  # a second save at a step gets a suffix
_LOCK_SECONDS = 2.0  # a run that was just killed needs a moment to release the lock


class RunFolder:
    """The paths in a run's folder, whether or not they exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"  # only `stoker train` writes one
        self.status = path / ".status.json"  # beside the config: whether its recipe has finished
        self.log = path / "log.txt"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.weights = path / "model.safetensors"  # a recipe's result
        self.net = path / "quantised.bin"  # the chess recipe's export
        self.nets = path / "nets"  # and those of `export.every`
        self.matches = path / "matches"  # the results of `stoker nnue match`
        self.lock_file = path / ".lock"
        self.lease_file = path / ".lease"  # in place of the lock, where there is no flock
        self.loggers = path / ".loggers.json"  # the trackers' id for the run, and what they have
        self.resumed_from = path / ".resumed-from.json"  # the `resume_from` that was applied
        self._lock: BaseFileLock | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def containing(cls, path: Path) -> Self:
        """The folder of the run that a checkpoint, or a file such as its weights, belongs to."""
        parent = path.absolute().parent
        outer = cls(parent.parent)
        return outer if parent == outer.checkpoints else cls(parent)

    def checkpoint_paths(self) -> dict[tuple[int, int], Path]:
        """Each checkpoint by its step and its number among that step's, oldest first."""
        paths = self.checkpoints.glob("step-*")
        names = filter(None, (_CHECKPOINT_NAME.fullmatch(path.name) for path in paths))
        return dict(sorted(((int(n[1]), int(n[2] or 1)), self.checkpoints / n[0]) for n in names))

    def confirmed_checkpoints(self) -> dict[int, Path]:
        """Each step's newest checkpoint that a resume would take, oldest first."""
        paths = self.checkpoint_paths().items()
        return {step: path for (step, _), path in paths if not is_provisional(path)}

    def resume_step(self) -> int:
        return max(self.confirmed_checkpoints(), default=0)

    def newest_step(self) -> int:
        return max((step for step, _ in self.checkpoint_paths()), default=0)

    def next_checkpoint_path(self, step: int) -> Path:
        earlier = max((number for at, number in self.checkpoint_paths() if at == step), default=0)
        return self.checkpoints / (f"step-{step:08}" + f"-{earlier + 1}" * bool(earlier))

    def latest_weights(self) -> Path | None:
        """The final weights, or the newest checkpoint if the run has not ended or has gone on."""
        (step, _), checkpoint = max(self.checkpoint_paths().items(), default=((0, 0), None))
        if self.weights.is_file():
            with read_errors(self.weights), self.weights.open("rb") as file:
                final_step = read_header(file, str(self.weights)).metadata.get("step", "")
            if not final_step.isdecimal() or int(final_step) >= step:
                return self.weights
        return checkpoint

    def irreplaceable_files(self) -> list[Path]:
        """The files that no command may write over, because only training can make them again."""
        files = [self.config, self.weights, self.metrics, self.log, *self.checkpoints.glob("*/*")]
        return [path for path in files if path.exists()]

    def was_started(self) -> bool:
        return self.lock_file.exists() or self.log.exists()

    def has_results(self) -> bool:
        return bool(self.checkpoint_paths()) or self.weights.exists()

    def claim(self, group: "Group", log: "TextLog", prepare: Callable[[], None]) -> None:
        """Take the folder for a starting run, until `unlock`. Every rank calls it.

        Rank 0 calls `prepare` once it has the lock. That may change which checkpoint is the newest.
        """
        group.on_rank_zero(self._make_and_lock)
        group.on_rank_zero(prepare)

    def before_checkpoint(self, step: int) -> None:
        """Called on rank 0, before the checkpoint of `step` is written."""
        if self._lock:
            lock.require_held(self._lock, self.path)

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def _make_and_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock.acquire(self.lock_file, self.lease_file, _LOCK_SECONDS)
        except Timeout:
            raise SetupError(
                f"{self} is in use by a live run, whose process the last start in its log.txt "
                "names. Stop that run, or choose another folder."
            ) from None
        except OSError as error:
            raise SetupError(
                f"Could not use {self} as a run's folder: {error.strerror}."
            ) from error
        remove_partials(self.path)


def is_provisional(checkpoint: Path) -> bool:
    return (checkpoint / PROVISIONAL).exists()


def move_aside(path: Path, label: str) -> Path:
    """Rename `path` to the first free NAME.LABEL-N beside it."""
    path = path.resolve()
    if Path.cwd().is_relative_to(path):
        raise ConfigError(f"Can't move {path} aside while working in it. Run this from outside.")
    names = (path.with_name(f"{path.name}.{label}-{number}") for number in count(1))
    try:
        return path.rename(next(name for name in names if not name.exists()))
    except OSError as error:
        raise SetupError(f"Could not move {path} aside: {error.strerror}.") from error
