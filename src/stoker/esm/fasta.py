"""FASTA files, read one record at a time."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path

from stoker.esm.findings import Findings, shortened
from stoker.esm.proteins import Protein, make_protein
from stoker.reading import read_lines

_COMMENT = (";", "#")


def is_fasta(path: Path) -> bool:
    with closing(_content(path)) as lines:
        return next(lines, (0, ""))[1].startswith(">")


def read_fasta(path: Path, findings: Findings) -> Iterator[Protein]:
    """An id is the first word of its header."""
    headers_seen = 0

    def record_of(line: tuple[int, str]) -> int:
        nonlocal headers_seen
        headers_seen += line[1].startswith(">")
        return headers_seen

    records = (_read_record(lines, findings) for _, lines in groupby(_content(path), record_of))
    return filter(None, records)


def _read_record(lines: Iterator[tuple[int, str]], findings: Findings) -> Protein | None:
    number, header = next(lines)
    if not header.startswith(">"):
        raise findings.error(
            number,
            "expected a FASTA header such as '>P12345', or a table with a column headed "
            f"'sequence', found {shortened(header)!r}.",
        )
    words = header[1:].split(maxsplit=1)
    if not words:
        raise findings.error(number, "expected an id after '>', found none. Add one.")
    return make_protein(words[0], number, lines, findings)


def _content(path: Path) -> Generator[tuple[int, str], None, None]:
    for number, line in read_lines(path):
        text = line.strip().removesuffix("\x1a")  # DOS ends a file with it
        if text and not text.startswith(_COMMENT):
            yield number, text
