"""What a VarBuilder reads from: the interface, and the sources that are already tensors."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch

from stoker.errors import WeightsError
from stoker.weights.files.header import Entry


class Backend(Protocol):
    """Your own store of tensors. A dictionary is one already."""

    def keys(self) -> Iterable[str]:
        """Every tensor's name. It is asked for once."""

    def __getitem__(self, name: str, /) -> torch.Tensor:
        """One tensor, which the builder copies and never changes."""


class Part(NamedTuple):
    """The arguments of `Tensor.narrow`."""

    dim: int
    start: int
    length: int


class Request(NamedTuple):
    """The form in which a tensor is wanted."""

    device: torch.device
    dtype: torch.dtype | None = None  # for a tensor of any kind
    float_dtype: torch.dtype | None = None  # failing that, for a floating one
    shard: tuple[int, int, int] | None = None

    def dtype_for(self, stored: torch.dtype) -> torch.dtype:
        castable = stored.is_floating_point and stored != torch.float4_e2m1fn_x2
        return self.dtype or (self.float_dtype if castable else None) or stored

    def part_of(self, shape: tuple[int, ...], name: str) -> Part | None:
        """As `torch.tensor_split` cuts: the first ranks take one more where it is uneven."""
        if self.shard is None:
            return None
        dim, rank, world_size = self.shard
        if not (-len(shape) <= dim < len(shape) and 0 <= rank < world_size):
            raise WeightsError(
                f"{name}: expected shard=(dim, rank, world_size) with a dim of the shape "
                f"{list(shape)} and 0 <= rank < world_size, found {self.shard}."
            )
        each, extra = divmod(shape[dim], world_size)
        return Part(dim % len(shape), rank * each + min(rank, extra), each + (rank < extra))

    def copy_of(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if part := self.part_of(tensor.shape, name):
            tensor = tensor.narrow(*part)
        dtype = self.dtype_for(tensor.dtype)
        return torch.empty(tensor.shape, dtype=dtype, device=self.device).copy_(tensor.detach())


class Source(ABC):
    """Stored tensors. What `read` gives is contiguous, aligned, and the caller's to change."""

    def __init__(self, label: str, names: Collection[str]) -> None:
        self.label, self.names = label, names
        self.metadata: Mapping[str, str] = {}
        self.ties: Mapping[str, str] = {}  # further names, each for one of `names`
        self.asked: set[str] = set()

    def declares_untied(self) -> bool:
        """Whether it says that it comes from a model whose head is not tied to its embedding."""
        return False

    @abstractmethod
    def entry(self, name: str) -> Entry: ...

    @abstractmethod
    def read(self, name: str, request: Request) -> torch.Tensor: ...


class Tensors(Source):
    def __init__(self, label: str, backend: Backend) -> None:
        super().__init__(label, dict.fromkeys(backend.keys()))
        self._backend = backend
        # A shape is asked for just before its tensor, and a backend may be slow to give either.
        self._latest: dict[str, torch.Tensor] = {}
        if strays := [name for name in self.names if not isinstance(name, str)]:
            raise WeightsError(f"{label}: expected names that are strings, found {strays[0]!r}.")

    def entry(self, name: str) -> Entry:
        tensor = self._fetch(name)
        self._latest = {name: tensor}
        return Entry(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.nbytes)

    def read(self, name: str, request: Request) -> torch.Tensor:
        return request.copy_of(self._fetch(name), name)

    def _fetch(self, name: str) -> torch.Tensor:
        value: object = self._latest.pop(name, None)
        if value is None:
            value = self._backend[name]
        if isinstance(value, np.ndarray):
            value = from_array(value)
        if not isinstance(value, torch.Tensor):
            raise WeightsError(f"{self.label}: {name} is a {type(value).__name__}, not a tensor.")
        if value.is_meta or value.is_quantized:
            kind = "on the meta device, without values" if value.is_meta else "quantized"
            raise WeightsError(f"{self.label}: {name} is {kind}. Expected an ordinary tensor.")
        return value.to_dense()


def from_array(array: np.ndarray) -> torch.Tensor:
    """torch takes only writable arrays in this machine's byte order."""
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"]))
