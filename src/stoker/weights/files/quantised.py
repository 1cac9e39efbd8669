"""Float8 and int8 weights with scales: recognise them, and multiply the scales in or say why not.

Each scale covers a block of the weight. One scale for the tensor, a channel or a group of columns
is a block of that shape.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress

import torch

from stoker.errors import WeightsError
from stoker.weights.files.scale_names import BITSANDBYTES, INVERSE, TORCHAO, WIDE_DTYPES, Scale
from stoker.weights.files.weight_file import Request, WeightFile
from stoker.weights.names import join

PIECE_VALUES = 1 << 19  # multiplied at a time, so that no float32 copy of a weight is made
USE_ITS_LIBRARY = "Dequantise it with the library that wrote it, or use the unquantised model."

_CPU = torch.device("cpu")
_EXPONENTS = ("uint8", "float8_e8m0fnu")  # as scales, both hold a power of two


@dataclass(frozen=True)
class Unsupported:
    """A weight that is quantised in a way that stoker can't undo."""

    reason: str
    companions: tuple[str, ...]


@dataclass(frozen=True)
class Scaled:
    """A weight whose true values are (stored - zero point) * scale."""

    source: WeightFile
    name: str
    names: Scale
    companions: tuple[str, ...]  # the stored tensors that dequantising accounts for
    grid: tuple[int, ...]  # the scale's shape, with one size for each of the weight's

    def read(self, request: Request) -> torch.Tensor:
        shape = self.source.info(self.name).shape
        dtype = request.dtype or request.float_dtype or torch.get_default_dtype()
        exact = torch.promote_types(dtype, torch.float32)
        stored = self.source.read(self.name, Request(_CPU, shard=request.shard, part=request.part))
        scale, zero_point = self._scale(exact), self._zero_point(exact)

        places = [torch.arange(size, device=_CPU) for size in shape]
        if part := request.narrowing(shape, self.name):
            places[part[0]] = places[part[0]].narrow(0, *part[1:])
        blocks = [place // size for place, size in zip(places, self._block(shape), strict=True)]
        result = torch.empty(stored.shape, dtype=dtype, device=request.device)
        step = max(PIECE_VALUES // max(math.prod(stored.shape[1:]), 1), 1)
        for start in range(0, len(stored), step):
            rows = slice(start, start + step)
            piece = stored[rows].to(exact)
            if zero_point is not None:
                piece -= _spread(zero_point, [blocks[0][rows], *blocks[1:]])
            result[rows] = piece.mul_(_spread(scale, [blocks[0][rows], *blocks[1:]]))
        return result

    def _scale(self, dtype: torch.dtype) -> torch.Tensor:
        stored = self.source.read(self.names.scale, Request(_CPU))
        if stored.dtype == torch.uint8:
            stored = stored.view(torch.float8_e8m0fnu)
        scale = stored.to(dtype).reshape(self.grid) / self.names.naming.divisor
        if not scale.isfinite().all():
            raise WeightsError(
                f"{self.source.label}: {self.names.scale}: expected finite scales, found NaN or "
                "infinity. Quantise the model again."
            )
        return scale

    def _zero_point(self, dtype: torch.dtype) -> torch.Tensor | None:
        name = self.names.zero_point
        return self.source.read(name, Request(_CPU, dtype)).reshape(self.grid) if name else None

    def _block(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The last block may be cut short, so the shapes alone can allow several sizes."""
        pairs = list(zip(shape, self.grid, strict=True))
        even = tuple(max(size // count, 1) for size, count in pairs)
        is_cut = [1 < count < size for size, count in pairs]
        if not any(is_cut) or (self.names.naming == TORCHAO and self._fits(shape, even)):
            return even
        declared = [
            (1,) * (len(shape) - 2) + block for block in _declared_blocks(self.source.config())
        ]
        sides = {side for pair in compress(pairs, is_cut) for side in _block_sizes(*pair)}
        squares = [
            tuple(side if cut else size for cut, size in zip(is_cut, even, strict=True))
            for side in sides
        ]
        fitting = {block for block in declared or [even, *squares] if self._fits(shape, block)}
        if len(fitting) == 1:
            return fitting.pop()
        found = "no declared block" if declared else "no usual block"
        if fitting:
            found = "blocks of " + " or of ".join(str(list(block)) for block in sorted(fitting))
        raise WeightsError(
            f"{self.source.label}: {self.name}: scales of {list(self.grid)} for a weight of "
            f"{list(shape)} fit {found}. Give the size as quantization_config.weight_block_size, "
            "in a config.json beside the weights."
        )

    def _fits(self, shape: tuple[int, ...], block: tuple[int, ...]) -> bool:
        counts = (math.ceil(size / each) for size, each in zip(shape, block, strict=False))
        return len(block) == len(shape) and tuple(counts) == self.grid


def _spread(table: torch.Tensor, blocks: list[torch.Tensor]) -> torch.Tensor:
    """One entry for each value, given the block that each index of each dimension is in."""
    for dim, indices in enumerate(blocks):
        if table.shape[dim] > 1:
            table = table.index_select(dim, indices)
    return table


def _block_sizes(size: int, count: int) -> list[int]:
    """The sizes that cut `size` into `count` blocks: a power of two, then an exact divisor."""
    if count in (1, size):
        return [max(size, 1) if count == 1 else 1]
    if not 1 < count < size:
        return []
    least = -(-size // count)
    power = 1 << (least - 1).bit_length()
    return [power] * (-(-size // power) == count) + [least] * (size % count == 0)


def _declared_blocks(config: dict[str, object]) -> Iterator[tuple[int, int]]:
    """The blocks in a config.json, as transformers and compressed-tensors write them."""
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return
    groups = settings.get("config_groups")
    for group in [settings, *(groups.values() if isinstance(groups, dict) else ())]:
        match group:
            case {"weight_block_size": [int(rows), int(columns)]} | {
                "weights": {"block_structure": [int(rows), int(columns)]}
            } if min(rows, columns) > 0:
                yield rows, columns
            case {"weights": {"group_size": int(columns)}} if columns > 0:
                yield 1, columns


def quantisation_of(
    source: WeightFile, name: str, taken: Collection[str] = (), files: Iterable[WeightFile] = ()
) -> Scaled | Unsupported | None:
    """None for an ordinary tensor.

    `taken` are tensors that the model loads for itself, and `files` are all of its sources.
    """
    if found := _within(source, name, taken):
        return found
    if not source.info(name).dtype.startswith("float8"):
        return None
    others = [file for file in files if file is not source and name not in file.names]
    for file in others:
        if near := [other for other in file.scale_names.near(name) if other not in taken]:
            return Unsupported(f"float8 with scales in {file.label}", tuple(near))
    has_scale = any(file.scale_names.near(name) for file in (source, *others))
    if name.endswith("weight") and not has_scale and source.config().get("quantization_config"):
        reason = "float8 by config.json's quantization_config, with no scale (are all shards open?)"
        return Unsupported(reason, ())
    return None


def _within(source: WeightFile, name: str, taken: Collection[str]) -> Scaled | Unsupported | None:
    index = source.scale_names
    packed, near = index.packed.get(name), index.near(name)
    if not (packed or near):
        return None
    info = source.info(name)
    is_float8 = info.dtype.startswith("float8") and info.dtype not in _EXPONENTS
    if is_float8:  # where a whole model was cast, a float8 `scale` is a parameter like any other
        near = [n for n in near if "weight" in _last(n) or source.info(n).dtype != info.dtype]
    others = [other for other in near if other not in taken]
    scales = [each for each in index.scales(name) if each.scale in others]
    # bitsandbytes can pack its 4 bits into any dtype.
    is_true = info.dtype in WIDE_DTYPES and f"{name}.absmax" not in others
    if is_true or (near and not others):
        return None
    if packed:
        return Unsupported(f"packed by {packed}", tuple(others))
    if not (is_float8 or info.dtype == "int8"):
        is_packed = "int" in info.dtype or "float4" in info.dtype
        if not (is_packed and (scales or name.endswith("weight"))):
            return None
        return Unsupported(f"packed as {info.dtype}, beside {_last(others[0])}", tuple(others))
    if not others:
        return None
    if unknown := [other for other in others if not scales or other not in scales[0][1:]]:
        reason = f"{info.dtype} beside {_last(unknown[0])}, which stoker doesn't know how to apply"
        return Unsupported(reason, tuple(others))
    return _scaled(source, name, scales[0])


def _scaled(source: WeightFile, name: str, names: Scale) -> Scaled | Unsupported:
    weight, scale = source.info(name), source.info(names.scale)
    layer = name.rpartition(".")[0]
    companions = [names.scale, *filter(None, [names.zero_point])]
    grid = _grid(weight.shape, scale.shape)
    is_comfy = join(layer, "comfy_quant") in source.names
    is_comfy |= "_quantization_metadata" in source.metadata
    tiled = False
    if names.naming == BITSANDBYTES and (layout := join(layer, "weight_format")) in source.names:
        companions.append(layout)
        tiled = bool(source.read(layout, Request(_CPU)).any())

    if weight.dtype == "int8" and (names.naming == INVERSE or scale.dtype in _EXPONENTS):
        reason = "pairs of FP4 values packed as int8"
    elif is_comfy and (weight.dtype == "int8" or math.prod(scale.shape) > 1):
        reason = "in one of ComfyUI's formats other than float8 with one scale"
    elif tiled or (names.naming == TORCHAO and scale.dtype in _EXPONENTS):
        reason = "in a layout that may be tiled for a GPU"
    elif not ("float" in scale.dtype or scale.dtype in _EXPONENTS):
        reason = f"{weight.dtype} with scales that are {scale.dtype}"
    elif grid is None:
        reason = f"{list(weight.shape)} with scales of {list(scale.shape)}, which don't fit it"
    elif names.zero_point and _grid(weight.shape, source.info(names.zero_point).shape) != grid:
        reason = "stored with zero points whose shape is not that of the scales"
    else:
        return Scaled(source, name, names, tuple(companions), grid)
    return Unsupported(reason, tuple(companions))


def _grid(weight: tuple[int, ...], scale: tuple[int, ...]) -> tuple[int, ...] | None:
    ones = (1,) * len(weight)
    if math.prod(scale) == 1 or not weight:
        return ones or None
    if len(scale) == len(weight):
        return scale if all(map(_block_sizes, weight, scale)) else None
    return (weight[0], *ones[1:]) if scale in ((weight[0],), (weight[0], 1)) else None


def _last(name: str) -> str:
    return repr(name.rpartition(".")[2])
