"""Store the changes in an `ObjectGraph` as text, and make them again in a fresh copy.

That is how a stream's state reaches the next epoch and a resumed run. States hold the text, so its
form may not change.
"""

import base64
import json
import zlib
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from io import IOBase
from itertools import chain
from typing import Any

import numpy as np
import torch

from stoker.data.changes import MISSING, Cell, ObjectGraph, as_array, fill, is_container
from stoker.data.checksums import quick_checksum
from stoker.data.introspection import SCALARS, delete_field, set_field

_MAX_NEW_ITEMS = 1 << 16  # that a stored value may have, beyond twice what it had before


def dump_changes(graph: ObjectGraph, without: Collection[str] = ()) -> tuple[str, list[str]]:
    """The changes as text, and the names of those that can't be stored.

    Of a shared object only the changes that a `Watch` saw count: the rest are the user's.
    """
    entries, unstorable, encoder = [], [], _Encoder(graph.cells.values())
    for cell in graph.cells.values():
        if cell.is_shared and not cell.touched:
            continue
        for attribute in cell.changed():
            name = cell.name(attribute)
            if name in without or (cell.is_shared and attribute not in cell.touched):
                continue
            if not cell.is_whole:
                unstorable.append(name)
                continue
            old, new = cell.before, cell.read()
            if cell.is_object:
                old, new = old.get(attribute, MISSING), new.get(attribute, MISSING)
            try:
                entries.append([cell.path, attribute, _guard(old), encoder.encode(new, old)])
            except (TypeError, RecursionError):
                if not isinstance(new, IOBase):
                    unstorable.append(name)
    packed = zlib.compress(json.dumps(entries).encode(), 1) if entries else b""
    return base64.b64encode(packed).decode(), unstorable


def load_changes(graph: ObjectGraph, text: str) -> None:
    """Make the changes that `dump_changes` gave, unless the user has since set another value."""
    entries = json.loads(zlib.decompress(base64.b64decode(text))) if text else []
    for path, attribute, guard, encoded in entries:
        cell = graph.cells.get(path)
        if cell is None or path in graph.kept or cell.is_object != bool(attribute):
            continue
        old = cell.before.get(attribute, MISSING) if attribute else cell.before
        if guard != _guard(old):
            continue
        with suppress(LookupError):  # it refers to an object that the user has removed
            new = _decode(encoded, graph.cells)
            if not attribute:
                cell.write(new)
            elif new is MISSING:
                delete_field(cell.obj, attribute)
            else:
                set_field(cell.obj, attribute, new)
            cell.touched.add(attribute)


def _guard(old: object) -> int | None:
    """Tells whether a fresh copy starts from the same value. A count goes on from any number."""
    if old is MISSING or type(old) in (int, float):
        return None
    return quick_checksum(sorted(map(repr, old)) if type(old) is set else old)


class _Encoder:
    """Turns a value into JSON data, in which an object that a cell held is named by its place."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._cells, self._items_left = cells, 0
        self._places: dict[int, list[Any]] | None = None

    def encode(self, value: Any, old: Any) -> Any:
        """Raises TypeError if the value can't be stored, or has grown like a cache."""
        array = as_array(old)
        size = array.size if array is not None else len(old) if is_container(old) else 0
        self._items_left = _MAX_NEW_ITEMS + 2 * size
        return self._encode(value)

    def _encode(self, value: Any) -> Any:
        cls = type(value)
        if cls in (str, bytes):
            self._count(len(value) // 64)
        if cls in (type(None), bool, int, float, str):
            return value
        if value is MISSING:
            return {"missing": None}
        if cls is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if place := self._place(value):
            return {"place": place}
        array = np.asarray(value) if issubclass(cls, np.generic) else as_array(value)
        if array is not None and array.dtype.names is None:
            self._count(array.size)
            kind = {torch.Tensor: "tensor", np.ndarray: "array"}.get(cls, "scalar")
            return {
                kind: [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]
            }
        if cls not in (list, tuple, deque, set, dict):
            raise TypeError(cls)
        self._count(len(value))
        items = [self._encode(item) for item in (chain(*value.items()) if cls is dict else value)]
        if cls is deque:
            return {"deque": [items, value.maxlen]}
        return items if cls is list else {cls.__name__: items}

    def _count(self, items: int) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise TypeError("too large")

    def _place(self, value: object) -> list[Any] | None:
        if self._places is None:
            self._places = {
                id(item): [cell.path, key]
                for cell in self._cells
                if cell.is_whole and cell.array is None and type(cell.obj) is not set
                for key, item in (cell.before.items() if cell.is_object else enumerate(cell.before))
                if type(item) not in SCALARS
            }
        return self._places.get(id(value))


def _decode(encoded: Any, cells: dict[str, Cell]) -> Any:
    if type(encoded) is list:
        return [_decode(item, cells) for item in encoded]
    if type(encoded) is not dict:
        return encoded
    [(kind, body)] = encoded.items()
    match kind:
        case "missing":
            return MISSING
        case "bytes":
            return base64.b64decode(body)
        case "place":
            return cells[body[0]].before[body[1]]
        case "array" | "tensor" | "scalar":
            array = np.frombuffer(base64.b64decode(body[2]), body[0]).reshape(body[1]).copy()
            if kind == "tensor":
                return torch.from_numpy(array)
            return array[()] if kind == "scalar" else array
        case "deque":
            return deque(_decode(body[0], cells), body[1])
        case "tuple":
            return tuple(_decode(body, cells))
    return fill({} if kind == "dict" else set(), _decode(body, cells))
