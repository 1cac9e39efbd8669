"""FASTA files, read one record at a time."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from stoker.esm.data.findings import Findings, shortened
from stoker.esm.data.sequences import Protein, make_protein
from stoker.reading import read_lines

_COMMENT = (";", "#")


class Record(NamedTuple):
    id: str  # the first word of the header
    header: str
    line: int
    pieces: Iterator[tuple[int, str]]  # the sequence's lines, until the next record is read


def first_line(path: Path) -> tuple[int, str]:
    """The first that is no comment, and its number. It is empty if the file has none."""
    with closing(_content(path)) as lines:
        return next(lines, (0, ""))


def read_fasta(findings: Findings) -> Iterator[Protein]:
    for record in read_records(findings):
        if protein := make_protein(record.id, record.line, record.pieces, findings):
            yield protein


def read_records(findings: Findings) -> Iterator[Record]:
    headers_seen = 0

    def record_of(line: tuple[int, str]) -> int:
        nonlocal headers_seen
        headers_seen += line[1].startswith(">")
        return headers_seen

    for _, lines in groupby(_content(findings.path), record_of):
        yield _record(lines, findings)


def _record(lines: Iterator[tuple[int, str]], findings: Findings) -> Record:
    number, header = next(lines)
    if not header.startswith(">"):
        problem = f"expected a FASTA header such as '>P12345', found {shortened(header)!r}."
        raise findings.error(number, f"{problem} Start the file with one.")
    words = header[1:].split(maxsplit=1)
    if not words:
        raise findings.error(number, "expected an id after '>', found none. Add one.")
    return Record(words[0], header, number, lines)


def _content(path: Path) -> Generator[tuple[int, str], None, None]:
    for number, line in read_lines(path):
        text = line.strip().removesuffix("\x1a")  # DOS ends a file with it
        if text and not text.startswith(_COMMENT):
            yield number, text
