"""Statistics of data files, collected in bounded memory."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import native
from stoker.nnue.data.blocks import PositionBlock, read_positions
from stoker.nnue.data.decode import Records
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.formats import Format
from stoker.nnue.data.settings import FilterSettings, ReadingSettings
from stoker.nnue.tools.inputs import ReadProgress

_SCORE_STEP = 10
_BIN_STARTS = _SCORE_STEP * np.arange(-1024, 1024)
_MAX_HASHES, _MAX_ARRAYS = 1 << 21, 1 << 12
_SCALES = np.geomspace(10, 10_000, 700)
_MIN_TO_FIT = 200  # positions with a score and a result


class Histograms:
    """Counts of positions by result, pieces and score. Labels are for the side to move."""

    def __init__(self) -> None:
        dtype = native.load().dtype("Histograms")
        self._words = np.zeros(dtype.itemsize // 8, np.int64)  # every field is a 64-bit count
        [self._counts] = self._words.view(dtype)
        self.outcomes, self.pieces = self._counts["outcomes"], self._counts["pieces"]

    def add(self, positions: Records) -> None:
        library = native.load()
        library.c.stoker_add_to_histograms(
            library.ffi.from_buffer("ChessPosition[]", positions),
            len(positions),
            library.ffi.from_buffer("Histograms *", self._words),
        )

    def merge(self, other: "Histograms") -> None:
        self._words += other._words

    @property
    def positions(self) -> int:
        return int(self.pieces.sum())

    @property
    def mates(self) -> int:
        return int(self._counts["mates"].sum())

    @property
    def without_score(self) -> int:
        return int(self._counts["without_score"])

    def score_histogram(self, width: int) -> dict[int, int]:
        """Counts by each bin's lowest score, without mates. `width` is a multiple of 10."""
        counts = self._counts["scores"].sum(axis=0)
        histogram: Counter[int] = Counter()
        for low, count in zip(_BIN_STARTS[counts > 0], counts[counts > 0], strict=True):
            histogram[int(low) // width * width] += int(count)
        return histogram

    def fit_scale(self) -> int | None:
        """The scale at which `sigmoid(score/scale)` predicts results with the least squared error.

        None if there are too few positions, or if the scores hardly predict the results.
        """
        lost, drawn, won, _ = self._counts["scores"]
        counts = lost + drawn + won
        if counts.sum() < _MIN_TO_FIT:
            return None
        used = counts > 0
        scores = _BIN_STARTS[used] + (_SCORE_STEP - 1) / 2
        leads = np.tanh(scores / (2 * _SCALES[:, None]))  # 2*sigmoid - 1, as results are -1, 0, 1
        gains = (leads * (2 * (won - lost)[used] - leads * counts[used])).sum(axis=1)
        best = int(gains.argmax())
        is_clear = 0 < best < len(_SCALES) - 1 and gains[best] > 0.01 * (won + lost).sum()
        return round(_SCALES[best]) if is_clear else None


class BoardSample:
    """Counts duplicates from a sample: the distinct boards whose hashes are under a limit.

    The limit halves whenever the sample grows too large. All copies of a board share a hash, so
    repeated boards and single boards are sampled at the same rate.
    """

    def __init__(self) -> None:
        self._halvings = 0
        self._hashes: list[NDArray[np.uint64]] = [np.empty(0, np.uint64)]
        self._held = self._positions = 0
        self._has_repeats = False

    @property
    def is_exact(self) -> bool:
        self._compact()
        return not self._halvings

    def add(self, positions: Records) -> None:
        library, hashes = native.load(), np.empty(len(positions), np.uint64)
        count = library.c.stoker_sample_hashes(
            library.ffi.from_buffer("ChessPosition[]", positions),
            len(positions),
            self._limit,
            library.ffi.from_buffer("uint64_t[]", hashes),
        )
        self._hold(hashes[:count].copy(), len(positions))

    def merge(self, other: "BoardSample") -> None:
        self._halvings = max(self._halvings, other._halvings)
        self._has_repeats |= other._has_repeats
        self._hold(np.concatenate(other._hashes), other._positions)

    def duplicates(self) -> int:
        """How many positions repeat an earlier one."""
        self._compact()
        return max(self._positions - (self._held << self._halvings), 0) if self._has_repeats else 0

    @property
    def _limit(self) -> int:
        return (1 << 64 - self._halvings) - 1

    def _hold(self, hashes: NDArray[np.uint64], positions: int) -> None:
        self._hashes.append(hashes)
        self._held += len(hashes)
        self._positions += positions
        if self._held > 2 * _MAX_HASHES or len(self._hashes) > _MAX_ARRAYS:
            self._compact()

    def _compact(self) -> None:
        hashes = np.concatenate(self._hashes)
        hashes.sort()
        distinct = np.append(hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]])
        self._has_repeats |= len(distinct) < len(hashes)
        while (held := np.count_nonzero(distinct <= self._limit)) > _MAX_HASHES:
            self._halvings += 1
        self._hashes, self._held = [distinct[:held]], int(held)


