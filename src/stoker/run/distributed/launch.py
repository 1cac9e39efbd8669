"""Starting the processes of a run, and the variables that a launcher sets for each."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from signal import SIGTERM
from typing import NamedTuple, Self

from stoker.errors import SetupError, StokerError
from stoker.run.distributed.slurm import SlurmTask
from stoker.run.signals import signals_to_handle, under_torchrun
from stoker.terminal import say

_LAUNCHER_PID = "STOKER_LAUNCHER_PID"
_SECONDS_TO_STOP = 600
_HAS_LIBUV = sys.platform != "win32"  # which every TCPStore that torchrun's agent makes needs


class PeerError(StokerError):
    """Another rank failed, and this one can't go on without it."""


class RankInfo(NamedTuple):
    """Rank and world size, over all machines and on this one."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        """Read torchrun's variables, or else srun's. With neither there is one process."""
        if "RANK" not in os.environ:
            task = SlurmTask.from_environment()
            return cls(task.rank, task.world_size, task.local_rank) if task else cls()
        found = {name: os.environ.get(name.upper()) for name in cls._fields}
        numbers = {name: int(text) for name, text in found.items() if text and text.isdecimal()}
        if not numbers.get("rank", sys.maxsize) < numbers.get("world_size", 0):
            raise SetupError(
                f"Expected 0 <= RANK < WORLD_SIZE, found RANK={found['rank']} and "
                f"WORLD_SIZE={found['world_size']}. Use torchrun, or unset RANK to run one process."
            )
        return cls(**numbers)


def was_restarted() -> bool:
    """Whether torchrun started this process again after a failure."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def loopback_variables() -> dict[str, str]:
    """For ranks that are all on this machine, whose name may not resolve."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names else {}


def use_loopback() -> None:
    for variable, value in loopback_variables().items():
        os.environ.setdefault(variable, value)


def launch(arguments: Sequence[str], processes: int, max_restarts: int) -> int:
    """Run `stoker ARGUMENTS` under torchrun's agent on this machine. Returns an exit status."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ[_LAUNCHER_PID] = str(os.getpid())
    # Stopped by a signal, the agent would kill ranks that need over 30 s for a step and a save.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_STOP))
    use_loopback()
    if not _HAS_LIBUV:  # the agents then meet in a file, and rank 0 makes the ranks' own store
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        max_restarts=max_restarts,
        run_id="stoker",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0" if _HAS_LIBUV else "",
        rdzv_configs={"store_type": "tcp" if _HAS_LIBUV else "file"},
        local_addr="127.0.0.1",
        # The agent passes these on to the ranks. By default it would override nohup.
        signals_to_handle=",".join([*(each.name for each in signals_to_handle()), "SIGQUIT"]),
    )
    logging.disable(logging.WARNING)  # the agent logs each signal, which the ranks report already
    try:
        with _batch_scheduling():
            elastic_launch(config, sys.executable)("-m", "stoker", *arguments)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        # The agent itself ends the survivors, with SIGTERM and later with SIGKILL.
        rank, first = min(
            error.failures.items(),
            key=lambda end: (end[1].exitcode == -SIGTERM, end[1].timestamp, end[1].exitcode),
        )
        if first.exitcode < 0:  # a rank that exited by itself has printed its error
            say(f"Error: rank {rank} was killed by {first.signal_name()}.")
        return 1
    finally:
        logging.disable(logging.NOTSET)
    return 0


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """For the processes started in this context, in which a thread that wakes preempts no other.

    Otherwise gloo's socket thread preempts the holder of a lock that it then spins on. With a rank
    on each core, that adds a millisecond to the mean collective.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # a sandbox may forbid it
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@cache  # one watcher is enough
def end_with_launcher() -> None:
    """torchrun's workers outlive a killed agent, and would hold the run's folder for good."""
    launcher = int(os.environ.get(_LAUNCHER_PID, os.getppid()))

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.25)
        os._exit(1)

    if under_torchrun() and os.name == "posix":
        threading.Thread(target=watch, name="stoker launcher watch", daemon=True).start()
