"""Reflection into the user's datasets, samplers and loaders: search and copy them.

`changes` and `checksums` build on it, and `overrides` reads the source of a DataLoader subclass. It
is heuristic, and does not tell its callers when it reaches one of these limits:

- Only `__dict__` and `__slots__` are read. An RNG, a counter or a sampler in a C extension's object
  is not found, and a copy shares it with the original.
- `reachable` doesn't look inside sets, and stops at the bounds below on depth, objects and items.
  It skips the code of Python, NumPy and torch.
- `WorkingCopy` copies 64 MiB of containers at most, and index arrays if asked. It shares the rest,
  and also iterators, and helper objects that are not iterable.
- `UserCode` matches names in bytecode, so an alias hides a call.
"""

import copy
import dis
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import cache, partial
from io import IOBase
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
RNG_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_LIBRARIES = sys.stdlib_module_names | {"numpy", "stoker", "torch"}


def is_library(definition: object) -> bool:
    """Whether a class, function or module belongs to Python, NumPy, torch or stoker."""
    name = attributes(definition).get("__name__") if type(definition) is types.ModuleType else None
    return str(name or getattr(definition, "__module__", "")).partition(".")[0] in _LIBRARIES


def attributes(obj: object) -> dict[str, Any]:
    """The object's own `__dict__`, or an empty one. No `__getattr__` runs."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def slots(obj: object) -> dict[str, Any]:
    """The values in the `__slots__` that the user's classes declare."""
    found = {}
    for name, slot in _slot_descriptors(obj).items():
        with suppress(AttributeError):  # an empty slot
            found[name] = slot.__get__(obj)
    return found


def fields(obj: object) -> dict[str, Any]:
    """A new dict of the object's attributes and slots."""
    return attributes(obj) | slots(obj)


def set_field(obj: object, name: str, value: object) -> None:
    """No `__setattr__` runs, so this works on a frozen dataclass and on a DataLoader."""
    if slot := _slot_descriptors(obj).get(name):
        slot.__set__(obj, value)
    else:
        attributes(obj)[name] = value


def delete_field(obj: object, name: str) -> None:
    if name in slots(obj):
        _slot_descriptors(obj)[name].__delete__(obj)
    else:
        attributes(obj).pop(name, None)


def _slot_descriptors(obj: object) -> dict[str, types.MemberDescriptorType]:
    cls: type = type(obj)
    return _declared_slots(cls) if hasattr(cls, "__slots__") else {}


@cache
def _declared_slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    own = (vars(each) for each in cls.__mro__ if "__slots__" in vars(each) and not is_library(each))
    members = (member for namespace in own for member in namespace.items())
    return {name: slot for name, slot in members if type(slot) is types.MemberDescriptorType}


def length_of(obj: object) -> int | None:
    """None if the object has no `__len__`, or one that raises, as a DataLoader's may."""
    try:
        return len(obj) if isinstance(obj, Sized) else None
    except Exception:  # users raise every kind to say "no length", and iterating must still work
        return None


# Searching objects and their code

_MAX_OBJECTS = 50_000
_MAX_DEPTH = 12
_FUNCTION_DEPTH = 3  # a function counts as this many levels: code fans out faster than data
_MAX_ITEMS = 64  # a longer list holds samples, not transforms
_WRAPPERS = types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property, partial


