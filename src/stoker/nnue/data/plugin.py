"""A user's shared library with the interface of loader_interface.h, and checks of what it gives."""

import os
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from cffi import FFI
from numpy.typing import NDArray

from stoker.errors import DataError, SetupError
from stoker.nnue.data.expansion import MOST_PIECES, Arrays
from stoker.nnue.model.architecture import INPUTS


class UserLibrary:
    """Holds at most one reader and one batch."""

    def __init__(self, path: Path, batch_size: int, scale: float) -> None:
        self._path, self._batch_size, self._scale = path, batch_size, scale
        self._ffi, self._c = _load(path)
        self._reader: Any = None
        self._batch: Any = None
        self._wdl = 0.0  # which the interface fixes for the life of a batch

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
        """Whether the open file had another batch."""
        if self._batch is None or wdl != self._wdl:
            self._drop_batch()
            self._batch = self._c.batch_new(self._batch_size, self._scale, wdl) or None
            self._wdl = wdl
        if self._batch is None:
            raise SetupError(f"{self._path}: batch_new gave NULL for {self._batch_size} positions.")
        return bool(self._c.try_to_load_batch(self._reader, self._batch))

    def copy_batch(self, place: str) -> Arrays:
        """What was just loaded, checked, in memory of our own. `place` is for messages."""
        size = self._c.batch_get_len(self._batch)
        pieces = self._c.batch_get_total_features(self._batch)
        try:
            _check_range("batch_get_len", np.array([size]), 1, self._batch_size)
            _check_range("batch_get_total_features", np.array([pieces]), 1, MOST_PIECES * size)
            rows = self._copy("get_row_features", np.int16, pieces, size - 1)
            stm = self._copy("get_stm_features", np.int16, pieces, INPUTS - 1)
            nstm = self._copy("get_nstm_features", np.int16, pieces, INPUTS - 1)
            target = self._copy("get_targets", np.float32, size, 1)
            return Arrays(*_as_rows(rows, (stm, nstm), size), target)
        except ValueError as error:
            raise DataError(
                f"{place}: {error}. The fault is in {self._path}, or in the file."
            ) from None

    def _copy(self, function: str, dtype: type[np.generic], count: int, most: int) -> NDArray[Any]:
        pointer = getattr(self._c, function)(self._batch)
        if not pointer:
            raise ValueError(f"expected an array from {function}, found NULL")
        values = np.empty(count, dtype)
        self._ffi.memmove(values.data, pointer, values.nbytes)
        _check_range(function, values, 0, most)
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


def _check_range(function: str, values: NDArray[Any], least: int, most: int) -> None:
    if not (values.min() >= least and values.max() <= most):  # written so that NaN fails
        stray = values[~((values >= least) & (values <= most))][0]
        raise ValueError(f"expected {least} to {most} from {function}, found {stray}")


def _as_rows(
    rows: NDArray[np.int16], views: tuple[NDArray[np.int16], NDArray[np.int16]], size: int
) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    if np.any(rows[1:] < rows[:-1]):
        raise ValueError("expected get_row_features to be in order, found a row after a later one")
    counts = np.bincount(rows, minlength=size)
    if counts.max() > MOST_PIECES:
        raise ValueError(
            f"expected at most {MOST_PIECES} pieces in a position, found {counts.max()}"
        )
    used = np.arange(MOST_PIECES) < counts[:, None]
    stm, nstm = np.full((2, size, MOST_PIECES), -1, np.int16)
    stm[used], nstm[used] = views
    return stm, nstm
