"""The little that ranks say to each other about their data."""

from functools import cache
from typing import Any

import torch.distributed as dist

from stoker.data.assignment import Seat
from stoker.errors import DataError


def has_peers(seat: Seat) -> bool:
    """Whether the seats are those of the process group, so that every rank will answer."""
    return (
        seat.world_size > 1
        and dist.is_available()
        and dist.is_initialized()
        and (dist.get_rank(), dist.get_world_size()) == (seat.rank, seat.world_size)
    )


def exchange(message: object) -> list[Any]:
    """Every rank's message, in the order of the ranks."""
    messages: list[Any] = [None] * dist.get_world_size()
    group = None if "gloo" in dist.get_backend() else _gloo_group(dist.group.WORLD)
    dist.all_gather_object(messages, message, group=group)
    return messages


def require_agreement(seat: Seat, subject: str, facts: dict[str, Any], advice: str) -> None:
    """Raise on every rank unless all hold the same facts."""
    if not has_peers(seat):
        return
    first, *others = exchange(facts)
    for rank, theirs in enumerate(others, start=1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise DataError(
                    f"{subject} must give every rank the same epoch, but its {name} is {value} on "
                    f"rank 0 and {theirs.get(name)} on rank {rank}. {advice}"
                )


@cache
def _gloo_group(_world: object) -> Any:
    """One for each default group. Over NCCL a message would wait for the GPU's queue to drain."""
    return dist.new_group(backend="gloo")
