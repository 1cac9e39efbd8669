"""From any inputs to one file of bulletformat, marlinformat or text."""

import gzip
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np

from stoker import native
from stoker.errors import DataError
from stoker.nnue.data.decode import Records, filter_rules
from stoker.nnue.data.formats import BINPACK, BULLET, MARLIN, PLAIN, RECORD_BYTES, TEXT, Format
from stoker.nnue.data.settings import ReadingSettings
from stoker.nnue.tools.inputs import Input, Intake, read_input
from stoker.reading import zstd  # type: ignore[attr-defined]
from stoker.terminal import format_bytes, format_table
from stoker.writing import atomic_path

_TITLES = {BULLET: BULLET.title, MARLIN: MARLIN.title, TEXT: "text"}


class Conversion:
    """The encoded positions, in pieces that each hold whole records or lines."""

    def __init__(
        self,
        files: Sequence[Input],
        target: Format,
        settings: ReadingSettings,
        keep_incomplete: bool = False,
    ) -> None:
        self.files, self.target, self.settings = files, target, settings
        self._encoder = Encoder(target, keep_incomplete)
        self._intake = Intake("Reading", files)

    @property
    def written(self) -> int:
        return self._encoder.written

    def pieces(self) -> Generator[bytes, None, None]:
        with self._intake:
            for file in self.files:
                yield from self._pieces_of(file)
        if not self.written:
            raise DataError("\n".join(["No position is left to write.", *self._remarks()]))

    def summary(self, output: Path) -> str:
        size = format_bytes(output.stat().st_size)
        head = f"Wrote {self.written:,} positions to {output} ({_TITLES[self.target]}, {size})."
        return "\n".join([head, *self._remarks(), *self._notes()])

    def _pieces_of(self, file: Input) -> Iterator[bytes]:
        for block in read_input(file, self.settings):
            self._intake.add(block)
            yield self._encoder.encode(block.positions, file.format)

    def _remarks(self) -> list[str]:
        intake = self._intake
        counts = [
            (intake.filtered, "left out by the filter."),
            (intake.other_variants, "games of other variants than chess left out."),
            (intake.bad_records, f"damaged records or games left out. {intake.first_fault}"),
            *self._encoder.losses(),
        ]
        rows = [("", f"{count:,}", what) for count, what in counts if count]
        return format_table(rows, right={1}).splitlines()

    def _notes(self) -> list[str]:
        sources, filter = [file.format for file in self.files], self.settings.filter
        is_filtered = any(filter_rules(filter, source) for source in sources)
        notes = format_notes(sources, self.target, is_filtered)
        if filter.usual and not is_filtered:
            notes.append("This format has no usual filter. Set your own with --rule.")
        return notes


def convert(conversion: Conversion, output: Path) -> None:
    with open_output(output) as file, closing(conversion.pieces()) as pieces:
        file.writelines(pieces)


@contextmanager
def open_output(output: Path) -> Iterator[BufferedIOBase]:
    """A file that takes its name only once it is whole. It is compressed if the name says so."""
    with atomic_path(output) as partial, partial.open("wb") as file:
        if output.suffix.lower() == ".gz":
            with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as compressed:
                yield compressed
        elif output.suffix.lower() == ".zst":
            checked: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}
            with zstd.ZstdFile(file, "wb", options=checked) as compressed:
                yield compressed
        else:
            yield file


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
