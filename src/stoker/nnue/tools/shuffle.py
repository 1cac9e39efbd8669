"""Shuffling the positions of any inputs into one file."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from stoker.nnue.data.blocks import Block, BlockReader, describe_fault, fault_error
from stoker.nnue.data.decode import POSITION, Decoder, filter_rules
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.formats import BULLET, RECORD_BYTES, TEXT, Format
from stoker.nnue.data.positions import PositionBlock
from stoker.nnue.data.settings import ReadingSettings
from stoker.nnue.tools.convert import Conversion, open_output
from stoker.nnue.tools.encoding import TARGETS
from stoker.nnue.tools.inputs import Input
from stoker.nnue.tools.piles import FixedRecords, Items, Lines, Shuffler
from stoker.terminal import Progress


def plan_shuffle(
    files: Sequence[Input], target: Format | None, settings: ReadingSettings, keep_incomplete: bool
) -> Conversion:
    """Without a `target`, the files keep their format if they share one that can be written."""
    formats = {file.format for file in files}
    target = target or (
        files[0].format if formats <= {*TARGETS.values()} and len(formats) == 1 else BULLET
    )
    is_unchanged = formats == {target} and not (
        filter_rules(settings.filter, target) or settings.score_view or settings.result_view
    )
    if is_unchanged and _read_alike(cast(Sequence[DataFile], files)):
        return _Copy(files, target, settings)
    return Conversion(files, target, settings, keep_incomplete)


def shuffle(conversion: Conversion, output: Path, memory: int, seed: int) -> None:
    is_text = conversion.target == TEXT
    with (
        open_output(output) as file,
        TemporaryDirectory(".partial", ".piles.", output.resolve().parent) as folder,
        closing(conversion.pieces()) as pieces,
    ):
        shuffler = Shuffler(_items_of(conversion.target), memory, seed)
        shuffled = shuffler.shuffle(pieces, Path(folder, "pile"))
        first = next(shuffled)  # by which time all has been read, and the total is known
        with Progress("Writing", conversion.written, "positions") as progress:
            for piece in chain([first], shuffled):
                file.write(piece)
                progress.advance(piece.count(b"\n") if is_text else len(piece) // RECORD_BYTES)


class _Copy(Conversion):
    """Sound records and lines exactly as they are, with their spare bytes and further columns."""

    _copied = 0

    @property
    def written(self) -> int:
        return self._copied

    def _pieces_of(self, file: Input) -> Iterator[bytes]:
        file, decoder = cast(DataFile, file), Decoder(self.settings, POSITION)
        with BlockReader() as reader:
            for index in range(file.blocks):
                yield self._sound_part(reader.read(file, index), decoder)

    def _sound_part(self, block: Block, decoder: Decoder) -> bytes:
        dialect, kind, data = block.file.dialect, _items_of(self.target), bytes(block.data)
        positions, report = decoder.decode(dialect, block.data)
        if report.fault and not self.settings.skip_bad:
            raise fault_error(block, report)
        is_first = report.fault and not self._intake.first_fault
        fault = describe_fault(block, report) if is_first else None
        self._intake.add(
            PositionBlock(positions, len(data), report.seen, report.bad_records, fault)
        )
        self._copied += report.kept
        items = kind.split(data.replace(codecs.BOM_UTF8, b"") if self.target == TEXT else data)
        if len(items) > report.kept:
            items = items[[decoder.count(dialect, memoryview(bytes(i))).kept > 0 for i in items]]
        return kind.join(items)


def _items_of(format: Format) -> Items:
    return Lines() if format == TEXT else FixedRecords()


def _read_alike(files: Sequence[DataFile]) -> bool:
    """Whether a line would mean the same in any of them, and at any place. A heading can't move."""
    return all(file.dialect == files[0].dialect and not file.edges[0] for file in files)
