"""A loader's saved state: where it stands, and what must be the same for that to mean anything."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from stoker.errors import CheckpointError
from stoker.nnue.data.settings import LoaderOptions

# The version covers the order of the stream too: block sizes, seeds and the permutation.
VERSION = 1

_FREE_TO_CHANGE = {"scale", "rank", "world_size", "threads", "skip_bad", "library", "filter"}


class LoaderState(BaseModel, strict=True):
    version: int = VERSION
    epoch: NonNegativeInt
    batches: NonNegativeInt  # given in all
    starts_epoch: bool  # whether the next batch is the first of an epoch after the first
    place: list[list[NonNegativeInt]]
    stream: dict[str, Any]  # from `describe_stream`


def describe_stream(options: LoaderOptions, files: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """`files` are sizes and checksums. Their names are left out, so that data may be moved."""
    rules = options.filter.model_dump(exclude_defaults=True)
    return {
        "number of files": len(files),
        "bytes of data": sum(size for size, _ in files),
        "checksum of the files": hashlib.sha256(repr(list(files)).encode()).hexdigest()[:16],
        "use of a library": options.library is not None,
        **options.model_dump(mode="json", exclude=_FREE_TO_CHANGE),
        **{f"filter.{name}": value for name, value in rules.items()},
    }


def read_state(saved: Mapping[str, Any], stream: Mapping[str, Any]) -> LoaderState:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"The loader's state has version {version}, but this stoker reads up to {VERSION}. "
            "Upgrade stoker."
        )
    try:
        state = LoaderState.model_validate(dict(saved) if isinstance(saved, Mapping) else saved)
    except ValidationError as error:
        problem = error.errors()[0]
        raise damaged_state(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    differences = [
        f"{name} was {state.stream.get(name)} and is now {stream.get(name)}"
        for name in {**state.stream, **stream}
        if state.stream.get(name) != stream.get(name)
    ]
    if differences:
        raise CheckpointError(
            f"The loader's state is of other data: {'; '.join(differences)}. "
            "Use the same data and settings, or start afresh."
        )
    return state


def damaged_state(cause: str) -> CheckpointError:
    return CheckpointError(f"This is not a BatchLoader's state, or it is damaged ({cause}).")
