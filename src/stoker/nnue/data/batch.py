"""`SparseBatch`, positions as their active features, and building batches from samples."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker import native
from stoker.errors import DataError
from stoker.native.transfer import Transfer
from stoker.nnue.data.decode import CACHE_LINE, Records
from stoker.nnue.model.architecture import bucket_table
from stoker.nnue.model.features import BATCH_FEATURES, MAX_PIECES, look_up

_SPARE_BUFFERS = 2
_LABELS, _TARGET = 6, 7  # of the eight 32-bit words of a packed sample
_STOCKFISH_NO_SCORE = 32002  # as in csrc/formats/decoder.h


@dataclass(frozen=True, eq=False)
class SparseBatch:
    """Positions from the perspective of the side to move (`stm`) and of the other side (`nstm`).

    A piece is the feature `384*theirs + 64*type + square`, with the ranks flipped for Black. A row
    lists one position's features, in the same order in both perspectives, and is padded with -1.
    """

    stm: Tensor  # int16 [size, 32]
    nstm: Tensor  # int16 [size, 32]
    target: Tensor  # float32 [size]: the expected result for the side to move, from 0 to 1

    # The samples' scores and results, int16 [size, 2]. It is no field, so that a batch which is
    # made from another's fields, perhaps in another order, can't carry labels that aren't its own.
    # It has a slot, so that `vars(batch)` holds just the constructor's arguments.
    __slots__ = ("__dict__", "__weakref__", "_labels")

    def __post_init__(self) -> None:
        shape = self.stm.shape
        if len(shape) != 2 or self.nstm.shape != shape or self.target.shape != shape[:1]:
            raise DataError(
                "A SparseBatch needs stm and nstm of shape [size, slots] and a target of [size], "
                f"not {list(shape)}, {list(self.nstm.shape)} and {list(self.target.shape)}."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_labels": _labels_of(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)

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

    @property
    def board(self) -> Tensor:
        """int8 [size, 64], as the side to move sees it: `6*theirs + type`, or -1 if empty."""
        board = self.stm.new_full((self.size, 65), -1)  # the last square takes the padding
        squares = torch.where(self.stm < 0, 64, self.stm & 63).long()
        return board.scatter_(1, squares, self.stm >> 6)[:, :64].to(torch.int8)

    @property
    def score(self) -> Tensor:
        """float32 [size], for the side to move. NaN where the data has none."""
        score = self._label(0).float()
        is_missing = (score == native.load().c.NO_SCORE) | (score.abs() == _STOCKFISH_NO_SCORE)
        return score.masked_fill(is_missing, torch.nan)

    @property
    def result(self) -> Tensor:
        """float32 [size], from 0 if the side to move lost to 1 if it won. NaN if not known."""
        c, result = native.load().c, self._label(1).int() & 0xFFFF
        return torch.where(result == c.NO_RESULT, torch.nan, result / c.RESULT_WIN)

    def output_bucket(self, buckets: int, table: Sequence[int] | None = None) -> Tensor:
        """int64 [size], for these `output_buckets` and `output_bucket_table` of a Network."""
        pieces = (self.stm >= 0).sum(1).clip(max=MAX_PIECES)
        picked: Tensor = look_up(bucket_table(buckets, table), pieces)
        return picked

    def to(self, device: torch.device | str) -> "SparseBatch":
        """The batch on a device. The host does not wait for a copy to a GPU."""
        return batch_from(*Transfer(tensors_of(self), device).result())

    def _label(self, column: int) -> Tensor:
        if (labels := _labels_of(self)) is None:
            raise DataError(
                "This batch has only a target. A score and a result come with the batches of a "
                "BatchLoader that reads the files itself, without a library."
            )
        return labels[:, column]


def _labels_of(batch: SparseBatch) -> Tensor | None:
    return getattr(batch, "_labels", None)  # the constructor leaves the slot empty


def batch_from(
    stm: Tensor, nstm: Tensor, target: Tensor, labels: Tensor | None = None
) -> SparseBatch:
    batch = SparseBatch(stm, nstm, target)
    if labels is not None:
        object.__setattr__(batch, "_labels", labels)
    return batch


def tensors_of(batch: SparseBatch) -> list[Tensor]:
    """The arguments of `batch_from`."""
    tensors = (batch.stm, batch.nstm, batch.target, _labels_of(batch))
    return [tensor for tensor in tensors if tensor is not None]


def _as_matrix(indices: Tensor) -> Tensor:
    rows, slots = torch.nonzero(indices >= 0, as_tuple=True)
    coordinates = torch.stack([rows, indices[rows, slots].long()])
    ones = torch.ones(len(rows), dtype=torch.float32, device=indices.device)
    shape = (len(indices), BATCH_FEATURES.num_features)
    return torch.sparse_coo_tensor(coordinates, ones, shape, check_invariants=False).coalesce()


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """Positions for a GPU to expand: each a `ChessSample`, with its target in the unused word."""

    samples: Tensor  # int32 [size, 8], on the host

    @classmethod
    def of(cls, samples: Records, target: NDArray[np.float32], *, pin: bool = False) -> Self:
        shape = len(samples), samples.itemsize // 4
        packed = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=pin)
        words = packed.numpy()  # whose copies, unlike torch's, wake no other threads
        words[:] = samples.view(np.int32).reshape(shape)
        words[:, _TARGET] = target.view(np.int32)
        return cls(packed)

    @property
    def size(self) -> int:
        return len(self.samples)

    def expanded(self) -> SparseBatch:
        """The same positions as a batch on the CPU."""
        words = self.samples.numpy()
        stm, nstm = np.empty((2, self.size, BATCH_FEATURES.max_active), np.int16)
        BATCH_FEATURES.write_indices(words.reshape(-1).view(f"V{words.shape[1] * 4}"), stm, nstm)
        target = words[:, _TARGET].copy().view(np.float32)
        labels = words[:, _LABELS].copy().view(np.int16).reshape(-1, 2)
        return batch_from(*map(torch.from_numpy, (stm, nstm, target, labels)))


class BatchArrays(NamedTuple):
    """The arguments of `batch_from`, in NumPy."""

    stm: NDArray[np.int16]
    nstm: NDArray[np.int16]
    target: NDArray[np.float32]
    labels: NDArray[np.int16] | None = None


class BatchBuilder:
    """Turns samples into their feature indices and their targets."""

    def __init__(self, scale: float, offset: float) -> None:
        self._library = native.load()
        scores = np.arange(-(1 << 15), 1 << 15)  # every int16
        win, no_loss = (np.tanh((scores + each) / (2 * scale)) for each in (-offset, offset))
        self._expected_results = (0.5 + 0.25 * (win + no_loss)).astype(np.float32)
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_SPARE_BUFFERS)

    def build(self, samples: Records, wdl: float) -> BatchArrays:
        stm, nstm = self._empty_indices(size := len(samples))
        BATCH_FEATURES.write_indices(samples, stm, nstm)
        # The result follows the score, so one copy of four bytes takes both.
        first = samples.getfield(np.int32, self._library.ffi.offsetof("ChessSample", "score"))
        labels = first.copy().view(np.int16).reshape(size, 2)
        return BatchArrays(stm, nstm, self.targets(samples, wdl), labels)

    def targets(self, samples: Records, wdl: float) -> NDArray[np.float32]:
        target, buffer = np.empty(len(samples), np.float32), self._library.ffi.from_buffer
        self._library.c.stoker_fill_targets(
            buffer("ChessSample[]", samples),
            len(samples),
            buffer("float[]", self._expected_results),
            wdl,
            buffer("float[]", target),
        )
        return target

    def _empty_indices(self, size: int) -> NDArray[np.int16]:
        """[2, size, max_active], aligned, in memory that is reused once nothing refers to it.

        Faulting in fresh pages for each batch would cost more than all the rest of the loader.
        """
        count = 2 * size * BATCH_FEATURES.max_active
        needed = count * np.int16().itemsize + CACHE_LINE
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < needed:
            memory = np.empty(needed, np.uint8)
        # Through a memoryview, so that every view of the array keeps `indices` itself alive.
        indices = np.frombuffer(memory.data[-memory.ctypes.data % CACHE_LINE :], np.int16, count)
        weakref.finalize(indices, self._spare.append, memory)
        return indices.reshape(2, size, BATCH_FEATURES.max_active)
