"""The tools' input files: training data of every format, and PGN."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from stoker.nnue.data.blocks import PositionBlock, read_positions
from stoker.nnue.data.files import DataFile, open_files
from stoker.nnue.data.settings import ReadingSettings
from stoker.nnue.tools.pgn import PgnFile, open_pgn, read_pgn
from stoker.terminal import Progress

InputFile = DataFile | PgnFile


def open_inputs(paths: Sequence[Path], settings: ReadingSettings) -> list[InputFile]:
    games = [open_pgn(path, settings) for path in paths]
    others = [path for path, pgn in zip(paths, games, strict=True) if not pgn]
    data = iter(open_files(others, settings))
    return [pgn or next(data) for pgn in games]


def read_input(file: InputFile, settings: ReadingSettings) -> Iterator[PositionBlock]:
    return read_pgn(file, settings) if isinstance(file, PgnFile) else read_positions(file, settings)


class ReadProgress(Progress):
    """A progress bar that also counts the filtered positions, bad records and skipped games."""

    def __init__(self, title: str, files: Iterable[InputFile]) -> None:
        sizes = [file.size for file in files]
        self._knows_size = None not in sizes
        super().__init__(title, sum(filter(None, sizes)) if self._knows_size else None, "positions")
        self.filtered = self.bad_records = self.other_variants = 0
        self.first_fault: str | None = None

    def add(self, block: PositionBlock) -> None:
        self.filtered += block.seen - len(block.positions)
        self.bad_records += block.bad_records
        self.first_fault = self.first_fault or block.first_fault
        self.other_variants += block.other_variants
        self.advance(len(block.data) if self._knows_size else block.seen, units=block.seen)
