"""Which rank stores which part of each DTensor.

A shard is stored under a name such as "model/head.weight[4:7,0:8]", with its place in the whole.
So a checkpoint says nothing of ranks or meshes, and any layout can read its own part from it.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from stoker.dtensors import is_dtensor, local, local_region
from stoker.errors import CheckpointError, StokerError
from stoker.run.checkpoint.tensor_bytes import digest
from stoker.run.distributed.group import Group, SyncPoint
from stoker.weights.files.pieces import Piece


class _Shard(NamedTuple):
    piece: Piece
    size: int
    digest: str | None  # if other ranks hold the same part


def assign_shards(
    tensors: Mapping[str, torch.Tensor], group: Group, step: int
) -> tuple[dict[str, torch.Tensor], dict[str, Piece]]:
    """The shards that this rank is to store, and where they belong. Every rank calls it.

    Of several ranks that hold the same part, as under HSDP, the first stores it.
    """
    shards, own = {}, {}
    for name, tensor in tensors.items():
        if not is_dtensor(tensor) or (region := local_region(tensor)) is None:
            continue
        shard, whole = local(tensor), tuple(tensor.shape)
        if not shard.numel() and tensor.numel():
            continue
        ranges = ",".join(f"{each.start}:{each.stop}" for each in region)
        key = name if shard.shape == whole else f"{name}[{ranges}]"
        axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
        has_replicas = math.prod(size for axis, size in axes if axis.is_shard()) < group.world_size
        piece = Piece(name, whole, tuple(each.start for each in region))
        shards[key] = shard
        own[key] = _Shard(piece, shard.numel(), digest(shard) if has_replicas else None)
    writers = _choose_writers(group.all_gather(SyncPoint.SAVE, own), step)
    shards = {key: shard for key, shard in shards.items() if writers[key] == group.rank}
    return shards, {key: own[key].piece for key in shards if key != own[key].piece.name}


def _choose_writers(by_rank: list[dict[str, _Shard]], step: int) -> dict[str, int]:
    writers: dict[str, int] = {}
    missing: Counter[str] = Counter()  # elements, by the name of the whole
    for rank, shards in enumerate(by_rank):
        for key, shard in shards.items():
            name = shard.piece.name
            if (writer := writers.setdefault(key, rank)) == rank:
                missing[name] = missing.get(name, math.prod(shard.piece.whole_shape)) - shard.size
            elif shard != by_rank[writer][key]:
                raise StokerError(
                    f"After step {step:,}, rank {writer} and rank {rank} should hold the same "
                    f"values of {key}, and differ. This step was not saved. Change the replicas "
                    "of a DTensor alike on every rank."
                )
    if incomplete := [name for name, count in missing.items() if count]:
        raise CheckpointError(
            f"{incomplete[0]}: the ranks' shards don't add up to this DTensor. Call run.track with "
            "the same things on every rank."
        )
    return writers
