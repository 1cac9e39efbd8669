"""Rotary self-attention within each of a batch's packed sequences.

A CPU uses the C kernel or, for gradients, the reference, which makes a call for each length. A GPU
makes one call for all: FlashAttention in 16 bits on a card that has it, or else a masked one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from stoker import native
from stoker.esm.model.packing import within_budget
from stoker.native.transfer import send

# Not cuDNN, which builds a plan for each new shape.
_MASKED_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MAX_FLASH_HEAD_SIZE = 128  # that of the largest model
_ROW_MULTIPLE = 16  # torch would pad a mask of another width, in every layer


class Grid(NamedTuple):
    """Rows of equal length that each hold whole sequences, so that little is padding."""

    tokens: Tensor  # [rows, length]: the token in each place; 0 in the padding
    places: Tensor  # [tokens]: each token's index in the flattened rows
    mask: Tensor  # [rows, 1, length, length]: whether two places are of one sequence


@dataclass(frozen=True)
class RotaryPositions:
    """The lengths of the packed sequences, and the rotation of each position in a sequence.

    What a GPU needs besides is made once, and serves every layer.
    """

    lengths: Sequence[int]
    cos: Tensor  # [longest, head_size / 2], float32
    sin: Tensor

    @cached_property
    def by_token(self) -> tuple[Tensor, Tensor]:
        """cos and sin as [tokens, 1, head_size / 2]."""
        positions = send(torch.cat(list(map(torch.arange, self.lengths))), self.cos.device)
        return self.cos[positions, None], self.sin[positions, None]

    @cached_property
    def starts(self) -> Tensor:
        return send(
            torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32), self.cos.device
        )

    @cached_property
    def grid(self) -> Grid:
        length = -(-max(self.lengths) // _ROW_MULTIPLE) * _ROW_MULTIPLE
        filled = torch.tensor([sum(row) for row in within_budget(self.lengths, int, length)])
        is_token = torch.arange(length) < filled[:, None]
        places = is_token.flatten().nonzero()[:, 0]
        tokens = torch.zeros(is_token.shape, dtype=torch.long)
        tokens[is_token] = torch.arange(len(places))
        sequences = torch.repeat_interleave(torch.tensor(self.lengths))[tokens].where(is_token, -1)
        tokens, places, sequences = (send(x, self.cos.device) for x in (tokens, places, sequences))
        return Grid(tokens, places, sequences[:, None, :, None] == sequences[:, None, None, :])


def rotary_positions(lengths: Sequence[int], inv_freq: Tensor) -> RotaryPositions:
    angles = torch.arange(max(lengths), device=inv_freq.device)[:, None] * inv_freq.float()
    return RotaryPositions(lengths, angles.cos(), angles.sin())


def attend(query: Tensor, key: Tensor, value: Tensor, positions: RotaryPositions) -> Tensor:
    """Query, key, value and the result are [tokens, heads, head_size]."""
    if not query.is_cpu:
        return (attend_varlen if _has_flash(query) else attend_masked)(query, key, value, positions)
    if query.dtype == torch.float64:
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
        rotation = positions.cos[: shape[1]], positions.sin[: shape[1]]
        mixed = scaled_dot_product_attention(_rotate(q, *rotation), _rotate(k, *rotation), v)
        outputs.append(mixed.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, positions: RotaryPositions) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # it imports torch._dynamo, for seconds

    query, key = (_rotate(heads, *positions.by_token) for heads in (query, key))
    starts, longest = positions.starts, len(positions.cos)
    return cast(Tensor, varlen_attn(query, key, value, starts, starts, longest, longest))


def attend_masked(query: Tensor, key: Tensor, value: Tensor, positions: RotaryPositions) -> Tensor:
    query, key = (_rotate(heads, *positions.by_token) for heads in (query, key))
    grid = positions.grid
    q, k, v = (heads[grid.tokens].transpose(1, 2) for heads in (query, key, value))
    with sdpa_kernel(_MASKED_BACKENDS):
        mixed = scaled_dot_product_attention(q, k, v, grid.mask)
    return mixed.transpose(1, 2).flatten(0, 1)[grid.places]


def _has_flash(query: Tensor) -> bool:
    if query.dtype not in (torch.float16, torch.bfloat16) or query.shape[2] % 8:
        return False
    return (
        query.is_cuda
        and query.shape[2] <= _MAX_FLASH_HEAD_SIZE
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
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
