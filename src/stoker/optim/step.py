"""One AdamW step: its inputs, the PyTorch reference, and the call to the C kernel."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from numpy.lib.recfunctions import flatten_descr
from torch import Tensor

from stoker import native
from stoker.optim import moments
from stoker.optim.moments import Moments

TYPE_NUMBERS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in adamw_api.h

# A gradient this large has no safe square in float32. It counts as zero. So do inf and NaN in
# the moments, where they would spoil a block's scale, but they make their weight NaN, as in torch.
GRADIENT_LIMIT = 2.0**63

# Noise is index*INDEX_STRIDE + step*stride, modulo 2^32, so it needs no RNG state. Each
# stride is 2^32 times an irrational number, which spreads an element's noise evenly over the steps.
INDEX_STRIDE = 0xC13FA9A9  # 1 / the plastic ratio
CODE_STRIDE = 0x9E3779B9  # 1 / the golden ratio
WEIGHT_STRIDE = 0x6A09E667  # sqrt(2) - 1

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's mantissa

MIN_BLOCKS_PER_THREAD = 512  # less work takes less time than waking a thread


class Coefficients(NamedTuple):
    """A group's settings at one step, with the bias corrections and `maximize` folded in.

    The fields are those of StokerAdamwCoefficients, in the same order.
    """

    beta1: float
    m_gain: float
    beta2: float
    v_gain: float
    decay: float
    step_size: float
    eps: float
    step: int  # modulo 2^32; it chooses the dither

    @classmethod
    def of(cls, group: Mapping[str, Any], step: int) -> Self:
        lr = float(group["lr"])
        beta1, beta2 = map(float, group["betas"])
        r_correction = math.sqrt(1 - beta2**step)
        return cls(
            beta1=beta1,
            m_gain=beta1 - 1 if group["maximize"] else 1 - beta1,
            beta2=beta2,
            v_gain=1 - beta2,
            decay=1 - lr * float(group["weight_decay"]),
            step_size=lr * r_correction / (1 - beta1**step),
            eps=float(group["eps"]) * r_correction,
            step=step % 2**32,
        )


@dataclass(slots=True)
class Update:
    """The inputs of a step for one parameter, or for a chunk of one."""

    weights: Tensor
    gradient: Tensor
    moments: Moments
    coefficients: Coefficients
    start: int = 0  # the first element's index in its parameter


def reference_step(updates: Sequence[Update]) -> None:
    """The step in plain PyTorch: the kernels' test oracle, and the path for other devices."""
    for update in updates:
        for chunk in split_update(update):
            _step_chunk(chunk)


def _step_chunk(chunk: Update) -> None:
    c = chunk.coefficients
    g = chunk.gradient.float()
    nan_or_zero = g - g
    g = torch.where(g.abs() < GRADIENT_LIMIT, g, 0)
    m, v = moments.read(chunk.moments)
    m.mul_(c.beta1).add_(g, alpha=c.m_gain)
    v.mul_(c.beta2).addcmul_(g, g, value=c.v_gain)

    weights = chunk.weights.float()
    weights.sub_(nan_or_zero).mul_(c.decay).addcdiv_(m, v.sqrt().add_(c.eps), value=-c.step_size)
    if dropped := DROPPED_BITS.get(chunk.weights.dtype):
        # Stochastic rounding: add noise to the bits that don't fit, then drop them.
        bits = _noise(chunk, WEIGHT_STRIDE, dropped).add_(weights.view(torch.int32))
        rounded = bits.bitwise_and_(-1 << dropped).view(torch.float32)
        chunk.weights.copy_(torch.where(weights.isnan(), weights, rounded))

    if moments.is_8bit(chunk.moments):
        # Undithered, a moment that changes by less than half a code each step would never move.
        moments.write(chunk.moments, m, v, _noise(chunk, CODE_STRIDE, 24).float().mul_(2.0**-24))


