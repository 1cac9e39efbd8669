"""How AdamW's two moments are stored: as float32, or as a byte each.

The 8-bit form holds m and r = sqrt(v). The parameter's elements, in row-major order, are cut into
blocks, and each block has two float32 scales: its largest |m| and its largest r. A code c means

    m = sign(c) * (c / 127)^2 * m_scale        r = (c / 255)^2 * r_scale
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FORMAT_VERSION = 1
ROWS_VERSION = 2  # of a saved group that has scales by row: see `shards`
BLOCK = 256
MAX_M_CODE = 127
MAX_R_CODE = 255
MIN_8BIT_SIZE = 4096  # smaller tensors, such as biases and norms, have little to save
MIN_M_SCALE = 2.0**-80  # less is stored as zero, or m would decay into slow denormals
CHUNK = 1 << 20  # elements processed at a time, which bounds the size of temporaries

KEYS_FLOAT32 = ("exp_avg", "exp_avg_sq")  # torch's names for m and v
KEYS_8BIT = ("m_codes", "r_codes", "m_scales", "r_scales")

State = dict[str, Any]  # of one parameter: "step", and the tensors under one set of keys
Moments = Sequence[Tensor]  # those tensors, in the order of the keys
StateLayout = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]


def is_8bit(moments: Moments) -> bool:
    return len(moments) == len(KEYS_8BIT)


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def layout_of(parameter: Tensor, state_bits: int) -> StateLayout:
    """The type and shape of each tensor in the parameter's state."""
    if state_bits == 32 or parameter.numel() < MIN_8BIT_SIZE:
        return dict.fromkeys(KEYS_FLOAT32, (torch.float32, parameter.shape))
    return layout_8bit(parameter.shape)


@lru_cache(maxsize=1024)  # each step asks again for each parameter
def layout_8bit(shape: torch.Size) -> StateLayout:
    scales = (torch.float32, (block_count(shape.numel()),))
    tensors = [(torch.int8, shape), (torch.uint8, shape), scales, scales]
    return dict(zip(KEYS_8BIT, tensors, strict=True))


def zeros(layout: StateLayout, device: torch.device) -> dict[str, Tensor]:
    return {
        key: torch.zeros(shape, dtype=dtype, device=device)
        for key, (dtype, shape) in layout.items()
    }


def fits(state: State, layout: StateLayout, device: torch.device) -> bool:
    """Whether a kernel can use the state without conversion."""
    for key, (dtype, shape) in layout.items():
        tensor = state.get(key)
        if tensor is None or tensor.dtype is not dtype or tensor.shape != shape:
            return False
        if tensor.device != device or not tensor.is_contiguous():
            return False
    return type(state.get("step")) is int


def chunks(size: int, start: int = 0, longest: int | None = None) -> Iterator[slice]:
    """Of a shard that begins at `start`. If that is inside a block, its rest is the first chunk."""
    head, longest = min(-start % BLOCK, size), longest or CHUNK
    if head:
        yield slice(0, head)
    yield from (slice(first, min(first + longest, size)) for first in range(head, size, longest))


def chunk_of(moments: Moments, chunk: slice, start: int = 0) -> Moments:
    """Flat views of the moments of one of `chunks`."""
    offset = start % BLOCK
    blocks = slice((offset + chunk.start) // BLOCK, block_count(offset + chunk.stop))
    return [each.view(-1)[chunk] for each in moments[:2]] + [each[blocks] for each in moments[2:]]


def read(moments: Moments) -> tuple[Tensor, Tensor]:
    """m and v in float32, from flat moments of either form."""
    if not is_8bit(moments):
        return moments[0], moments[1]
    m_codes, r_codes, m_scales, r_scales = moments
    return _decode(m_codes, m_scales, MAX_M_CODE), _decode(r_codes, r_scales, MAX_R_CODE).square_()


def write(moments: Moments, m: Tensor, v: Tensor, dither: Tensor | float = 0.5) -> None:
    """Store m and v. Codes are rounded down after adding `dither`, which lies in [0, 1)."""
    if not is_8bit(moments):
        moments[0].copy_(m)
        moments[1].copy_(v)
        return
    m_codes, r_codes, m_scales, r_scales = moments
    magnitude, r = m.abs(), v.sqrt()
    m_scales.copy_(_blocks(magnitude).amax(dim=1))
    m_scales.masked_fill_(m_scales < MIN_M_SCALE, 0)
    r_scales.copy_(_blocks(r).amax(dim=1))
    m_codes.copy_(_encode(magnitude, m_scales, MAX_M_CODE, dither).copysign_(m))
    # An r that was rounded to zero beside an m that was not would make a huge step.
    r_codes.copy_(_encode(r, r_scales, MAX_R_CODE, dither).clamp_(min=r.sign()))


def read_codes(codes: Moments, scales: Moments) -> tuple[Tensor, Tensor]:
    """As `read`, from the codes of m and r, and a scale for each element."""
    m, r = (
        each.float().mul_(each.float().abs()).mul_(scale * (1 / max_code**2))
        for each, scale, max_code in zip(codes, scales, (MAX_M_CODE, MAX_R_CODE), strict=True)
    )
    return m, r.square_()


def write_codes(moments: Moments, codes: Moments, scales: Moments) -> None:
    """Store what `read_codes` reads. A code changes only if its block has a larger scale too."""
    for old, old_scales, new, new_scales in zip(
        codes, scales, moments[:2], moments[2:], strict=True
    ):
        new_scales.copy_(_blocks(old_scales).amax(dim=1))
        ratios = (_blocks(old_scales) / new_scales[:, None]).nan_to_num_(1).view(-1)[: len(old)]
        new.copy_(ratios.sqrt_().mul_(old).round_())
    moments[1].clamp_(min=codes[1].sign().to(moments[1].device))  # as in `write`


def _decode(codes: Tensor, scales: Tensor, max_code: int) -> Tensor:
    values = _blocks(codes).float()
    values.mul_(values.abs()).mul_(scales[:, None] * (1 / max_code**2))
    return values.view(-1)[: len(codes)]


def _encode(values: Tensor, scales: Tensor, max_code: int, dither: Tensor | float) -> Tensor:
    factors = torch.where(scales > 0, max_code**2 / scales, 0)
    roots = (_blocks(values) * factors[:, None]).sqrt_().view(-1)[: len(values)]
    return roots.add_(dither).floor_().clamp_(max=max_code)


def _blocks(flat: Tensor) -> Tensor:
    missing = -len(flat) % BLOCK
    return (F.pad(flat, (0, missing)) if missing else flat).view(-1, BLOCK)
