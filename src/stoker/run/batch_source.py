"""`BatchSource`: a loader as the training loop sees it, with its batches grouped into steps."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch.utils.data import DataLoader

from stoker.data import ShardedLoader
from stoker.data.batch_size import BatchSizes, changed_batch_size, load_with_batch_size
from stoker.data.sharded_loader import LoaderStack
from stoker.errors import CheckpointError, ConfigError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@runtime_checkable
class StatefulLoader(Protocol[T_co]):
    """Yields this rank's batches, from its current state to the end of the epoch.

    `state_dict` is called at every step, so it must be cheap. A state from after an epoch's last
    batch resumes with an empty iteration.
    """

    def __iter__(self) -> Iterator[T_co]: ...
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Microbatch(NamedTuple, Generic[T]):
    batch: T
    is_filler: bool  # a repeat, for a rank that has no batch left; it gets no weight
    is_last: bool  # of this rank's share of the step


class BatchSource(Generic[T]):
    """A loader that splits each batch among the ranks by itself. Each batch is one step."""

    def __init__(self, loader: StatefulLoader[T], default_batches_per_step: int) -> None:
        self.loader, self.default_batches_per_step = loader, default_batches_per_step

    def begin_loop(self, batches_per_step: int) -> None:
        """Called once, before the first epoch."""

    def resume(self, position: Any, saved: int, asked: int | None) -> int:
        """Go to a checkpoint's place. Return the `batches_per_step` to go on with."""
        self.loader.load_state_dict(position)
        return saved

    def batches_per_epoch(self) -> int | None:
        with suppress(TypeError):  # how a loader says that it has no length
            return len(self.loader) if isinstance(self.loader, Sized) else None
        return None

    def rest_of_epoch(self) -> Iterator[Iterator[Microbatch[T]]]:
        """For each step, this rank's microbatches. Only the first is read before it is needed."""
        for batch in self.loader:
            yield iter([Microbatch(batch, getattr(self.loader, "is_filler", False), is_last=True)])

    def begin_batch(self, microbatch: Microbatch[T]) -> None:
        """The user works on `microbatch` from now until `end_batch`."""

    def end_batch(self) -> None: ...


class _ShardedSource(BatchSource[T]):
    """A loader from `run.shard`, which assigns each step's batches to the ranks."""

    loader: ShardedLoader[T]

    def begin_loop(self, batches_per_step: int) -> None:
        self.loader.batches_per_step = batches_per_step

    def resume(self, position: Any, saved: int, asked: int | None) -> int:
        if (sizes := changed_batch_size(self.loader, position)) is None:
            return super().resume(position, saved, asked)
        if asked is None or asked * sizes.now != saved * sizes.saved:
            raise _other_step_size(sizes, saved)
        load_with_batch_size(self.loader, position, sizes)
        return asked

    def batches_per_epoch(self) -> int | None:
        return self.loader.batches_per_epoch

    def rest_of_epoch(self) -> Iterator[Iterator[Microbatch[T]]]:
        batches = iter(self.loader)
        for first in batches:
            yield self._step(self._microbatch(first), batches)

    def begin_batch(self, microbatch: Microbatch[T]) -> None:
        self.loader.is_filler = microbatch.is_filler  # for the user, and for `Run.gather`

    def end_batch(self) -> None:
        self.loader.is_filler = False

    def _step(self, microbatch: Microbatch[T], batches: Iterator[T]) -> Iterator[Microbatch[T]]:
        yield microbatch
        while not microbatch.is_last:
            yield (microbatch := self._microbatch(next(batches)))

    def _microbatch(self, batch: T) -> Microbatch[T]:
        is_filler, self.loader.is_filler = self.loader.is_filler, False  # it is not current yet
        return Microbatch(batch, is_filler, self.loader.ends_step)


def _other_step_size(sizes: BatchSizes, batches_per_step: int) -> CheckpointError:
    samples = batches_per_step * sizes.saved
    batches, rest = divmod(samples, sizes.now)
    advice = "choose a batch_size that divides it" if rest else f"pass batches_per_step={batches}"
    return CheckpointError(
        f"batch_size was {sizes.saved} and is now {sizes.now}. A step must keep its number of "
        f"samples, {samples:,}: {advice}, or use another folder."
    )


class _BatchNumbers:
    """Counts batches over all ranks."""

    def __init__(self) -> None:
        self.next, self.is_filler = 0, False

    def __iter__(self) -> Iterator[int]:
        return count(self.next)

    def state_dict(self) -> dict[str, int]:
        return {"next_batch": self.next}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "next_batch" not in state:
            raise CheckpointError("This loop had a loader. Pass it again, or use another folder.")
        self.next = state["next_batch"]


class NumberSource(BatchSource[int]):
    """For a loop with no loader. A batch is its own number, and the loop draws the samples."""

    loader: _BatchNumbers

    def __init__(self, rank: int, world_size: int, loaders: LoaderStack) -> None:
        super().__init__(_BatchNumbers(), world_size)
        self._rank, self._world_size, self._loaders = rank, world_size, loaders

    def begin_loop(self, batches_per_step: int) -> None:
        self._batches_per_step = batches_per_step

    def resume(self, position: Any, saved: int, asked: int | None) -> int:
        """Count as if `asked` had always held, so that smaller batches keep a step's samples."""
        batches_per_step = super().resume(position, asked or saved, asked)
        self.loader.next = self.loader.next // saved * batches_per_step
        return batches_per_step

    def rest_of_epoch(self) -> Iterator[Iterator[Microbatch[int]]]:
        size, world_size = self._batches_per_step, self._world_size
        while True:
            first, self.loader.next = self.loader.next, self.loader.next + size
            yield (self._microbatch(first, start) for start in range(0, size, world_size))

    def _microbatch(self, first: int, start: int) -> Microbatch[int]:
        """Of the ranks' batches from the step's `start`th on. A filler repeats the first."""
        is_filler = start + self._rank >= self._batches_per_step
        is_last = start + self._world_size >= self._batches_per_step
        return Microbatch(first + start + (0 if is_filler else self._rank), is_filler, is_last)

    def begin_batch(self, microbatch: Microbatch[int]) -> None:
        self.loader.is_filler = microbatch.is_filler
        self._loaders.push(self.loader)

    def end_batch(self) -> None:
        self._loaders.remove(self.loader)


def batch_source(
    loader: StatefulLoader[T], batches_per_step: int | None, world_size: int
) -> BatchSource[T]:
    kind = type(loader).__name__
    if isinstance(loader, DataLoader) or not isinstance(loader, StatefulLoader):
        raise ConfigError(
            f"run.steps expected sharded data with a state_dict, found a {kind}. Pass it through "
            "run.shard first."
        )
    if not isinstance(loader, ShardedLoader):
        if batches_per_step not in (None, 1):
            raise ConfigError(
                f"batches_per_step={batches_per_step}: each batch of a {kind} is one step. Make "
                "its batches larger, or pass a loader through run.shard."
            )
        return BatchSource(loader, 1)
    if loader.world_size != world_size or not loader.fill:
        raise ConfigError(
            f"run.steps expected data sharded for {world_size} ranks with fill=True, found "
            f"{loader.world_size} with fill={loader.fill}. Use run.shard(loader)."
        )
    return _ShardedSource(loader, world_size)
