"""Batches from a user's shared library, which implements loader_interface.h."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from cffi import FFI
from numpy.typing import NDArray

from stoker.errors import ConfigError, DataError, SetupError
from stoker.nnue.data.batch import BatchArrays
from stoker.nnue.data.content import SeekableContent
from stoker.nnue.data.files import FileIdentity, name_files, read_head
from stoker.nnue.data.settings import FilterSettings, LoaderOptions, LoaderSettings
from stoker.nnue.model.features import BATCH_FEATURES

MAX_LIBRARY_BATCH_SIZE = 1 << 15  # the interface numbers a batch's positions in 16 bits


class LibraryStream:
    """SampleStream's interface over a loader library: file after file, in the library's order.

    The end of a file is known only once a load returns false.
    """

    bad_records = 0

    def __init__(self, paths: Sequence[Path], library: Path, options: LoaderOptions) -> None:
        _refuse_unsupported(options)
        self._paths, self._options = paths, options
        self.identities = [_identify(path) for path in self._paths]
        self._library = LoaderLibrary(library, options.batch_size, options.scale)
        self._file = self._given = 0  # the current file, and the batches given from it
        self._loaded: int | None = None  # the batches read from that file; None if it isn't open

    def close(self) -> None:
        self._library.close()

    def start_epoch(self) -> None:
        self.set_state([[0, 0]])

    def next_batch(self, batch_number: int, wdl: float) -> BatchArrays | None:
        from_the_start = self._file == self._given == 0
        while self._file < len(self._paths):
            if self._load(wdl):
                location = f"{self._paths[self._file]}, batch {self._given + 1}"
                arrays = self._library.copy_batch(location)
                self._given += 1
                part = self._options.slice_of(len(arrays.target))
                return BatchArrays(arrays.stm[part], arrays.nstm[part], arrays.target[part])
            self.set_state([[self._file + 1, 0]])
        if from_the_start:
            self.start_epoch()
            raise self._no_batch()
        return None

    def _load(self, wdl: float) -> bool:
        """The interface can't seek, so resuming reads the current file again from its start."""
        if self._loaded != self._given:
            self._library.open_file(self._paths[self._file])
            if not all(self._library.load(wdl) for _ in range(self._given)):
                return False
        self._loaded = self._given + 1
        return self._library.load(wdl)

    def count_batches(self) -> int:
        self._loaded, total = None, 0
        for path in self._paths:
            self._library.open_file(path)
            while self._library.load(0.0):
                self._library.copy_batch(str(path))  # empty batches could go on for ever
                total += 1
        if not total:
            raise self._no_batch()
        return total

    def get_state(self) -> list[list[int]]:
        return [[self._file, self._given]]

    def set_state(self, saved: list[list[int]]) -> None:
        [[self._file, self._given]] = saved
        self._library.close_file()
        self._loaded = None

    def _no_batch(self) -> DataError:
        return DataError(
            f"{name_files(self._paths)}: {self._options.library} gave no batch of "
            f"{self._options.batch_size}. Such a library may drop a file's last, short batch: "
            "lower batch_size, or give longer files."
        )


def _refuse_unsupported(options: LoaderOptions) -> None:
    if options.batch_size > MAX_LIBRARY_BATCH_SIZE:
        raise ConfigError(
            f"batch_size is {options.batch_size}, but a loader library numbers positions in 16 "
            f"bits. Use at most {MAX_LIBRARY_BATCH_SIZE}."
        )
    defaults = LoaderSettings(library=options.library)
    changed = [name for name, value in defaults if getattr(options, name) != value]
    if options.filter == FilterSettings(usual=False):
        changed.remove("filter")
    if options.holdout:
        changed.append("holdout")
    if changed:
        raise ConfigError(
            f"{' and '.join(changed)} can't be used with a loader library, which does its own "
            "reading. Leave out one or the other. To validate, name separate files."
        )


def _identify(path: Path) -> FileIdentity:
    with closing(SeekableContent(path)) as content:
        size, head = content.size(), read_head(path, content)
        return FileIdentity(size, zlib.crc32(head), content.fingerprint(size))


