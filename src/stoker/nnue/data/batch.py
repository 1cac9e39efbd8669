"""`SparseBatch`, a batch of positions as their active features, and building one from samples."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker import native
from stoker.errors import DataError
from stoker.native.transfer import Transfer
from stoker.nnue.data.decode import CACHE_LINE, Records
from stoker.nnue.model.features import BATCH_FEATURES, FeatureSet

_SPARE_BUFFERS = 2


@dataclass(frozen=True, eq=False)
class SparseBatch:
    """Positions from the perspective of the side to move (`stm`) and of the other side (`nstm`).

    A piece is the feature `384*theirs + 64*type + square`, with the ranks flipped for Black. A row
    lists one position's features, in the same order in both perspectives, and is padded with -1.
    """

    stm: Tensor  # int16 [size, 32]
    nstm: Tensor  # int16 [size, 32]
    target: Tensor  # float32 [size]: the expected result for the side to move, from 0 to 1

    def __post_init__(self) -> None:
        shape = self.stm.shape
        if len(shape) != 2 or self.nstm.shape != shape or self.target.shape != shape[:1]:
            raise DataError(
                "A SparseBatch needs stm and nstm of shape [size, slots] and a target of [size], "
                f"not {list(shape)}, {list(self.nstm.shape)} and {list(self.target.shape)}."
            )

    @property
    def size(self) -> int:
        return len(self.target)

    def __len__(self) -> int:
        return self.size

    @property
    def stm_sparse(self) -> Tensor:
        """The side to move's features as a [size, 768] COO matrix of ones."""
        return _as_matrix(self.stm)

    @property
    def nstm_sparse(self) -> Tensor:
        """The other side's features as a [size, 768] COO matrix of ones."""
        return _as_matrix(self.nstm)

    def to(self, device: torch.device | str) -> "SparseBatch":
        """The batch on a device. The host does not wait for a copy to a GPU."""
        return SparseBatch(*Transfer((self.stm, self.nstm, self.target), device).result())


def _as_matrix(indices: Tensor) -> Tensor:
    rows, slots = torch.nonzero(indices >= 0, as_tuple=True)
    coordinates = torch.stack([rows, indices[rows, slots].long()])
    ones = torch.ones(len(rows), dtype=torch.float32, device=indices.device)
    shape = (len(indices), BATCH_FEATURES.num_features)
    return torch.sparse_coo_tensor(coordinates, ones, shape, check_invariants=False).coalesce()


class BatchArrays(NamedTuple):
    """The fields of a SparseBatch, in NumPy."""

    stm: NDArray[np.int16]
    nstm: NDArray[np.int16]
    target: NDArray[np.float32]


class BatchBuilder:
    """Turns samples into their feature indices and their targets."""

    def __init__(self, features: FeatureSet, scale: float) -> None:
        self._features, self._library = features, native.load()
        scores = np.arange(-(1 << 15), 1 << 15)  # every int16
        sigmoid = 0.5 + 0.5 * np.tanh(scores / (2 * scale))
        self._expected_results = sigmoid.astype(np.float32)
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_SPARE_BUFFERS)

    def build(self, samples: Records, wdl: float) -> BatchArrays:
        size, buffer = len(samples), self._library.ffi.from_buffer
        stm, nstm = self._empty_indices(size)
        self._features.write_indices(samples, stm, nstm)
        target = np.empty(size, np.float32)
        self._library.c.stoker_fill_targets(
            buffer("ChessSample[]", samples),
            size,
            buffer("float[]", self._expected_results),
            wdl,
            buffer("float[]", target),
        )
        return BatchArrays(stm, nstm, target)

    def _empty_indices(self, size: int) -> NDArray[np.int16]:
        """[2, size, max_active], aligned, in memory that is reused once nothing refers to it.

        Faulting in fresh pages for each batch would cost more than all the rest of the loader.
        """
        count = 2 * size * self._features.max_active
        needed = count * np.int16().itemsize + CACHE_LINE
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < needed:
            memory = np.empty(needed, np.uint8)
        # Through a memoryview, so that every view of the array keeps `indices` itself alive.
        indices = np.frombuffer(memory.data[-memory.ctypes.data % CACHE_LINE :], np.int16, count)
        weakref.finalize(indices, self._spare.append, memory)
        return indices.reshape(2, size, self._features.max_active)
