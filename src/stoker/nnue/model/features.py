"""Input features: the `FeatureSet` interface, and `Chess768`. Importing this needs no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from stoker import native
from stoker.errors import ConfigError
from stoker.nnue.data.decode import read_fen

if TYPE_CHECKING:
    import torch

MAX_PIECES = 32
MAX_KING_BUCKETS = 64

Indices: TypeAlias = Any  # integers [..., slots] in a NumPy array or a tensor; -1 is padding
KingTable: TypeAlias = tuple[tuple[int, int], ...]


class FeatureSet(ABC):
    """A network's input features, from the perspective of each side.

    A batch lists the indices of each perspective's active features. The feature transformer has
    `num_buckets` tables with a row of weights for each feature, and `rows` says which rows to sum.
    `Architecture.features` chooses a network's feature set.
    """

    num_features: int  # at most 2**15, because a batch holds int16
    max_active: int  # in one perspective of one position

    @property
    def num_buckets(self) -> int:
        return 1

    @abstractmethod
    def write_indices(
        self, samples: NDArray[np.void], stm: NDArray[np.int16], nstm: NDArray[np.int16]
    ) -> None:
        """Fill [size, max_active] with each ChessSample's active features, and then with -1."""

    @abstractmethod
    def pieces(self, indices: Indices) -> Indices:
        """For each index, the piece `64*(6*theirs + type) + square`, or -1 if it is no piece."""

    def rows(self, indices: Indices) -> Indices:
        """For each index, its row of the feature transformer. Padding stays as it is."""
        return indices

    def accumulator_bound(self, table: NDArray[np.int32]) -> NDArray[np.int64]:
        """For each column of one bucket's table, an upper bound on the sum of a position's rows.

        This default holds if a position lists no feature twice.
        """
        return _sum_of_largest(np.maximum(table, 0), self.max_active)

    @property
    def king_table(self) -> KingTable | None:
        """`rows` as the fused kernel computes it, or None if that kernel can't run these features.

        It has an `(offset, flip)` for each king square, and a row is `offset + (index ^ flip)`.
        The kernel takes each active feature for one piece, and finds the king as in Chess768.
        """
        return None

    def __str__(self) -> str:
        return str(self.num_features) + (f"x{self.num_buckets}" if self.num_buckets > 1 else "")


@final  # a subclass with other `rows` would inherit a `king_table` that contradicts them
@dataclass(frozen=True)
class Chess768(FeatureSet):
    """A feature for each piece on each square: `64*(6*theirs + type) + square`.

    Black's perspective has the ranks flipped. With `mirror`, a perspective whose own king is on
    files e to h has the files flipped. `king_buckets` gives a bucket for each square of that king:
    64 entries from a1, or 32 (files a to d) with `mirror`. Both act in `rows`, so the indices of a
    batch don't depend on them. csrc/nnue/features_768.c is the C half of this class.
    """

    mirror: bool = False
    king_buckets: tuple[int, ...] | None = None

    num_features = 2 * 6 * 64
    max_active = MAX_PIECES

    def __post_init__(self) -> None:
        if (table := self.king_buckets) is None:
            return
        if len(table) != (32 if self.mirror else 64):
            raise ConfigError(
                "king_buckets needs 32 entries (files a to d, own back rank first) with mirror, "
                f"or 64 without. It has {len(table)}, and mirror is {str(self.mirror).lower()}."
            )
        if not all(0 <= bucket < MAX_KING_BUCKETS for bucket in table):
            raise ConfigError(f"king_buckets must hold numbers from 0 to {MAX_KING_BUCKETS - 1}.")

    @property
    def num_buckets(self) -> int:
        return max(self.king_buckets or (0,)) + 1

    def write_indices(
        self, samples: NDArray[np.void], stm: NDArray[np.int16], nstm: NDArray[np.int16]
    ) -> None:
        library = native.load()
        buffer = library.ffi.from_buffer
        library.c.stoker_chess768_indices(
            buffer("ChessSample[]", samples),
            len(samples),
            buffer("int16_t[]", stm),
            buffer("int16_t[]", nstm),
        )

    def pieces(self, indices: Indices) -> Indices:
        return indices

    def rows(self, indices: Indices) -> Indices:
        if not (self.mirror or self.king_buckets):
            return indices
        xp = _array_library(indices)
        # As in C: of several kings, the one on the lowest square counts; with none, h8 does.
        squares = indices - 5 * 64
        king = xp.amin(xp.where(squares >= 0, squares, 63), -1).clip(max=63)
        entry = look_up(self.king_table, king[..., None])
        return xp.where(indices < 0, indices, entry[..., 0] + (indices ^ entry[..., 1]))

    def accumulator_bound(self, table: NDArray[np.int32]) -> NDArray[np.int64]:
        """A side has one king and up to 15 more pieces on distinct squares, no pawn on a back rank.

        Partial sums may wrap round, since that does no harm in two's complement.
        """
        bound = np.zeros(table.shape[1], np.int64)
        for pawn, *others, king in table.reshape(2, 6, 64, -1):
            best = np.maximum(np.max(others, axis=0), 0)  # [64, hidden]; 0 is an empty square
            best[8:56] = np.maximum(best[8:56], pawn[8:56])
            bound += _sum_of_largest(best, 15) + king.max(axis=0)
        return bound

    @cached_property
    def king_table(self) -> KingTable:
        table = []
        for king in range(64):
            flip = 7 if self.mirror and king % 8 > 3 else 0
            entry = 4 * (king // 8) + (king ^ flip) % 8 if self.mirror else king
            bucket = self.king_buckets[entry] if self.king_buckets else 0
            table.append((self.num_features * bucket, flip))
        return tuple(table)

    def __str__(self) -> str:
        return super().__str__() + ("hm" if self.mirror else "")


BATCH_FEATURES: FeatureSet = Chess768()  # the feature set of a BatchLoader's batches


def features_of(fen: str) -> tuple[list[int], list[int]]:
    """A FEN's active features for the side to move and for the other side, as a batch has them."""
    stm, nstm = np.empty((2, 1, BATCH_FEATURES.max_active), np.int16)
    BATCH_FEATURES.write_indices(read_fen(fen), stm, nstm)
    return stm[stm >= 0].tolist(), nstm[nstm >= 0].tolist()


def look_up(table: tuple[Any, ...], indices: Indices) -> Indices:
    """`table[indices]`, in the type and on the device of `indices`."""
    if isinstance(indices, np.ndarray | np.generic):
        return np.array(table)[np.asarray(indices)]
    return _on_device(table, indices.dtype, indices.device)[indices]


@lru_cache(maxsize=32)  # because the host waits for each copy to a GPU
def _on_device(table: tuple[Any, ...], dtype: "torch.dtype", device: "torch.device") -> Indices:
    import torch

    return torch.tensor(table, dtype=dtype, device=device)


def _array_library(indices: Indices) -> Any:
    if isinstance(indices, np.ndarray):
        return np
    import torch

    return torch


def _sum_of_largest(values: NDArray[np.int32], count: int) -> NDArray[np.int64]:
    sums: NDArray[np.int64] = np.sort(values, axis=0)[-count:].sum(axis=0, dtype=np.int64)
    return sums
