"""BatchLoader: chess training data as batches of tensors."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError

from stoker.errors import CheckpointError, ConfigError
from stoker.messages import check_version, first_problem
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.data.catalog import Catalog
from stoker.nnue.data.files import Entry, FileIdentity, as_entries
from stoker.nnue.data.mixing import SampleStream
from stoker.nnue.data.plugin import LibraryStream
from stoker.nnue.data.prefetch import Prefetcher, Stream, read_expanded, read_packed
from stoker.nnue.data.settings import (
    SHUFFLE_BUFFER,
    FilterSettings,
    LoaderOptions,
    Part,
    Perspective,
)

# The state's version covers the data order too: block sizes, seeds and the permutation.
VERSION = 3
# Up to this version, other files were found and tables were read otherwise (`Catalog.legacy`). A
# loader that resumes such a state goes on in that way, and so do the states that it gives.
LEGACY_VERSION = 2
_SAMPLES = "checksum of samples of the files"  # the one entry that version 1 lacks

_FREE_TO_CHANGE = {"scale", "offset", "rank", "world_size", "threads", "skip_bad"}


class BatchLoader:
    """Reads files, folders and globs of any supported format, shuffled in bounded memory.

    Iterating gives the rest of the current epoch, in which each position comes once. The batches
    depend on the data, the settings and `seed`: not on `threads`, `world_size` or the machine.

    Args:
        batch_size: Positions in a whole batch, of which each `rank` gets its slice.
        scale, wdl: The target is `wdl*result + (1 - wdl)*sigmoid(score/scale)`. `wdl` may be a
            function of the number of batches given so far.
        library: A shared library that reads the files instead (see loader_interface.h).
        holdout, part: Set this share of the games aside, and give the "train" or "holdout" part.
        weights: For each entry of `files`, its share of every training batch.
        filter: True for each format's default filter, False for none, or a mapping of rules.
        score_view, result_view: "white" or "stm", for files whose labels are not from their
            format's default perspective.
        skip_bad: Skip damaged records and count them in `bad_records`, rather than raise.
        shuffle_buffer: About how many positions are shuffled together.
        threads: How many threads decode ahead. By default, one for every four cores.
        device: Where batches go. For a GPU, each is copied while the one before it is in use.
        offset: Above 0, the win-rate model takes the place of the target's sigmoid: the mean of
            `sigmoid((score - offset)/scale)` and `sigmoid((score + offset)/scale)`.
    """

    splits_batches = True  # each rank gets a slice of every batch; stoker itself never reads this
    is_filler = False  # no rank is ever given a filler batch
    _shared_catalog: Catalog | None = None

    def __init__(
        self,
        files: Entry | Iterable[Entry],
        batch_size: int,
        scale: float = 400,
        wdl: float | Callable[[int], float] = 0.5,
        *,
        shuffle: bool = True,
        seed: int = 0,
        library: str | Path | None = None,
        rank: int = 0,
        world_size: int = 1,
        holdout: float = 0.0,
        part: Part = "train",
        weights: Sequence[float] | None = None,
        filter: bool | Mapping[str, float | Sequence[float] | None] | FilterSettings = True,
        score_view: Perspective | None = None,
        result_view: Perspective | None = None,
        skip_bad: bool = False,
        shuffle_buffer: int = SHUFFLE_BUFFER,
        threads: int | None = None,
        device: torch.device | str = "cpu",
        offset: float = 0.0,
    ) -> None:
        self._options = _check_options(locals())
        self._wdl_at = _wdl_schedule(wdl)
        self._device = torch.device(device)
        self._entries = as_entries(files)
        catalog = self._shared_catalog or Catalog()
        self._use(catalog, self._open_stream(catalog))
        self._epoch = self._batches = 0
        self._starts_epoch = False
        self._process: int | None = None  # the id of the first process to read

    @property
    def epoch(self) -> int:
        """How many epochs have ended."""
        return self._epoch

    @property
    def bad_records(self) -> int:
        """How many different records have been skipped since this loader was made."""
        return self._stream.bad_records

    def __iter__(self) -> Iterator[SparseBatch]:
        while (batch := self._next_in_epoch(self._device)) is not None:
            yield batch

    def next_batch(self, device: torch.device | str | None = None) -> tuple[bool, SparseBatch]:
        """Whether the next batch starts a new epoch, and that batch. The data repeats for ever."""
        device = self._device if device is None else torch.device(device)
        while True:
            new_epoch = self._starts_epoch
            if (batch := self._next_in_epoch(device)) is not None:
                return new_epoch, batch

    def count_batches(self) -> int:
        """The batches in an epoch. With a filter, a holdout or games, this decodes all the data.

        With `weights` or random skipping, an epoch can differ a little from this.
        """
        self._refuse_if_unusable()
        return self._stream.count_batches()

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, which are the same on every rank."""
        return BatchLoaderState(
            version=LEGACY_VERSION if self._catalog.legacy else VERSION,
            epoch=self._epoch,
            batches=self._batches,
            starts_epoch=self._starts_epoch,
            place=self._prefetcher.get_state(),
            stream=self._description,
        ).model_dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state, catalog, stream = _read_state(state_dict), self._catalog, self._stream
        self._prefetcher.wait()
        with ExitStack() as on_error:
            if (legacy := state.version <= LEGACY_VERSION) != catalog.legacy:
                self._refuse_if_closed()
                catalog = catalog.switched(legacy=legacy)
                stream = self._open_stream(catalog)
                on_error.callback(stream.close)
            _refuse_other_stream(state, _describe_stream(self._options, stream.identities))
            try:
                stream.set_state(state.place)
            except ValueError as error:
                raise _damaged_state(f"place: {error}") from None
            on_error.pop_all()
        if stream is not self._stream:
            self._close()
            self._use(catalog, stream)
        self._prefetcher.drop_ahead()
        self._epoch, self._batches = state.epoch, state.batches
        self._starts_epoch = state.starts_epoch

    def close(self) -> None:
        """End the threads and close the files. Dropping the loader does the same."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_stream(self, catalog: Catalog) -> Stream:
        options = self._options
        if options.library:
            return LibraryStream(catalog.find(self._entries), options.library, options)
        return SampleStream(self._entries, options, catalog)

    def _use(self, catalog: Catalog, stream: Stream) -> None:
        self._catalog, self._stream = catalog, stream
        self._prefetcher = self._make_prefetcher(stream)
        self._close = weakref.finalize(self, self._prefetcher.close)
        self._description = _describe_stream(self._options, stream.identities)

    def _make_prefetcher(self, stream: Stream) -> Prefetcher[SparseBatch]:
        return Prefetcher(stream, partial(read_expanded, stream, self._wdl_at))

    def _next_in_epoch(self, device: torch.device) -> SparseBatch | None:
        """The next batch. At the end of an epoch, start the next epoch and return None."""
        self._refuse_if_unusable()
        batch = self._prefetcher.take(self._batches, device)
        self._starts_epoch = batch is None
        if batch is None:
            self._stream.start_epoch()
            self._epoch += 1
            return None
        self._batches += 1
        return batch

    def _refuse_if_closed(self) -> None:
        if not self._close.alive:
            raise ConfigError("This BatchLoader is closed. Make a new one.")

    def _refuse_if_unusable(self) -> None:
        self._refuse_if_closed()
        self._process = self._process or os.getpid()
        if self._process != os.getpid():  # threads don't survive a fork, so reading would hang
            raise ConfigError(
                "This BatchLoader was in use before the process forked. Make one in each process, "
                "and not inside a DataLoader with workers: it has threads of its own."
            )


class CatalogLoader(BatchLoader):
    """A BatchLoader that shares its open files with others, and finds them as they do."""

    def __init__(self, catalog: Catalog, *arguments: Any, **options: Any) -> None:
        self._shared_catalog = catalog
        super().__init__(*arguments, **options)


class TrainingLoader(CatalogLoader):
    """A run's loader. Unless the run has only one CPU thread, batches are made on another.

    With `packed`, it gives PackedBatches. A user's library is called only on the caller's thread.
    """

    def __init__(self, *arguments: Any, packed: bool = False, **options: Any) -> None:
        self._packed = packed
        super().__init__(*arguments, **options)

    def _make_prefetcher(self, stream: Stream) -> Prefetcher[Any]:
        if isinstance(stream, LibraryStream):
            return super()._make_prefetcher(stream)
        read = partial(read_packed if self._packed else read_expanded, stream, self._wdl_at)
        threaded = self._device.type != "cpu" or torch.get_num_threads() > 1
        return Prefetcher(stream, read, threaded=threaded)


def _check_options(arguments: Mapping[str, object]) -> LoaderOptions:
    try:
        return LoaderOptions.model_validate(
            {name: arguments[name] for name in LoaderOptions.model_fields}
        )
    except ValidationError as error:
        problem = first_problem(error)
        expected = problem.message
        if problem.kind == "extra_forbidden":
            expected = f"The rules are {', '.join(FilterSettings.model_fields)}"
        found = f"{problem.key} is {problem.found!r}. " if problem.key else ""
        raise ConfigError(f"BatchLoader: {found}{expected}.") from None


def _wdl_schedule(wdl: float | Callable[[int], float]) -> Callable[[int], float]:
    if callable(wdl):
        return lambda batches: _check_wdl(wdl(batches))
    fixed = _check_wdl(wdl)
    return lambda _: fixed


def _check_wdl(wdl: float) -> float:
    if not (isinstance(wdl, Real) and 0 <= wdl <= 1):
        raise ConfigError(f"BatchLoader: wdl is {wdl!r}. It should be a number from 0 to 1.")
    return float(wdl)


class BatchLoaderState(BaseModel, strict=True):
    version: int = VERSION
    epoch: NonNegativeInt
    batches: NonNegativeInt  # given so far, over all epochs
    starts_epoch: bool  # whether the next batch is the first of an epoch after the first
    place: list[list[NonNegativeInt]]  # from the stream's `get_state`
    stream: dict[str, Any]  # from `_describe_stream`


def _describe_stream(options: LoaderOptions, files: Sequence[FileIdentity]) -> dict[str, Any]:
    """The settings and files that must be the same on resuming."""
    rules = options.filter.model_dump(mode="json", exclude_defaults=True)
    return {
        "number of files": len(files),
        "bytes of data": sum(file.size for file in files),
        "checksum of the files": _digest([(file.size, file.checksum) for file in files]),
        _SAMPLES: _digest([file.fingerprint for file in files]),
        "use of a library": options.library is not None,
        **options.model_dump(mode="json", exclude={"library", "filter", *_FREE_TO_CHANGE}),
        **{f"filter.{name}": value for name, value in rules.items()},
    }


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _read_state(saved: Mapping[str, Any]) -> BatchLoaderState:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    check_version("The loader's state", version, VERSION, CheckpointError)
    try:
        return BatchLoaderState.model_validate(dict(saved) if isinstance(saved, Mapping) else saved)
    except ValidationError as error:
        problem = first_problem(error)
        raise _damaged_state(f"{problem.key}: {problem.message}") from None


def _refuse_other_stream(state: BatchLoaderState, stream: Mapping[str, Any]) -> None:
    differences = [
        f"{name} was {state.stream.get(name)} and is now {stream.get(name)}"
        for name in {**state.stream, **stream}
        if state.stream.get(name) != stream.get(name) and (state.version, name) != (1, _SAMPLES)
    ]
    if differences:
        raise CheckpointError(
            f"The loader's state is for other data: {'; '.join(differences)}. "
            "Use the same data and settings, or start a new run."
        )


def _damaged_state(cause: str) -> CheckpointError:
    return CheckpointError(f"This is not a BatchLoader's state, or it is damaged ({cause}).")
