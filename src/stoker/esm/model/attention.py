"""Rotary self-attention within each of a batch's packed sequences: in C, and in plain PyTorch."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stoker import native


class RotaryPositions(NamedTuple):
    """The lengths of the packed sequences, and the rotation of each position in a sequence."""

    lengths: Sequence[int]
    cos: Tensor  # [longest, head_size / 2], float32
    sin: Tensor


def rotary_positions(lengths: Sequence[int], inv_freq: Tensor) -> RotaryPositions:
    angles = torch.arange(max(lengths), device=inv_freq.device)[:, None] * inv_freq.float()
    return RotaryPositions(lengths, angles.cos(), angles.sin())


def attend(query: Tensor, key: Tensor, value: Tensor, positions: RotaryPositions) -> Tensor:
    """Query, key, value and the result are [tokens, heads, head_size]."""
    if not query.is_cpu or query.dtype == torch.float64:
        return attend_reference(query, key, value, positions)
    # On a CPU, torch's attention takes three times as long to differentiate in bfloat16.
    inputs = query.float(), key.float(), value.float()
    has_kernel = (
        native.is_available()
        and query.shape[2] % native.load().c.STOKER_ATTENTION_HEAD_MULTIPLE == 0
    )
    if has_kernel and not any(tensor.requires_grad for tensor in (query, key, value)):
        return attend_native(*inputs, positions).to(query.dtype)
    with torch.autocast("cpu", enabled=False):
        return attend_reference(*inputs, positions).to(query.dtype)


def attend_reference(
    query: Tensor, key: Tensor, value: Tensor, positions: RotaryPositions
) -> Tensor:
    """In plain PyTorch. Adjacent sequences of equal length form a batch, so nothing is padded."""
    groups = [(len(list(equal)), length) for length, equal in groupby(positions.lengths)]
    sizes = [count * length for count, length in groups]
    outputs = []
    for shape, *parts in zip(
        groups, query.split(sizes), key.split(sizes), value.split(sizes), strict=True
    ):
        q, k, v = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        mixed = scaled_dot_product_attention(_rotate(q, positions), _rotate(k, positions), v)
        outputs.append(mixed.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def _rotate(heads: Tensor, positions: RotaryPositions) -> Tensor:
    """`heads` is [sequences, heads, length, head_size]."""
    cos, sin = positions.cos[: heads.shape[2]], positions.sin[: heads.shape[2]]
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


def attend_native(query: Tensor, key: Tensor, value: Tensor, positions: RotaryPositions) -> Tensor:
    """The C kernel: float32 on the CPU, with no gradient."""
    library = native.load()
    _, heads, head_size = query.shape
    arrays = {
        "query": query.contiguous(),
        "key": key.contiguous(),
        "value": value.contiguous(),
        "cos": positions.cos.contiguous(),
        "sin": positions.sin.contiguous(),
        "output": query.new_empty(query.shape),
    }
    lengths = library.ffi.new("int32_t[]", list(positions.lengths))
    attention = library.ffi.new(
        "StokerAttention *",
        {name: library.pointer("float", array.data_ptr()) for name, array in arrays.items()}
        | {"lengths": lengths, "sequences": len(lengths), "longest": len(positions.cos)}
        | {"heads": heads, "head_size": head_size},
    )
    remaining = iter(range(heads))  # shared, so that a slow thread takes fewer heads

    def attend_heads(_: int) -> None:
        if any(library.c.stoker_attend(attention, head) for head in remaining):
            raise MemoryError("no memory for an attention head's keys and values")

    native.run_in_threads(attend_heads, min(torch.get_num_threads(), heads))
    return arrays["output"]
