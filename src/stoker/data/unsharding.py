"""Make a distributed sampler give the whole epoch, and keep its shuffle."""

import warnings
from collections.abc import Iterable
from itertools import islice
from typing import Any

from torch.utils.data import DistributedSampler, Sampler

from stoker.data.assignment import Seat, length_of
from stoker.data.copying import Copy, tell_epoch
from stoker.data.dice import Dice
from stoker.data.introspection import attributes
from stoker.errors import DataError, StokerWarning

_WORLD_SIZES = ("num_replicas", "world_size", "_num_replicas", "_world_size", "num_processes")
_RANKS = ("rank", "_rank", "global_rank", "process_index")
_MAX_COUNTED = 1 << 18  # beyond this a sampler's `len` is believed


def warn_if_sharded(dataset: object, seat: Seat) -> None:
    """A dataset's own sharding can't be undone, nor known for sure."""
    if seat.world_size > 1 and _declared_world_size(dataset) > 1:
        warnings.warn(
            f"{type(dataset).__name__} has a rank and a world size of its own. If it gives only "
            "this rank's part, pass presharded=True: sharding it again would drop samples.",
            StokerWarning,
            stacklevel=2,
        )


def unshard(samplers: Iterable[Any], dataset: object = None) -> None:
    """Turn working copies of samplers into those of the only rank in a world of one."""
    sharded = [(s, size) for s in samplers if (size := _declared_world_size(s)) > 1]
    shares = [_count(sampler, dataset) for sampler, _ in sharded]
    for sampler, world_size in sharded:
        _widen(attributes(sampler), world_size, dataset)
    for (sampler, world_size), share in zip(sharded, shares, strict=True):
        whole = _count(sampler, dataset)
        # A share may end in padding, and batches of varying size pack differently in the whole.
        if share and whole is not None and whole < 0.75 * (share - 1) * world_size:
            raise DataError(
                f"{type(sampler).__name__} divides the data among {world_size} ranks in a way that "
                f"can't be undone: set to one rank it gives {whole} items, not about "
                f"{share * world_size}. Build it for rank 0 of 1, or pass presharded=True."
            )


def unshard_samplers(working: Copy) -> None:
    """Do the same inside a stream, which may wrap a whole DataLoader."""
    unshard(twin for _, twin in working.twins if isinstance(twin, Sampler))


def _declared_world_size(thing: object) -> int:
    """Among how many ranks a sampler or a dataset divides its data, to judge by its attributes."""
    own = attributes(thing)
    if not any(type(own.get(name)) is int for name in _RANKS):
        return 1
    return max([1, *(own[name] for name in _WORLD_SIZES if type(own.get(name)) is int)])


def _count(sampler: Any, dataset: object) -> int | None:
    """Run a spare copy: `len` may follow the world size where the order doesn't."""
    if type(sampler) is DistributedSampler:
        return len(sampler)
    spare = Copy(sampler, [(dataset, dataset)]).root
    dice = Dice(spare, skip=[dataset])
    with dice.borrowed():
        dice.seed(0)
        tell_epoch(spare, 0, [dataset])
        counted = sum(1 for _ in islice(spare, _MAX_COUNTED))
        return counted if counted < _MAX_COUNTED else length_of(spare)


def _widen(own: dict[str, Any], world_size: int, dataset: object) -> None:
    own.update({name: 1 for name in _WORLD_SIZES if name in own})
    own.update({name: 0 for name in _RANKS if name in own})
    if type(own.get("num_samples")) is int:
        whole = own["num_samples"] * world_size
        samples = length_of(own.get("dataset", dataset))
        if samples is not None and abs(samples - whole) < world_size:
            whole = samples  # the difference was padding, or a dropped tail
        own.update({name: whole for name in ("num_samples", "total_size") if name in own})