def _noise(chunk: Update, step_stride: int, bits: int) -> Tensor:
    """The top bits of each element's noise. int32 wraps around, and every device has it."""
    first = chunk.start * INDEX_STRIDE + chunk.coefficients.step * step_stride
    noise = torch.arange(len(chunk.weights), dtype=torch.int32, device=chunk.weights.device)
    noise.mul_(_as_int32(INDEX_STRIDE)).add_(_as_int32(first))
    return noise.bitwise_right_shift_(32 - bits).bitwise_and_((1 << bits) - 1)


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def cpu_step(updates: Sequence[Update]) -> None:
    """Step contiguous updates in one pass of C, with their blocks divided among threads."""
    library = native.load()
    records, blocks = pack(updates)
    table = library.ffi.from_buffer("StokerAdamwUpdate[]", records)
    threads = max(1, min(torch.get_num_threads(), blocks // MIN_BLOCKS_PER_THREAD))

    def step_share(thread: int) -> None:
        begin, end = blocks * thread // threads, blocks * (thread + 1) // threads
        library.c.stoker_adamw_step(table, len(table), begin, end)

    native.run_in_threads(step_share, threads)


def pack(updates: Sequence[Update], align: int = 1) -> tuple[bytearray, int]:
    """The kernels' StokerAdamwUpdate records for contiguous updates, and their number of blocks.

    Each record's first block number is a multiple of `align`.
    """
    records, blocks, record = bytearray(), 0, _record_struct()
    for update in updates:
        weights, gradient, stored = update.weights, update.gradient, update.moments
        size, is_8bit = weights.numel(), moments.is_8bit(stored)
        records += record.pack(
            weights.data_ptr(),
            gradient.data_ptr(),
            stored[0].data_ptr(),
            stored[1].data_ptr(),
            stored[2].data_ptr() if is_8bit else 0,
            stored[3].data_ptr() if is_8bit else 0,
            size,
            update.start,
            blocks,
            TYPE_NUMBERS[weights.dtype],
            TYPE_NUMBERS[gradient.dtype],
            *update.coefficients,
        )
        blocks += moments.block_count(size)
        blocks += -blocks % align
    return records, blocks


@cache
def _record_struct() -> struct.Struct:
    """NumPy's type characters are those of `struct`, which pads fields as C does."""
    fields = flatten_descr(native.Library.dtype("StokerAdamwUpdate"))
    return struct.Struct("".join(dtype.char for _, dtype in fields))


def split_update(update: Update) -> Iterator[Update]:
    """The update as flat, contiguous chunks. Step each before taking the next.

    The chunks of strided weights are copies, which are written back in between.
    """
    for chunk in moments.chunks(update.weights.numel()):
        weights = flat_chunk(update.weights, chunk)
        gradient = flat_chunk(update.gradient, chunk)
        stored = moments.chunk_of(update.moments, chunk)
        yield Update(weights, gradient, stored, update.coefficients, update.start + chunk.start)
        if not update.weights.is_contiguous():
            for view, part in _paired(update.weights, chunk, weights):
                view.copy_(part)


def flat_chunk(tensor: Tensor, chunk: slice) -> Tensor:
    """`tensor.flatten()[chunk]`, contiguous, without a copy of the whole."""
    if tensor.is_contiguous():
        return tensor.view(-1)[chunk]
    flat = tensor.new_empty(chunk.stop - chunk.start)
    for view, part in _paired(tensor, chunk, flat):
        part.copy_(view)
    return flat


def _paired(tensor: Tensor, chunk: slice, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views that cover a chunk of a strided tensor, each with the matching part of `flat`."""
    views = list(_views(tensor, chunk.start, chunk.stop))
    for view, part in zip(views, flat.split([view.numel() for view in views]), strict=True):
        yield view, part.view(view.shape)


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """A few views that hold the elements from `start` up to `stop`, in row-major order."""
    row_size = math.prod(tensor.shape[1:])
    while start < stop:
        row, offset = divmod(start, row_size)
        whole_rows = 0 if offset else (stop - start) // row_size
        if whole_rows:
            yield tensor[row : row + whole_rows]
            start += whole_rows * row_size
        else:
            size = min(row_size - offset, stop - start)
            yield from _views(tensor[row], offset, offset + size)
            start += size
