"""The variables that SLURM's `srun` sets for each task of a job step. No torch."""

import os
import re
from typing import TYPE_CHECKING, NamedTuple, Self

from stoker.errors import SetupError

if TYPE_CHECKING:
    from stoker.run.logs import TextLog

LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 32_000)  # below those that Linux gives to outgoing connections
_STEPS_PER_JOB = 37  # so that neighbouring jobs, as of an array, get different ports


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


def first_host(node_list: str) -> str:
    """Such as a07-gpu1, for a[07-09,12]-gpu[1-4],b3."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", node_list).partition(",")[0]


def record_job(log: "TextLog") -> None:
    if job := os.environ.get("SLURM_JOB_ID"):
        log.record(f"In SLURM job {job}.")


def is_back_in(log: "TextLog") -> bool:
    """Whether this job was requeued after it had opened the run. It may never have got so far."""
    was_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return was_requeued and bool(log.last_record(f"In SLURM job {os.environ.get('SLURM_JOB_ID')}."))


def _text(name: str, pattern: str = r".+") -> str:
    if not re.fullmatch(pattern, text := os.environ.get(name, "")):
        raise SetupError(
            f"This looks like a task of srun, but {name} is {text!r}. Start it with srun or "
            "torchrun, or set RANK=0 WORLD_SIZE=1 to run one process."
        )
    return text


def _number(name: str) -> int:
    return int(_text(name, r"[0-9]{1,10}"))
