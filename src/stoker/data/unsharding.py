"""Make a distributed sampler give the whole epoch, and keep its shuffle."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DistributedSampler, Sampler

from stoker.data.copying import Copy
from stoker.data.dealing import length_of
from stoker.data.reach import attributes
from stoker.errors import DataError

_WORLD_SIZES = ("num_replicas", "world_size", "_num_replicas", "_world_size", "num_processes")
_RANKS = ("rank", "_rank", "global_rank", "process_index")


def declared_world_size(thing: object) -> int:
    """Among how many ranks a sampler or a stream divides its data, to judge by its attributes."""
    own = attributes(thing)
    if not any(type(own.get(name)) is int for name in _RANKS):
        return 1
    return max([1, *(own[name] for name in _WORLD_SIZES if type(own.get(name)) is int)])


def unshard(samplers: Iterable[Any], dataset: object = None) -> None:
    """Turn working copies of samplers into those of the only rank in a world of one."""
    sharded = [(s, declared_world_size(s)) for s in samplers if declared_world_size(s) > 1]
    shares = [length_of(sampler) for sampler, _ in sharded]
    for sampler, world_size in sharded:
        _widen(attributes(sampler), world_size, dataset)
    for (sampler, world_size), share in zip(sharded, shares, strict=True):
        whole = length_of(sampler)
        if type(sampler) is DistributedSampler or share is None or whole is None:
            continue
        if whole < (share - 1) * world_size:  # one item of a share may be padding
            raise DataError(
                f"{type(sampler).__name__} divides the data among {world_size} ranks in a way that "
                f"can't be undone: set to one rank it gives {whole} items, not about "
                f"{share * world_size}. Build it for rank 0 of 1, or pass presharded=True."
            )


def unshard_samplers(working: Copy) -> None:
    """Do the same inside a stream, which may wrap a whole DataLoader."""
    unshard(twin for _, twin in working.twins if isinstance(twin, Sampler))


def _widen(own: dict[str, Any], world_size: int, dataset: object) -> None:
    own.update({name: 1 for name in _WORLD_SIZES if name in own})
    own.update({name: 0 for name in _RANKS if name in own})
    if type(own.get("num_samples")) is int:
        whole = own["num_samples"] * world_size
        samples = length_of(own.get("dataset", dataset))
        if samples is not None and abs(samples - whole) < world_size:
            whole = samples  # the difference was padding, or a dropped tail
        own.update({name: whole for name in ("num_samples", "total_size") if name in own})
