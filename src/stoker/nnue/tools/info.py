"""Counting what data holds, in memory that doesn't grow with it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import native
from stoker.nnue.data.decode import Records
from stoker.nnue.data.formats import Format
from stoker.nnue.data.positions import PositionBlock
from stoker.nnue.data.settings import FilterSettings, ReadingSettings
from stoker.nnue.tools.inputs import Input, Intake, read_input
from stoker.nnue.tools.pgn import PgnBlock

# Tally, in csrc/nnue/tools/chess_tools_api.h
_TALLY = np.dtype(
    [
        ("outcomes", "i8", (2, 4)),
        ("pieces", "i8", 33),
        ("scores", "i8", (4, 2048)),
        ("mates", "i8", 2),
        ("without_score", "i8"),
    ]
)
_SCORE_STEP = 10
_LEAST_SCORES = _SCORE_STEP * np.arange(-1024, 1024)  # of each bin
_MOST_HASHES, _MOST_ARRAYS = 1 << 21, 1 << 12
_SCALES = np.geomspace(10, 10_000, 700)
_LEAST_TO_FIT = 200  # positions with a score and a result


class Tally:
    """Histograms, with scores and results for the side to move."""

    def __init__(self) -> None:
        self._words = np.zeros(_TALLY.itemsize // 8, np.int64)
        [counts] = self._words.view(_TALLY)
        self.outcomes, self.pieces = counts["outcomes"], counts["pieces"]
        self._counts = counts

    def add(self, positions: Records) -> None:
        library = native.load()
        library.c.stoker_tally(
            library.ffi.from_buffer("ChessPosition[]", positions.data),
            len(positions),
            library.ffi.from_buffer("Tally *", self._words.data),
        )

    def merge(self, other: "Tally") -> None:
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
        """Counts by the least score of each bin, mates aside. `width` is a multiple of 10."""
        counts = self._counts["scores"].sum(axis=0)
        histogram: dict[int, int] = {}
        for least, count in zip(_LEAST_SCORES[counts > 0], counts[counts > 0], strict=True):
            start = int(least) // width * width
            histogram[start] = histogram.get(start, 0) + int(count)
        return histogram

    def fit_scale(self) -> int | None:
        """The scale at which `sigmoid(score/scale)` foretells results with the least squared error.

        None if there are too few, or if the scores say next to nothing about the results.
        """
        lost, drawn, won, _ = self._counts["scores"]
        counts = lost + drawn + won
        if counts.sum() < _LEAST_TO_FIT:
            return None
        used = counts > 0
        scores = _LEAST_SCORES[used] + (_SCORE_STEP - 1) / 2
        leads = np.tanh(scores / (2 * _SCALES[:, None]))  # 2*sigmoid - 1, as results are -1, 0, 1
        gains = (leads * (2 * (won - lost)[used] - leads * counts[used])).sum(axis=1)
        best = int(gains.argmax())
        is_clear = 0 < best < len(_SCALES) - 1 and gains[best] > 0.01 * (won + lost).sum()
        return round(_SCALES[best]) if is_clear else None


class BoardSample:
    """The distinct boards whose hashes are under a limit, which halves when they grow too many.

    All copies of a board share a hash, so the sample is as good for repeats as for single boards.
    """

    def __init__(self) -> None:
        self._halvings = 0
        self._hashes: list[NDArray[np.uint64]] = [np.empty(0, np.uint64)]
        self._held = self._positions = 0
        self._has_repeats = False

    @property
    def is_exact(self) -> bool:
        return not self._halvings

    def add(self, positions: Records) -> None:
        library, hashes = native.load(), np.empty(len(positions), np.uint64)
        count = library.c.stoker_sample_hashes(
            library.ffi.from_buffer("ChessPosition[]", positions.data),
            len(positions),
            self._limit,
            library.ffi.from_buffer("uint64_t[]", hashes.data),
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
        if self._held > 2 * _MOST_HASHES or len(self._hashes) > _MOST_ARRAYS:
            self._compact()

    def _compact(self) -> None:
        hashes = np.concatenate(self._hashes)
        hashes.sort()
        distinct = np.append(hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]])
        self._has_repeats |= len(distinct) < len(hashes)
        while (held := np.count_nonzero(distinct <= self._limit)) > _MOST_HASHES:
            self._halvings += 1
        self._hashes, self._held = [distinct[:held]], int(held)


@dataclass
class Census:
    """Of one file, or of several together."""

    formats: set[Format] = field(default_factory=set)
    stored_bytes: int = 0
    every: Tally = field(default_factory=Tally)
    kept: Tally = field(default_factory=Tally)  # by the usual filter
    boards: BoardSample = field(default_factory=BoardSample)
    games: int = 0  # of PGN
    other_variants: int = 0
    corrupt: int = 0
    first_fault: str | None = None

    def merge(self, other: "Census") -> None:
        self.formats |= other.formats
        self.stored_bytes += other.stored_bytes
        self.every.merge(other.every)
        self.kept.merge(other.kept)
        self.boards.merge(other.boards)
        self.games += other.games
        self.other_variants += other.other_variants
        self.corrupt += other.corrupt
        self.first_fault = self.first_fault or other.first_fault

    def results(self) -> dict[str, int]:
        """By colour, or for the side to move where a format has no colours."""
        white, black = self.every.outcomes
        if all(format.usual_view for format in self.formats):
            names, counts = ("black_won", "drawn", "white_won"), white + black[[2, 1, 0, 3]]
        else:
            names, counts = ("stm_lost", "drawn", "stm_won"), white + black
        return {name: int(counts[at]) for at, name in [*enumerate(names)][::-1]} | {
            "unknown": int(counts[3])
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "format": "+".join(sorted(format.name for format in self.formats)),
            "bytes": self.stored_bytes,
            "positions": self.every.positions,
            "kept_by_filter": self.kept.positions,
            "corrupt": self.corrupt,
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


def take_census(file: Input, settings: ReadingSettings, intake: Intake) -> Census:
    """`settings` has no filter, and skips bad records."""
    census = Census({file.format}, file.path.stat().st_size)
    for block, kept in _with_usual_filter(file, settings):
        census.every.add(block.positions)
        census.boards.add(block.positions)
        census.kept.add(kept.positions)
        census.corrupt += block.bad_records
        census.first_fault = census.first_fault or block.first_fault
        if isinstance(block, PgnBlock):
            census.games += block.games
            census.other_variants += block.other_variants
        intake.add(block)
    return census


def _with_usual_filter(
    file: Input, settings: ReadingSettings
) -> Iterator[tuple[PositionBlock, PositionBlock]]:
    blocks = read_input(file, settings)
    if not file.format.usual_filter:
        return ((block, block) for block in blocks)
    usual = settings.model_copy(update={"filter": FilterSettings()})
    return zip(blocks, read_input(file, usual), strict=True)
