"""`Chess768`: the piece-square features that every network has. Importing this needs no torch."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import native
from stoker.errors import ConfigError, DataError
from stoker.nnue.data.decode import read_fen

if TYPE_CHECKING:
    import torch

MAX_PIECES = 32
MAX_KING_BUCKETS = 64

Indices: TypeAlias = Any  # integers [..., slots] in a NumPy array or a tensor; -1 is padding
KingTable: TypeAlias = tuple[tuple[int, int], ...]
MirrorSide = Literal["abcd", "efgh"]

_OWN_KING, _THEIR_KING = 5 * 64, 11 * 64  # the first feature of each


@dataclass(frozen=True)
class Chess768:
    """A feature for each piece on each square: `64*(6*theirs + type) + square`.

    Black's perspective has the ranks flipped. With `mirror`, a perspective whose own king is not on
    the files of `mirror_side` has the files flipped. `king_buckets` gives a bucket for each square
    of that king: 64 entries from a1, or 32 (files a to d) with `mirror`. With `merged_kings`, both
    kings use the own king's features. All of these act in `rows`, so the indices of a batch don't
    depend on them. csrc/nnue/features_768.c is the C half of this class.
    """

    mirror: bool = False
    king_buckets: tuple[int, ...] | None = None
    mirror_side: MirrorSide = "abcd"
    merged_kings: bool = False

    max_active = MAX_PIECES

    def __post_init__(self) -> None:
        if self.mirror_side not in (("abcd", "efgh") if self.mirror else ("abcd",)):
            raise ConfigError(
                f"mirror_side must be abcd, or efgh with mirror. It is {self.mirror_side!r}, and "
                f"mirror is {str(self.mirror).lower()}."
            )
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
    def num_features(self) -> int:
        """The rows of one bucket."""
        return _THEIR_KING if self.merged_kings else _THEIR_KING + 64

    @property
    def num_buckets(self) -> int:
        return max(self.king_buckets or (0,)) + 1

    def write_indices(
        self, samples: NDArray[np.void], stm: NDArray[np.int16], nstm: NDArray[np.int16]
    ) -> None:
        """Fill [size, max_active] with each ChessSample's active features, and then with -1."""
        library = native.load()
        buffer = library.ffi.from_buffer
        library.c.stoker_chess768_indices(
            buffer("ChessSample[]", samples),
            len(samples),
            buffer("int16_t[]", stm),
            buffer("int16_t[]", nstm),
        )

    def rows(self, indices: Indices) -> Indices:
        """For each index, its row of the feature transformer. Padding stays as it is."""
        if not (self.mirror or self.king_buckets or self.merged_kings):
            return indices
        xp, entry = _array_library(indices), self._king_entry(indices)
        if self.merged_kings:
            indices = xp.where(indices < _THEIR_KING, indices, indices - (_THEIR_KING - _OWN_KING))
        return xp.where(indices < 0, indices, entry[..., 0] + (indices ^ entry[..., 1]))

    def boards(self, indices: NDArray[np.integer]) -> NDArray[np.int8]:
        """Each perspective's board, [..., 64], mirrored if its piece-squares are."""
        flip = self._king_entry(indices)[..., 1].astype(indices.dtype)
        return boards_of(indices ^ flip)  # padding stays negative

    def _king_entry(self, indices: Indices) -> Indices:
        """As in C: of several kings, the one on the lowest square counts; with none, h8 does."""
        xp, squares = _array_library(indices), indices - _OWN_KING
        king = xp.amin(xp.where(squares >= 0, squares, 63), -1).clip(max=63)
        return look_up(self.king_table, king[..., None])

    def accumulator_bound(self, table: NDArray[np.int32]) -> NDArray[np.int64]:
        """For each column of one bucket's table, an upper bound on the sum of a position's rows.

        A side has one king and up to 15 more pieces on distinct squares, no pawn on a back rank.
        Partial sums may wrap round, since that does no harm in two's complement.
        """
        if self.merged_kings:
            table = np.concatenate([table, table[_OWN_KING : _OWN_KING + 64]])
        bound = np.zeros(table.shape[1], np.int64)
        for pawn, *others, king in table.reshape(2, 6, 64, -1):
            best = np.maximum(np.max(others, axis=0), 0)  # [64, hidden]; 0 is an empty square
            best[8:56] = np.maximum(best[8:56], pawn[8:56])
            bound += sum_of_largest(best, 15) + king.max(axis=0)
        return bound

    @cached_property
    def king_table(self) -> KingTable:
        """An `(offset, flip)` for each own king's square: a row is `offset + (index^flip)`."""
        table = []
        for king in range(64):
            rank, file = divmod(king, 8)
            flip = 7 if self.mirror and "abcdefgh"[file] not in self.mirror_side else 0
            entry = 4 * rank + min(file, 7 - file) if self.mirror else king
            bucket = self.king_buckets[entry] if self.king_buckets else 0
            table.append((self.num_features * bucket, flip))
        return tuple(table)

    def __str__(self) -> str:
        buckets = f"x{self.num_buckets}" if self.num_buckets > 1 else ""
        return f"{self.num_features}{buckets}{'hm' if self.mirror else ''}"


BATCH_FEATURES = Chess768()  # the features of a BatchLoader's batches


def features_of(fen: str) -> tuple[list[int], list[int]]:
    """A FEN's active features for the side to move and for the other side, as a batch has them."""
    stm, nstm = np.empty((2, 1, BATCH_FEATURES.max_active), np.int16)
    BATCH_FEATURES.write_indices(read_fen(fen), stm, nstm)
    return stm[stm >= 0].tolist(), nstm[nstm >= 0].tolist()


def boards_of(indices: NDArray[np.integer]) -> NDArray[np.int8]:
    """[..., 64]: the piece on each square, `6*theirs + type`, or -1."""
    if indices.size and (largest := indices.max()) >= BATCH_FEATURES.num_features:
        raise DataError(f"Expected a batch's features to be from 0 to 767, found {largest}.")
    boards = np.full((*indices.shape[:-1], 65), -1, np.int8)  # the last square takes the padding
    np.put_along_axis(boards, np.where(indices < 0, 64, indices & 63), indices >> 6, axis=-1)
    return boards[..., :64].copy()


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


def sum_of_largest(values: NDArray[np.int32], count: int) -> NDArray[np.int64]:
    """For each column, the sum of its `count` largest values."""
    columns, first = values.T.copy(), max(len(values) - count, 0)
    columns.partition(first)
    sums: NDArray[np.int64] = columns[:, first:].sum(axis=1, dtype=np.int64)
    return sums