class LoaderLibrary:
    """Calls the library and checks its output. Holds at most one reader and one batch."""

    def __init__(self, path: Path, batch_size: int, scale: float) -> None:
        self._path, self._batch_size, self._scale = path, batch_size, scale
        self._ffi, self._c = _load(path)
        self._reader: Any = None
        self._batch: Any = None
        self._wdl = 0.0  # the interface fixes this for the life of a batch

    def close(self) -> None:
        self.close_file()
        self._drop_batch()

    def open_file(self, path: Path) -> None:
        self.close_file()
        self._reader = self._c.file_reader_new(os.fsencode(path)) or None
        if self._reader is None:
            raise DataError(f"{path}: {self._path} could not open it: file_reader_new gave NULL.")

    def close_file(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            self._c.close_file(reader)

    def load(self, wdl: float) -> bool:
        """Load the open file's next batch, and return whether there was one."""
        if self._batch is None or wdl != self._wdl:
            self._drop_batch()
            self._batch = self._c.batch_new(self._batch_size, self._scale, wdl) or None
            self._wdl = wdl
        if self._batch is None:
            raise SetupError(f"{self._path}: batch_new gave NULL for {self._batch_size} positions.")
        return bool(self._c.try_to_load_batch(self._reader, self._batch))

    def copy_batch(self, location: str) -> BatchArrays:
        """A checked copy of the batch that was just loaded. `location` is for messages."""
        size = self._c.batch_get_len(self._batch)
        pieces = self._c.batch_get_total_features(self._batch)
        max_active, max_index = BATCH_FEATURES.max_active, BATCH_FEATURES.num_features - 1
        try:
            _check_range("batch_get_len", np.array([size]), 1, self._batch_size)
            _check_range("batch_get_total_features", np.array([pieces]), 1, max_active * size)
            rows = self._copy("get_row_features", np.int16, pieces, size - 1)
            stm = self._copy("get_stm_features", np.int16, pieces, max_index)
            nstm = self._copy("get_nstm_features", np.int16, pieces, max_index)
            target = self._copy("get_targets", np.float32, size, 1)
            return BatchArrays(*_as_rows(rows, (stm, nstm), size), target)
        except ValueError as error:
            raise DataError(
                f"{location}: {error}. The fault is in {self._path}, or in the file."
            ) from None

    def _copy(self, function: str, dtype: type[np.generic], count: int, high: int) -> NDArray[Any]:
        pointer = getattr(self._c, function)(self._batch)
        if not pointer:
            raise ValueError(f"expected an array from {function}, found NULL")
        values = np.empty(count, dtype)
        self._ffi.memmove(values.data, pointer, values.nbytes)
        _check_range(function, values, 0, high)
        return values

    def _drop_batch(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            self._c.batch_drop(batch)


def _load(path: Path) -> tuple[FFI, Any]:
    header = (files("stoker.nnue.data") / "loader_interface.h").read_text("utf-8")
    ffi = FFI()
    ffi.cdef(re.sub(r"(?m)^#.*|\bLOADER_API\b", "", header))
    if not path.is_file():
        raise SetupError(f"{path}: no such file. `library` names a compiled shared library.")
    try:
        library = ffi.dlopen(str(path))
    except OSError as error:
        raise SetupError(f"Could not load {path} as a shared library: {error}.") from error
    functions = re.findall(r"(?m)^LOADER_API .*?(\w+)\(", header)
    if missing := [name for name in functions if not hasattr(library, name)]:
        raise SetupError(
            f"{path} lacks {', '.join(missing)}. It must export the {len(functions)} functions of "
            'loader_interface.h; in C++, declare them extern "C".'
        )
    return ffi, library


def _check_range(function: str, values: NDArray[Any], low: int, high: int) -> None:
    if not (values.min() >= low and values.max() <= high):  # written so that NaN fails
        stray = values[~((values >= low) & (values <= high))][0]
        raise ValueError(f"expected {low} to {high} from {function}, found {stray}")


def _as_rows(
    rows: NDArray[np.int16], perspectives: tuple[NDArray[np.int16], NDArray[np.int16]], size: int
) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    if np.any(rows[1:] < rows[:-1]):
        raise ValueError("expected get_row_features to be in order, found a row after a later one")
    counts = np.bincount(rows, minlength=size)
    max_active = BATCH_FEATURES.max_active
    if counts.max() > max_active:
        raise ValueError(
            f"expected at most {max_active} pieces in a position, found {counts.max()}"
        )
    used = np.arange(max_active) < counts[:, None]
    stm, nstm = np.full((2, size, max_active), -1, np.int16)
    stm[used], nstm[used] = perspectives
    return stm, nstm