def reachable(
    *roots: object, skip: Iterable[object] = (), as_version_1: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each object that the roots hold or their code names, with a path such as "0.transform.rng".

    No user code runs. The paths are the same in every process, and `RngSet` derives seeds from
    them: a change to their spelling, or to the order of the search, changes users' batches. So
    what order version 1 did not find is searched last, and not at all `as_version_1`.
    """
    seen = {id(obj): obj for obj in (*roots, *skip)}
    queue = deque((str(index), root, 0) for index, root in enumerate(roots))
    later: deque[tuple[str, Any, int]] = deque()

    def add(children: Iterable[tuple[object, object]], path: str, depth: int) -> None:
        for name, child in children:
            if type(child) not in SCALARS and id(child) not in seen:
                seen[id(child)] = child
                queue.append((f"{path}.{name}", child, depth))

    while queue or (later and len(seen) <= _MAX_OBJECTS):
        if not queue:
            path, obj, depth = later.popleft()
            add(_other_children(obj), path, depth)
            continue
        path, obj, depth = queue.popleft()
        yield path, obj
        depth += _FUNCTION_DEPTH if type(obj) is types.FunctionType else 1
        if depth <= _MAX_DEPTH and len(seen) <= _MAX_OBJECTS:
            add(_children(obj), path, depth)
            if not as_version_1:
                later.append((path, obj, depth))


def _other_children(obj: Any) -> Iterator[tuple[object, object]]:
    """Slots, the items of other sequences, and the transforms and RNGs far down a long one."""
    yield from slots(obj).items()
    for container in (list, tuple, deque, dict):
        if issubclass(type(obj), container):
            items = dict.values(obj) if container is dict else container.__iter__(obj)
            for index, item in enumerate(islice(items, _MAX_NESTED)):
                if index < _MAX_ITEMS or callable(item) or issubclass(type(item), RNG_TYPES):
                    yield index, item


def _children(obj: Any) -> Iterable[tuple[object, object]]:
    cls = type(obj)  # isinstance would make a lazy proxy load its target
    if cls in (list, tuple) or issubclass(cls, dict):
        items = dict.values(obj) if issubclass(cls, dict) else obj
        holds_datasets = Dataset in type(next(iter(items), None)).__mro__
        return enumerate(islice(items, None if holds_datasets else _MAX_ITEMS))
    if cls is types.FunctionType:
        return () if is_library(obj) else _function_children(obj)
    if cls in _WRAPPERS:
        names = ("__self__", "__func__", "fget", "func", "args", "keywords")
        return [(name, getattr(obj, name, None)) for name in names]
    if issubclass(cls, type):
        return () if is_library(obj) else [*vars(obj).items(), ("bases", obj.__bases__)]
    if issubclass(cls, types.ModuleType):
        return ()
    return [*attributes(obj).items(), ("class", cls)]


def _function_children(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """A function's default arguments, its closure, and the globals that it names."""
    yield "defaults", function.__defaults__
    yield "keywords", function.__kwdefaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    names = _names_in(function.__code__)
    for name in names:
        value = function.__globals__.get(name)
        yield name, value
        if type(value) is types.ModuleType and not is_library(value):
            yield from ((f"{name}.{member}", vars(value).get(member)) for member in names)


def _names_in(code: types.CodeType) -> list[str]:
    """The globals and attributes that a function, or one nested in it, mentions."""
    inner_codes = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for inner in inner_codes for name in _names_in(inner))]


class UserCode:
    """The bytecode of every function that is reachable from some objects."""

    def __init__(self, *roots: object, skip_init: bool = False) -> None:
        codes = (obj.__code__ for _, obj in reachable(*roots) if type(obj) is types.FunctionType)
        self._codes = [code for code in codes if not (skip_init and code.co_name == "__init__")]

    def mentions(self, *names: str) -> bool:
        return any(name in names for code in self._codes for name in _names_in(code))

    def may_seed(self, *other_names: str) -> bool:
        """Whether the code may take a seed from the operating system or the clock."""
        names = ("default_rng", "RandomState", "Random", "seed", "urandom", "uuid4")
        return self.mentions(*names, *other_names)

    def advances_iterator(self, dataset: object) -> bool:
        """Whether the code calls `next` and the dataset holds an iterator, other than a file."""
        values = attributes(dataset).values()
        holds_one = any(isinstance(v, Iterator) and not isinstance(v, IOBase) for v in values)
        return holds_one and any("next" in code.co_names for code in self._codes)

    def updates_and_reads(self, attribute: str) -> bool:
        """False for a bare `self.calls += 1`, which loads as often as it stores: a statistic."""
        for code in (code for code in self._codes if attribute in code.co_names):
            uses = Counter(op.opname for op in dis.get_instructions(code) if op.argval == attribute)
            if uses["LOAD_ATTR"] > uses["STORE_ATTR"] > 0:
                return True
        return False


def int_attributes(*roots: object) -> dict[tuple[int, str, str], int]:
    """Every reachable integer attribute, by (its owner's id, its owner's class, its name)."""
    return {
        (id(obj), type(obj).__name__, name): value
        for _, obj in reachable(*roots)
        for name, value in attributes(obj).items()
        if type(value) is int
    }


# Setting epochs and ranks

_MAX_NESTED = 10_000  # a longer list holds samples, not datasets
_WORLD_SIZE_NAMES = ("num_replicas", "world_size", "_num_replicas", "_world_size", "num_processes")
_RANK_NAMES = ("rank", "_rank", "global_rank", "process_index")


def propagate_epoch(root: object, epoch: int, skip: Iterable[object] = ()) -> bool:
    """Call `set_epoch` on nested datasets or samplers, outermost last. False if none has it."""
    parts = _nested(root, {id(skipped) for skipped in skip})
    targets = [obj for obj in parts if callable(getattr(type(obj), "set_epoch", None))]
    for target in targets:
        target.set_epoch(epoch)
    return bool(targets)


