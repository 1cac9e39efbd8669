"""The moments of a parameter that is a DTensor, of which each rank steps its own shard.

Blocks are those of the whole parameter. A block that two ranks share has a scale on each, so a step
needs no communication. A `state_dict` has the scales of each row instead, which can be sharded as
the rows are, on any number of ranks.
"""

import math

import torch
from torch import Tensor

from stoker.dtensors import distributed_like, is_dtensor, local, local_region
from stoker.errors import CheckpointError
from stoker.optim import moments
from stoker.optim.moments import BLOCK, State, StateLayout

ROW_SCALES = {"m_scales": "m_row_scales", "r_scales": "r_row_scales"}


def layout_of(parameter: Tensor, state_bits: int) -> StateLayout:
    """As `moments.layout_of`. The scales of a DTensor are those of this rank's blocks."""
    if not is_dtensor(parameter):
        return moments.layout_of(parameter, state_bits)
    layout = dict(moments.layout_of(parameter, state_bits if _is_cut_by_rows(parameter) else 32))
    for key in layout.keys() & ROW_SCALES.keys():
        layout[key] = torch.float32, (len(blocks_of(parameter)),)
    return layout


def zeros(layout: StateLayout, parameter: Tensor) -> dict[str, Tensor]:
    """Codes and float32 moments are sharded as the parameter is."""
    shard = local(parameter)

    def make(key: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        if key in ROW_SCALES:
            return torch.zeros(shape, dtype=dtype, device=shard.device)
        own = torch.zeros(shard.shape, dtype=dtype, device=shard.device)
        return distributed_like(own, parameter)

    return {key: make(key, dtype, shape) for key, (dtype, shape) in layout.items()}


def fits(state: State, layout: StateLayout, parameter: Tensor) -> bool:
    """As `moments.fits`. A DTensor's state must also be sharded as `zeros` makes it."""
    placing = _placing(parameter)
    return moments.fits(state, layout, parameter.device) and (
        placing is None or all(_placing(state[key]) == placing for key in list(layout)[:2])
    )


def start_of(parameter: Tensor) -> int:
    """The index of the first element of this rank's first row."""
    region = is_dtensor(parameter) and local_region(parameter)
    return int(region[0].start) * _row_size(parameter) if region else 0


def blocks_of(parameter: Tensor) -> range:
    """The blocks in which this rank has elements."""
    start, size = start_of(parameter), local(parameter).numel()
    return range(start // BLOCK, moments.block_count(start + size) if size else 0)


def indices_of(parameter: Tensor, chunk: slice, device: torch.device) -> Tensor:
    """The index in the whole parameter of each element in a chunk of this rank's shard."""
    own = torch.arange(chunk.start, chunk.stop, device=device)
    if not is_dtensor(parameter) or _is_cut_by_rows(parameter):
        return own + start_of(parameter)
    places = torch.unravel_index(own, local(parameter).shape)
    indices = torch.zeros_like(own)
    for place, part, size in zip(places, _region(parameter), parameter.shape, strict=True):
        indices.mul_(size).add_(place + part.start)
    return indices


def shard_of(saved: Tensor, parameter: Tensor) -> Tensor:
    """This rank's part of a tensor that is whole, or sharded as the parameter is."""
    if _placing(saved) == _placing(parameter):
        return local(saved)
    return _whole(saved)[_region(parameter)]


def with_row_scales(state: State, parameter: Tensor) -> State:
    """The state as a `state_dict` holds it."""
    if not (is_dtensor(parameter) and state.keys() >= ROW_SCALES.keys()):
        return state
    rows, row_size, device = _region(parameter)[0], _row_size(parameter), parameter.device
    starts = torch.arange(rows.start, rows.stop, device=device)[:, None] * row_size
    shape = row_scales_shape(parameter)
    blocks = starts // BLOCK + torch.arange(shape[1], device=device)
    is_in_row = blocks <= (starts + row_size - 1) // BLOCK
    own = (blocks - start_of(parameter) // BLOCK) * is_in_row
    return {key: value for key, value in state.items() if key not in ROW_SCALES} | {
        by_row: distributed_like(state[key][own] * is_in_row, parameter, shape)
        for key, by_row in ROW_SCALES.items()
    }


def row_scales_shape(parameter: Tensor) -> tuple[int, int]:
    """The number of rows, and the most blocks that one can have elements in."""
    row_size = _row_size(parameter)
    return len(parameter), moments.block_count(BLOCK - math.gcd(row_size, BLOCK) + row_size)


def scales_at(indices: Tensor, row_scales: Tensor, parameter: Tensor) -> Tensor:
    """The scale of each of this rank's elements with these indices."""
    if _placing(row_scales) == _placing(parameter) and _is_cut_by_rows(parameter):
        own, first_row = local(row_scales), _region(parameter)[0].start
    else:
        own, first_row = _whole(row_scales), 0
    rows = indices // (row_size := _row_size(parameter))
    return own[rows - first_row, indices // BLOCK - rows * row_size // BLOCK]


def _whole(saved: Tensor) -> Tensor:
    """Loading makes no collective call, so that a rank may do it alone."""
    if is_dtensor(saved) and (local(saved).shape != saved.shape or local_region(saved) is None):
        raise CheckpointError(
            "expected tensors that are whole or sharded as the parameter is, but found "
            f"{saved.placements} on {saved.device_mesh.size()} ranks"
        )
    return local(saved)


def _placing(tensor: Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def _row_size(parameter: Tensor) -> int:
    return math.prod(parameter.shape[1:])


def _is_cut_by_rows(parameter: Tensor) -> bool:
    """Whether each shard is one range of the parameter's elements, as it is by default in FSDP."""
    placements = parameter.placements if is_dtensor(parameter) else ()
    by_rows = all(each.is_replicate() or each.is_shard(0) for each in placements)
    return by_rows and parameter.is_contiguous() and local_region(parameter) is not None


def _region(parameter: Tensor) -> tuple[slice, ...]:
    if (region := local_region(parameter)) is None:
        raise CheckpointError("expected float32 moments that are sharded as the parameter is")
    return region
