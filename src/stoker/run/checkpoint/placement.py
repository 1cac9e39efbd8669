"""Where the tensors of a saved state go when a tracked object is loaded.

A model's parameters and buffers are read straight into their own memory, so that a resume holds no
second copy. `load_state_dict` is then given those same tensors, and its hooks run as usual.

A tensor becomes a DTensor if its counterpart in this process is one, however it was saved.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import nn

from stoker.dtensors import is_dtensor, local, local_region
from stoker.run.checkpoint.serialize import Keys, SavedTensor, identity_of, is_plain, shard_dims
from stoker.run.checkpoint.tensor_bytes import Stored, has_stored_bits, read_into


class Placement:
    """A `place` function for `unpack`, for one load of one object.

    `own_state` is the object's state now. `fillable` gives the tensor, if any, that loading the
    value at some keys would copy into. `others` are the run's parameters.
    """

    def __init__(
        self,
        own_state: object,
        fillable: Callable[[Keys], object],
        others: Callable[[], Iterable[torch.Tensor]],
    ) -> None:
        self.has_written = False
        self.casts: list[tuple[Keys, torch.dtype, torch.dtype]] = []  # saved, and then own
        self._own_state, self._fillable, self._others = own_state, fillable, others
        self._filled: list[tuple[torch.Tensor, Stored]] = []

    def __call__(self, keys: Keys, saved: SavedTensor) -> torch.Tensor | None:
        own, stored = _find(self._own_state, keys), saved.stored
        if not (_is_ordinary(own) and own.shape == stored.shape):
            return _sharded_as_saved(saved, self._others()) if saved.placements else None
        target = self._fillable(keys)
        is_target = _is_ordinary(target) and identity_of(target) == identity_of(own)
        if is_target and own.dtype != stored.dtype:
            self.casts.append((keys, stored.dtype, own.dtype))
        if not is_target or own.dtype != stored.dtype:
            return _sharded_like(own, stored)
        if not has_stored_bits(own, stored):
            read_into(own, stored)
            self.has_written = True
        self._filled.append((own, stored))
        return own.detach()

    def were_overwritten(self) -> bool:
        """Whether the load changed what it was given, say by first resetting the weights."""
        return not all(has_stored_bits(*pair) for pair in self._filled)


class OptimizerPlacement:
    """An optimizer keeps the tensors that it is given, and has none before its first load."""

    has_written = False

    def __init__(
        self, parameters: Mapping[Any, torch.Tensor], own_state: object, *, is_8bit: bool
    ) -> None:
        """`parameters` are by their keys in the state. Tensors of `own_state` may be used again."""
        self._parameters, self._own_state, self._is_8bit = parameters, own_state, is_8bit

    def __call__(self, keys: Keys, saved: SavedTensor) -> torch.Tensor | None:
        own, stored = _find(self._own_state, keys), saved.stored
        if _is_ordinary(own) and has_stored_bits(own, stored):
            return own
        keys = keys[1:] if keys[:1] == ("state",) else keys
        if not keys or not is_dtensor(parameter := self._parameters.get(keys[0])):
            return None
        if stored.shape == parameter.shape:
            return _sharded_like(parameter, stored)
        # Such as a statistic of each row. AdamW8bit takes its scales whole.
        return None if self._is_8bit else _sharded_as_saved(saved, [parameter])

    def were_overwritten(self) -> bool:
        return False


def _sharded_as_saved(saved: SavedTensor, others: Iterable[torch.Tensor]) -> torch.Tensor | None:
    """For a DTensor that the script has yet to make, such as a copy of the best weights."""
    if not (dims := saved.placements):
        return None
    sharded = [each for each in others if is_dtensor(each)]
    for like in sharded:
        if like.shape == saved.stored.shape and shard_dims(like)[-1] == dims[-1]:
            return _sharded_like(like, saved.stored)
    for like in sharded:
        extra = like.device_mesh.ndim - len(dims)  # axes of replicas: between FSDP and HSDP
        if all(dim is None for dim in dims[: max(-extra, 0)]):
            return _sharded(saved.stored, like, [None] * extra + dims[max(-extra, 0) :])
    return None


def _sharded_like(like: torch.Tensor, stored: Stored) -> torch.Tensor | None:
    if not is_dtensor(like):
        return None
    return read_into(torch.empty_like(like.detach(), dtype=stored.dtype), stored)


def _sharded(stored: Stored, like: Any, dims: Sequence[int | None]) -> torch.Tensor:
    """On the mesh and the device of `like`."""
    from torch.distributed.tensor import Replicate, Shard, empty

    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    made = empty(
        stored.shape, dtype=stored.dtype, device_mesh=like.device_mesh, placements=placements
    )
    return read_into(made.to(local(like).device), stored)


def _is_ordinary(value: object) -> TypeGuard[torch.Tensor]:
    """Subclasses, such as quantised weights, may give their bytes a meaning of their own."""
    if is_dtensor(value):
        return local_region(value) is not None and _is_ordinary(local(value))
    if not (isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, nn.Parameter)):
        return False
    return is_plain(value) and not value.is_neg()


def _find(state: Any, keys: Keys) -> object:
    for key in keys:
        if isinstance(state, Mapping):
            state = state.get(key)
        elif isinstance(state, list | tuple | deque) and type(key) is int and key < len(state):
            state = state[key]
        else:
            return None
    return state
