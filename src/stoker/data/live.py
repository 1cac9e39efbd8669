"""Tell a live source, which gives each sample only once, from data that a check may read again.

This is a guess. So a check whose two reads differ, or can't be compared, must hand on what it has
read, or warn that it may have used up samples.
"""

import socket
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from io import IOBase
from logging import Logger
from multiprocessing import connection, queues
from queue import Queue, SimpleQueue
from typing import Any

from stoker.data.changes import ObjectGraph
from stoker.data.checksums import trial_checksum, unread_class
from stoker.data.introspection import UserCode, is_library, reachable

LOSS_NOTE = (
    "If its data is live, the samples that this check read are lost. To prevent the check, make "
    "the generator that reads them in __init__, and keep it in an attribute."
)

_LIVE = (Queue, SimpleQueue, queues.Queue, queues.SimpleQueue, connection.Connection, socket.socket)
_RECEIVING_NAMES = ("create_connection", "recv", "subscribe", "consume", "get_nowait")


def holds_live_source(*roots: object) -> bool:
    """Whether the roots hold a queue, a pipe or a socket."""
    return any(issubclass(type(obj), _LIVE) for obj in _held(roots))


def can_read_twice(*roots: object) -> bool:
    """Whether a trial read would use up nothing, as far as can be seen."""
    held = list(_held(roots))
    if any(issubclass(type(obj), _LIVE) or _is_readable(obj) for obj in held):
        return False
    consumed = {id(obj) for obj in held if _is_consumed(type(obj))}
    # What an ObjectGraph holds is put back after a trial. A global or a closure's variable is not.
    if consumed and consumed - {id(cell.obj) for cell in ObjectGraph(*roots).cells.values()}:
        return False
    return not _connects(UserCode(*roots, skip_init=True))


def why_not_comparable(name: str, batches: Sequence[object]) -> str:
    """A warning if the batches that a check has read look alike only as they can't be seen into."""
    cls = unread_class(batches)
    if cls is None or len(set(map(trial_checksum, batches))) > 1:
        return ""
    return (
        f"{name} gives objects of the class {cls}, which can't be compared, so it is not known "
        f"whether it repeats. {LOSS_NOTE}"
    )


def _is_consumed(cls: type) -> bool:
    return issubclass(cls, Iterator | deque) and not issubclass(cls, IOBase)


def _connects(code: UserCode) -> bool:
    """Whether it opens or reads a connection, other than to a database that it queries."""
    is_query = code.mentions("execute")
    return code.mentions(*_RECEIVING_NAMES) or (code.mentions("connect") and not is_query)


def _held(roots: Iterable[object]) -> Iterator[Any]:
    """What the roots hold or their own code names, but not their loggers' files and queues."""
    found = list(reachable(*roots))
    loggers = tuple(f"{path}." for path, obj in found if issubclass(type(obj), Logger))
    return (
        obj for path, obj in found if path.count(".class.") < 2 and not path.startswith(loggers)
    )


def _is_readable(obj: Any) -> bool:
    """Whether it is a generator, a file or such, whose place can't be put back."""
    if issubclass(type(obj), IOBase):
        return not obj.closed and obj.readable()
    return is_library(type(obj)) and issubclass(type(obj), Iterator)
