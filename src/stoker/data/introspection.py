"""Look through the user's objects without running any of their code."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import Dataset

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_LIBRARIES = sys.stdlib_module_names | {"numpy", "stoker", "torch"}
_MAX_OBJECTS = 50_000
_MAX_DEPTH = 12
_CALL_DEPTH = 3  # what following a function's global costs: code fans out faster than data
_MAX_ITEMS = 64  # a longer list holds samples, not transforms


def is_library(definition: object) -> bool:
    """Whether a class, function or module belongs to Python, NumPy, torch or stoker."""
    home = attributes(definition).get("__name__") if type(definition) is ModuleType else None
    return str(home or getattr(definition, "__module__", "")).partition(".")[0] in _LIBRARIES


def attributes(thing: object) -> dict[str, Any]:
    """The object's own `__dict__`, or an empty one."""
    try:
        found = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def reachable(*roots: object, skip: Iterable[object] = ()) -> Iterator[tuple[str, Any]]:
    """What the roots hold, and what their code names, each by a path that all processes share."""
    seen = {id(thing): thing for thing in (*roots, *skip)}
    queue = deque((str(place), root, 0) for place, root in enumerate(roots))
    while queue:
        path, thing, depth = queue.popleft()
        yield path, thing
        depth += _CALL_DEPTH if type(thing) is FunctionType else 1
        if depth > _MAX_DEPTH or len(seen) > _MAX_OBJECTS:
            continue
        for name, part in _parts(thing):
            if type(part) not in SCALARS and id(part) not in seen:
                seen[id(part)] = part
                queue.append((f"{path}.{name}", part, depth))


def reachable_code(*roots: object) -> list[CodeType]:
    return [thing.__code__ for _, thing in reachable(*roots) if type(thing) is FunctionType]


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that a function, or one nested in it, mentions."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in names_in(inner))]


def _parts(thing: Any) -> Iterable[tuple[object, object]]:
    kind = type(thing)  # isinstance would wake a lazy proxy
    if kind in (list, tuple) or issubclass(kind, dict):
        items = dict.values(thing) if issubclass(kind, dict) else thing
        holds_datasets = Dataset in type(next(iter(items), None)).__mro__
        return enumerate(islice(items, None if holds_datasets else _MAX_ITEMS))
    if kind is FunctionType:
        return () if is_library(thing) else _named_by(thing)
    if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property, partial):
        names = ("__self__", "__func__", "fget", "func", "args", "keywords")
        return [(name, getattr(thing, name, None)) for name in names]
    if issubclass(kind, type):
        return () if is_library(thing) else [*vars(thing).items(), ("bases", thing.__bases__)]
    if issubclass(kind, ModuleType):
        return ()
    return [*attributes(thing).items(), ("class", kind)]


def _named_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    yield "defaults", function.__defaults__
    yield "keywords", function.__kwdefaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    names = names_in(function.__code__)
    for name in names:
        value = function.__globals__.get(name)
        yield name, value
        if type(value) is ModuleType and not is_library(value):
            yield from ((f"{name}.{member}", vars(value).get(member)) for member in names)
