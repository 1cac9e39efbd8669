"""Tables of sequences as spreadsheets save them: any separator, a title, headers in any case."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from stoker.errors import DataError
from stoker.esm.findings import Findings, shortened
from stoker.esm.proteins import Protein, make_protein
from stoker.reading import read_lines

# The headers under which each column is looked for, the likeliest first.
USUAL_HEADERS = {
    "sequence": ("sequence", "seq", "protein_sequence", "aa_sequence", "aa_seq", "sequences"),
    "id": ("id", "accession", "entry", "protein_id", "sequence_id", "seq_id", "identifier", "name"),
    "label": ("label", "target", "labels", "class", "value", "y"),
    "split": ("set", "split"),
}
# "Na", "none" and "-" are not here: each is a class in somebody's table.
_MISSING = frozenset(["?", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"])

_SEPARATORS = "\t;,|"
_MOST_LINES_ABOVE_HEADER = 100


class Row(NamedTuple):
    protein: Protein
    label: str  # empty if it is missing
    split: str | None  # None if the table has no such column
    separator: str


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]


def read_table(
    path: Path, findings: Findings, named: Mapping[str, str], *, labelled: bool
) -> Iterator[Row]:
    """`named` gives the headers of those columns that go by none of the usual ones."""
    lines = read_lines(path)
    top = list(islice(lines, _MOST_LINES_ABOVE_HEADER))
    wanted = _headers_for("sequence", named, labelled)
    header = _find_header(top, wanted)
    if header is None:
        first = next((repr(shortened(line, 80)) for _, line in top if line.strip()), "nothing")
        raise DataError(
            f"{path}: expected a table with a column headed {wanted[0]!r}, found {first}. "
            "Add that header, or give the column's name as data.sequence_column."
        )
    columns = _find_columns(header, named, labelled, findings)
    below = (line for _, line in chain(top[header.line :], lines))
    for number, cells in _rows(below, header, findings):
        values = {role: cells[index] for role, index in columns.items()}
        name = values.pop("id", "") or f"line_{number}"
        values = {role: "" if cell in _MISSING else cell for role, cell in values.items()}
        if protein := make_protein(name, number, [(number, values["sequence"])], findings):
            yield Row(protein, values.get("label", ""), values.get("split"), header.separator)


def is_table(path: Path, named: Mapping[str, str]) -> bool:
    top = list(islice(read_lines(path), _MOST_LINES_ABOVE_HEADER))
    return _find_header(top, _headers_for("sequence", named, labelled=False)) is not None


def _key(header: str) -> str:
    return re.sub(r"[\W_]+", "", header.casefold()) or header


def _headers_for(role: str, named: Mapping[str, str], labelled: bool) -> tuple[str, ...]:
    """A table to predict for may have the training table's headers, or else the usual ones."""
    if role not in named:
        return USUAL_HEADERS[role]
    return (named[role],) if labelled else (named[role], *USUAL_HEADERS[role])


def _find_header(top: list[tuple[int, str]], wanted: tuple[str, ...]) -> _Header | None:
    """The first line with a sequence column, split by the separator that gives the most cells."""
    keys = set(map(_key, wanted))
    for number, line in top:
        readings = [
            _Header(number, separator, [cell.strip() for cell in cells])
            for separator in _SEPARATORS
            for cells in csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True)
            if keys.intersection(map(_key, cells))
        ]
        best = max(readings, key=lambda reading: len(reading.cells), default=None)
        # A title may be that one word, too.
        if best and (sum(map(bool, best.cells)) > 1 or not _has_header(top[number:], keys)):
            return best
    return None


def _has_header(lines: list[tuple[int, str]], keys: set[str]) -> bool:
    rows = (re.split(f"[{_SEPARATORS}]", line) for _, line in lines)
    return any(len(cells) > 1 and keys.intersection(map(_key, cells)) for cells in rows)


def _find_columns(
    header: _Header, named: Mapping[str, str], labelled: bool, findings: Findings
) -> dict[str, int]:
    keys = [_key(cell) for cell in header.cells]
    columns: dict[str, int] = {}
    for role in USUAL_HEADERS if labelled else ("sequence", "id"):
        taken = {_key(name) for other, name in named.items() if other != role}
        found = [
            name for name in _headers_for(role, named, labelled) if _key(name) in set(keys) - taken
        ]
        if found and keys.count(_key(found[0])) > 1:
            problem = f"expected one column headed {found[0]!r}, found several. Rename the others."
            raise findings.error(header.line, problem)
        if found:
            columns[role] = keys.index(_key(found[0]))
    others = [index for index, key in enumerate(keys) if key and index not in columns.values()]
    if labelled and "label" not in named and len(others) == 1:
        columns.setdefault("label", others[0])
    if labelled and (missing := sorted({"label", *named} - columns.keys())):
        role = missing[0]
        raise findings.error(
            header.line,
            f"expected a column headed {_headers_for(role, named, labelled)[0]!r}, found "
            f"{shortened(', '.join(header.cells), 200)}. Set data.{role}_column to one of those.",
        )
    return columns


def _rows(
    lines: Iterable[str], header: _Header, findings: Findings
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts, and with at least the header's cells."""
    ended = (f"{line.rstrip(' ')}\n".lstrip("\x1a") for line in lines)
    reader = csv.reader(ended, delimiter=header.separator, skipinitialspace=True, strict=True)
    number, width = header.line + 1, len(header.cells)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (width - len(row))
            if any(cells[width:]):
                raise findings.error(
                    number,
                    f"expected {width} cells, as in the header, found {len(cells)}. Put quotes "
                    f"around a cell that has {header.separator!r} in it.",
                )
            if any(cells) and cells != header.cells:  # joined files repeat their header
                yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        problem = f"could not read this row ({error}). Check that its quotes are in pairs."
        raise findings.error(number, problem) from error
