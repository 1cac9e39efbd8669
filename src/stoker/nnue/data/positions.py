"""Whole positions in file order, for tools that describe or convert data."""

from collections.abc import Iterator
from dataclasses import dataclass

from stoker.nnue.data.blocks import BlockReader, describe_fault, fault_error
from stoker.nnue.data.decode import POSITION, Decoder, Records
from stoker.nnue.data.files import DataFile
from stoker.nnue.data.permutation import derive_seed
from stoker.nnue.data.settings import ReadingSettings


@dataclass(frozen=True)
class PositionBlock:
    positions: Records  # of dtype POSITION: those that the filter keeps
    size: int  # bytes read, of the file's `size`
    seen: int  # sound positions, before the filter
    bad_records: int
    first_fault: str | None  # the place and cause, in the first block that has a bad record


def read_positions(file: DataFile, settings: ReadingSettings) -> Iterator[PositionBlock]:
    """Decode a file from `open_files`, a few megabytes at a time."""
    decoder = Decoder(settings, POSITION)
    any_bad = False
    with BlockReader() as reader:
        for index in range(file.blocks):
            block = reader.read(file, index)
            seed = derive_seed(file.checksum, index)
            positions, report = decoder.decode(file.dialect, block.data, seed)
            if report.fault and not settings.skip_bad:
                raise fault_error(block, report)
            fault = describe_fault(block, report) if report.fault and not any_bad else None
            any_bad |= bool(fault)
            yield PositionBlock(positions, len(block.data), report.seen, report.bad_records, fault)
