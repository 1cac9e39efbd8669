"""Tensors that are stored in pieces, as the ranks of a sharded run write them."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from stoker.dtensors import Region
from stoker.errors import WeightsError
from stoker.weights.files.header import TensorInfo, parse_object
from stoker.weights.files.weight_file import Request, WeightFile

PIECES = "stoker.pieces"  # in a file's metadata: which of its tensors are pieces, and of what


class Piece(NamedTuple):
    name: str  # of the whole
    whole_shape: tuple[int, ...]
    start: tuple[int, ...]

    def region(self, shape: tuple[int, ...]) -> Region:
        """Where in the whole the piece lies, given its own shape."""
        return tuple(slice(at, at + size) for at, size in zip(self.start, shape, strict=True))


class JoinedPieces(WeightFile):
    """The whole tensors of which the files hold every piece. A read takes only those it needs."""

    def __init__(self, label: str, file_of: Mapping[str, WeightFile]) -> None:
        found: dict[str, dict[str, Piece]] = {}  # by the whole's name, and then by the piece's
        for file in dict.fromkeys(file_of.values()):
            shapes = {key: file.info(key) for key in file.names if PIECES in file.metadata}
            for key, piece in parse_pieces(file.metadata, shapes, file.label).items():
                if file_of[key] is file:
                    found.setdefault(piece.name, {})[key] = piece
        self._file_of = dict(file_of)
        self._pieces = {name: each for name, each in found.items() if self._is_whole(each)}
        super().__init__(label, self._pieces)

    def piece_names(self) -> Iterable[str]:
        return (key for pieces in self._pieces.values() for key in pieces)

    def info(self, name: str) -> TensorInfo:
        infos = [self._file_of[key].info(key) for key in self._pieces[name]]
        shape = next(iter(self._pieces[name].values())).whole_shape
        return TensorInfo(infos[0].dtype, shape, sum(info.nbytes for info in infos))

    def read(self, name: str, request: Request) -> torch.Tensor:
        info = self.info(name)
        dim, first, length = request.narrowing(info.shape, name) or (0, 0, info.shape[0])
        shape = (*info.shape[:dim], length, *info.shape[dim + 1 :])
        dtype = request.dtype_for(getattr(torch, info.dtype))
        result = torch.empty(shape, dtype=dtype, device=request.device)
        for key, piece in self._pieces[name].items():
            region = list(piece.region(self._file_of[key].info(key).shape))
            start, stop = max(region[dim].start, first), min(region[dim].stop, first + length)
            if start < stop:
                part = request._replace(
                    shard=None, part=(dim, start - piece.start[dim], stop - start)
                )
                region[dim] = slice(start - first, stop - first)
                result[tuple(region)] = self._file_of[key].read(key, part)
        return result

    def _is_whole(self, pieces: Mapping[str, Piece]) -> bool:
        infos = {key: self._file_of[key].info(key) for key in pieces}
        if len({(pieces[key].whole_shape, info.dtype) for key, info in infos.items()}) > 1:
            return False
        return tile(
            [pieces[key].region(info.shape) for key, info in infos.items()],
            next(iter(pieces.values())).whole_shape,
        )


def tile(regions: Sequence[Region], shape: tuple[int, ...]) -> bool:
    """Whether the regions are the cells of a grid over `shape`, each once."""
    cells = [tuple((each.start, each.stop) for each in region) for region in regions]
    cuts = [sorted(set(along)) for along in zip(*cells, strict=True)]
    return len(set(cells)) == len(cells) == math.prod(map(len, cuts)) and all(
        [0, *(stop for _, stop in along)] == [*(start for start, _ in along), size]
        for along, size in zip(cuts, shape, strict=True)
    )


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
    return 0 < len(start) == len(shape) == len(whole) and all(
        type(at) is int and type(limit) is int and 0 <= at <= limit - size
        for at, size, limit in zip(start, shape, whole, strict=True)
    )
