"""Find what has changed in a user's objects, by comparing them with what they held earlier.

The changes can be undone, after a trial read. `stored_changes` turns them into text.
"""

import operator
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from stoker.data.introspection import SCALARS, delete_field, fields, is_library, set_field
from stoker.messages import warn

T = TypeVar("T")

_MAX_CELLS = 20_000
_MAX_SEARCHED = 10_000  # a longer list holds samples, and no further state is looked for in them
_MAX_SHARED = 1 << 16  # items; of a larger container that isn't a copy only a sample is kept
_MAX_SHARED_IN_ALL = 1 << 22
_MAX_WATCHED = 64  # cells, nearest to the root first: they are read twice for each batch
_SAMPLE = 32  # items of a container that show whether it is being changed

_SEQUENCES = (list, deque)
_DICTS = (dict, defaultdict, OrderedDict, Counter)
MISSING = object()


class Cell:
    """One mutable thing, without what is nested in it: a container, an array or an object."""

    def __init__(self, path: str, obj: Any, *, is_shared: bool, max_size: int) -> None:
        self.path, self.obj, self.is_shared = path, obj, is_shared
        self.array = as_array(obj)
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
            fill(self.obj, content)

    def sample(self) -> Any:
        """Like `read`, but in constant time."""
        obj = self.obj
        if self.array is not None:
            return self.array.flat[:: self.array.size // _SAMPLE + 1].tobytes()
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


class ObjectGraph:
    """The cells that some objects hold, as they were when it was made.

    Their paths are the same in every process.
    """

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
        self.kept: set[str] = set()  # the paths of cells from an earlier graph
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
            elif is_container(obj) or not is_shared or (_is_state(obj) and enters(obj)):
                max_size = min(items_left, _MAX_SHARED)
                cell = Cell(path, obj, is_shared=is_shared, max_size=max_size)
                self.cells[path], members = cell, cell.members()
                items_left -= cell.size if is_shared and cell.is_whole else 0
            is_sample |= len(members) > 2 * _SAMPLE and not _is_state(obj)
            children = ((k, child) for k, child in members.items() if type(child) not in SCALARS)
            queue.extend((f"{path}.{key}", child, is_sample) for key, child in children)

    def keep_shared(self, earlier: "ObjectGraph") -> None:
        """Shared objects live on from the earlier graph, and are still compared with that."""
        for path, cell in earlier.cells.items():
            if cell.is_shared and cell.touched:
                self.cells[path] = cell
                self.kept.add(path)

    def undo(self) -> None:
        """Put back what has changed in shared objects."""
        for cell in self.cells.values():
            if cell.is_shared and cell.is_whole and cell.changed():
                cell.write(cell.before)


class Watch:
    """Tells which shared cells change between two moments, cheaply enough for every batch."""

    def __init__(self, graph: ObjectGraph) -> None:
        shared = (cell for cell in graph.cells.values() if cell.is_shared)
        self._samples = {cell: cell.sample() for cell in islice(shared, _MAX_WATCHED)}

    def changes(self) -> list[tuple[Cell, str]]:
        """Each cell and attribute that has changed since the last call."""
        found = []
        for cell, old in self._samples.items():
            self._samples[cell] = new = cell.sample()
            for name in _differences(old, new):
                found.append((cell, name))
        return found

    def mark_touched(self) -> None:
        for cell, attribute in self.changes():
            cell.touched.add(attribute)


def warn_if_changed(batches: Iterator[T], dataset: object, collate_fn: object) -> Iterator[T]:
    """Pass the batches on, and warn if the user's loop changes their source between two."""
    watch = Watch(ObjectGraph(dataset, collate_fn, enters=_gives_samples))
    name = type(dataset).__name__
    for batch in batches:
        watch.mark_touched()  # by loading, as a cache is
        yield batch
        for cell, attribute in watch.changes():
            is_set_anyway = "epoch" in attribute and hasattr(type(cell.obj), "set_epoch")
            if attribute not in cell.touched and not is_set_anyway:
                path = cell.name(attribute)  # those of the second root start with "1"
                subject = f"collate_fn{path[1:]}" if path.startswith("1") else name + path
                warn(
                    f"{subject} was changed during an epoch. No checkpoint holds that, so a resume "
                    "may give other batches. Make the change in a set_epoch(epoch) method of "
                    f"{name}, which is called for you."
                )
                yield from batches
                return


@contextmanager
def undoing(*roots: object) -> Iterator[None]:
    """After a trial read, put back what it changed in the user's objects."""
    graph = ObjectGraph(*roots)
    try:
        yield
    finally:
        graph.undo()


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
    holders = (Dataset, DataLoader, Sampler, types.SimpleNamespace)
    return issubclass(cls, holders) or not is_library(cls)


def is_container(obj: object) -> bool:
    return type(obj) in (*_SEQUENCES, *_DICTS, set) or as_array(obj) is not None


def as_array(obj: Any) -> np.ndarray | None:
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
        return [n for n in old | new if not _is_same(old.get(n, MISSING), new.get(n, MISSING))]
    if type(old) is bytes:
        return [] if old == new else [""]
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


def fill(container: Any, items: list[Any]) -> Any:
    if type(container) in _DICTS:
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if type(container) is set else container.extend)(items)
    return container
