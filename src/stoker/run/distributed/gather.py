"""`Run.gather`: the results of all ranks' batches, joined as one process would have them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stoker.dtensors import gathered
from stoker.errors import ConfigError
from stoker.run.distributed.group import Group, SyncPoint


def gather(group: Group, value: object, is_filler: bool) -> Any:
    own = _detached(value, group)  # for a filler too, as gathering a DTensor takes every rank
    shares = group.all_gather(SyncPoint.GATHER, [] if is_filler else [own])
    return _join([part for share in shares for part in share], value)


def _detached(value: object, group: Group) -> object:
    if isinstance(value, torch.Tensor):
        value = gathered(value)
        # A copy, as a view would be sent with all the storage behind it.
        return value.detach().to("cpu", copy=True) if group.world_size > 1 else value.detach()
    if isinstance(value, Mapping):
        return {key: _detached(item, group) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_detached(item, group) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _join(parts: Sequence[Any], like: object) -> object:
    if isinstance(like, torch.Tensor | np.ndarray):
        shapes = sorted({tuple(part.shape[1:]) for part in parts})
        if len(shapes) > 1:
            raise ConfigError(
                f"run.gather: the ranks' rows have the shapes {shapes}. To gather rows of several "
                "shapes, pass a list of them."
            )
        if isinstance(like, np.ndarray):
            return np.concatenate([np.atleast_1d(part) for part in parts])
        return torch.cat([torch.atleast_1d(part) for part in parts]).to(like.device)
    if isinstance(like, Mapping):
        return {key: _join([part[key] for part in parts], like[key]) for key in like}
    if isinstance(like, tuple):
        fields = [_join(each, item) for item, *each in zip(like, *parts, strict=True)]
        return getattr(like, "_make", tuple)(fields)
    if isinstance(like, list):
        return [item for part in parts for item in part]
    return list(parts)
