"""Reflection into the user's datasets, samplers and loaders: their attributes and their code.

It is heuristic, and does not tell its callers when it reaches one of these limits:

- Only `__dict__` and `__slots__` are read. An RNG, a counter or a sampler in a C extension's object
  is not found, and a copy shares it with the original.
- `reachable` doesn't look inside sets, and stops at the bounds below on depth, objects and items.
  It skips the code of Python, NumPy and torch.
- `UserCode` matches names in bytecode, so an alias hides a call.
"""

import dis
import random
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from functools import cache, partial
from io import IOBase
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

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


# Nested datasets and samplers

_MAX_NESTED = 10_000  # a longer list holds samples, not datasets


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
