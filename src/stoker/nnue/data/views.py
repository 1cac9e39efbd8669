"""Warn when a file's scores or results seem to be for the other side.

More material goes with a better score. If that holds for White with one side to move, and the
opposite holds with the other, then the file's point of view is not the one that was assumed.
"""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.errors import StokerWarning
from stoker.nnue.data.decoding import NO_RESULT, NO_SCORE, Records, lenient_decoder
from stoker.nnue.data.formats import Dialect
from stoker.nnue.data.settings import ReadingSettings

_MOST_POSITIONS = 4000
_LEAST_POSITIONS = 20  # with each side to move
_CLEAR_CORRELATION = 0.2
_CLEAR_DEVIATIONS = 3  # a correlation of n unrelated pairs has a deviation of 1/sqrt(n)
_DECISIVE_SCORE = 1000

_VALUES = np.array([1, 3, 3, 5, 9, 0, 5, 0, -1, -3, -3, -5, -9, 0, -5, 0])
_PAIR_VALUES = np.add.outer(_VALUES, _VALUES).ravel()  # of the two codes in a byte
_VIEW_NAMES = {"white": "White", "stm": "the side to move"}


class ViewCheck:
    """Gathers the doubtful files, so that a thousand of them give one warning."""

    def __init__(self, settings: ReadingSettings) -> None:
        self._settings = settings
        self._decoder = lenient_decoder(settings)
        self._doubts: dict[tuple[str, str], list[Path]] = defaultdict(list)

    def examine(self, path: Path, dialect: Dialect, head: bytes) -> None:
        if dialect.format.usual_view is None:
            return
        if dialect.format.layout == "chunks":  # make a short chunk of the first one's start
            chains = head[8:][: min(int.from_bytes(head[4:8], "little"), len(head) // 2)]
            head = b"BINP" + len(chains).to_bytes(4, "little") + chains
        positions, _ = self._decoder.decode(dialect, memoryview(head))
        positions = positions[:: len(positions) // _MOST_POSITIONS | 1]  # odd, to get both sides
        for label, missing in (("score", NO_SCORE), ("result", NO_RESULT)):
            if _is_contradicted(positions[positions[label] != missing], label):
                assumed = getattr(self._settings, f"{label}_view") or dialect.format.usual_view
                self._doubts[label, assumed].append(path)

    def warn(self) -> None:
        for (label, assumed), paths in self._doubts.items():
            other = "stm" if assumed == "white" else "white"
            more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            warnings.warn(
                f"{paths[0]}{more}: {label}s are read as being for {_VIEW_NAMES[assumed]}, but by "
                f"the material they are for {_VIEW_NAMES[other]}. "
                f"If so, set {label}_view to {other}.",
                StokerWarning,
                stacklevel=2,
            )


def _is_contradicted(positions: Records, label: str) -> bool:
    unused_codes = 32 - np.bitwise_count(positions["occupied"])  # zeros, which count as pawns
    material = _PAIR_VALUES[positions["pieces"]].sum(axis=1) - unused_codes
    values = positions[label].astype(np.float64)
    if label == "score":
        values = values.clip(-_DECISIVE_SCORE, _DECISIVE_SCORE)
    black = positions["black_to_move"]
    return _trend(material[black], values[black]) * _trend(material[~black], values[~black]) < 0


def _trend(material: NDArray[np.int64], values: NDArray[np.float64]) -> float:
    """The correlation if it is clear, and otherwise 0."""
    if len(values) < _LEAST_POSITIONS or not (spread := material.std() * values.std()):
        return 0
    correlation = float(np.mean((material - material.mean()) * (values - values.mean())) / spread)
    clear = max(_CLEAR_CORRELATION, _CLEAR_DEVIATIONS / len(values) ** 0.5)
    return correlation if abs(correlation) > clear else 0
