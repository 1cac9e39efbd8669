"""Reflection into the user's datasets, samplers and loaders: search, copy and checksum them.

All of it is here, except that `overrides` reads the source of a DataLoader subclass. It is
heuristic, and does not tell its callers when it reaches one of these limits:

- Only `__dict__` is read. An RNG, a counter or a sampler in `__slots__` or in a C extension's
  object is not found, and a copy shares it with the original.
- `reachable` looks inside lists, tuples and dicts but no other container, and stops at the bounds
  below on depth, objects and items. It skips the code of Python, NumPy and torch.
- `WorkingCopy` copies 64 MiB of containers at most, and shares the rest: an index array beyond
  that is shuffled in place. It also shares iterators, and helper objects that are not iterable.
- `UserCode` matches names in bytecode, so an alias hides a call.
- `checksum` samples long lists and large arrays, so it can miss a difference.
"""

import copy
import dis
import sys
import types
import zlib
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import cache, partial
from io import IOBase
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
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


def reachable(*roots: object, skip: Iterable[object] = ()) -> Iterator[tuple[str, Any]]:
    """Each object that the roots hold or their code names, with a path such as "0.transform.rng".

    No user code runs. The paths are the same in every process, and `RngSet` derives seeds from
    them: a change to their spelling, or to the order of the search, changes users' batches.
    """
    seen = {id(obj): obj for obj in (*roots, *skip)}
    queue = deque((str(index), root, 0) for index, root in enumerate(roots))
    while queue:
        path, obj, depth = queue.popleft()
        yield path, obj
        depth += _FUNCTION_DEPTH if type(obj) is types.FunctionType else 1
        if depth > _MAX_DEPTH or len(seen) > _MAX_OBJECTS:
            continue
        for name, child in _children(obj):
            if type(child) not in _SCALARS and id(child) not in seen:
                seen[id(child)] = child
                queue.append((f"{path}.{name}", child, depth))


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
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names_in(inner))]


class UserCode:
    """The bytecode of every function that is reachable from some objects."""

    def __init__(self, *roots: object, skip_init: bool = False) -> None:
        codes = (obj.__code__ for _, obj in reachable(*roots) if type(obj) is types.FunctionType)
        self._codes = [code for code in codes if not (skip_init and code.co_name == "__init__")]

    def mentions(self, *names: str) -> bool:
        return any(name in names for code in self._codes for name in _names_in(code))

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
    nested = _nested(root, {id(skipped) for skipped in skip})
    targets = [obj for obj in nested if callable(getattr(type(obj), "set_epoch", None))]
    for target in targets:
        target.set_epoch(epoch)
    return bool(targets)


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
        if cls not in _SCALARS and (hasattr(cls, "__iter__") or hasattr(cls, "__getitem__")):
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

Counters = dict[str, float]  # numeric attributes by their path, such as {".sampler.epoch": 2}


class WorkingCopy:
    """A copy of a loader, sampler or stream, `root`, to iterate in place of the user's.

    No constructor runs. Only the parts that iterating may change are copied: iterable objects, and
    the lists, dicts and arrays in them, which are often shuffled in place. The rest is shared.
    """

    def __init__(
        self, original: object, *, share: object = None, reuse: Iterable[Any] = ()
    ) -> None:
        """The object `share` is not copied. `reuse` is the `pairs` of an earlier copy."""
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

    def holds_iterator(self) -> bool:
        """A generator or a file can't be copied, so reading the copy uses up the original's."""
        values = (value for _, copied in self.pairs for value in attributes(copied).values())
        return any(isinstance(value, Iterator) for value in values)

    def _copy(self, obj: Any, path: str) -> Any:
        if type(obj) in _SCALARS:
            return obj
        if id(obj) in self._copies:
            return self._copies[id(obj)]
        if type(obj) is types.MethodType and id(obj.__self__) in self._copies:
            return types.MethodType(obj.__func__, self._copies[id(obj.__self__)])
        if _is_iterable_object(obj, is_root=not path):
            return self._copy_object(obj, path)
        size = _container_bytes(obj)
        if size is None or size + _CONTAINER_BYTES > self._bytes_left or not path:
            return obj
        self._bytes_left -= size + _CONTAINER_BYTES
        return self._copy_container(obj, path)

    def _copy_object(self, obj: object, path: str) -> object:
        try:
            copied = self._copies[id(obj)] = _shallow_copy(obj)
        except TypeError:  # it extends a built-in type
            return obj
        own = attributes(copied)
        own.update({name: self._copy(value, f"{path}.{name}") for name, value in own.items()})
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
        if isinstance(copied, list) and not _SCALARS.issuperset(map(type, copied)):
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


