"""DTensors: recognising one, and finding the part of it that this rank holds."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Region = tuple[slice, ...]  # of a whole tensor: a start and a stop for each dimension


def is_dtensor(value: object) -> "TypeGuard[DTensor]":
    module = sys.modules.get("torch.distributed.tensor")  # slow to import; absent if unused
    return module is not None and isinstance(value, module.DTensor)


def fsdp_modules(model: torch.nn.Module) -> list[Any]:
    """The parts of `model` that `fully_shard` was applied to, outermost first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import; absent if unused
    return [each for each in model.modules() if isinstance(each, fsdp.FSDPModule)] if fsdp else []


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, detached and sharing its memory. Other tensors are whole."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local().detach()


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a DTensor, without its gradient. Unlike the rest here, a collective call."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():  # FSDP can keep its shards on the CPU, where NCCL can't read them
        moved: Any = tensor.to(tensor.device_mesh.device_type)
        whole: torch.Tensor = moved.full_tensor()
    return whole.detach()


def local_region(tensor: torch.Tensor) -> Region | None:
    """Where `local(tensor)` lies in the whole, or None if it is no block of the whole's values.

    That is so for placements other than Shard and Replicate, and on a rank outside the mesh.
    """
    ranges = [range(size) for size in tensor.shape]
    if is_dtensor(tensor):
        from torch.distributed.tensor import Shard

        mesh = tensor.device_mesh
        if (coordinate := mesh.get_coordinate()) is None:
            return None
        for placement, count, index in zip(tensor.placements, mesh.shape, coordinate, strict=True):
            if type(placement) is Shard:
                size = -(-len(ranges[placement.dim]) // count)  # as torch.chunk cuts: 7 is 3+3+1
                ranges[placement.dim] = ranges[placement.dim][index * size : (index + 1) * size]
            elif not placement.is_replicate():
                return None
    return tuple(slice(each.start, each.stop) for each in ranges)


def mesh_problem(tensor: torch.Tensor) -> str | None:
    """torch cuts shards by their place in the mesh, but gathers them in the order of the ranks."""
    if is_dtensor(tensor):
        ranks = tensor.device_mesh.mesh
        for dim, placement in enumerate(tensor.placements):
            if placement.is_shard() and (ranks.diff(dim=dim) < 0).any():
                return (
                    "sharded over a mesh whose ranks are not in rising order, so torch would "
                    "gather its parts in the wrong order. Make the mesh with init_device_mesh."
                )
    return None


def distributed_like(
    shard: torch.Tensor, like: torch.Tensor, shape: tuple[int, ...] | None = None
) -> torch.Tensor:
    """The inverse of `local`: `shard` as part of a tensor with the mesh and placements of `like`.

    The whole has the shape of `like`, or `shape`.
    """
    if not is_dtensor(like):
        return shard
    whole = torch.empty(like.shape if shape is None else shape, device="meta")
    result = type(like).from_local(
        shard, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride()
    )
    # `from_local` moves a shard to the mesh's device, but FSDP can keep its shards on the CPU.
    return result if result.device == shard.device else result.to(shard.device)
