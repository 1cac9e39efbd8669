"""Writing positions in another format, and telling what that format could not hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker import native
from stoker.nnue.data.decode import Records
from stoker.nnue.data.formats import BINPACK, BULLET, MARLIN, PLAIN, RECORD_BYTES, TEXT, Format

TARGETS = {format.name: format for format in (BULLET, MARLIN, TEXT)}

_KEEP = "--keep-incomplete keeps them."
_LOSSES = {  # by the fields of EncodeReport
    "dropped_without_score": f"left out for want of a score. {_KEEP}",
    "dropped_without_result": f"left out for want of a result. {_KEEP}",
    "marked_scores": "without a score kept the mark 32002, which other trainers may take for a "
    "mate. --rule skip_unscored=true drops them.",
    "invented_zeros": "without a score got 0. Train on them with a wdl of 1.",
    "invented_draws": "without a result became draws.",
    "rounded_results": "had a result that was rounded to a loss, a draw or a win.",
    "mate_scores": "with mate scores (beyond 10000) kept them as plain numbers.",
    "castling_rights": "lost their castling rights.",
    "en_passant_squares": "lost their en passant square.",
    "long_clocks": "had their half-move clock cut to 255.",
}


class Encoder:
    def __init__(self, target: Format, keep_incomplete: bool) -> None:
        self._target, self._keep_incomplete = target, keep_incomplete
        self._library = native.load()
        self._report: Any = self._library.ffi.new("EncodeReport *")

    @property
    def written(self) -> int:
        return int(self._report.written)

    def encode(self, positions: Records, source: Format) -> bytes:
        c, buffer = self._library.c, self._library.ffi.from_buffer
        longest = c.LONGEST_ENCODING if self._target == TEXT else RECORD_BYTES
        gaps = c.GAPS_FILL if self._keep_incomplete else c.GAPS_DROP
        output = np.empty(len(positions) * longest, np.uint8)
        size = c.stoker_encode(
            getattr(c, f"FORMAT_{self._target.name.upper()}"),
            buffer("ChessPosition[]", positions.data),
            len(positions),
            c.GAPS_MARK if source in (BINPACK, PLAIN) else gaps,
            buffer("uint8_t[]", output.data),
            self._report,
        )
        return output[:size].tobytes()

    def losses(self) -> list[tuple[int, str]]:
        """How many positions each thing happened to."""
        return [(getattr(self._report, name), what) for name, what in _LOSSES.items()]


def format_notes(sources: Sequence[Format], target: Format, is_filtered: bool) -> list[str]:
    """What holds for every position that goes from one of these formats to the other."""
    notes = []
    if target == BULLET and any(source.usual_view for source in sources):
        notes.append("bulletformat has no colours or move counters.")
    if target != BULLET and not all(source.usual_view for source in sources):
        notes.append("Positions without colours are written with White to move, at move 1.")
    if not is_filtered and any(source.usual_filter for source in sources):
        notes.append(
            "The moves are gone, so captures can't be filtered later. To train, give --filter."
        )
    return notes
