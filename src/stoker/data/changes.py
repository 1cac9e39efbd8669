"""Find what has changed in a user's objects by comparing them with a snapshot.

The changes can be undone, after a trial read, or stored as text and made again in a fresh copy,
which is how a stream's state reaches the next epoch and a resumed run.
"""

import base64
import json
import operator
import types
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import IOBase
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from stoker.data.checksums import quick_checksum
from stoker.data.introspection import SCALARS, delete_field, fields, is_library, set_field
from stoker.messages import warn

T = TypeVar("T")

_MAX_CELLS = 20_000
_MAX_SEARCHED = 10_000  # a longer list holds samples, and no further state is looked for in them
_MAX_SHARED = 1 << 16  # items; of a larger container that isn't a copy only a sample is kept
_MAX_SHARED_IN_ALL = 1 << 22
_MAX_WATCHED = 64  # cells, nearest to the root first: they are read twice for each batch
_SAMPLE = 32  # items of a container that show whether it is being changed
_MAX_NEW_ITEMS = 1 << 16  # that a stored value may have, beyond twice what it had before

_SEQUENCES = (list, deque)
_DICTS = (dict, defaultdict, OrderedDict, Counter)
_MISSING = object()


class Cell:
    """One mutable thing, without what is nested in it: a container, an array or an object."""

    def __init__(self, path: str, obj: Any, *, is_shared: bool, max_size: int) -> None:
        self.path, self.obj, self.is_shared = path, obj, is_shared
        self.array = _as_array(obj)
        self.is_object = self.array is None and type(obj) not in (*_SEQUENCES, *_DICTS, set)
        self.size = 0 if self.is_object else len(obj) if self.array is None else self.array.size
        self.is_whole = not is_shared or self.size <= max_size  # or `before` is a sample
        self.before = self.read() if self.is_whole else self.sample()
        self.touched: set[str] = set()  # the attributes that a `Watch` saw change, or {""}

    def read(self) -> Any:
        """A dict of an object's attributes, a list of a container's items, or an array."""
        if self.array is not None:
            return self.array.copy()
        if self.is_object:
            return fields(self.obj)
        return list(chain(*self.obj.items()) if type(self.obj) in _DICTS else self.obj)

    def write(self, content: Any) -> None:
        if self.array is not None:
            self.array[...] = content
        elif self.is_object:
            for name in fields(self.obj).keys() - content.keys():
                delete_field(self.obj, name)
            for name, value in content.items():
                set_field(self.obj, name, value)
        else:
            self.obj.clear()
            _fill(self.obj, content)

    def sample(self) -> Any:
        """Like `read`, but in constant time."""
        obj = self.obj
        if self.array is not None:
            return [self.array.flat[:: self.array.size // _SAMPLE + 1].tobytes()]
        if self.is_object:
            return fields(obj)
        if type(obj) is list:
            return [len(obj), *obj[:: len(obj) // _SAMPLE + 1]]
        return [len(obj), *islice(obj.values() if type(obj) in _DICTS else obj, _SAMPLE)]

    def members(self) -> dict[Any, Any]:
        """What it held at first, by attribute or by position."""
        if self.is_object:
            return dict(self.before)
        is_ordered = self.array is None and type(self.obj) is not set
        is_searched = is_ordered and self.is_whole and self.size <= _MAX_SEARCHED
        return dict(enumerate(self.before)) if is_searched else {}

    def changed(self) -> list[str]:
        return _differences(self.before, self.read() if self.is_whole else self.sample())

    def is_permuted(self) -> bool:
        """Whether it is a list or an array that has its items in another order."""
        if not (self.is_whole and self.changed()):
            return False
        if self.array is not None:
            return np.array_equal(np.sort(self.before, None), np.sort(self.array, None))
        return type(self.obj) is list and _counts(self.before) == _counts(self.obj)

    def name(self, attribute: str) -> str:
        return f"{self.path}.{attribute}" if attribute else self.path


class Snapshot:
    """The cells that some objects hold, with paths that are the same in every process."""

    def __init__(
        self,
        *roots: object,
        copies: Collection[int] = (),
        enters: Callable[[Any], bool] = lambda _: True,
        skip: Iterable[object] = (),
    ) -> None:
        """`copies` has the ids of what only stoker holds. The rest is shared with the user.

        Of the shared objects that the roots hold, only those that `enters` accepts are searched,
        and none that lies in a long container: those are samples.
        """
        self.cells: dict[str, Cell] = {}
        self._kept: set[str] = set()  # the paths of cells from an earlier snapshot
        seen, items_left = set(map(id, skip)), _MAX_SHARED_IN_ALL
        queue = deque(
            (str(index) if index else "", root, False) for index, root in enumerate(roots)
        )
        while queue and len(self.cells) < _MAX_CELLS:
            path, obj, is_sample = queue.popleft()
            if type(obj) is types.MethodType:
                obj = obj.__self__
            is_shared = id(obj) not in copies
            if id(obj) in seen or (is_sample and is_shared):
                continue
            seen.add(id(obj))
            members: dict[Any, Any] = {}
            if type(obj) is tuple:
                members = dict(enumerate(obj[:_MAX_SEARCHED]))
            elif _is_container(obj) or not is_shared or (_is_state(obj) and enters(obj)):
                max_size = min(items_left, _MAX_SHARED)
                cell = Cell(path, obj, is_shared=is_shared, max_size=max_size)
                self.cells[path], members = cell, cell.members()
                items_left -= cell.size if is_shared and cell.is_whole else 0
            is_sample |= len(members) > 2 * _SAMPLE and not _is_state(obj)
            children = ((k, child) for k, child in members.items() if type(child) not in SCALARS)
            queue.extend((f"{path}.{key}", child, is_sample) for key, child in children)

    def keep_shared(self, earlier: "Snapshot") -> None:
        """Shared objects live on from the earlier snapshot, and are still compared with that."""
        for path, cell in earlier.cells.items():
            if cell.is_shared and cell.touched:
                self.cells[path] = cell
                self._kept.add(path)

    def undo(self) -> None:
        """Put back what has changed in shared objects."""
        for cell in self.cells.values():
            if cell.is_shared and cell.is_whole and cell.changed():
                cell.write(cell.before)

    def dump(self, without: Collection[str] = ()) -> tuple[str, list[str]]:
        """The changes as text, and the names of those that can't be stored.

        Of a shared object only the changes that a `Watch` saw count: the rest are the user's.
        """
        entries, unstorable, encoder = [], [], _Encoder(self.cells.values())
        for cell in self.cells.values():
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
                    old, new = old.get(attribute, _MISSING), new.get(attribute, _MISSING)
                try:
                    entries.append([cell.path, attribute, _guard(old), encoder.encode(new, old)])
                except (TypeError, RecursionError):
                    if not isinstance(new, IOBase):
                        unstorable.append(name)
        packed = zlib.compress(json.dumps(entries).encode(), 1) if entries else b""
        return base64.b64encode(packed).decode(), unstorable

    def load(self, text: str) -> None:
        """Make the changes that `dump` gave, except where the user has since set another value."""
        entries = json.loads(zlib.decompress(base64.b64decode(text))) if text else []
        for path, attribute, guard, encoded in entries:
            cell = self.cells.get(path)
            if cell is None or path in self._kept or cell.is_object != bool(attribute):
                continue
            old = cell.before.get(attribute, _MISSING) if attribute else cell.before
            if guard != _guard(old):
                continue
            with suppress(LookupError):  # it refers to an object that the user has removed
                new = _decode(encoded, self.cells)
                if not attribute:
                    cell.write(new)
                elif new is _MISSING:
                    delete_field(cell.obj, attribute)
                else:
                    set_field(cell.obj, attribute, new)
                cell.touched.add(attribute)


class Watch:
    """Tells which shared cells change between two moments, cheaply enough for every batch."""

    def __init__(self, snapshot: Snapshot) -> None:
        shared = (cell for cell in snapshot.cells.values() if cell.is_shared)
        self._cells = list(islice(shared, _MAX_WATCHED))
        self._samples = [cell.sample() for cell in self._cells]

    def changes(self) -> list[tuple[Cell, str]]:
        """Each cell and attribute that has changed since the last call."""
        before, self._samples = self._samples, [cell.sample() for cell in self._cells]
        pairs = zip(self._cells, before, self._samples, strict=True)
        return [(cell, name) for cell, old, new in pairs for name in _differences(old, new)]

    def mark_touched(self) -> None:
        for cell, attribute in self.changes():
            cell.touched.add(attribute)


def warn_if_changed(batches: Iterator[T], dataset: object, collate_fn: object) -> Iterator[T]:
    """Pass the batches on, and warn if the user's loop changes their source between two."""
    watch, name = (
        Watch(Snapshot(dataset, collate_fn, enters=_gives_samples)),
        type(dataset).__name__,
    )
    for batch in batches:
        watch.mark_touched()  # by loading, as a cache is
        yield batch
        for cell, attribute in watch.changes():
            is_set_anyway = "epoch" in attribute and hasattr(type(cell.obj), "set_epoch")
            if attribute not in cell.touched and not is_set_anyway:
                path = cell.name(attribute)
                warn(
                    f"{f'collate_fn{path[1:]}' if path.startswith('1') else name + path} was "
                    "changed during an epoch. No checkpoint holds that, so a resume may give other "
                    f"batches. Make the change in a set_epoch(epoch) method of {name}, which is "
                    "called for you."
                )
                yield from batches
                return


@contextmanager
def undoing(*roots: object) -> Iterator[None]:
    """After a trial read, put back what it changed in the user's objects."""
    snapshot = Snapshot(*roots)
    try:
        yield
    finally:
        snapshot.undo()


def is_stage(obj: object) -> bool:
    """Whether a helper object may hold a stream's state: any but a map-style dataset."""
    return isinstance(obj, IterableDataset) or not isinstance(obj, Dataset)


def _gives_samples(obj: object) -> bool:
    """Whether it is a dataset, a stream or a transform."""
    methods = ("__getitem__", "__getitems__", "__iter__")
    return callable(obj) or any(hasattr(type(obj), method) for method in methods)


def _is_state(obj: object) -> bool:
    cls = type(obj)
    if issubclass(cls, type | types.ModuleType | torch.nn.Module | torch.Tensor):
        return False
    return issubclass(
        cls, Dataset | DataLoader | Sampler | types.SimpleNamespace
    ) or not is_library(cls)


def _is_container(obj: object) -> bool:
    return type(obj) in (*_SEQUENCES, *_DICTS, set) or _as_array(obj) is not None


def _as_array(obj: Any) -> np.ndarray | None:
    """A NumPy view of a plain array or CPU tensor that can be written."""
    if type(obj) is np.ndarray:
        return obj if obj.flags.writeable and not obj.dtype.hasobject else None
    if type(obj) is torch.Tensor and not obj.is_shared():
        with suppress(TypeError, RuntimeError):  # on a GPU, sparse, bfloat16 or with a gradient
            return obj.numpy()
    return None


def _differences(old: Any, new: Any) -> list[str]:
    """The attributes that differ between two contents of a cell. A container's is ""."""
    if type(old) is dict:
        if len(old) == len(new) and all(map(operator.is_, old.values(), new.values())):
            return []
        return [n for n in old | new if not _is_same(old.get(n, _MISSING), new.get(n, _MISSING))]
    if type(old) is np.ndarray:
        return [] if old.tobytes() == new.tobytes() else [""]
    is_equal = len(old) == len(new) and (
        all(map(operator.is_, old, new)) or all(map(_is_same, old, new))
    )
    return [] if is_equal else [""]


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) in SCALARS and type(one) is type(other) and one == other)


def _counts(items: list[Any]) -> Counter[object]:
    return Counter(item if type(item) in SCALARS else (id(item),) for item in items)


def _fill(container: Any, items: list[Any]) -> Any:
    if type(container) in _DICTS:
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if type(container) is set else container.extend)(items)
    return container


def _guard(old: object) -> int | None:
    """Tells whether a fresh copy starts from the same value. A count goes on from any number."""
    if old is _MISSING or type(old) in (int, float):
        return None
    return quick_checksum(sorted(map(repr, old)) if type(old) is set else old)


class _Encoder:
    """Turns a value into JSON data, in which an object that a cell held is named by its place."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._cells, self._items_left = cells, 0
        self._places: dict[int, list[Any]] | None = None

    def encode(self, value: Any, old: Any) -> Any:
        """Raises TypeError if the value can't be stored, or has grown like a cache."""
        array = _as_array(old)
        size = array.size if array is not None else len(old) if _is_container(old) else 0
        self._items_left = _MAX_NEW_ITEMS + 2 * size
        return self._encode(value)

    def _encode(self, value: Any) -> Any:
        cls = type(value)
        if cls in (str, bytes):
            self._count(len(value) // 64)
        if cls in (type(None), bool, int, float, str):
            return value
        if value is _MISSING:
            return {"missing": None}
        if cls is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if place := self._place(value):
            return {"place": place}
        array = np.asarray(value) if issubclass(cls, np.generic) else _as_array(value)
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
            return _MISSING
        case "bytes":
            return base64.b64decode(body)
        case "place":
            return cells[body[0]].before[body[1]]
        case "array" | "tensor" | "scalar":
            array = np.frombuffer(base64.b64decode(body[2]), body[0]).reshape(body[1]).copy()
            return (
                torch.from_numpy(array)
                if kind == "tensor"
                else array[()]
                if kind == "scalar"
                else array
            )
        case "deque":
            return deque(_decode(body[0], cells), body[1])
        case "tuple":
            return tuple(_decode(body, cells))
    return _fill({} if kind == "dict" else set(), _decode(body, cells))
