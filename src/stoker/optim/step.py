"""One parameter's share of a step, in the form that the C, Triton and PyTorch paths all take."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from stoker.optim.moments import Moments, block_count, chunks, is_coded, part_of

TYPE_NUMBERS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in adamw_api.h
_RECORD = struct.Struct("6P3q2i32s")  # StokerAdamwUpdate, which ends in the coefficients


@dataclass(frozen=True)
class Coefficients:
    """A group's settings at one step, with the bias corrections and `maximize` folded in."""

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

    @cached_property
    def packed(self) -> bytes:
        floats = (self.beta1, self.m_gain, self.beta2, self.v_gain, self.decay, self.step_size)
        return struct.pack("7fI", *floats, self.eps, self.step)


@dataclass(slots=True)
class Update:
    weights: Tensor
    gradient: Tensor
    moments: Moments
    coefficients: Coefficients
    start: int = 0  # the first element's index in its parameter


def pieces(update: Update) -> Iterator[Update]:
    """The update as flat, contiguous chunks. Step each before asking for the next.

    The chunks of strided weights are copies, which are written back in between.
    """
    for chunk in chunks(update.weights.numel()):
        weights = flat_chunk(update.weights, chunk)
        gradient = flat_chunk(update.gradient, chunk)
        moments = part_of(update.moments, chunk)
        yield Update(weights, gradient, moments, update.coefficients, update.start + chunk.start)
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


def pack(updates: Iterable[Update], align: int = 1) -> tuple[bytearray, int]:
    """The kernels' records for contiguous updates, and the number of blocks in them.

    Each record's first block is numbered with a multiple of `align`.
    """
    records, blocks = bytearray(), 0
    for update in updates:
        weights, gradient, moments = update.weights, update.gradient, update.moments
        size, coded = weights.numel(), is_coded(moments)
        records += _RECORD.pack(
            weights.data_ptr(),
            gradient.data_ptr(),
            moments[0].data_ptr(),
            moments[1].data_ptr(),
            moments[2].data_ptr() if coded else 0,
            moments[3].data_ptr() if coded else 0,
            size,
            update.start,
            blocks,
            TYPE_NUMBERS[weights.dtype],
            TYPE_NUMBERS[gradient.dtype],
            update.coefficients.packed,
        )
        blocks += block_count(size)
        blocks += -blocks % align
    return records, blocks
