"""What the commands that can run on several processes share."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn, TypeVar

import click

from stoker import limits
from stoker.errors import ConfigError, StokerError
from stoker.run.distributed.launch import PeerError, RankInfo, launch

_Command = TypeVar("_Command", bound=Callable[..., None])


def nproc_option(help: str) -> Callable[[_Command], _Command]:
    count = click.IntRange(1, limits.PROCESSES)
    return click.option("--nproc", type=count, default=1, metavar="N", help=help)


def run_in_processes(arguments: Sequence[str], nproc: int, max_restarts: int = 0) -> NoReturn:
    """Run `stoker ARGUMENTS` in `nproc` new processes, and exit with their status."""
    if "RANK" in os.environ:
        raise ConfigError(
            "RANK is set, so a launcher has started this process already. Give it the options "
            "instead: torchrun --nproc-per-node N --max-restarts N -m stoker ..."
        )
    _hide_socket_warnings()
    sys.exit(launch(arguments, nproc, max_restarts))


@contextmanager
def as_rank() -> Iterator[RankInfo]:
    """Work as one of a launcher's processes, of which few print an error that stops them all."""
    ranks = RankInfo.from_environment()
    if ranks.world_size > 1:
        _hide_socket_warnings()
    try:
        yield ranks
    except StokerError as error:
        if isinstance(error, PeerError) and ranks.local_rank:
            sys.exit(1)  # this machine's first process, or the one that failed, prints why
        if ranks.world_size > 1:
            raise StokerError(f"[rank {ranks.rank}] {error}") from error
        raise


def _hide_socket_warnings() -> None:
    """torch's C++ warnings are stack traces for each lost socket, which bury the cause."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
