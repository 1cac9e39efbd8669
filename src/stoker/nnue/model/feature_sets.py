"""`FeatureSet`: inputs beside the piece-squares, such as threats, pawn pairs or a user's own."""

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stoker import limits, native
from stoker.errors import ConfigError, DataError

Boards = NDArray[np.int8]

_TYPES = "PNBRQK"
_MOVES_ON_AN_EMPTY_BOARD = (84, 336, 560, 896, 1456, 420)  # of each type; a pawn's are captures

# The victims of each type of attacker in the known tables, which go by their numbers of features.
THREAT_TABLES = {
    79856: ("PNR", "PNBRQK", "PNBRK", "PNBRK", "PNBRQK", "PNBR"),
    66864: ("PNR", "PNBRQ", "PNBR", "PNBR", "PNBRQ", "PNBR"),
    60144: ("PNR", "PNBRQ", "PNBR", "PNBR", "PNBRQ", ""),
    59808: ("NR", "PNBRQ", "PNBR", "PNBR", "PNBRQ", ""),
}


@dataclass(frozen=True)
class FeatureSet:
    """`size` inputs, of which `function` lists those that are active: at most `max_active`.

    `function` takes int8 boards, [count, 64], and gives integers, [count, up to max_active], in
    which -1 is padding. A board is one perspective's squares from its own a1, mirrored as the
    network's piece-squares are. Each holds `6*theirs + type`, or -1 if it is empty.
    """

    size: int
    max_active: int
    function: Callable[[Boards], ArrayLike]

    def __post_init__(self) -> None:
        if not (0 < self.size <= limits.FEATURES and 0 < self.max_active <= limits.ACTIVE_FEATURES):
            raise ConfigError(
                f"A FeatureSet needs a size from 1 to {limits.FEATURES:,} and a max_active from 1 "
                f"to {limits.ACTIVE_FEATURES}, not {self.size} and {self.max_active}."
            )

    @classmethod
    def from_c(cls, size: int, max_active: int, library: str | os.PathLike[str], name: str) -> Self:
        """A shared library's `void name(const int8_t *boards, size_t count, int32_t *indices)`.

        `indices` is [count][max_active], and is full of -1 when the function is called.
        """
        function = _CFunction(Path(library).absolute(), name, max_active)
        function.load()
        return cls(size, max_active, function)


def active_features(feature_set: FeatureSet, boards: Boards) -> NDArray[np.int32]:
    """The result of the set's function, checked."""
    size, max_active, function = feature_set.size, feature_set.max_active, feature_set.function
    found = np.asarray(function(boards))
    name = getattr(function, "__name__", "The feature set's function")
    if found.dtype.kind not in "iu" or found.ndim != 2 or len(found) != len(boards):
        raise DataError(
            f"{name}: expected integers of shape [{len(boards)}, slots], found {found.dtype} "
            f"of shape {list(found.shape)}. Return a row of indices for each board."
        )
    if found.size and not -1 <= found.min() <= found.max() < size:
        raise DataError(
            f"{name}: expected indices from 0 to {size - 1}, or -1 for padding, found "
            f"{found.min()} to {found.max()}. Correct the function or the set's size."
        )
    if found.shape[1] > max_active:
        raise DataError(
            f"{name}: expected at most {max_active} active features on a board, found "
            f"{found.shape[1]} slots. Correct the function, the position or max_active."
        )
    return found.astype(np.int32, copy=False)


@dataclass(frozen=True)
class _CFunction:
    """Holds no pointer, so that a network with it can be copied and pickled."""

    library: Path
    name: str
    slots: int

    def load(self) -> Any:
        try:
            function = ctypes.CDLL(str(self.library))[self.name]
        except (OSError, AttributeError) as error:
            raise ConfigError(
                f"Could not load {self.name} from {self.library}: {error}. Build it as a shared "
                "library that exports this function."
            ) from error
        function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
        function.restype = None
        return function

    def __call__(self, boards: Boards) -> NDArray[np.int32]:
        boards = np.ascontiguousarray(boards, np.int8)
        indices = np.full((len(boards), self.slots), -1, np.int32)
        self.load()(boards.ctypes.data, len(boards), indices.ctypes.data)
        return indices


def threat_table(threats: int | Sequence[str]) -> tuple[str, ...]:
    """For each type of attacker its victims, as capitals in the order PNBRQK."""
    if isinstance(threats, int):
        if threats in THREAT_TABLES:
            return THREAT_TABLES[threats]
    elif not isinstance(threats, str) and len(threats) == len(_TYPES) and any(threats):
        table = tuple(victims.upper() for victims in threats)
        if all(each == "".join(kind for kind in _TYPES if kind in each) for each in table):
            return table
    raise ConfigError(
        f"threats must be one of {', '.join(map(str, THREAT_TABLES))}, or the victims of each of "
        f"the six types in the order {_TYPES}, such as [PNR, PNBRQ, PNBR, PNBR, PNBRQ, ''], "
        f"not {threats!r}."
    )


def threat_features(table: tuple[str, ...]) -> FeatureSet:
    pairs = zip(table, _MOVES_ON_AN_EMPTY_BOARD, strict=True)
    size = sum(4 * len(victims) * moves for victims, moves in pairs)  # both of either colour
    return FeatureSet(size, 128, partial(_list_in_c, "stoker_threats", [threat_targets(table)]))


def threat_targets(table: tuple[str, ...]) -> list[int]:
    """The table as C takes it: for each type of attacker, a bit for each type of victim."""
    return [sum(1 << _TYPES.index(victim) for victim in victims) for victims in table]


def _list_in_c(name: str, settings: Sequence[object], boards: Boards) -> NDArray[np.int32]:
    """As many slots as the fullest board needs."""
    library, boards = native.load(), np.ascontiguousarray(boards, np.int8)
    function, buffer = getattr(library.c, name), library.ffi.from_buffer
    slots = 64  # nearly always enough
    while True:
        indices = np.empty((len(boards), slots), np.int32)
        longest = function(
            *settings, buffer("int8_t[]", boards), len(boards), slots, buffer("int32_t[]", indices)
        )
        if longest <= slots:
            return indices[:, :longest]
        slots = longest


# Sixteen pawns make the most pairs when there are 6, 6 and 4 of them on three adjacent files.
PAWN_PAIRS = FeatureSet(96 * 95 // 2, 96, partial(_list_in_c, "stoker_pawn_pairs", []))
