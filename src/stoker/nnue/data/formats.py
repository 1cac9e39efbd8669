"""The formats of training data, and what is usual for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

RECORD_BYTES = 32

Columns = Literal["score_result", "result_score", "result", "score"]


@dataclass(frozen=True)
class Format:
    name: str  # as commands and JSON spell it
    title: str  # as messages do
    layout: Literal["records", "games", "chunks", "lines"]
    position_bytes: int  # about how much of a file gives one position after the usual filter
    usual_view: Literal["white", "stm"] | None  # None where the format has no colours
    usual_filter: Mapping[str, int] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Dialect:
    """A format, with what its first lines showed about the numbers in a text file."""

    format: Format
    columns: Columns = "score_result"
    signed_results: bool = False  # -1, 0 and 1, rather than 0, 0.5 and 1


# Formats that hold whole games need a filter. Writers of the others have applied theirs.
_QUIET = {"min_ply": 16, "skip_checks": True, "skip_captures": True, "skip_promotions": True}
_VIRI_FILTER = {**_QUIET, "max_score": 31338, "min_pieces": 4}  # the viriformat library's
_STOCKFISH_FILTER = {**_QUIET, "max_score": 10000, "skip_castling": True, "skip_unscored": True}

BULLET = Format("bullet", "bulletformat", "records", RECORD_BYTES, None)
FORGE = Format("forge", "early forge data", "records", RECORD_BYTES, None)
MARLIN = Format("marlin", "marlinformat", "records", RECORD_BYTES, "white")
VIRI = Format("viri", "viriformat", "games", 7, "white", _VIRI_FILTER)
BINPACK = Format("binpack", "binpack", "chunks", 4, "stm", _STOCKFISH_FILTER)
PLAIN = Format("plain", "Stockfish plain text", "lines", 160, "stm", _STOCKFISH_FILTER)
TEXT = Format("text", "a FEN with a score or a result", "lines", 60, "white")
