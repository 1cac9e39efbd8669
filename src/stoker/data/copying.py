"""Working copies of loaders, samplers and streams, so that the user's stay as they were.

No constructor runs. What iterating may change is copied: iterable objects, and the lists, dicts
and arrays in them, which are often shuffled in place. Everything else is shared.
"""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import MemberDescriptorType, MethodType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from stoker.data.introspection import SCALARS, attributes, is_library

_MAX_BYTES = 64 << 20  # containers beyond this hold the data itself, and are shared
_CONTAINER_BYTES = 256  # a charge for each one, which bounds the time too
_MAX_COUNTERS = 32  # a larger dict is data
_MAX_MEMBERS = 10_000  # a longer list holds samples, not datasets


class Copy:
    """A working copy, `root`, that knows which of its numbers have changed since it was made."""

    def __init__(self, original: object, stand_ins: Iterable[tuple[object, object]] = ()) -> None:
        """`stand_ins` pairs objects with what the copy shall hold in their place."""
        self.twins: list[tuple[Any, Any]] = []  # (original, copy) of objects, innermost first
        self._made: dict[int, Any] = {id(old): new for old, new in stand_ins}
        self._counters: dict[str, tuple[dict[str, Any], str, float]] = {}
        self._bytes_left = _MAX_BYTES
        self.root = self._copy(original, "")

    def counters(self) -> dict[str, float]:
        """Numbers such as `self.epoch` that the copy has changed, by their path."""
        now = (
            (path, home.get(name, old), old) for path, (home, name, old) in self._counters.items()
        )
        return {path: new for path, new, old in now if type(new) in (int, float) and new != old}

    def set_counters(self, counters: Mapping[str, float]) -> None:
        for path in counters.keys() & self._counters.keys():
            home, name, _ = self._counters[path]
            home[name] = counters[path]

    def holds_iterator(self) -> bool:
        """A generator or a file can't be copied, so reading the copy uses up the original's."""
        held = (part for _, twin in self.twins for part in attributes(twin).values())
        return any(isinstance(part, Iterator) for part in held)

    def _copy(self, thing: Any, path: str) -> Any:
        if type(thing) in SCALARS:
            return thing
        if id(thing) in self._made:
            return self._made[id(thing)]
        if type(thing) is MethodType and id(thing.__self__) in self._made:
            return MethodType(thing.__func__, self._made[id(thing.__self__)])
        if _is_iterable_object(thing, is_root=not path):
            return self._copy_object(thing, path)
        size = _container_bytes(thing)
        if size is None or size + _CONTAINER_BYTES > self._bytes_left or not path:
            return thing
        self._bytes_left -= size + _CONTAINER_BYTES
        return self._copy_container(thing, path)

    def _copy_object(self, thing: object, path: str) -> object:
        try:
            twin = self._made[id(thing)] = _shallow_twin(thing)
        except TypeError:  # it extends a built-in type
            return thing
        own = attributes(twin)
        own.update({name: self._copy(value, f"{path}.{name}") for name, value in own.items()})
        if isinstance(twin, DataLoader):
            own["_iterator"] = None  # the original's persistent workers
            own["in_order"] = True  # or the order would hang on the workers' timing
        for namespace in (*map(vars, reversed(type(thing).__mro__)), own):
            self._note_counters(namespace, own, path)
        self.twins.append((thing, twin))
        return twin

    def _copy_container(self, thing: Any, path: str) -> Any:
        if type(thing) is tuple:
            return tuple(self._copy(item, f"{path}.{place}") for place, item in enumerate(thing))
        twin = thing.clone() if isinstance(thing, torch.Tensor) else copy.copy(thing)
        self._made[id(thing)] = twin
        if isinstance(twin, list) and not SCALARS.issuperset(map(type, twin)):
            twin[:] = [self._copy(item, f"{path}.{place}") for place, item in enumerate(twin)]
        elif isinstance(twin, dict):
            for place, (key, value) in enumerate(thing.items()):
                twin[key] = self._copy(value, f"{path}.{place}")
            if len(twin) <= _MAX_COUNTERS:
                self._note_counters(twin, twin, path)
        return twin

    def _note_counters(self, values: Mapping[Any, Any], home: dict[str, Any], path: str) -> None:
        for name, value in values.items():
            if type(value) in (int, float) and type(name) is str:
                self._counters[f"{path}.{name}"] = (home, name, value)


def tell_epoch(root: object, epoch: int, skip: Iterable[object] = ()) -> bool:
    """Call each `set_epoch` in a nest of datasets or samplers, outermost last. False if none."""
    nest = _nest(root, {id(skipped) for skipped in skip})
    listeners = [part for part in nest if callable(getattr(type(part), "set_epoch", None))]
    for listener in listeners:
        listener.set_epoch(epoch)
    return bool(listeners)


def _nest(thing: Any, seen: set[int]) -> Iterator[Any]:
    if id(thing) in seen:
        return
    seen.add(id(thing))
    is_container = type(thing) in (list, tuple, dict)
    if is_container and len(thing) > _MAX_MEMBERS:
        return
    members = thing if is_container else attributes(thing)
    for member in members.values() if isinstance(members, dict) else members:
        kind = type(member)
        if kind not in SCALARS and (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")):
            yield from _nest(member, seen)
    yield thing


def _is_iterable_object(thing: object, is_root: bool) -> bool:
    kind = type(thing)
    if issubclass(kind, DataLoader | Sampler | IterableDataset):
        return True
    if is_library(kind) or issubclass(kind, Dataset | torch.nn.Module):
        return False
    return hasattr(kind, "__iter__") and (is_root or not hasattr(kind, "__getitem__"))


def _container_bytes(thing: Any) -> int | None:
    """None for what is not a container to copy."""
    if type(thing) in (list, tuple, set, deque, dict, defaultdict, OrderedDict, Counter):
        return 8 * len(thing)
    if type(thing) is np.ndarray:
        return thing.nbytes
    if type(thing) is torch.Tensor and thing.is_cpu and thing.layout == torch.strided:
        return None if thing.is_shared() or thing.requires_grad else thing.nbytes
    return None


def _shallow_twin(thing: object) -> object:
    """Unlike copy.copy, this consults neither `__getstate__` nor `__getattr__`."""
    kind: type = type(thing)
    twin: object = object.__new__(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)
    attributes(twin).update(attributes(thing))
    for ancestor in kind.__mro__:
        for slot in vars(ancestor).values():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # an empty slot
                    slot.__set__(twin, slot.__get__(thing))
    return twin


@cache
def _without_finalizer(kind: type) -> type:
    """A copy must not close what it shares with the original. Pickled, it is a `kind` again."""

    def reduce(twin: Any, protocol: int) -> tuple[Any, ...]:
        make, arguments, *state = super(type(twin), twin).__reduce_ex__(protocol)
        if arguments == (type(twin),):
            make, arguments = object.__new__, (kind,)
        return make, arguments, *state

    members = {"__del__": lambda _: None, "__reduce_ex__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)
