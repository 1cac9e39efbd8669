"""BatchLoader: chess training data as batches of tensors."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError
from torch import Tensor

from stoker.errors import CheckpointError, ConfigError
from stoker.native.transfer import Transfer
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.data.files import Entry, as_entries
from stoker.nnue.data.mixing import SampleStream
from stoker.nnue.data.plugin import LibraryStream
from stoker.nnue.data.settings import SHUFFLE_BUFFER, FilterSettings, LoaderOptions, Part, View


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
        filter: True for each format's usual filter, False for none, or a mapping of rules.
        score_view, result_view: "white" or "stm", for files that depart from their format.
        skip_bad: Skip damaged records and count them in `bad_records`, rather than raise.
        shuffle_buffer: About how many positions are shuffled together.
        threads: How many decode ahead. By default, one for every four cores.
        device: Where batches go. For a GPU, each is copied while the one before it is in use.
    """

    splits_batches = True  # tells Run.steps that every rank takes part in every batch
    is_filler = False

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
        filter: bool | Mapping[str, float | None] | FilterSettings = True,
        score_view: View | None = None,
        result_view: View | None = None,
        skip_bad: bool = False,
        shuffle_buffer: int = SHUFFLE_BUFFER,
        threads: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        options = _check_options(locals())
        wdl_at = _wdl_schedule(wdl)
        self._device = torch.device(device)
        self._stream = (
            LibraryStream(as_entries(files), options.library, options)
            if options.library
            else SampleStream(as_entries(files), options)
        )
        self._feeder = Feeder(self._stream, wdl_at)
        self._close = weakref.finalize(self, self._stream.close)
        self._description = describe_stream(options, self._stream.sizes_and_checksums())
        self._epoch = self._batches = 0
        self._starts_epoch = False
        self._process: int | None = None  # the one that has read from it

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
        """The next batch, for ever, and whether the data started again to give it."""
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
        return LoaderState(
            epoch=self._epoch,
            batches=self._batches,
            starts_epoch=self._starts_epoch,
            place=self._feeder.place(),
            stream=self._description,
        ).model_dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = read_state(state_dict, self._description)
        try:
            self._feeder.go_to(state.place)
        except ValueError as error:
            raise damaged_state(f"place: {error}") from None
        self._epoch, self._batches = state.epoch, state.batches
        self._starts_epoch = state.starts_epoch

    def close(self) -> None:
        """End the threads and close the files. Dropping the loader does the same."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _next_in_epoch(self, device: torch.device) -> SparseBatch | None:
        """None marks the end of an epoch, and starts the next."""
        self._refuse_if_unusable()
        batch = self._feeder.take(self._batches, device)
        self._starts_epoch = batch is None
        if batch is None:
            self._stream.start_epoch()
            self._epoch += 1
            return None
        self._batches += 1
        return batch

    def _refuse_if_unusable(self) -> None:
        if not self._close.alive:
            raise ConfigError("This BatchLoader is closed. Make a new one.")
        self._process = self._process or os.getpid()
        if self._process != os.getpid():  # it would wait for ever for threads that it doesn't have
            raise ConfigError(
                "This BatchLoader was in use before the process forked. Make one in each process, "
                "and not inside a DataLoader with workers: it has threads of its own."
            )


def _check_options(arguments: Mapping[str, object]) -> LoaderOptions:
    try:
        return LoaderOptions.model_validate(
            {name: arguments[name] for name in LoaderOptions.model_fields}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        expected = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            expected = f"The rules are {', '.join(FilterSettings.model_fields)}"
        name = ".".join(map(str, problem["loc"]))
        found = f"{name} is {problem['input']!r}. " if name else ""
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


@dataclass
class _Read:
    """What reading a batch gave: tensors and their transfer, an error, or the epoch's end."""

    tensors: list[Tensor]
    transfer: Transfer | None = None
    error: Exception | None = None


class Feeder:
    """Reading ahead can't be seen from outside: not in the place, nor in when an error comes."""

    def __init__(
        self, stream: SampleStream | LibraryStream, wdl_at: Callable[[int], float]
    ) -> None:
        self._stream, self._wdl_at = stream, wdl_at
        self._ahead: _Read | None = None
        self._place_before_ahead: list[list[int]] = []

    def take(self, number: int, device: torch.device) -> SparseBatch | None:
        """The stream's next batch, which has this number, or None at the end of an epoch."""
        read, self._ahead = self._ahead or self._read(number, device), None
        if read.error:
            raise read.error
        if read.transfer is None:
            return None
        transfer = (
            read.transfer if read.transfer.device == device else Transfer(read.tensors, device)
        )
        if device.type != "cpu":
            self._place_before_ahead = self._stream.place()
            self._ahead = self._read(number + 1, device)
        return SparseBatch(*transfer.arrive())

    def place(self) -> list[list[int]]:
        return self._place_before_ahead if self._ahead else self._stream.place()

    def go_to(self, place: list[list[int]]) -> None:
        self._stream.go_to(place)
        self._ahead = None

    def _read(self, number: int, device: torch.device) -> _Read:
        try:
            arrays = self._stream.next_batch(number, self._wdl_at(number))
        except Exception as error:
            return _Read([], error=error)
        if arrays is None:
            return _Read([])
        tensors = [torch.from_numpy(array) for array in arrays]
        return _Read(tensors, Transfer(tensors, device))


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
