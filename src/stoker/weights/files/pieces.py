"""Tensors that are stored in pieces, as the ranks of a sharded run write them."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from stoker.dtensors import Region
from stoker.errors import WeightsError
from stoker.weights.files.header import TensorInfo, parse_object

PIECES = "stoker.pieces"  # in a file's metadata: which of its tensors are pieces, and of what


class Piece(NamedTuple):
    name: str  # of the whole
    whole_shape: tuple[int, ...]
    start: tuple[int, ...]

    def region(self, shape: tuple[int, ...]) -> Region:
        """Where in the whole the piece lies, given its own shape."""
        return tuple(slice(at, at + size) for at, size in zip(self.start, shape, strict=True))


def pieces_metadata(pieces: Mapping[str, Piece]) -> dict[str, str]:
    return {PIECES: json.dumps({key: p._asdict() for key, p in pieces.items()})} if pieces else {}


def parse_pieces(
    metadata: Mapping[str, str], tensors: Mapping[str, TensorInfo], where: str
) -> dict[str, Piece]:
    pieces = {}
    for key, fields in parse_object(metadata.get(PIECES, "{}"), f"{where}: its {PIECES}").items():
        match fields:
            case {"name": str(name), "whole_shape": list(whole), "start": list(start)} if (
                key in tensors and _lies_within(start, tensors[key].shape, whole)
            ):
                pieces[key] = Piece(name, tuple(whole), tuple(start))
            case _:
                raise WeightsError(f"{where}: its {PIECES} doesn't say where {key!r} belongs.")
    return pieces


def _lies_within(start: list[object], shape: tuple[int, ...], whole: list[object]) -> bool:
    return len(start) == len(shape) == len(whole) and all(
        type(at) is int and type(limit) is int and 0 <= at <= limit - size
        for at, size, limit in zip(start, shape, whole, strict=True)
    )
