"""The tools' input files: finding them, and showing the progress through them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from stoker.nnue.data.blocks import PositionBlock
from stoker.nnue.data.files import DataFile, Listing
from stoker.terminal import Progress, say


def find_inputs(entries: Sequence[str]) -> list[Path]:
    """As `find_files`, and say which files are passed over."""
    listing = Listing(entries)
    for line in listing.describe_skipped():
        say(line)
    return listing.files


class ReadProgress(Progress):
    """A progress bar that also counts the filtered positions, bad records and skipped games."""

    def __init__(self, title: str, files: Iterable[DataFile]) -> None:
        super().__init__(title, sum(file.size for file in files), "positions")
        self.filtered = self.bad_records = self.other_variants = 0
        self.first_fault: str | None = None

    def add(self, block: PositionBlock) -> None:
        self.filtered += block.seen - len(block.positions)
        self.bad_records += block.bad_records
        self.first_fault = self.first_fault or block.first_fault
        self.other_variants += block.other_variants
        self.advance(len(block.data), units=block.seen)
