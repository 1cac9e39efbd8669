"""Play numbered tasks in several processes, each of which keeps its engines running."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import TypeVar, cast

from stoker.errors import SetupError, StokerError

T = TypeVar("T")

Worker = Callable[[], AbstractContextManager[Callable[[int], T]]]
"""Starts engines, and gives the function that plays a task with them. It must be picklable."""


def play_in_order(worker: Worker[T], numbers: range, jobs: int) -> Generator[T]:
    """Each task's result, in order. Closing the generator stops the processes and their engines."""
    if min(jobs, len(numbers)) > 1:
        yield from _play_in_processes(worker, numbers, min(jobs, len(numbers)))
    elif numbers:
        with worker() as play:
            yield from map(play, numbers)


def _play_in_processes(worker: Worker[T], numbers: range, jobs: int) -> Generator[T]:
    context, waiting = multiprocessing.get_context("spawn"), iter(numbers)
    playing: dict[Connection, int] = {}
    results: dict[int, T | StokerError] = {}

    def assign(connection: Connection) -> None:
        if (number := next(waiting, None)) is not None:
            playing[connection] = number
            with suppress(OSError):  # a lost process shows when its result is awaited
                connection.send(number)

    with ExitStack() as stack:
        for _ in range(jobs):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(worker, theirs), daemon=True)
            process.start()
            theirs.close()
            for step in (ours.close, process.join, process.terminate):  # taken in reverse
                stack.callback(step)
            assign(ours)
        for number in numbers:
            while number not in results:
                for connection in cast(list[Connection], wait(list(playing))):
                    result = results[playing.pop(connection)] = _receive(connection)
                    if not isinstance(result, StokerError):
                        assign(connection)
            if isinstance(result := results.pop(number), StokerError):
                raise result
            yield result


def _receive(connection: Connection) -> T | StokerError:
    try:
        return cast(T, connection.recv())
    except (EOFError, OSError):
        return SetupError(
            "A process that played games was killed. If memory ran out, give fewer --jobs."
        )


def _leave(*_: object) -> None:
    """Exit through an exception, which closes the engines. A second SIGTERM would interrupt it."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


def _serve(worker: Worker[T], connection: Connection) -> None:
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGHUP"):  # the main process handles a terminal's signals
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _leave)
    with suppress(EOFError, ConnectionError):  # the main process has ended
        try:
            with worker() as play:
                while True:
                    connection.send(play(connection.recv()))
        except StokerError as error:
            connection.send(error)
            while True:  # to close a pipe with unread input could lose the error
                connection.recv()
