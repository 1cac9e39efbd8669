"""A checksum of indices, batches or a sampler's attributes that every process computes alike."""

import zlib
from array import array
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from stoker.data.introspection import SCALARS, attributes, is_library

_MAX_DEPTH = 6
_MAX_ITEMS = 256  # taken evenly from a list of anything but scalars
_MAX_ELEMENTS = 1 << 22  # taken evenly from an array


def digest(thing: object, checksum: int = 0, *, skip: Collection[object] = ()) -> int:
    """Continue `checksum` over `thing`. Datasets, models and the like count by class name alone."""
    for piece in _pieces(thing, {id(skipped) for skipped in skip} if skip else (), _MAX_DEPTH):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _pieces(thing: Any, skip: Collection[int], depth: int) -> Iterator[bytes]:
    if type(thing) in SCALARS or isinstance(thing, range | slice):
        yield ascii(thing).encode()
    elif depth == 0 or id(thing) in skip:
        yield b"?"
    elif isinstance(thing, list | tuple | deque):
        yield b"[%d" % len(thing)
        yield from _sequence_pieces(thing, skip, depth - 1)
    elif isinstance(thing, torch.Tensor):
        yield _tensor_bytes(thing)
    elif isinstance(thing, np.ndarray | np.generic):
        taken = np.asarray(thing).flat[:: thing.size // _MAX_ELEMENTS + 1]
        yield b"?" if taken.dtype.hasobject else taken.tobytes()
    elif isinstance(thing, set | frozenset):  # their order differs between processes
        yield b"{%d" % sum(digest(item) for item in thing)
    elif isinstance(thing, Mapping) and not isinstance(thing, Dataset):
        for key in sorted(thing, key=digest)[:: len(thing) // _MAX_ITEMS + 1]:
            yield from _pieces(key, skip, depth - 1)
            yield from _pieces(thing[key], skip, depth - 1)
    elif _is_opaque(thing):
        yield type(thing).__name__.encode()
    else:
        yield from _pieces(attributes(thing), skip, depth)


def _sequence_pieces(items: Any, skip: Collection[int], depth: int) -> Iterator[bytes]:
    try:
        yield array("q", items).tobytes()
    except (TypeError, OverflowError, RuntimeError):
        items = list(items)
        if SCALARS.issuperset(map(type, items)):
            yield ascii(items).encode()
        else:
            for item in items[:: len(items) // _MAX_ITEMS + 1]:
                yield from _pieces(item, skip, depth)


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return b"?"
    taken = tensor.detach().reshape(-1)[:: tensor.numel() // _MAX_ELEMENTS + 1]
    packed = torch.empty(taken.shape, dtype=taken.dtype, device="cpu").copy_(taken)
    return packed.view(torch.uint8).numpy().tobytes() if packed.numel() else b""


def _is_opaque(thing: object) -> bool:
    if isinstance(thing, Sampler | SimpleNamespace):
        return False
    return isinstance(thing, Dataset | torch.nn.Module) or is_library(type(thing))
