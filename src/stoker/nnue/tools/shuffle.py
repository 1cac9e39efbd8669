"""Shuffle the positions of any inputs into one file, even if they don't fit in memory.

The external shuffle is uniform (Rao 1961, Sandelius 1962): scatter the items at random over
partitions on disk, then shuffle each partition in the same way.
"""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.nnue.data.blocks import PositionBlock
from stoker.nnue.data.decode import Decoder, filter_rules
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.formats import BULLET, RECORD_BYTES, TEXT, Format
from stoker.nnue.data.permutation import permutation
from stoker.nnue.data.settings import ReadingSettings
from stoker.nnue.tools.convert import POSITION_TARGETS, Conversion, open_output
from stoker.terminal import Progress

_PARTITIONS = 128
_PIECE_BYTES = 1 << 18
_ITEMS_IN_A_PIECE = 1 << 13


class FixedRecords:
    """How bytes divide into the items that are shuffled. `read` yields pieces of whole items."""

    overhead = 1.5  # bytes of memory that shuffling takes, for each byte of items

    def split(self, data: bytes | bytearray) -> NDArray[Any]:
        return np.frombuffer(data, f"V{RECORD_BYTES}", len(data) // RECORD_BYTES)

    def join(self, items: NDArray[Any]) -> bytes:
        return items.tobytes()

    def read(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(_PIECE_BYTES), b"")


class Lines:
    """As FixedRecords, for text."""

    overhead = 6.0

    def split(self, data: bytes | bytearray) -> NDArray[Any]:
        return np.array(bytes(data).splitlines(), object)

    def join(self, items: NDArray[Any]) -> bytes:
        return b"\n".join([*items.tolist(), b""])

    def read(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(_PIECE_BYTES) + file.readline(), b"")


class Shuffler:
    def __init__(self, items: FixedRecords | Lines, memory: int, seed: int) -> None:
        self._items, self._room = items, memory / items.overhead
        self._rng = np.random.RandomState(seed)  # NumPy promises never to change its numbers

    def shuffle(self, pieces: Iterator[bytes], prefix: Path) -> Iterator[bytes]:
        """Yield the items of `pieces` in random order. Partitions' paths start with `prefix`."""
        held = self._fill(pieces)
        following = next(filter(None, pieces), None)
        if following is None:
            items = self._items.split(held)
            yield from self._take(items, self._order(len(items)))
            return
        partitions = [prefix.with_name(f"{prefix.name}-{number}") for number in range(_PARTITIONS)]
        pieces = chain([following], pieces)
        while held:
            self._scatter(self._items.split(held), partitions)
            del held  # free this memory before filling as much again
            held = self._fill(pieces)
        for path in filter(Path.exists, partitions):
            yield from self.shuffle(self._drain(path), path)

    def _fill(self, pieces: Iterator[bytes]) -> bytearray:
        held = bytearray()
        while len(held) < self._room and (piece := next(pieces, None)) is not None:
            held += piece
        return held

    def _scatter(self, items: NDArray[Any], partitions: list[Path]) -> None:
        sizes = self._rng.multinomial(len(items), [1 / _PARTITIONS] * _PARTITIONS)
        shares = np.split(self._order(len(items)), sizes.cumsum()[:-1])
        for path, share in zip(partitions, shares, strict=True):
            if len(share):
                with path.open("ab") as file:
                    file.writelines(self._take(items, share))

    def _order(self, size: int) -> NDArray[np.uint32]:
        return permutation(size, int(self._rng.randint(1 << 63, dtype=np.int64)))

    def _take(self, items: NDArray[Any], order: NDArray[np.uint32]) -> Iterator[bytes]:
        for first in range(0, len(order), _ITEMS_IN_A_PIECE):
            yield self._items.join(items.take(order[first : first + _ITEMS_IN_A_PIECE]))

    def _drain(self, path: Path) -> Iterator[bytes]:
        yield from self._items.read(path)
        path.unlink()


def plan_shuffle(
    files: Sequence[DataFile],
    target: Format | None,
    settings: ReadingSettings,
    keep_incomplete: bool,
) -> Conversion:
    """Without a `target`, the files keep their format if they share one that can be written."""
    formats = {file.format for file in files}
    can_keep_format = len(formats) == 1 and files[0].format in POSITION_TARGETS.values()
    target = target or (files[0].format if can_keep_format else BULLET)
    is_unchanged = formats == {target} and not (
        filter_rules(settings.filter, target) or settings.score_view or settings.result_view
    )
    if is_unchanged and _can_mix_lines(files):
        return _Copy(files, target, settings, keep_incomplete)
    return Conversion(files, target, settings, keep_incomplete)


def shuffle(conversion: Conversion, output: Path, memory: int, seed: int) -> None:
    is_text = conversion.target == TEXT
    with (
        open_output(output) as file,
        TemporaryDirectory(".partial", ".shuffle.", output.resolve().parent) as folder,
        closing(conversion.pieces()) as pieces,
    ):
        shuffler = Shuffler(_items_of(conversion.target), memory, seed)
        shuffled = shuffler.shuffle(pieces, Path(folder, "partition"))
        first = next(shuffled)  # this reads all the input, so the total is now known
        with Progress("Writing", conversion.written, "positions") as progress:
            for piece in chain([first], shuffled):
                file.write(piece)
                progress.advance(piece.count(b"\n") if is_text else len(piece) // RECORD_BYTES)


class _Copy(Conversion):
    """Copies valid records and lines unchanged, with their spare bytes and further columns."""

    def _encode(self, block: PositionBlock, file: DataFile) -> bytes:
        kind, data = _items_of(self.target), bytes(block.data)
        items = kind.split(data.replace(codecs.BOM_UTF8, b"") if self.target == TEXT else data)
        if len(items) > len(block.positions):  # some are damaged, blank or comments
            decoder, dialect = Decoder(self.settings, "ChessPosition"), file.dialect
            items = items[[decoder.count(dialect, bytes(item)).kept > 0 for item in items]]
        self._report.written += len(block.positions)
        return kind.join(items)


def _items_of(format: Format) -> FixedRecords | Lines:
    return Lines() if format == TEXT else FixedRecords()


def _can_mix_lines(files: Sequence[DataFile]) -> bool:
    """Whether a line means the same anywhere in any of the files: same columns, and no heading."""
    return all(file.dialect == files[0].dialect and not file.edges[0] for file in files)