def nested(root: object) -> Iterator[Any]:
    """The datasets, samplers and containers that a dataset or sampler wraps, and then itself."""
    return _nested(root, set())


def _nested(obj: Any, seen: set[int]) -> Iterator[Any]:
    if id(obj) in seen:
        return
    seen.add(id(obj))
    is_container = type(obj) in (list, tuple, dict)
    if is_container and len(obj) > _MAX_NESTED:
        return
    members = obj if is_container else attributes(obj)
    for member in members.values() if isinstance(members, dict) else members:
        cls = type(member)
        if cls not in SCALARS and (hasattr(cls, "__iter__") or hasattr(cls, "__getitem__")):
            yield from _nested(member, seen)
    yield obj


def declared_world_size(obj: object) -> int:
    """Among how many ranks a sampler or a dataset divides its data, to judge by its attributes."""
    own = attributes(obj)
    if not any(type(own.get(name)) is int for name in _RANK_NAMES):
        return 1
    return max([1, *(own[name] for name in _WORLD_SIZE_NAMES if type(own.get(name)) is int)])


def set_single_rank(sampler: object, world_size: int, dataset: object) -> None:
    """Rewrite the attributes of a sampler for `world_size` ranks to those of rank 0 of 1."""
    own = attributes(sampler)
    own.update({name: 1 for name in _WORLD_SIZE_NAMES if name in own})
    own.update({name: 0 for name in _RANK_NAMES if name in own})
    if type(own.get("num_samples")) is int:
        whole = own["num_samples"] * world_size
        samples = length_of(own.get("dataset", dataset))
        if samples is not None and abs(samples - whole) < world_size:
            whole = samples  # the difference was padding, or a dropped tail
        own.update({name: whole for name in ("num_samples", "total_size") if name in own})


# Copying

_MAX_COPIED_BYTES = 64 << 20  # containers beyond this are taken to hold the data, and are shared
_CONTAINER_BYTES = 256  # counted for each container, which bounds the time too
_MAX_COUNTERS = 32  # a larger dict holds data, not counters

Counters = dict[str, Any]  # numeric attributes by their path, such as {".sampler.epoch": 2}


class WorkingCopy:
    """A copy of a loader, sampler or stream, `root`, to iterate in place of the user's.

    No constructor runs. Only the parts that iterating may change are copied: iterable objects, and
    the lists, dicts and arrays in them, which are often shuffled in place. The rest is shared.
    """

    def __init__(
        self,
        original: object,
        *,
        share: object = None,
        reuse: Iterable[Any] = (),
        copies_indices: bool = False,
        helpers: Collection[type] = (),
    ) -> None:
        """The object `share` is not copied. `reuse` is the `pairs` of an earlier copy.

        With `copies_indices`, lists and arrays of integers are copied however large they are.
        Objects of the classes in `helpers` are copied though they are not iterable.
        """
        self.too_large: list[Any] = []  # containers that are shared because of their size
        self._copies_indices, self._helpers = copies_indices, helpers
        self.pairs: list[tuple[Any, Any]] = []  # (original, copy) of each object, innermost first
        self._copies: dict[int, Any] = {id(share): share} | {id(old): new for old, new in reuse}
        self._numbers: dict[str, tuple[dict[str, Any], str, float]] = {}  # owner, name, first value
        self._bytes_left = _MAX_COPIED_BYTES
        self.root = self._copy(original, "")

    def counters(self) -> Counters:
        """The numbers, such as `self.epoch`, that have changed in the copy since it was made."""
        now = ((path, own.get(name, old), old) for path, (own, name, old) in self._numbers.items())
        return {path: new for path, new, old in now if type(new) in (int, float) and new != old}

    def set_counters(self, counters: Counters) -> None:
        for path in counters.keys() & self._numbers.keys():
            owner, name, _ = self._numbers[path]
            owner[name] = counters[path]

    def made(self) -> set[int]:
        """The ids of the objects and containers that are copies."""
        return {id(copied) for original, copied in self._copies.items() if id(copied) != original}

    def holds_iterator(self) -> bool:
        """A generator or a file can't be copied, so reading the copy uses up the original's."""
        values = (value for _, copied in self.pairs for value in attributes(copied).values())
        return any(isinstance(value, Iterator) for value in values)

    def _copy(self, obj: Any, path: str) -> Any:
        if type(obj) in SCALARS:
            return obj
        if id(obj) in self._copies:
            return self._copies[id(obj)]
        if type(obj) is types.MethodType and id(obj.__self__) in self._copies:
            return types.MethodType(obj.__func__, self._copies[id(obj.__self__)])
        if _is_iterable_object(obj, is_root=not path) or type(obj) in self._helpers:
            return self._copy_object(obj, path)
        size = _container_bytes(obj)
        if size is None or not path:
            return obj
        if size + _CONTAINER_BYTES <= self._bytes_left:
            self._bytes_left -= size + _CONTAINER_BYTES
        elif not (self._copies_indices and _holds_indices(obj)):
            self.too_large.append(obj)
            return obj
        return self._copy_container(obj, path)

    def _copy_object(self, obj: object, path: str) -> object:
        try:
            copied = self._copies[id(obj)] = _shallow_copy(obj)
        except TypeError:  # it extends a built-in type
            return obj
        own = attributes(copied)
        own.update({name: self._copy(value, f"{path}.{name}") for name, value in own.items()})
        for name, value in slots(copied).items():
            set_field(copied, name, self._copy(value, f"{path}.{name}"))
        if isinstance(copied, DataLoader):
            own["_iterator"] = None  # the original's persistent workers
            own["in_order"] = True  # or the order would depend on the workers' timing
        for namespace in (*map(vars, reversed(type(obj).__mro__)), own):
            self._record_numbers(namespace, own, path)
        self.pairs.append((obj, copied))
        return copied

    def _copy_container(self, obj: Any, path: str) -> Any:
        if type(obj) is tuple:
            return tuple(self._copy(item, f"{path}.{index}") for index, item in enumerate(obj))
        copied = obj.clone() if isinstance(obj, torch.Tensor) else copy.copy(obj)
        self._copies[id(obj)] = copied
        if isinstance(copied, list) and not SCALARS.issuperset(map(type, copied)):
            copied[:] = [self._copy(item, f"{path}.{index}") for index, item in enumerate(copied)]
        elif isinstance(copied, dict):
            for index, (key, value) in enumerate(obj.items()):
                copied[key] = self._copy(value, f"{path}.{index}")
            if len(copied) <= _MAX_COUNTERS:
                self._record_numbers(copied, copied, path)
        return copied

    def _record_numbers(self, values: Mapping[Any, Any], owner: dict[str, Any], path: str) -> None:
        for name, value in values.items():
            if type(value) in (int, float) and type(name) is str:
                self._numbers[f"{path}.{name}"] = (owner, name, value)


