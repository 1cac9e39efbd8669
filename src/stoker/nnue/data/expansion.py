"""From samples to the arrays of a batch."""

import weakref
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import native
from stoker.nnue.data.decode import CACHE_LINE, NO_SCORE, Records

MOST_PIECES = 32

_SPARE_BUFFERS = 2


class Arrays(NamedTuple):
    """The fields of a SparseBatch."""

    stm: NDArray[np.int16]
    nstm: NDArray[np.int16]
    target: NDArray[np.float32]


class Expander:
    def __init__(self, scale: float) -> None:
        self._library = native.load()
        sigmoid = 0.5 + 0.5 * np.tanh(np.arange(NO_SCORE, -NO_SCORE) / (2 * scale))
        self._expected_results = sigmoid.astype(np.float32)
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_SPARE_BUFFERS)

    def expand(self, samples: Records, wdl: float) -> Arrays:
        size, buffer = len(samples), self._library.ffi.from_buffer
        stm, nstm = self._new_rows(size)
        target = np.empty(size, np.float32)
        self._library.c.stoker_fill_batch(
            buffer("ChessSample[]", samples.data),
            size,
            buffer("float[]", self._expected_results.data),
            wdl,
            buffer("int16_t[]", stm.data),
            buffer("int16_t[]", nstm.data),
            buffer("float[]", target.data),
        )
        return Arrays(stm, nstm, target)

    def _new_rows(self, size: int) -> NDArray[np.int16]:
        """[2, size, 32], in memory that is used again once nothing refers to it.

        Faulting in fresh pages for each batch would cost more than all the rest of the loader.
        """
        needed = (2 * size + 1) * CACHE_LINE  # a row fills one line, and one more allows aligning
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < needed:
            memory = np.empty(needed, np.uint8)
        # Through a memoryview, so that every view of the rows keeps `rows` itself alive.
        aligned = memory.data[-memory.ctypes.data % CACHE_LINE :]
        rows = np.frombuffer(aligned, np.int16, 2 * size * MOST_PIECES)
        weakref.finalize(rows, self._spare.append, memory)
        return rows.reshape(2, size, MOST_PIECES)
