"""Convert any inputs to one file of bulletformat, marlinformat, text or viriformat."""

import gzip
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from stoker import native
from stoker.errors import DataError
from stoker.nnue.data.blocks import PositionBlock, read_positions
from stoker.nnue.data.decode import c_enum, filter_rules
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.formats import (
    BINPACK,
    BULLET,
    MARLIN,
    PGN,
    PLAIN,
    RECORD_BYTES,
    TEXT,
    VIRI,
    Format,
)
from stoker.nnue.data.settings import ReadingSettings
from stoker.nnue.tools.inputs import ReadProgress
from stoker.reading import zstd  # type: ignore[attr-defined]
from stoker.terminal import format_bytes, format_table
from stoker.writing import atomic_path

POSITION_TARGETS = {format.name: format for format in (BULLET, MARLIN, TEXT)}
TARGETS = POSITION_TARGETS | {VIRI.name: VIRI}

_WITH_MOVES = (VIRI, BINPACK, PLAIN, PGN)
_KEEP = "--keep-incomplete keeps them."
_LOSSES = {  # by the fields of EncodeReport
    "dropped_without_score": f"had no score and were left out. {_KEEP}",
    "dropped_without_result": f"had no result and were left out. {_KEEP}",
    "dropped_without_move": "had no move, which viriformat needs, and were left out.",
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
_TITLES = {BULLET: BULLET.title, MARLIN: MARLIN.title, TEXT: "text", VIRI: VIRI.title}


class Conversion:
    """Reads the files and encodes their positions, in pieces of whole records or lines."""

    def __init__(
        self,
        files: Sequence[DataFile],
        target: Format,
        settings: ReadingSettings,
        keep_incomplete: bool,
    ) -> None:
        for file in files:
            if target == VIRI and file.format not in _WITH_MOVES:
                raise DataError(
                    f"{file.path}: expected games, to write as viriformat, found positions without "
                    "moves. Convert it to marlin, bullet or text."
                )
        self.files, self.target, self.settings = files, target, settings
        self._keep_incomplete, self._library = keep_incomplete, native.load()
        self._report = self._library.ffi.new("EncodeReport *")
        self._progress = ReadProgress("Reading", files)

    @property
    def written(self) -> int:
        return int(self._report.written)

    def pieces(self) -> Generator[bytes, None, None]:
        with self._progress:
            for file in self.files:
                for block in read_positions(file, self.settings):
                    self._progress.add(block)
                    yield self._encode(block, file)
        if not self.written:
            raise DataError("\n".join(["No position is left to write.", *self._losses()]))

    def summary(self, output: Path) -> str:
        size = format_bytes(output.stat().st_size)
        games = f" in {self._report.games:,} games" if self.target == VIRI else ""
        head = (
            f"Wrote {self.written:,} positions{games} to {output} ({_TITLES[self.target]}, {size})."
        )
        return "\n".join([head, *self._losses(), *self._notes()])

    def _encode(self, block: PositionBlock, file: DataFile) -> bytes:
        c, buffer = self._library.c, self._library.ffi.from_buffer
        max_bytes = RECORD_BYTES if self.target.layout == "records" else c.MAX_ENCODED_BYTES
        missing = c.MISSING_FILL if self._keep_incomplete else c.MISSING_DROP
        output = np.empty(len(block.positions) * max_bytes, np.uint8)
        size = c.stoker_encode(
            c_enum("format", self.target.name),
            buffer("ChessPosition[]", block.positions),
            len(block.positions),
            c.MISSING_MARK if file.format in (BINPACK, PLAIN) else missing,
            buffer("uint8_t[]", output),
            self._report,
        )
        return output[:size].tobytes()

    def _losses(self) -> list[str]:
        progress = self._progress
        counts = [
            (progress.filtered, "left out by the filter."),
            (progress.other_variants, "games of other variants left out."),
            (progress.bad_records, f"damaged records or games left out. {progress.first_fault}"),
            *((getattr(self._report, name), what) for name, what in _LOSSES.items()),
        ]
        rows = [("", f"{count:,}", what) for count, what in counts if count]
        return format_table(rows, right={1}).splitlines()

    def _notes(self) -> Iterator[str]:
        """Notes on the losses that affect every position converted between these formats."""
        sources, filter = [file.format for file in self.files], self.settings.filter
        is_filtered = any(filter_rules(filter, source) for source in sources)
        if self.target == VIRI:
            if is_filtered:
                yield (
                    "The filter cut the games into parts, which a holdout takes for separate "
                    "games. Training filters viriformat itself."
                )
            return
        if self.target == BULLET and any(source.default_perspective for source in sources):
            yield "bulletformat has no colours or move counters."
        if self.target != BULLET and not all(source.default_perspective for source in sources):
            yield "Positions without colours are written with White to move, at move 1."
        if not is_filtered and any(source.default_filter for source in sources):
            yield (
                "The moves are gone, so captures can't be filtered later. To train, give --filter."
            )
        if filter.usual and not is_filtered:
            yield "This format has no default filter. Set your own with --rule."


def convert(conversion: Conversion, output: Path) -> None:
    with open_output(output) as file, closing(conversion.pieces()) as pieces:
        file.writelines(pieces)


@contextmanager
def open_output(output: Path) -> Iterator[BufferedIOBase]:
    """Open a file for atomic writing, compressed if its name ends in .gz or .zst."""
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
