"""`WorkingCopy`: a copy of a user's loader, sampler or stream, to iterate in its place.

It copies 64 MiB of containers at most, and index arrays if asked. The rest is shared with the
original, as are iterators, and helper objects that are not iterable.
"""

import copy
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from stoker.data.introspection import SCALARS, attributes, is_library, set_field, slots

_MAX_COPIED_BYTES = 64 << 20  # containers beyond this are taken to hold the data, and are shared
_CONTAINER_BYTES = 256  # counted for each container, which bounds the time too
_MAX_COUNTERS = 32  # a larger dict holds data, not counters

Counters = dict[str, Any]  # numeric attributes by their path, such as {".sampler.epoch": 2}


class WorkingCopy:
    """The copy is `root`. No constructor runs.

    Only the parts that iterating may change are copied: iterable objects, and the lists, dicts and
    arrays in them, which are often shuffled in place.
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
