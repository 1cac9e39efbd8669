"""A `state_dict` as JSON and named tensors, so that loading one runs no code.

Values that JSON has stay as they are. Any other becomes an object whose "$" names its type.
"""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from stoker.errors import CheckpointError

_MAPPINGS: dict[str, Callable[[Any], object]] = {
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    "dict": dict,
}
_COLLECTIONS: dict[str, type] = {
    "Size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "path": Path,
    "device": torch.device,
    "dtype": lambda name: {str(t): t for t in vars(torch).values() if type(t) is torch.dtype}[name],
}
_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Packer:
    """Packs values, and keeps their tensors in `tensors`, each once and still on its device."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[object, str] = {}

    def pack(self, value: object, path: str) -> Any:
        """`path` says where the value is, for the names of tensors and for messages."""
        if isinstance(value, torch.Tensor):
            return self._pack_tensor(value.detach(), path)
        if isinstance(value, np.ndarray | np.generic):
            return self._pack_numpy(value, path)
        if isinstance(value, Mapping):
            return self._pack_mapping(value, path)
        if isinstance(value, list | deque | tuple | set | frozenset):
            items = [self.pack(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, set | frozenset):  # each process has an order of its own
                items.sort(key=repr)
            if isinstance(value, deque):
                return {"$": "deque", "items": items, "maxlen": value.maxlen}
            kinds = [name for name, kind in _COLLECTIONS.items() if isinstance(value, kind)]
            return {"$": kinds[0], "items": items} if kinds else items
        return _pack_scalar(value, path)

    def _pack_mapping(self, mapping: Mapping[Any, Any], path: str) -> object:
        kind = type(mapping).__name__ if type(mapping) in _MAPPINGS.values() else "dict"
        pairs = [[self.pack(k, path), self.pack(v, f"{path}/{k}")] for k, v in mapping.items()]
        if kind == "dict" and all(type(key) is str and key != "$" for key in mapping):
            return dict(pairs)
        return {"$": kind, "pairs": pairs}

    def _pack_tensor(self, tensor: torch.Tensor, path: str) -> object:
        if tensor.is_sparse:
            parts = self.pack([tensor._indices(), tensor._values(), tensor.shape], path)
            return {"$": "sparse", "items": parts}
        if tensor.is_complex():
            parts = torch.view_as_real(tensor.resolve_conj())
            return {"$": "complex tensor", "items": self.pack([parts], path)}
        if not is_plain(tensor):
            raise CheckpointError(
                f"{path}: can't save a {type(tensor).__name__} that isn't plain numbers in memory. "
                "If it is frozen, track only the trained parameters, in a dict. For an optimizer "
                "with 8-bit state, use stoker.AdamW8bit."
            )
        identity = identity_of(tensor)
        if identity not in self._names:  # tied weights are stored once
            name = path.encode(errors="replace").decode()
            self._names[identity] = name + f"#{len(self.tensors)}" * (name in self.tensors)
            self.tensors[self._names[identity]] = tensor
        # Fused optimizers need their state laid out like its parameter, as with channels_last.
        strides = list(torch.empty_like(tensor, device="meta").stride())
        name = self._names[identity]
        return {"$": "tensor", "name": name, "strides": strides, "on_cpu": tensor.is_cpu}

    def _pack_numpy(self, value: np.ndarray | np.generic, path: str) -> object:
        if value.dtype.hasobject or value.dtype.names:
            raise CheckpointError(f"{path}: can't save a NumPy array of objects or records.")
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"$": "numpy", "items": [self.pack(raw, path), value.dtype.str, shape]}


def is_plain(tensor: torch.Tensor) -> bool:
    has_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_dense = tensor.layout == torch.strided
    return has_memory and is_dense and not (tensor.is_quantized or tensor.is_meta)


def identity_of(tensor: torch.Tensor) -> object:
    """Equal for two plain tensors that are the same view of the same memory."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def rename_tensors(tree: Any, rename: Callable[[str], str]) -> Any:
    """A copy of a packed value that refers to its tensors by other names."""
    if isinstance(tree, list):
        return [rename_tensors(item, rename) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if tree.get("$") == "tensor":
        return tree | {"name": rename(tree["name"])}
    return {key: rename_tensors(item, rename) for key, item in tree.items()}


def _pack_scalar(value: object, path: str) -> object:
    match value:
        case float() if not math.isfinite(value):
            return {"$": "float", "text": str(value)}
        case None | int() | float() | str():
            return value
        case bytes():
            return {"$": "bytes", "text": base64.b64encode(value).decode()}
        case PurePath():
            return {"$": "path", "text": str(value)}
        case complex() | torch.dtype() | torch.device():
            return {"$": type(value).__name__, "text": str(value)}
    raise CheckpointError(
        f"{path}: can't save a {type(value).__name__}. A state may hold tensors, arrays, numbers, "
        "text, and lists, tuples, sets and dicts of those."
    )


def same_state(first: object, second: object, *, any_device: bool = False) -> bool:
    """Whether two states are equal, their tensors bit for bit. False if one can't be packed."""
    packer = Packer()

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, dict) and isinstance(b, dict):
            if a.get("$") == b.get("$") == "tensor":
                tensors = packer.tensors[a["name"]], packer.tensors[b["name"]]
                return (any_device or a["on_cpu"] == b["on_cpu"]) and _same_bits(*tensors)
            return list(a) == list(b) and all(map(same, a.values(), b.values()))
        if isinstance(a, list) and isinstance(b, list):
            return len(a) == len(b) and all(map(same, a, b))
        return repr(a) == repr(b)  # which tells 1 from 1.0 and True

    try:
        return same(packer.pack(first, "first"), packer.pack(second, "second"))
    except CheckpointError:
        return False


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    bits = _INTEGERS_BY_SIZE[a.itemsize]
    return a.dtype == b.dtype and torch.equal(
        a.resolve_neg().view(bits).to(b.device), b.resolve_neg().view(bits)
    )


def unpack(tree: Any, tensors: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    """A new copy of a packed value. Tensors that were on a GPU go to `device`."""
    if isinstance(tree, list):
        return [unpack(item, tensors, device) for item in tree]
    if not isinstance(tree, dict):
        return tree
    kind = tree.get("$")
    if kind is None:
        return {key: unpack(item, tensors, device) for key, item in tree.items()}
    if kind == "tensor":
        stored, place = tensors[tree["name"]], "cpu" if tree["on_cpu"] else device
        made = torch.empty_strided(stored.shape, tree["strides"], dtype=stored.dtype, device=place)
        return made.copy_(stored)
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](tree["text"])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(unpack(tree["pairs"], tensors, device)))
    return _assemble(tree, unpack(tree["items"], tensors, device))


def _assemble(tree: Mapping[str, Any], items: list[Any]) -> object:
    match tree["$"]:
        case "deque":
            return deque(items, tree["maxlen"])
        case "sparse":
            return torch.sparse_coo_tensor(*items, check_invariants=True)
        case "complex tensor":
            return torch.view_as_complex(items[0])
        case "numpy":
            raw, dtype, shape = items
            array = np.ndarray(shape or (), dtype, bytearray(raw.numpy()))
            return array[()] if shape is None else array
    return _COLLECTIONS[tree["$"]](items)
