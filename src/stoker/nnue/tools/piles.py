"""A uniform shuffle of more than memory holds (Rao 1961, Sandelius 1962).

Deal each item to a random pile on disk, then shuffle the piles one by one, in the same way.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.nnue.data.formats import RECORD_BYTES
from stoker.nnue.data.permutation import permutation

_PILES = 128
_PIECE_BYTES = 1 << 18
_ITEMS_IN_A_PIECE = 1 << 13


class Items(Protocol):
    """How bytes hold items."""

    overhead: float  # the memory that shuffling takes, for each byte of them

    def split(self, data: bytes | bytearray) -> NDArray[Any]: ...

    def join(self, items: NDArray[Any]) -> bytes: ...

    def read(self, path: Path) -> Iterator[bytes]:
        """Pieces that each hold whole items."""


class FixedRecords:
    overhead = 1.5

    def split(self, data: bytes | bytearray) -> NDArray[Any]:
        return np.frombuffer(data, f"V{RECORD_BYTES}", len(data) // RECORD_BYTES)

    def join(self, items: NDArray[Any]) -> bytes:
        return items.tobytes()

    def read(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(_PIECE_BYTES), b"")


class Lines:
    overhead = 6.0

    def split(self, data: bytes | bytearray) -> NDArray[Any]:
        return np.array(bytes(data).splitlines(), object)

    def join(self, items: NDArray[Any]) -> bytes:
        return b"\n".join([*items.tolist(), b""])

    def read(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(_PIECE_BYTES) + file.readline(), b"")


class Shuffler:
    def __init__(self, items: Items, memory: int, seed: int) -> None:
        self._items, self._room = items, memory / items.overhead
        self._random = np.random.RandomState(seed)  # whose numbers NumPy promises never to change

    def shuffle(self, pieces: Iterator[bytes], pile: Path) -> Iterator[bytes]:
        """The items of `pieces` in random order. Any piles are named by adding to `pile`."""
        held = self._fill(pieces)
        following = next(filter(None, pieces), None)
        if following is None:
            items = self._items.split(held)
            yield from self._take(items, self._order(len(items)))
            return
        piles = [pile.with_name(f"{pile.name}-{number}") for number in range(_PILES)]
        pieces = chain([following], pieces)
        while held:
            self._deal(self._items.split(held), piles)
            del held  # before its successor takes as much
            held = self._fill(pieces)
        for path in filter(Path.exists, piles):
            yield from self.shuffle(self._drain(path), path)

    def _fill(self, pieces: Iterator[bytes]) -> bytearray:
        held = bytearray()
        while len(held) < self._room and (piece := next(pieces, None)) is not None:
            held += piece
        return held

    def _deal(self, items: NDArray[Any], piles: list[Path]) -> None:
        sizes = self._random.multinomial(len(items), [1 / _PILES] * _PILES)
        hands = np.split(self._order(len(items)), sizes.cumsum()[:-1])
        for path, hand in zip(piles, hands, strict=True):
            if len(hand):
                with path.open("ab") as file:
                    file.writelines(self._take(items, hand))

    def _order(self, size: int) -> NDArray[np.uint32]:
        return permutation(size, int(self._random.randint(1 << 63, dtype=np.int64)))

    def _take(self, items: NDArray[Any], order: NDArray[np.uint32]) -> Iterator[bytes]:
        for first in range(0, len(order), _ITEMS_IN_A_PIECE):
            yield self._items.join(items.take(order[first : first + _ITEMS_IN_A_PIECE]))

    def _drain(self, path: Path) -> Iterator[bytes]:
        yield from self._items.read(path)
        path.unlink()
