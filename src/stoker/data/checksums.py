"""Checksums of indices, batches and samplers. States store them, so they may not change.

Every process computes the same one. Long lists and large arrays are sampled, so a checksum can miss
a difference. Datasets, models and the like count by their class's name alone.
"""

import types
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from stoker.data.introspection import SCALARS, attributes, fields, is_library

_MAX_DEPTH = 6
_VALUES = (PurePath, date, time, timedelta, Decimal, Fraction, UUID, Enum, torch.dtype)


def checksum(obj: object, start: int = 0) -> int:
    """A CRC of indices or of one batch, continued from `start`."""
    if type(obj) is list and set(map(type, obj)) == {int}:  # the same, without the generators
        with suppress(OverflowError):
            return zlib.crc32(b"[%d" % len(obj) + array("q", obj).tobytes(), start)
    return _Encoder(256, 1 << 22, attributes).crc(obj, start)


def quick_checksum(obj: object, start: int = 0) -> int:
    """Samples far less than `checksum`, so that it can be taken of every batch."""
    return _Encoder(16, 1 << 12, fields, max_text=1 << 10, reads_values=True).crc(obj, start)


def trial_checksum(batch: object) -> int:
    """To compare two reads in one process. It sees more than `checksum`, and is not stored."""
    return _Encoder(256, 1 << 22, fields, reads_values=True).crc(batch, 0)


def unread_class(batch: object) -> str | None:
    """The name of a class in the batch of which no checksum sees the contents, such as BytesIO."""
    unread: list[str] = []
    _Encoder(16, 1, fields, max_text=1, reads_values=True, on_unread=unread.append).crc(batch, 0)
    return min(unread, default=None)


def state_checksum(obj: object, *, skip: Collection[object] = ()) -> int:
    """Of an object's attributes and slots, to tell whether it has changed. It is not stored."""
    return _Encoder(256, 1 << 22, fields, skip=set(map(id, skip))).crc(obj, 0)


class _Encoder(NamedTuple):
    max_items: int  # taken evenly from a dict, or from a list of anything but numbers
    max_elements: int  # taken evenly from an array
    members: Callable[[object], dict[str, Any]]
    max_text: int | None = None  # taken evenly from a string or bytes
    skip: Collection[int] = ()
    reads_values: bool = False  # paths, dates and the like
    on_unread: Callable[[str], None] = lambda _: None

    def crc(self, obj: object, start: int) -> int:
        for chunk in self._encode(obj, _MAX_DEPTH):
            start = zlib.crc32(chunk, start)
        return start

    def _encode(self, obj: Any, depth: int) -> Iterator[bytes]:
        cls = type(obj)
        if self.max_text and cls in (str, bytes):
            yield ascii(obj[:: len(obj) // self.max_text + 1]).encode()
        elif cls in SCALARS or cls in (range, slice):
            yield ascii(obj).encode()
        elif depth == 0 or id(obj) in self.skip:
            yield b"?"
        elif issubclass(cls, torch.Tensor):
            yield self._encode_tensor(_base_tensor(obj))
        elif isinstance(obj, list | tuple | deque):
            yield b"[%d" % len(obj)
            yield from self._encode_items(obj, depth - 1)
        elif isinstance(obj, np.ndarray | np.generic):
            values = np.asarray(obj)
            taken = values.flat[:: values.size // self.max_elements + 1]
            if taken.dtype.kind == "O" and self.reads_values:
                yield from self._encode(taken.tolist(), depth)
            else:
                yield b"?" if taken.dtype.hasobject else taken.tobytes()
        elif isinstance(obj, set | frozenset):  # their order differs between processes
            yield b"{%d" % sum(self._of_member(item) for item in obj)
        elif isinstance(obj, Mapping) and not isinstance(obj, Dataset):
            for key in sorted(obj, key=checksum)[:: len(obj) // 256 + 1]:
                yield from self._encode(key, depth - 1)
                yield from self._encode(obj[key], depth - 1)
        elif self.reads_values and isinstance(obj, bytearray | array):
            yield from self._encode(bytes(obj), depth)
        elif self.reads_values and issubclass(cls, _VALUES) and is_library(cls):
            # Of a path only the end is stored, so that a project may be moved.
            is_stored_path = self.max_text and isinstance(obj, PurePath)
            yield ascii(obj.parts[-2:] if is_stored_path else obj).encode()
        elif _is_opaque(obj):
            self.on_unread(cls.__name__)
            yield cls.__name__.encode()
        else:
            yield from self._encode(self.members(obj), depth)

    def _of_member(self, item: object) -> int:
        is_value = self.reads_values and isinstance(item, _VALUES)
        return self.crc(item, 0) if is_value else checksum(item)

    def _encode_items(self, items: Any, depth: int) -> Iterator[bytes]:
        if self.max_text and len(items) > self.max_elements:
            items = list(items)[:: len(items) // self.max_elements + 1]
        classes = set(map(type, items))
        if any(issubclass(cls, torch.Tensor) for cls in classes):  # `array` calls __index__
            items = [_base_tensor(x) if issubclass(type(x), torch.Tensor) else x for x in items]
        try:
            yield array("q", items).tobytes()
        except (TypeError, OverflowError, RuntimeError):
            items = list(items)
            if classes <= SCALARS and not (self.max_text and classes & {str, bytes}):
                yield ascii(items).encode()
            else:
                for item in items[:: len(items) // self.max_items + 1]:
                    yield from self._encode(item, depth)

    def _encode_tensor(self, tensor: torch.Tensor) -> bytes:
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if tensor.is_meta or not is_dense:
            return b"?"
        taken = tensor.detach().reshape(-1)[:: tensor.numel() // self.max_elements + 1]
        packed = torch.empty(taken.shape, dtype=taken.dtype, device="cpu").copy_(taken)
        return packed.view(torch.uint8).numpy().tobytes() if packed.numel() else b""


def _base_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The values as a plain tensor, taken without running any code of a subclass."""
    if type(tensor) is torch.Tensor:
        return tensor
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return torch.empty(0, device="meta")  # only its own code can read its values
    return torch.Tensor.as_subclass(tensor, torch.Tensor)


def _is_opaque(obj: object) -> bool:
    if isinstance(obj, Sampler | types.SimpleNamespace):
        return False
    return isinstance(obj, Dataset | torch.nn.Module) or is_library(type(obj))
