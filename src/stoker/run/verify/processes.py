"""Starting a script's processes, and ending them with all that they have started."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stoker.run.distributed.launch import loopback_variables
from stoker.run.verify.fork_server import Fork, ForkServers
from stoker.run.verify.records import PLAN_VARIABLE, Plan
from stoker.run.verify.scratch import Scratch

STOPPED = 128 + signal.SIGTERM  # the exit status of a run that the recorder has stopped

_POLL_SECONDS = 0.05
_SECONDS_AFTER_FAILURE = 5.0  # for the other ranks to say what they saw


def run_processes(
    arguments: Sequence[str],
    plan: Plan,
    *,
    folder: Path,
    count: int,
    timeout: float,
    while_waiting: Callable[[], None],
    servers: ForkServers,
    needs_launcher: bool,
) -> list[int | None]:
    """Run `python ARGUMENTS`. Returns each rank's exit status, or None if it had to be killed."""
    scratch, processes = Scratch(Path(plan.scratch)), []
    variables = {PLAN_VARIABLE: plan.to_json(), "PWD": str(folder), "WANDB_MODE": "disabled"}
    with ExitStack() as stack:
        for rank, own in enumerate(stack.enter_context(_rank_variables(count, needs_launcher))):
            scratch.records(rank).write_text("")
            environment, output = os.environ | variables | own, scratch.output(rank)
            process = servers.fork(arguments, folder, environment, output) or subprocess.Popen(
                [sys.executable, *arguments],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(output.open("wb")),
                stderr=subprocess.STDOUT,
                start_new_session=True,  # a process group, which its workers join
            )
            stack.callback(_kill, process)
            processes.append(process)
        deadline = time.monotonic() + timeout
        while None in (statuses := [each.poll() for each in processes]):
            if set(statuses) - {None, 0, STOPPED}:
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
            if time.monotonic() > deadline:
                break
            while_waiting()
            time.sleep(_POLL_SECONDS)
        return statuses


def _kill(process: "subprocess.Popen[bytes] | Fork") -> None:
    if os.name == "posix":
        with suppress(ProcessLookupError, PermissionError):  # the group has ended
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


@contextmanager
def _rank_variables(count: int, needs_launcher: bool) -> Iterator[list[dict[str, str]]]:
    """What torchrun would set. As there, the launcher holds the store at which the ranks meet."""
    if count == 1 and not needs_launcher:
        yield [{}]
        return
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())
    shared = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": "stoker",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        **loopback_variables(),
    }
    yield [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    del store
