"""Reading, comparing and hashing a tensor a megabyte at a time, wherever it is."""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash

from stoker.dtensors import Region, local, local_region
from stoker.errors import CheckpointError

CHUNK_BYTES = 1 << 20

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Extent(NamedTuple):
    """A block of a tensor, which a file holds in row-major order from `offset` on."""

    path: Path
    offset: int
    region: Region


@dataclass
class FileTensor:
    """A tensor that stays in its files until it is needed."""

    dtype: torch.dtype
    shape: torch.Size
    extents: list[Extent] = field(default_factory=list)


Stored = FileTensor | torch.Tensor


def read_into(tensor: torch.Tensor, stored: Stored) -> torch.Tensor:
    """Fill a tensor of the stored shape and dtype. Of a DTensor, only this rank's shard is read."""
    for own, saved in _pairs(tensor, stored):
        own.copy_(saved)
    return tensor


def has_stored_bits(tensor: torch.Tensor, stored: Stored) -> bool:
    is_alike = (tensor.dtype, tensor.shape) == (stored.dtype, stored.shape)
    return is_alike and all(torch.equal(a, b.to(a.device)) for a, b in _pairs(tensor, stored))


def digest(tensor: torch.Tensor) -> str:
    """Of the dtype, the shape and every byte."""
    hasher = xxhash.xxh3_128(f"{tensor.dtype} {list(tensor.shape)}".encode())
    for chunk in byte_chunks(tensor):
        hasher.update(chunk)
    return hasher.hexdigest()


def byte_chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A plain tensor's bytes in row-major order."""
    for region in _chunks(tuple(tensor.shape), CHUNK_BYTES // tensor.itemsize):
        dense = bits(tensor[region]).cpu().contiguous()
        yield dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, which every operation supports, and among which NaN equals NaN."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    return tensor.detach().resolve_neg().view(_INTEGERS_BY_SIZE[tensor.itemsize])


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in region)


def whole_region(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)


def _pairs(tensor: torch.Tensor, stored: Stored) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views that cover this rank's part of `tensor`, each with its stored values in turn."""
    if (wanted := local_region(tensor)) is None:
        raise CheckpointError("expected a DTensor that is placed by Shard and Replicate alone")
    own = bits(local(tensor))
    if isinstance(stored, torch.Tensor):
        yield own, bits(stored)[wanted]
        return
    # Not from the heap, where it would leave a hole between each two tensors that are loaded.
    buffer = torch.frombuffer(mmap.mmap(-1, CHUNK_BYTES), dtype=own.dtype)
    for path, offset, region in stored.extents:
        if _overlap(region, wanted) is None:
            continue
        for chunk in _chunks(shape_of(region), CHUNK_BYTES // own.itemsize):
            chunk = _shifted(chunk, region, 1)
            if (common := _overlap(chunk, wanted)) is not None:
                values = buffer[: math.prod(shape_of(chunk))].view(shape_of(chunk))
                _read(path, offset, values)
                yield own[_shifted(common, wanted, -1)], values[_shifted(common, chunk, -1)]
            offset += math.prod(shape_of(chunk)) * own.itemsize


def _read(path: Path, offset: int, values: torch.Tensor) -> None:
    """Not through a mapping, whose pages would count as the process's memory."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(values.view(-1).view(torch.uint8).numpy().data)
    except OSError as error:
        raise CheckpointError(f"Could not read {path}: {error.strerror}.") from error
    if count != values.nbytes:
        raise CheckpointError(f"{path} was cut short while it was being read.")


def _chunks(shape: tuple[int, ...], limit: int) -> Iterator[Region]:
    """Consecutive blocks of 1 to `limit` elements, in row-major order."""
    size = math.prod(shape)
    if size <= limit:
        yield from [whole_region(shape)] if size else []
    elif rows := limit // (size // shape[0]):
        for start in range(0, shape[0], rows):
            yield slice(start, min(start + rows, shape[0])), *whole_region(shape[1:])
    else:
        for row in range(shape[0]):
            yield from ((slice(row, row + 1), *rest) for rest in _chunks(shape[1:], limit))


def _overlap(first: Region, second: Region) -> Region | None:
    pairs = zip(first, second, strict=True)
    common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return common if all(each.start < each.stop for each in common) else None


def _shifted(region: Region, origin: Region, sign: int) -> Region:
    pairs = zip(region, origin, strict=True)
    return tuple(slice(a.start + sign * b.start, a.stop + sign * b.start) for a, b in pairs)
