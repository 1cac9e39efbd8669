"""Python processes that import torch once, and fork for each start of a script.

Importing takes longer than most trials' steps. A fork has the hash seed of its server, so there are
several servers, which take turns: a script that depends on the order of a set must still show it.

Run as a module, this file is a server. For each request on its standard input, it writes a line
with the fork's process id, and then one with its exit status.
"""

import importlib
import json
import os
import runpy
import select
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_SERVERS = 3
_PRELOADED = ("torch", "torch._dynamo", "stoker.run.run")  # every optimizer imports the second


class Fork:
    """The part of `subprocess.Popen` that `run_processes` uses."""

    def __init__(self, pid: int, server: "subprocess.Popen[bytes]") -> None:
        self.pid, self._server = pid, server
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None and _has_reply(self._server):
            self.wait()
        return self._status

    def wait(self) -> None:
        if self._status is None:
            status = _read_number(self._server)
            self._status = -signal.SIGKILL if status is None else status

    def kill(self) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class ForkServers:
    """They begin to import when the first fork is asked for, and that one is not given.

    So the first trial is an ordinary process, with which the forks are compared.
    """

    def __init__(self, scratch: Path) -> None:
        self.has_forked = False
        self._scratch, self._may_start = scratch, sys.platform == "linux"
        self._servers: deque[subprocess.Popen[bytes]] = deque()
        self._forks: dict[subprocess.Popen[bytes], Fork] = {}

    def fork(
        self, arguments: Sequence[str], folder: Path, variables: Mapping[str, str], output: Path
    ) -> Fork | None:
        """As `python ARGUMENTS` in a new session. None if no server is free."""
        if self._may_start:
            self._start(folder)
            return None
        if not self._servers:
            return None
        server = self._servers[0]
        if (last := self._forks.get(server)) and last.poll() is None:
            return None
        self._servers.rotate(-1)
        _send(server, [list(arguments), str(folder), dict(variables), str(output)])
        if (pid := _read_number(server)) is None:
            return None
        self.has_forked, self._forks[server] = True, Fork(pid, server)
        return self._forks[server]

    def close(self) -> None:
        self._may_start = False
        while self._servers:
            with self._servers.pop() as server:
                server.kill()

    def _start(self, folder: Path) -> None:
        self._may_start = False
        variables = {"TORCH_CPP_LOG_LEVEL": "ERROR", "TORCHINDUCTOR_CACHE_DIR": str(self._scratch)}
        if search_path := os.environ.get("PYTHONPATH"):
            entries = search_path.split(os.pathsep)
            variables["PYTHONPATH"] = os.pathsep.join(str(folder / entry) for entry in entries)
        for _ in range(_SERVERS):
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                bufsize=0,
                cwd=self._scratch,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._servers.append(server)


def _send(server: Any, request: object) -> None:
    with suppress(BrokenPipeError):  # it has failed, and gives no reply either
        server.stdin.write(f"{json.dumps(request)}\n".encode())


def _has_reply(server: Any) -> bool:
    return bool(select.select([server.stdout], [], [], 0)[0])


def _read_number(server: Any) -> int | None:
    line = server.stdout.readline()
    return int(line) if line else None


def _serve() -> list[str]:
    """Returns only in a fork, with Python's arguments."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # in case an import prints
    for name in _PRELOADED:
        importlib.import_module(name)
    sys.stdout.flush()
    for line in sys.stdin:
        if not (pid := os.fork()):
            replies.close()
            return _become_new_process(*json.loads(line))
        print(pid, file=replies, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=replies, flush=True)
    sys.exit()


def _become_new_process(
    arguments: list[str], folder: str, variables: dict[str, str], output: str
) -> list[str]:
    import numpy as np
    import torch

    os.setsid()
    with Path(os.devnull).open("rb") as nothing, Path(output).open("wb") as file:
        for stream, own in enumerate((nothing, file, file)):
            os.dup2(own.fileno(), stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    importlib.invalidate_caches()
    # A new process seeds these from the system. Python does so for its own after a fork.
    np.random.seed()
    torch.default_generator.seed()
    return arguments


def _run_as_python(arguments: Sequence[str]) -> None:
    """What `python SCRIPT ARGS` or `python -m MODULE ARGS` does."""
    if arguments[0] == "-m":
        sys.argv = list(arguments[1:])
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, script = list(arguments), Path(arguments[0])
        sys.path.insert(0, str(script.resolve().parent))
        runpy.run_path(str(script.absolute()), run_name="__main__")


if __name__ == "__main__":
    _run_as_python(_serve())
