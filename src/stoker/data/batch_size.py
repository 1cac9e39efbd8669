"""Resuming a sharded loader with another batch size, at the same sample of the same order."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from stoker.data.checksums import checksum
from stoker.data.map_style import MapStyleReader
from stoker.data.sharded_loader import ShardedLoader
from stoker.errors import CheckpointError
from stoker.messages import warn


class BatchSizes(NamedTuple):
    saved: int
    now: int


def changed_batch_size(loader: ShardedLoader[Any], state: Mapping[str, Any]) -> BatchSizes | None:
    """None if it is the same, or if either loader has none."""
    data = state.get("data")
    saved = data.get("batch_size") if isinstance(data, Mapping) else None
    now = loader._data.get("batch_size")
    return BatchSizes(saved, now) if isinstance(saved, int) and now and saved != now else None


def load_with_batch_size(
    loader: ShardedLoader[Any], state: Mapping[str, Any], sizes: BatchSizes
) -> None:
    """`load_state_dict`, for a state that counts in batches of another size."""
    change = f"batch_size was {sizes.saved} and is now {sizes.now}"
    loader.load_state_dict({**state, "data": state["data"] | {"batch_size": sizes.now}})
    if not isinstance(reader := loader._reader, MapStyleReader):
        raise CheckpointError(
            f"{change}. It can change only for a plain DataLoader over an indexed dataset, not for "
            "a stream, a subclass with its own __iter__, or presharded data. Change it back."
        )
    if loader.drop_last:
        before, after = (len(loader.sampler) % size for size in sizes)
        if before != after:
            raise CheckpointError(
                f"{change}, so drop_last would drop {after} samples of each epoch, not {before}, "
                "and the steps would differ. Change it back."
            )
    longest = reader.carryover["longest"]
    reader.carryover = {"longest": -(-longest * sizes.saved // sizes.now)}
    if not loader.cursor:
        return
    batches, start = reader.index_batches(loader.epoch)
    position = _convert(batches, start, loader.cursor, loader._resume_info, sizes.saved)
    if position is None:
        raise CheckpointError(
            f"{change}, and no number of the new batches holds just the samples that the saved run "
            f"took in epoch {loader.epoch}. Change it back, and build the sampler as that run did."
        )
    loader.cursor, loader._resume_info = position


def resume_side_loader(loader: ShardedLoader[Any], state: Mapping[str, Any]) -> None:
    """Resume a loader beside the loop's own if it can be: a run may go on with other such data."""
    sizes = changed_batch_size(loader, state)
    before = loader.state_dict() if sizes else None
    try:
        if sizes:
            load_with_batch_size(loader, state, sizes)
        else:
            loader.load_state_dict(state)
    except CheckpointError as error:
        if before:
            loader.load_state_dict(before)
        if state.get("cursor"):
            warn(f"A loader beside the loop's own was in mid-epoch, and starts again. {error}")


def _convert(
    batches: Iterator[list[Any]], start: int, cursor: int, saved_checksum: int, saved_size: int
) -> tuple[int, int] | None:
    """The number and the checksum of the `batches` that hold the first `cursor` saved ones."""
    new_cursor, new_checksum, old_checksum, left_over = 0, start, start, 0

    def indices() -> Iterator[Any]:
        nonlocal new_cursor, new_checksum, left_over
        for batch in batches:
            new_cursor, new_checksum = new_cursor + 1, checksum(batch, new_checksum)
            left_over = len(batch)
            for index in batch:
                left_over -= 1
                yield index

    samples = indices()
    for _ in range(cursor):
        old_checksum = checksum(list(islice(samples, saved_size)), old_checksum)
    return (new_cursor, new_checksum) if old_checksum == saved_checksum and not left_over else None
