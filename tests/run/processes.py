"""Real processes for tests, forked from a server that has imported torch once for all of them."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from multiprocessing import forkserver
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import stoker.run.checkpoint.store
from stoker.cli import main
from stoker.run.checkpoint.checkpointer import Checkpointer
from stoker.run.checkpoint.store import FolderStore
from stoker.run.loop import Step

ROOT = Path(__file__).parents[2]
# A process has one fork server, so whichever test starts it must load these.
PRELOADED = [
    "tests.conftest",  # for its settings of the process
    "torch._dynamo",
    "torch.distributed.fsdp",
    "stoker.run.recipe.folder",
    "stoker.nnue.train.recipe",
    "stoker.esm.train.recipe",
    "stoker.run.verify.recorder",
    "tests.run.processes",
]
_ONE_CPU_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends SIGKILL")


class Outcome(NamedTuple):
    """By rank: the exit status, and all that was written to standard output and error."""

    codes: list[int]
    outputs: list[str]

    def check(self):
        assert set(self.codes) == {0}, "\n".join(self.outputs)
        return self


def run_ranks(target, *args, world_size=1, env=None, fault=None):
    """Call `target(*args)` in `world_size` processes that are set up as torchrun would do it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with chdir(ROOT):  # the server looks for `tests` in its working folder
        forkserver.ensure_running()
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(world_size)]
        processes = []
        try:
            for rank, log in enumerate(logs):
                variables = {**os.environ, **_launcher_env(rank, world_size, port), **(env or {})}
                own_fault = fault if fault and fault.rank == rank else None
                process = context.Process(
                    target=_enter,
                    args=(target, args, variables, log, own_fault, fault and fault.writing),
                )
                process.start()
                processes.append(process)
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()
            del store
        return Outcome([each.exitcode for each in processes], [log.read_text() for log in logs])


def stoker_train(*arguments, **options):
    """`stoker train ARGUMENTS`, with the options of `run_ranks`."""
    return run_ranks(_command, "train", *map(str, arguments), **options)


def train_through_kills(*arguments, kills, world_size=1, seed=0):
    """Kill `stoker train` `kills` times, every other time while it saves, and then let it finish.

    A life lasts up to two checkpoints or six steps, and the run must be long enough for them all.
    """
    chance = random.Random(seed)
    for life in range(kills):
        saving, writing = life % 2 == 0, life % 6 == 4
        rank = 0 if saving and not writing else chance.randrange(world_size)
        skip = 0 if saving else chance.randrange(1, 5)
        fault = Fault(rank, saving, skip, chance.random(), writing)
        outcome = stoker_train(*arguments, world_size=world_size, fault=fault)
        assert outcome.codes[rank] == -signal.SIGKILL, (fault, outcome)
        assert 0 not in outcome.codes, (fault, outcome)
    return stoker_train(*arguments, world_size=world_size).check()


@contextmanager
def started(*arguments, env=None, cwd=None):
    """A new `python ARGUMENTS` in a process group of its own, with its two streams as one."""
    settings = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", **_ONE_CPU_THREAD}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **settings, **(env or {})},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Fault(NamedTuple):
    """SIGKILL for one rank, a `share` of the way through a step or a save.

    The way is measured in function calls, on the step or save before, so that a moment is the
    same on a busy machine. `skip` steps or saves go by first. With `writing`, a save is the part
    that runs in the background, however small the state.
    """

    rank: int = 0
    saving: bool = False
    skip: int = 0
    share: float = 0.5
    writing: bool = False

    def arm(self):
        """Patches stoker, in a process that is about to die."""
        owner, name = (Checkpointer, "save") if self.saving else (Step, "__init__")
        if self.writing:
            owner, name = FolderStore, "_complete"
        original = getattr(owner, name)
        entries, calls, fatal_call = 0, 0, None

        def count(*_):
            nonlocal calls
            calls += 1
            if fatal_call is not None and calls >= fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)

        def patched(*args, **options):
            nonlocal entries, fatal_call
            entries += 1
            if entries == self.skip + 2:
                fatal_call = calls * (1 + self.share)
            if entries > self.skip:
                sys.setprofile(count)
            try:
                return original(*args, **options)
            finally:
                if self.saving and fatal_call is None:
                    sys.setprofile(None)

        setattr(owner, name, patched)


def _launcher_env(rank, world_size, port):
    if world_size == 1:
        return {}
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _enter(target, args, variables, log, fault, in_background):
    os.environ.clear()
    os.environ.update(variables, **_ONE_CPU_THREAD)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # for a DataLoader's workers
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    if in_background:
        stoker.run.checkpoint.store.MIN_BACKGROUND_BYTES = 0
    if fault:
        fault.arm()
    target(*args)


def _command(*arguments):
    main(arguments, prog_name="stoker")
