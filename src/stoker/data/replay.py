"""Shard batches that every rank reads, and check a replay of them against what was really given."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from stoker.data.assignment import AssignedBatch, LoaderState, StepSplit
from stoker.data.checksums import checksum, quick_checksum, unread_class
from stoker.data.live import why_not_comparable
from stoker.errors import CheckpointError, DataError
from stoker.messages import warn

StreamBatches = Iterator[tuple[Any, dict[str, Any]]]  # each batch with its `resume_info`

_COMPARED_BATCHES = 8
_ADVICE = (
    "Give it the same data and seeds or, if its data is live, state_dict and load_state_dict "
    "methods."
)


def with_checksums(
    batches: StreamBatches, opening: int | None = None, total: int = 0
) -> StreamBatches:
    """Add to each `resume_info` the checksum of the epoch's first batch, and a running one."""
    unread = None
    for batch, info in batches:
        if unread is None:
            unread = {"unread": True} if unread_class(batch) else {}
        opening = checksum([batch]) if opening is None else opening
        total = quick_checksum(batch, total)
        yield batch, info | unread | {"opening": opening, "checksum": total}


def replay(name: str, batches: StreamBatches, start: LoaderState) -> StreamBatches:
    """Skip from the epoch's start to the cursor, and check that the saved run read the same."""
    saved, replayed = start.resume_info, 0
    info: dict[str, Any] = {}
    if start.cursor and saved and saved.get("unrepeatable"):
        raise CheckpointError(
            f"{name} gave other batches each time that the saved run opened it, so epoch "
            f"{start.epoch} can't be replayed. {_ADVICE}"
        )
    first_few = []
    for batch, info in islice(batches, start.cursor):
        replayed += 1
        if "unread" in info and replayed <= _COMPARED_BATCHES:
            first_few.append(batch)
        if saved and saved.get("opening") != info["opening"]:
            raise CheckpointError(
                f"{name} opens epoch {start.epoch} with another batch than in the saved run, so "
                f"it can't be replayed. {_ADVICE}"
            )
    if saved and replayed < start.cursor:
        raise CheckpointError(
            f"{name} ended after {replayed} batches, but the saved run had taken {start.cursor} "
            f"in epoch {start.epoch}. Give it the same data as that run."
        )
    if saved and replayed and saved.get("checksum", info["checksum"]) != info["checksum"]:
        raise CheckpointError(
            f"The first {start.cursor} batches of epoch {start.epoch} from {name} are not those "
            f"that the saved run took, so resuming would repeat and miss samples. {_ADVICE}"
        )
    if warning := why_not_comparable(name, first_few):
        warn(warning)
    return batches


def assign_stream(
    name: str, batches: StreamBatches, start: LoaderState, split: StepSplit
) -> Iterator[AssignedBatch]:
    """This rank's share of batches that every rank reads, the first of which is at the cursor."""
    head = list(islice(batches, 1))
    first = checksum([batch for batch, _ in head])
    facts = {"epoch and cursor": (start.epoch, start.cursor), "first batch's checksum": first}
    advice = "Pass presharded=True if it shards itself; else give it one seed on every rank."
    split.require_agreement(name, facts, advice)
    for assigned in split.assign(chain(head.copy(), batches), start.cursor):
        if head and start.cursor == 0 and checksum([head.pop()[0]]) != first:
            raise DataError(
                f"{name} overwrites a batch when it makes the next, but sharding reads several "
                "batches ahead. Have it give a new tensor, or a clone, each time."
            )
        yield assigned