@dataclass
class DataStats:
    """Statistics of one file, or of several together."""

    formats: set[Format] = field(default_factory=set)
    stored_bytes: int = 0
    every: Histograms = field(default_factory=Histograms)
    kept: Histograms = field(default_factory=Histograms)  # by the default filter
    boards: BoardSample = field(default_factory=BoardSample)
    games: int = 0  # counted only in PGN
    other_variants: int = 0
    bad_records: int = 0
    first_fault: str | None = None

    def merge(self, other: "DataStats") -> None:
        self.formats |= other.formats
        self.stored_bytes += other.stored_bytes
        self.every.merge(other.every)
        self.kept.merge(other.kept)
        self.boards.merge(other.boards)
        self.games += other.games
        self.other_variants += other.other_variants
        self.bad_records += other.bad_records
        self.first_fault = self.first_fault or other.first_fault

    def results(self) -> dict[str, int]:
        """Counts of results by colour, or for the side to move if a format has no colours."""
        white, black = self.every.outcomes  # by the side to move: lost, drawn, won, unknown
        if all(format.default_perspective for format in self.formats):
            lost, drawn, won, unknown = (white + black[[2, 1, 0, 3]]).tolist()
            return {"white_won": won, "drawn": drawn, "black_won": lost, "unknown": unknown}
        lost, drawn, won, unknown = (white + black).tolist()
        return {"stm_won": won, "drawn": drawn, "stm_lost": lost, "unknown": unknown}

    def as_json(self) -> dict[str, Any]:
        return {
            "format": "+".join(sorted(format.name for format in self.formats)),
            "bytes": self.stored_bytes,
            "positions": self.every.positions,
            "kept_by_filter": self.kept.positions,
            "corrupt": self.bad_records,
            "first_fault": self.first_fault,
            "other_variants": self.other_variants,
            "duplicates": self.boards.duplicates(),
            "duplicates_exact": self.boards.is_exact,
            "scale": self.kept.fit_scale(),
            "results": self.results(),
            "without_score": self.every.without_score,
            "mate_scores": self.every.mates,
            "scores": self.every.score_histogram(100),
            "pieces": {at: int(count) for at, count in enumerate(self.every.pieces) if count},
        }


def collect_stats(file: DataFile, settings: ReadingSettings, progress: ReadProgress) -> DataStats:
    """Read a whole file. `settings` must have no filter, and must skip bad records."""
    stats = DataStats({file.format}, file.path.stat().st_size)
    for block, kept in _unfiltered_and_filtered(file, settings):
        stats.every.add(block.positions)
        stats.boards.add(block.positions)
        stats.kept.add(kept.positions)
        stats.bad_records += block.bad_records
        stats.first_fault = stats.first_fault or block.first_fault
        stats.games += block.games
        stats.other_variants += block.other_variants
        progress.add(block)
    return stats


def _unfiltered_and_filtered(
    file: DataFile, settings: ReadingSettings
) -> Iterator[tuple[PositionBlock, PositionBlock]]:
    blocks = read_positions(file, settings)
    if not file.format.default_filter:
        return ((block, block) for block in blocks)
    default = settings.model_copy(update={"filter": FilterSettings()})
    return zip(blocks, read_positions(file, default), strict=True)
