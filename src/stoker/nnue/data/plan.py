"""Dealing the blocks of many files into windows, each of which is then shuffled in memory."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from numpy.typing import NDArray

from stoker.nnue.data.files import DataFile
from stoker.nnue.data.permutation import derive_seed, permutation

_MOST_STREAMS = 16  # streamed files that are open, and half read, at one time

Blocks = NDArray[np.int64]


class Planner:
    """Blocks are numbered through all the files, in order."""

    def __init__(self, files: Sequence[DataFile], window_positions: int, shuffle: bool) -> None:
        self.files, self.shuffles = files, shuffle
        self._first_blocks = np.cumsum([0] + [file.blocks for file in files])
        self._positions = np.concatenate(  # estimated, in each block
            [np.diff(file.edges) / file.format.position_bytes for file in files]
        )
        self.blocks = len(self._positions)
        self.windows = max(1, min(ceil(self._positions.sum() / window_positions), self.blocks))

    def locate(self, blocks: Blocks) -> list[tuple[DataFile, int]]:
        """Each block's file, and its index there."""
        owners = np.searchsorted(self._first_blocks, blocks, side="right") - 1
        indices = (blocks - self._first_blocks[owners]).tolist()
        return [(self.files[owner], index) for owner, index in zip(owners, indices, strict=True)]

    def positions_in(self, blocks: Blocks) -> int:
        return ceil(float(self._positions[blocks].sum()))

    def deal(self, seed: int) -> list[Blocks]:
        """Every block once, in windows of about equal size. Each is sorted, to read in order."""
        if self.windows == 1:
            return [np.arange(self.blocks)]
        order = self._shuffled(seed) if self.shuffles else np.arange(self.blocks)
        sizes = np.ceil(self._positions[order]).astype(np.int64)
        middles = np.cumsum(sizes) - sizes // 2
        cuts = np.searchsorted(middles, np.arange(1, self.windows) * (sizes.sum() // self.windows))
        return [np.sort(window) for window in np.split(order, cuts)]

    def _shuffled(self, seed: int) -> Blocks:
        """Spread each lane evenly over the pass. Only the stored blocks can come in any order."""
        streamed = np.repeat([file.is_streamed for file in self.files], np.diff(self._first_blocks))
        stored = np.flatnonzero(~streamed)
        lanes = [
            stored[permutation(len(stored), derive_seed(seed, "blocks"))],
            *self._stream_lanes(seed),
        ]
        times = np.concatenate([(np.arange(len(lane)) + 0.5) / max(len(lane), 1) for lane in lanes])
        return np.concatenate(lanes)[np.argsort(times, kind="stable")]

    def _stream_lanes(self, seed: int) -> list[Blocks]:
        """The streamed files in a random order, queued in a few lanes of about equal length."""
        streams = [number for number, file in enumerate(self.files) if file.is_streamed]
        lanes: list[list[int]] = [[] for _ in range(_MOST_STREAMS)]
        for place in permutation(len(streams), derive_seed(seed, "streams")):
            first, stop = self._first_blocks[streams[place] : streams[place] + 2]
            min(lanes, key=len).extend(range(first, stop))
        return [np.array(lane, np.int64) for lane in lanes]
