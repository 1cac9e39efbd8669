"""Warn when a file's scores or results seem to be for the other side, or its scores in pawns.

More material goes with a better score. If that holds for White with one side to move, and the
opposite holds with the other, then the file's perspective is not the one that was assumed.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stoker.nnue.data.decode import Decoder, Records, c_enum
from stoker.nnue.data.formats import PGN, TEXT, Dialect

_MAX_POSITIONS = 4000
_MIN_POSITIONS = 20  # with each side to move
_CLEAR_CORRELATION = 0.2
_CLEAR_DEVIATIONS = 3  # a correlation of n unrelated pairs has a deviation of 1/sqrt(n)
_DECISIVE_SCORE = 1000
_MAX_PAWNS = 15  # scores seem to be in pawns if nine in ten are within this

_VALUES = np.array([1, 3, 3, 5, 9, 0, 5, 0, -1, -3, -3, -5, -9, 0, -5, 0])
_PAIR_VALUES = np.add.outer(_VALUES, _VALUES).ravel()  # of the two codes in a byte
_PERSPECTIVE_NAMES = {"white": "White", "stm": "the side to move"}


def check_labels(dialect: Dialect, head: bytes, decoder: Decoder) -> Iterator[str]:
    """Yield the warnings for a file that starts with `head`. `decoder` is a `lenient_decoder`."""
    if dialect.warning:
        yield dialect.warning
    if dialect.format.default_perspective is None:
        return
    if dialect.format.layout == "chunks":  # shorten the first chunk, so that it is whole
        chains = head[8:][: min(int.from_bytes(head[4:8], "little"), len(head) // 2)]
        head = b"BINP" + len(chains).to_bytes(4, "little") + chains
    positions, _ = decoder.decode(dialect, head)
    positions = positions[:: len(positions) // _MAX_POSITIONS | 1]  # odd, to get both sides
    if dialect.format == PGN and len(positions) and not len(_having(positions, "score")):
        yield (
            "no comment in its first games holds a score in a known form, such as {+0.31/14} or "
            "{[%eval 0.31]}. To train on results alone, set the filter's skip_unscored to false."
        )
    for label in ("score",) if dialect.format == PGN else ("score", "result"):
        if _is_contradicted(positions, label):
            chosen = getattr(decoder.settings, f"{label}_view")
            yield _wrong_perspective(label, chosen or dialect.format.default_perspective)
    if dialect.format == TEXT and _is_in_pawns(_having(positions, "score")):
        yield (
            "scores are read as whole centipawns, but are so small that they seem to be in pawns. "
            "If so, multiply them by 100."
        )


def _having(positions: Records, label: str) -> Records:
    """The positions whose `label` is not NO_SCORE or NO_RESULT."""
    return positions.compress(positions[label] != c_enum("no", label))


def _wrong_perspective(label: str, assumed: str) -> str:
    other = "stm" if assumed == "white" else "white"
    return (
        f"{label}s are read as being for {_PERSPECTIVE_NAMES[assumed]}, but the material suggests "
        f"that they are for {_PERSPECTIVE_NAMES[other]}. "
        f"If so, set {label}_view (--{label}-view) to {other}."
    )


def _material(positions: Records) -> NDArray[np.int64]:
    """White's lead, in pawns."""
    unused_codes = 32 - np.bitwise_count(positions["occupied"])  # zeros, which count as pawns
    return np.asarray(_PAIR_VALUES[positions["pieces"]].sum(axis=1) - unused_codes)


def _is_in_pawns(positions: Records) -> bool:
    scores = positions["score"].astype(np.float64)
    is_small = np.count_nonzero(np.abs(scores) <= _MAX_PAWNS) >= 0.9 * len(scores)
    return bool(is_small and _trend(_material(positions), scores.clip(-_MAX_PAWNS, _MAX_PAWNS)))


def _is_contradicted(positions: Records, label: str) -> bool:
    """Whether `label` rises with material for one side to move, and falls for the other."""
    positions = _having(positions, label)
    material = _material(positions)
    values = positions[label].astype(np.float64)
    if label == "score":
        values = values.clip(-_DECISIVE_SCORE, _DECISIVE_SCORE)
    black = positions["black_to_move"]
    return _trend(material[black], values[black]) * _trend(material[~black], values[~black]) < 0


def _trend(material: NDArray[np.int64], values: NDArray[np.float64]) -> float:
    """The correlation if it is significant, and otherwise 0."""
    if len(values) < _MIN_POSITIONS or not (spread := material.std() * values.std()):
        return 0
    correlation = float(np.mean((material - material.mean()) * (values - values.mean())) / spread)
    clear = max(_CLEAR_CORRELATION, _CLEAR_DEVIATIONS / len(values) ** 0.5)
    return correlation if abs(correlation) > clear else 0