# Checksums

_MAX_CHECKSUM_DEPTH = 6
_MAX_CHECKSUM_ITEMS = 256  # taken evenly from a dict, or a list of anything but scalars
_MAX_CHECKSUM_ELEMENTS = 1 << 22  # taken evenly from an array


def checksum(obj: object, start: int = 0, *, skip: Collection[object] = ()) -> int:
    """A CRC of indices, a batch or a sampler, continued from `start`. It is stored in states.

    Every process computes the same one. Datasets, models and the like count by class name alone.
    """
    for chunk in _encode(obj, set(map(id, skip)) if skip else (), _MAX_CHECKSUM_DEPTH):
        start = zlib.crc32(chunk, start)
    return start


def _encode(obj: Any, skip: Collection[int], depth: int) -> Iterator[bytes]:
    if type(obj) in _SCALARS or isinstance(obj, range | slice):
        yield ascii(obj).encode()
    elif depth == 0 or id(obj) in skip:
        yield b"?"
    elif isinstance(obj, list | tuple | deque):
        yield b"[%d" % len(obj)
        yield from _encode_items(obj, skip, depth - 1)
    elif isinstance(obj, torch.Tensor):
        yield _encode_tensor(obj)
    elif isinstance(obj, np.ndarray | np.generic):
        taken = np.asarray(obj).flat[:: obj.size // _MAX_CHECKSUM_ELEMENTS + 1]
        yield b"?" if taken.dtype.hasobject else taken.tobytes()
    elif isinstance(obj, set | frozenset):  # their order differs between processes
        yield b"{%d" % sum(checksum(item) for item in obj)
    elif isinstance(obj, Mapping) and not isinstance(obj, Dataset):
        for key in sorted(obj, key=checksum)[:: len(obj) // _MAX_CHECKSUM_ITEMS + 1]:
            yield from _encode(key, skip, depth - 1)
            yield from _encode(obj[key], skip, depth - 1)
    elif _is_opaque(obj):
        yield type(obj).__name__.encode()
    else:
        yield from _encode(attributes(obj), skip, depth)


def _encode_items(items: Any, skip: Collection[int], depth: int) -> Iterator[bytes]:
    try:
        yield array("q", items).tobytes()
    except (TypeError, OverflowError, RuntimeError):
        items = list(items)
        if _SCALARS.issuperset(map(type, items)):
            yield ascii(items).encode()
        else:
            for item in items[:: len(items) // _MAX_CHECKSUM_ITEMS + 1]:
                yield from _encode(item, skip, depth)


def _encode_tensor(tensor: torch.Tensor) -> bytes:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return b"?"
    taken = tensor.detach().reshape(-1)[:: tensor.numel() // _MAX_CHECKSUM_ELEMENTS + 1]
    packed = torch.empty(taken.shape, dtype=taken.dtype, device="cpu").copy_(taken)
    return packed.view(torch.uint8).numpy().tobytes() if packed.numel() else b""


def _is_opaque(obj: object) -> bool:
    if isinstance(obj, Sampler | types.SimpleNamespace):
        return False
    return isinstance(obj, Dataset | torch.nn.Module) or is_library(type(obj))
