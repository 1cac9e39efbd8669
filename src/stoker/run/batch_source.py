"""`BatchSource`: a loader as the training loop sees it, with its batches grouped into steps."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch.utils.data import DataLoader

from stoker.data import ShardedLoader
from stoker.errors import ConfigError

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

    def batches_per_epoch(self) -> int | None:
        with suppress(TypeError):  # how a loader says that it has no length
            return len(self.loader) if isinstance(self.loader, Sized) else None
        return None

    def rest_of_epoch(self) -> Iterator[Iterator[Microbatch[T]]]:
        """For each step, this rank's microbatches. Only the first is read before it is needed."""
        for batch in self.loader:
            yield iter([Microbatch(batch, getattr(self.loader, "is_filler", False), is_last=True)])

    def mark_current(self, microbatch: Microbatch[T]) -> AbstractContextManager[None]:
        """The context in which the user works on `microbatch`."""
        return nullcontext()


class _ShardedSource(BatchSource[T]):
    """A loader from `run.shard`, which assigns each step's batches to the ranks."""

    loader: ShardedLoader[T]

    def begin_loop(self, batches_per_step: int) -> None:
        self.loader.batches_per_step = batches_per_step

    def batches_per_epoch(self) -> int | None:
        return self.loader.batches_per_epoch

    def rest_of_epoch(self) -> Iterator[Iterator[Microbatch[T]]]:
        batches = iter(self.loader)
        for first in batches:
            yield self._step(self._microbatch(first), batches)

    @contextmanager
    def mark_current(self, microbatch: Microbatch[T]) -> Iterator[None]:
        self.loader.is_filler = microbatch.is_filler  # for the user, and for `Run.gather`
        try:
            yield
        finally:
            self.loader.is_filler = False

    def _step(self, microbatch: Microbatch[T], batches: Iterator[T]) -> Iterator[Microbatch[T]]:
        yield microbatch
        while not microbatch.is_last:
            yield (microbatch := self._microbatch(next(batches)))

    def _microbatch(self, batch: T) -> Microbatch[T]:
        is_filler, self.loader.is_filler = self.loader.is_filler, False  # it is not current yet
        return Microbatch(batch, is_filler, self.loader.ends_step)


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
