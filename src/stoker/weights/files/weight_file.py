"""WeightFile, the interface to stored tensors that each format implements."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
import torch

from stoker.dtensors import is_dtensor
from stoker.errors import WeightsError
from stoker.weights.files.header import TensorInfo, read_errors
from stoker.weights.files.scale_names import WIDE_DTYPES, ScaleNames

CAN_REPLACE_OPEN_FILES = os.name != "nt"


class Backend(Protocol):
    """Your own store of tensors. A dictionary is one already."""

    def keys(self) -> Iterable[str]:
        """Every tensor's name. Called once."""

    def __getitem__(self, name: str, /) -> torch.Tensor:
        """One tensor, which the builder copies and never changes."""


class Request(NamedTuple):
    """The device, dtype and shard in which to read a tensor."""

    device: torch.device
    dtype: torch.dtype | None = None  # for a tensor of any kind
    float_dtype: torch.dtype | None = None  # for a floating tensor, if `dtype` is None
    shard: tuple[int, int, int] | None = None  # dim, rank and world size
    part: tuple[int, int, int] | None = None  # in place of `shard`: dim, start and length

    def dtype_for(self, stored: torch.dtype) -> torch.dtype:
        castable = stored.is_floating_point and stored != torch.float4_e2m1fn_x2
        return self.dtype or (self.float_dtype if castable else None) or stored

    def narrowing(self, shape: tuple[int, ...], name: str) -> tuple[int, int, int] | None:
        """The shard as (dim, start, length). As in `tensor_split`, the first ranks take more."""
        if self.shard is None:
            return self.part
        dim, rank, world_size = self.shard
        if not (-len(shape) <= dim < len(shape) and 0 <= rank < world_size):
            raise WeightsError(
                f"{name}: expected shard=(dim, rank, world_size) with a dim of the shape "
                f"{list(shape)} and 0 <= rank < world_size, found {self.shard}."
            )
        each, extra = divmod(shape[dim], world_size)
        return dim % len(shape), rank * each + min(rank, extra), each + (rank < extra)

    def copy_of(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if part := self.narrowing(tensor.shape, name):
            tensor = tensor.narrow(*part)
        dtype = self.dtype_for(tensor.dtype)
        return torch.empty(tensor.shape, dtype=dtype, device=self.device).copy_(tensor.detach())


class Unreadable(NamedTuple):
    """In place of a pickled tensor that only its own class could rebuild."""

    kind: str


class WeightFile(ABC):
    """Named tensors. `read` returns a contiguous, aligned tensor that the caller may change."""

    def __init__(self, label: str, names: Collection[str]) -> None:
        self.label, self.names = label, names
        self.metadata: Mapping[str, str] = {}
        self.ties: Mapping[str, str] = {}  # alias: one of `names`
        self.requested: set[str] = set()  # for VarBuilder.unused
        self.applied_scales: set[str] = set()  # those that stoker has multiplied in
        self.initialised: set[str] | None = set()  # by a fallback; None once that was warned of

    @cached_property
    def scale_names(self) -> ScaleNames:
        return ScaleNames(self.names, self.ties)

    @cached_property
    def quantised_names(self) -> dict[str, str]:
        """Each weight that is stored only in a quantised form, and the name of that."""
        pairs = self.scale_names.stand_ins.items()
        return {weight: name for weight, name in pairs if self.info(name).dtype not in WIDE_DTYPES}

    def config(self, name: str = "config.json") -> dict[str, object]:
        """A JSON file that lies beside the weights, or nothing."""
        return {}

    @abstractmethod
    def info(self, name: str) -> TensorInfo: ...

    @abstractmethod
    def read(self, name: str, request: Request) -> torch.Tensor: ...


class BackendFile(WeightFile):
    """The tensors of a dictionary or of a user's Backend."""

    def __init__(self, label: str, backend: Backend) -> None:
        super().__init__(label, dict.fromkeys(backend.keys()))
        self._backend = backend
        # `read` usually follows `info` for the same name, and a backend may be slow.
        self._latest: dict[str, torch.Tensor] = {}
        if others := [name for name in self.names if not isinstance(name, str)]:
            raise WeightsError(f"{label}: expected names that are strings, found {others[0]!r}.")

    def info(self, name: str) -> TensorInfo:
        tensor = self._fetch(name)
        self._latest = {name: tensor}
        return TensorInfo(
            str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.nbytes
        )

    def read(self, name: str, request: Request) -> torch.Tensor:
        return request.copy_of(self._fetch(name), name)

    def _fetch(self, name: str) -> torch.Tensor:
        value: object = self._latest.pop(name, None)
        if value is None:
            value = self._backend[name]
        if isinstance(value, np.ndarray):
            value = from_array(value)
        if isinstance(value, Unreadable):
            raise WeightsError(
                f"{self.label}: {name} is a {value.kind}, which can't be read without letting the "
                "file run code. If you trust it, load it yourself and save plain tensors."
            )
        if not isinstance(value, torch.Tensor):
            raise WeightsError(f"{self.label}: {name} is a {type(value).__name__}, not a tensor.")
        if value.is_meta:
            raise WeightsError(f"{self.label}: {name} is on the meta device, without values.")
        if is_dtensor(value):
            raise WeightsError(
                f"{self.label}: {name} is a DTensor, of which this rank has only a part. Pass its "
                "full_tensor(), or give the dictionary to a sharded model's load_state_dict."
            )
        return value.dequantize() if value.is_quantized else value.to_dense()


class OpenFile:
    """A file that is kept open, so that replacing its path doesn't affect the reader.

    Windows can't replace a file that is open, so there it is opened for each use instead.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()
        with read_errors(path):
            self._kept = path.open("rb") if CAN_REPLACE_OPEN_FILES else None
            if self._kept:
                weakref.finalize(self, self._kept.close)
            self._stamp = self._current_stamp()

    @contextmanager
    def use(self) -> Iterator[BinaryIO]:
        self.require_unchanged()
        with read_errors(self.path):
            if self._kept:
                yield self._kept
            else:
                with self._absolute.open("rb") as file:
                    yield file

    def require_unchanged(self) -> None:
        """Reading a mapping of a file that was rewritten in place can kill the process."""
        with read_errors(self.path):
            if self._current_stamp() != self._stamp:
                raise WeightsError(f"{self.path} was rewritten while it was open. Open it again.")

    def _current_stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self._kept.fileno()) if self._kept else self._absolute.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    @property
    def is_kept_open(self) -> bool:
        return self._kept is not None


def from_array(array: np.ndarray) -> torch.Tensor:
    """torch takes only writable arrays in this machine's byte order."""
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"]))
