"""Between a net's tensors and the bytes of its file, as a Layout says."""

import math
import struct
from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.nnue.export.layout import PIECES, Entry, Layout, padded_inputs, stored_shapes
from stoker.nnue.model.architecture import Architecture

Array = NDArray[Any]

_PADDING = b"bullet"  # repeated as far as needed
_TEXT_LENGTH = struct.Struct("<I")


class Part(NamedTuple):
    """An entry where it stands in the file. In `each_bucket`, a tensor's part is one bucket's."""

    entry: Entry
    shape: tuple[int, ...] = ()  # in the network
    buckets: int = 1  # that it holds
    rows: slice | None = None  # of the whole tensor, if it holds only some

    @property
    def nbytes(self) -> int:
        if self.entry.name is None:
            return len(self.fixed_bytes)
        return math.prod(self.file_shape) * self.entry.dtype.itemsize

    @property
    def fixed_bytes(self) -> bytes:
        if self.entry.text is None:
            return bytes.fromhex(self.entry.bytes or "")
        text = self.entry.text.encode()
        return _TEXT_LENGTH.pack(len(text)) + text

    @property
    def file_shape(self) -> tuple[int, ...]:
        shape = (*self.shape[:-1], padded_inputs(self.entry, self.shape))
        if group := self.entry.interleave:
            return (self.buckets, shape[1] // group, shape[0] // self.buckets, group)
        return shape[::-1] if self._is_reversed else shape

    @property
    def _is_reversed(self) -> bool:
        """The network holds a table as [inputs, outputs], but a dense weight the other way."""
        return self.entry.transpose != self.entry.is_dense_weight

    def encode(self, tensor: Array) -> bytes:
        entry, values = self.entry, tensor[self.rows or slice(None)]
        if entry.piece_order:
            values = _reorder_planes(values, PIECES, entry.piece_order)
        if entry.pad_inputs > 1:
            values = np.pad(values, [(0, 0), (0, -self.shape[1] % entry.pad_inputs)])
        if entry.interleave:
            buckets, groups, outputs, group = self.file_shape
            values = values.reshape(buckets, outputs, groups, group).swapaxes(1, 2)
        elif self._is_reversed:
            values = values.T
        return values.astype(entry.dtype, copy=False).tobytes()

    def decode(self, content: bytes, offset: int) -> Array:
        entry, shape = self.entry, self.file_shape
        values = np.frombuffer(content, entry.dtype, math.prod(shape), offset).reshape(shape)
        if entry.interleave:
            values = values.swapaxes(1, 2).reshape(self.shape[0], -1)
        elif self._is_reversed:
            values = values.T
        values = values[..., : self.shape[-1]]
        if entry.piece_order:
            values = _reorder_planes(values, entry.piece_order, PIECES[: len(entry.piece_order)])
        return values


def _reorder_planes(table: Array, order: str, wanted: str) -> Array:
    planes = table.reshape(-1, len(wanted), 64, table.shape[1])
    return planes[:, [order.index(piece) for piece in wanted]].reshape(table.shape)


def parts_of(layout: Layout, architecture: Architecture) -> Iterator[Part]:
    shapes, buckets = stored_shapes(architecture), architecture.output_buckets
    for entry in layout.tensors:
        for bucket in range(buckets):
            for inner in entry.each_bucket or ():
                rows, *rest = shapes.get(inner.name or "", (0,))
                own = rows // buckets
                yield Part(inner, (own, *rest), 1, slice(bucket * own, (bucket + 1) * own))
        yield Part(entry, shapes.get(entry.name or "", ()), buckets)  # a group has only padding


def file_sizes(layout: Layout, architecture: Architecture) -> tuple[int, int]:
    """A file's bytes without the padding at its end, which is optional, and with it."""
    end = padded = 0
    for part in parts_of(layout, architecture):
        end = padded + part.nbytes
        padded = end + -end % part.entry.pad_to
    return end, padded


def encode(
    layout: Layout, architecture: Architecture, arrays: Mapping[str, Array]
) -> tuple[bytearray, list[tuple[Part, int]]]:
    """The file's bytes, and each tensor's part with its offset."""
    content, placed = bytearray(), []
    for part in parts_of(layout, architecture):
        if name := part.entry.name:
            placed.append((part, len(content)))
        content += part.encode(arrays[name]) if name else part.fixed_bytes
        content.extend(islice(cycle(_PADDING), -len(content) % part.entry.pad_to))
    return content, placed


def decode(layout: Layout, architecture: Architecture, content: bytes) -> dict[str, Array]:
    """The tensors. ValueError if the bytes are not of this layout."""
    pieces: dict[str, list[Array]] = {}
    offset = end = 0
    for part in parts_of(layout, architecture):
        entry, end = part.entry, offset + part.nbytes
        if entry.text is not None:
            start = offset + _TEXT_LENGTH.size
            end = start + int.from_bytes(content[offset:start], "little")
        if entry.bytes and (found := content[offset:end]) != part.fixed_bytes:
            expected = part.fixed_bytes.hex(" ")
            raise ValueError(
                f"expected {expected} at byte {offset:,}, found {found.hex(' ') or 'the end'}"
            )
        if end > len(content):
            raise ValueError(f"it ends within {entry.name or 'its text'}, at byte {len(content):,}")
        if entry.name:
            pieces.setdefault(entry.name, []).append(part.decode(content, offset))
        offset = end + -end % entry.pad_to
    if len(content) not in (end, offset):
        raise ValueError(f"expected {offset:,} bytes, found {len(content):,}")
    return {name: np.concatenate(each) for name, each in pieces.items()}
