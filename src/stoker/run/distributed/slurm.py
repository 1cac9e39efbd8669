"""The tasks that SLURM's `srun` starts: their variables, and whether they are one run. No torch."""

import atexit
import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from stoker.errors import SetupError

if TYPE_CHECKING:
    from stoker.run.logs import TextLog

LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 32_000)  # below those that Linux gives to outgoing connections
_STEPS_PER_JOB = 37  # so that neighbouring jobs, as of an array, get different ports
_SECONDS_FOR_SECOND_TASK = 30.0
_POLL_SECONDS = 0.1


class SlurmTask(NamedTuple):
    """One of several tasks that `srun` has started."""

    rank: int
    world_size: int
    local_rank: int
    step: str  # as SLURM writes it: JOB.STEP
    address: str  # at which the tasks meet: that of the step's first node, which has task 0
    port: int

    @classmethod
    def from_environment(cls) -> Self | None:
        """None for a batch script itself, a shell from `srun --pty`, and a step of one task.

        SLURM_NTASKS won't do: a batch script has it too, though it runs once.
        """
        if os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1" or "SLURM_PTY_PORT" in os.environ:
            return None
        job, step = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID")
        is_one_node = _number("SLURM_STEP_NUM_NODES") == 1
        address = LOOPBACK if is_one_node else first_host(_text("SLURM_STEP_NODELIST"))
        port = _PORTS[(job * _STEPS_PER_JOB + step) % len(_PORTS)]
        return cls(
            _number("SLURM_PROCID"),
            _number("SLURM_STEP_NUM_TASKS"),
            _number("SLURM_LOCALID"),
            f"{job}.{step}",
            os.environ.get("MASTER_ADDR") or address,
            _number("MASTER_PORT") if os.environ.get("MASTER_PORT") else port,
        )


class FolderMarker:
    """An empty file whose name tells the other tasks which folder this one has opened.

    The tasks of a sweep may open their folders much later or never, so they can't meet to compare.
    One file lies beside the folder. Another, where the job was submitted, reaches the tasks whose
    folders are elsewhere. That one shows only a difference: equal paths may be on two nodes' disks.
    """

    def __init__(self, task: SlurmTask, folder: Path) -> None:
        self._prefix = f".srun-{task.step}.{_restart_count()}-"
        self._folder_key = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
        self._name = f"{self._prefix}{task.rank}-{self._folder_key}"
        places = [folder.parent, Path(os.environ.get("SLURM_SUBMIT_DIR") or folder.parent)]
        self._paths = [place / self._name for place in places]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for path in self._paths:
            _remove(path)

    def is_shared(self, timeout: float) -> bool:
        """Wait for a second task. Stay in the `with` block until that one has seen this too."""
        beside, common = self._paths
        try:
            beside.parent.mkdir(parents=True, exist_ok=True)
            beside.touch()
        except OSError:
            return True  # as far as is known: the tasks compare folders when they meet
        with suppress(OSError):
            common.touch()
        own = {self._folder_key}
        deadline = time.monotonic() + min(timeout, _SECONDS_FOR_SECOND_TASK)
        while not (keys := self._keys_near(beside) | (self._keys_near(common) - own)):
            if time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        if keys == own:
            return True
        for path in self._paths:
            with suppress(OSError):  # so that a task that comes later doesn't wait
                atexit.register(_remove, path.rename(path.with_name(f"{self._name}-alone")))
        return False

    def _keys_near(self, own: Path) -> set[str]:
        with suppress(OSError):
            paths = own.parent.glob(f"{self._prefix}*")
            return {path.name.rpartition("-")[2] for path in paths if path != own}
        return set()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def first_host(node_list: str) -> str:
    """Such as a07-gpu1, for a[07-09,12]-gpu[1-4],b3."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", node_list).partition(",")[0]


def record_job(log: "TextLog") -> None:
    if job := os.environ.get("SLURM_JOB_ID"):
        log.record(f"In SLURM job {job}.")


def is_back_in(log: "TextLog") -> bool:
    """Whether this job was requeued after it had opened the run. It may never have got so far."""
    was_requeued = _restart_count() > 0
    return was_requeued and bool(log.last_record(f"In SLURM job {os.environ.get('SLURM_JOB_ID')}."))


def _restart_count() -> int:
    return _number("SLURM_RESTART_COUNT") if os.environ.get("SLURM_RESTART_COUNT") else 0


def _text(name: str, pattern: str = r".+") -> str:
    if not re.fullmatch(pattern, text := os.environ.get(name, "")):
        raise SetupError(
            f"This looks like a task of srun, but {name} is {text!r}. Start it with srun or "
            "torchrun, or set RANK=0 WORLD_SIZE=1 to run one process."
        )
    return text


def _number(name: str) -> int:
    return int(_text(name, r"[0-9]{1,10}"))
