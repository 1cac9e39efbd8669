"""Read one parameter's moments, a chunk at a time, from the optimizers that people switch from."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stoker.errors import CheckpointError
from stoker.optim import moments
from stoker.optim.step import flat_chunk

Source = Callable[[slice], tuple[Tensor, Tensor]]  # m and v of a chunk, in float32

_BITSANDBYTES_WRAPPER = "__bnb_optimizer_quant_state__"  # holds all but the step, from 0.49.2
_BITSANDBYTES_BLOCKS = (256, 2048)  # from 0.44.0, and before. The size is not stored.


def open_source(state: Mapping[str, Any], parameter: Tensor) -> Source:
    if isinstance(state.get(_BITSANDBYTES_WRAPPER), Mapping):
        state = state[_BITSANDBYTES_WRAPPER]
    keys = set(state) - {"step"}
    if keys == set(moments.CODED_KEYS):
        layout = moments.coded_layout(parameter.shape)
        stored = [
            _tensor(state, key, shape, dtype).contiguous() for key, (dtype, shape) in layout.items()
        ]
        return lambda chunk: moments.read(moments.part_of(stored, chunk))
    if keys == set(moments.FLOAT32_KEYS):
        return _floats(*(_tensor(state, key, parameter.shape) for key in moments.FLOAT32_KEYS))
    if keys >= {"state1", "state2"}:
        return _bitsandbytes(state, parameter)
    raise CheckpointError(
        "expected the moments of AdamW8bit, torch.optim.AdamW or bitsandbytes' AdamW, but found "
        f"{', '.join(sorted(map(str, keys))) or 'none'}"
    )


def _floats(m: Tensor, v: Tensor) -> Source:
    return lambda chunk: (flat_chunk(m, chunk).float(), flat_chunk(v, chunk).float())


def _bitsandbytes(state: Mapping[str, Any], parameter: Tensor) -> Source:
    if "max1" in state:
        raise CheckpointError(
            "expected blockwise state, but found bitsandbytes' per-tensor form (block_wise=False)"
        )
    if "qmap1" not in state:
        return _floats(*(_tensor(state, key, parameter.shape) for key in ("state1", "state2")))
    m, v = (_bitsandbytes_moment(state, number, parameter) for number in (1, 2))
    return lambda chunk: (m(chunk), v(chunk))


def _bitsandbytes_moment(
    state: Mapping[str, Any], number: int, parameter: Tensor
) -> Callable[[slice], Tensor]:
    """Element i is qmap[codes[i]] * absmax[i // block]."""
    codes = _tensor(state, f"state{number}", parameter.shape, torch.uint8)
    qmap = _tensor(state, f"qmap{number}", (256,)).to(codes.device, torch.float32)
    blocks = {(-(-parameter.numel() // block),): block for block in _BITSANDBYTES_BLOCKS}
    found = tuple(getattr(state.get(f"absmax{number}"), "shape", ()))
    shape = found if found in blocks else next(iter(blocks))
    absmax = _tensor(state, f"absmax{number}", shape).to(codes.device, torch.float32)

    def read(chunk: slice) -> Tensor:
        index = torch.arange(chunk.start, chunk.stop, device=codes.device)
        return qmap[flat_chunk(codes, chunk).int()] * absmax[index // blocks[shape]]

    return read


def _tensor(
    state: Mapping[str, Any], key: str, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> Tensor:
    """`state[key]`, checked. Without `dtype`, any floating type will do."""
    value = state.get(key)
    if isinstance(value, Tensor):
        if value.shape == shape and (value.dtype == dtype if dtype else value.is_floating_point()):
            return value.detach()
        found = f"{value.dtype} of shape {list(value.shape)}"
    else:
        found = "nothing" if value is None else type(value).__name__
    raise CheckpointError(
        f"expected {key} to be {dtype or 'floats'} of shape {list(shape)}, but found {found}"
    )
