"""A `state_dict` as JSON and named tensors, so that loading one runs no code.

Values that JSON has stay as they are. Any other becomes an object whose "$" names its type.
"""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.dtensors import is_dtensor, local, local_region
from stoker.errors import CheckpointError
from stoker.run.checkpoint.tensor_bytes import Stored, bits, read_into, shape_of
from stoker.weights.files.header import DTYPES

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
_STORABLE = {getattr(torch, name) for name, _ in DTYPES.values()} - {torch.complex64}

Keys = tuple[Any, ...]  # the keys and indices that lead to a value within a state


class SavedTensor(NamedTuple):
    stored: Stored
    placements: list[int | None] | None  # if it was a DTensor: see `shard_dims`


Place = Callable[[Keys, SavedTensor], torch.Tensor | None]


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
        if tensor.is_complex() and not is_dtensor(tensor):
            parts = torch.view_as_real(tensor.resolve_conj())
            return {"$": "complex tensor", "items": self.pack([parts], path)}
        if is_dtensor(tensor):
            _check_placements(tensor, path)
        if not is_plain(local(tensor)) or tensor.dtype not in _STORABLE:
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
        like = torch.empty(tensor.shape, device="meta") if is_dtensor(tensor) else tensor
        strides = list(torch.empty_like(like, device="meta").stride())
        name = self._names[identity]
        packed = {"$": "tensor", "name": name, "strides": strides, "on_cpu": tensor.is_cpu}
        return packed | {"placements": shard_dims(tensor)} if is_dtensor(tensor) else packed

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
    """Equal for two tensors that are the same view of the same memory."""
    if is_dtensor(tensor):  # by storage, as an empty shard has no address
        shard = local(tensor)
        view = shard.storage_offset(), shard.stride(), tensor.shape, tensor.placements
        return shard.untyped_storage(), tensor.dtype, view
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def shard_dims(tensor: Any) -> list[int | None]:
    """For each axis of a DTensor's mesh, the dimension that it cuts. None stands for replicas."""
    return [each.dim if each.is_shard() else None for each in tensor.placements]


def _check_placements(tensor: Any, path: str) -> None:
    if (region := local_region(tensor)) is None or shape_of(region) != local(tensor).shape:
        raise CheckpointError(
            f"{path}: can't save a DTensor that is placed as {tensor.placements}, with "
            f"{list(local(tensor).shape)} of {list(tensor.shape)} on this rank. Expected "
            "Replicate, or Shard with the cuts of torch.chunk. Keep its full_tensor() instead."
        )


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
                is_alike = any_device or a["on_cpu"] == b["on_cpu"]
                is_alike = is_alike and a.get("placements") == b.get("placements")
                return is_alike and _same_bits(*tensors)
            return list(a) == list(b) and all(map(same, a.values(), b.values()))
        if isinstance(a, list) and isinstance(b, list):
            return len(a) == len(b) and all(map(same, a, b))
        return repr(a) == repr(b)  # which tells 1 from 1.0 and True

    try:
        return same(packer.pack(first, "first"), packer.pack(second, "second"))
    except CheckpointError:
        return False


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Of DTensors, this rank's shards are compared."""
    is_alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return a is b or (is_alike and torch.equal(bits(local(a)).to(b.device), bits(local(b))))


def unpack(
    tree: Any, tensors: Mapping[str, Stored], device: torch.device, place: Place | None = None
) -> Any:
    """A new copy of a packed value. Tensors that were on a GPU go to `device`.

    `place` may give a tensor itself. If it returns None, that is a new, plain and whole one.
    """

    def read(tree: Any, keys: Keys | None) -> Any:
        def child(key: object, item: Any) -> Any:
            return read(item, None if keys is None else (*keys, key))

        if isinstance(tree, list):
            return [child(index, item) for index, item in enumerate(tree)]
        if not isinstance(tree, dict):
            return tree
        kind = tree.get("$")
        if kind is None:
            return {key: child(key, item) for key, item in tree.items()}
        if kind == "tensor":
            saved = SavedTensor(stored := tensors[tree["name"]], tree.get("placements"))
            if place and keys is not None and (placed := place(keys, saved)) is not None:
                return placed
            where = "cpu" if tree["on_cpu"] else device
            new = torch.empty_strided(
                stored.shape, tree["strides"], dtype=stored.dtype, device=where
            )
            return read_into(new, stored)
        if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](tree["text"])
        if kind in _MAPPINGS:
            pairs = [(read(key, None), item) for key, item in tree["pairs"]]
            return _MAPPINGS[kind]({key: child(key, item) for key, item in pairs})
        return _assemble(tree, read(tree["items"], keys if kind in ("tuple", "deque") else None))

    return read(tree, ())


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