def _is_iterable_object(obj: object, is_root: bool) -> bool:
    cls = type(obj)
    if issubclass(cls, DataLoader | Sampler | IterableDataset):
        return True
    if is_library(cls) or issubclass(cls, Dataset | torch.nn.Module):
        return False
    return hasattr(cls, "__iter__") and (is_root or not hasattr(cls, "__getitem__"))


def _container_bytes(obj: Any) -> int | None:
    """The size of a container that should be copied, or None for any other object."""
    if type(obj) in (list, tuple, set, deque, dict, defaultdict, OrderedDict, Counter):
        return 8 * len(obj)
    if type(obj) is np.ndarray:
        return obj.nbytes
    if type(obj) is torch.Tensor and obj.is_cpu and obj.layout == torch.strided:
        return None if obj.is_shared() or obj.requires_grad else obj.nbytes
    return None


def _holds_indices(container: Any) -> bool:
    if type(container) is np.ndarray:
        return container.dtype.kind in "iu" and container.itemsize >= 4
    if type(container) is torch.Tensor:
        return container.dtype in (torch.int32, torch.int64)
    return type(container) is list and bool(container) and isinstance(container[0], Integral)


def _shallow_copy(obj: object) -> object:
    """Unlike copy.copy, this calls neither `__getstate__` nor `__getattr__`."""
    cls: type = type(obj)
    copied: object = object.__new__(_without_finalizer(cls) if hasattr(cls, "__del__") else cls)
    attributes(copied).update(attributes(obj))
    for ancestor in cls.__mro__:
        for slot in vars(ancestor).values():
            if isinstance(slot, types.MemberDescriptorType):
                with suppress(AttributeError):  # an empty slot
                    slot.__set__(copied, slot.__get__(obj))
    return copied


@cache
def _without_finalizer(cls: type) -> type:
    """A subclass without `__del__`, so that a copy closes no shared file. It pickles as `cls`."""

    def reduce(copied: Any, protocol: int) -> tuple[Any, ...]:
        make, arguments, *state = super(type(copied), copied).__reduce_ex__(protocol)
        if arguments == (type(copied),):
            make, arguments = object.__new__, (cls,)
        return make, arguments, *state

    members = {"__del__": lambda _: None, "__reduce_ex__": reduce, "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members)
