"""Tables of sequences as spreadsheets save them: any separator, a title, headers in any case."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from stoker.errors import DataError
from stoker.esm.data.sequences import InputFile, Protein, make_protein
from stoker.messages import shorten
from stoker.reading import read_lines

# The headers under which each column is looked for, the likeliest first.
DEFAULT_HEADERS = {
    "sequence": (
        *("sequence", "seq", "protein_sequence", "aa_sequence", "aa_seq", "sequences"),
        "mutated_sequence",
    ),
    "id": (
        *("id", "accession", "entry", "protein_id", "sequence_id", "seq_id", "identifier"),
        *("uniprot", "uniprot_id", "uniprot_accession", "entry_name", "name", "protein"),
    ),
    "label": ("label", "target", "labels", "class", "value", "y", "DMS_score"),
    "split": ("set", "split"),
    "validation": ("validation",),
    "mask": ("mask",),
}
_SECOND_SEQUENCE = re.compile(r"(protein|aa)?seq(uence)?[b2]|(second|partner)seq(uence)?")
# At least 20 residues of at least 11 kinds, which DNA and labels of structure don't have.
_PROTEIN, _MIN_KINDS = re.compile(r"[ACDEFGHIKLMNPQRSTVWXY]{20,}"), 11
# "Na", "none" and "-" are not here: each is a class in somebody's table.
# A cell that starts with # is a spreadsheet's formula error, such as #DIV/0! or the German #NV.
_MISSING = re.compile(r"\?|NA|na|#?N/A|n/a|NaN|nan|NULL|null|#NV|#[A-Z/0]+[!?]")

_SEPARATORS = "\t;,|"
_MAX_LINES_ABOVE_HEADER = 100

Rows = Iterator[tuple[int, list[str]]]  # each row's line and cells


class TableRow(NamedTuple):
    id: str
    line: int
    sequence: str  # as it is written
    label: str  # empty if it is missing
    split: str | None  # None if the table has no such column
    separator: str
    validation: str | None = None  # FLIP's mark of the training rows that are held out
    mask: str | None = None
    second_sequence: str | None = None  # the header of a column that says that it has one

    def protein(self, file: InputFile) -> Protein | None:
        return make_protein(self.id, self.line, [(self.line, self.sequence)], file)


class Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]

    def find(self, names: Iterable[str]) -> int | None:
        """The column of the first of `names` that heads one."""
        keys = list(map(_key, self.cells))
        return next((keys.index(key) for key in map(_key, names) if key in keys), None)


def read_table(
    file: InputFile, named: Mapping[str, str], *, labelled: bool, by_id: bool = False
) -> Iterator[TableRow]:
    """`named` gives the headers of those columns that have none of the default ones.

    With `by_id`, the sequences are elsewhere, and the table needs ids instead.
    """
    role = "id" if by_id else "sequence"
    wanted = _headers_for(role, named, labelled)
    header, rows = open_table(file, wanted)
    if header is None:
        raise _no_header_error(file.path, role, wanted[0])
    columns = _find_columns(header, named, labelled, file)
    unused = {
        index: cell for index, cell in enumerate(header.cells) if index not in columns.values()
    }
    second = next(
        (cell for cell in unused.values() if _SECOND_SEQUENCE.fullmatch(_key(cell))), None
    )
    if not by_id and "sequence" not in named:
        rows = _note_other_proteins(rows, unused, columns["sequence"], file)
    for number, cells in rows:
        values = {role: cells[index] for role, index in columns.items()}
        name = values.pop("id", "") or f"line_{number}"
        values = {role: unless_missing(cell) for role, cell in values.items()}
        yield TableRow(
            name,
            number,
            values.get("sequence", ""),
            values.get("label", ""),
            values.get("split"),
            header.separator,
            values.get("validation"),
            values.get("mask"),
            second,
        )


def open_table(file: InputFile, wanted: tuple[str, ...]) -> tuple[Header | None, Rows]:
    """The first header with a wanted column, if there is one, and the rows below it."""
    lines = read_lines(file.path)
    top = list(islice(lines, _MAX_LINES_ABOVE_HEADER))
    if (header := _find_header(top, wanted)) is None:
        return None, iter(())
    return header, _rows((line for _, line in chain(top[header.line :], lines)), header, file)


def unless_missing(cell: str) -> str:
    return "" if _MISSING.fullmatch(cell) else cell


def _note_other_proteins(rows: Rows, unused: Mapping[int, str], own: int, file: InputFile) -> Rows:
    """Yield the rows, and warn of an unused column of proteins, unless it repeats a wild type."""
    firsts: dict[int, str] = {}
    for number, cells in rows:
        for index, name in unused.items():
            cell = cells[index]
            is_protein = _PROTEIN.fullmatch(cell) and len(set(cell)) >= _MIN_KINDS
            if is_protein and cell not in (cells[own], firsts.setdefault(index, cell)):
                file.note(
                    number,
                    f"the proteins in the column {shorten(name, 40)!r} were not used. Pairs and "
                    "complexes are not supported.",
                )
        yield number, cells


def _no_header_error(path: Path, role: str, wanted: str) -> DataError:
    top = islice(read_lines(path), _MAX_LINES_ABOVE_HEADER) if path.is_file() else ()
    first = next((line.strip() for _, line in top if line.strip()), "")
    advice = f"Add that header, or give the column's name as data.{role}_column."
    if role == "sequence":
        advice += " If the sequences are in a FASTA file, give that as data.sequences."
    found = repr(shorten(first)) if first else "nothing"
    return DataError(
        f"{path}: expected a table with a column headed {wanted!r}, found {found}. {advice}"
    )


def is_table(path: Path, named: Mapping[str, str]) -> bool:
    header, _ = open_table(InputFile(path), _headers_for("sequence", named, labelled=False))
    return header is not None


def _key(header: str) -> str:
    return re.sub(r"[\W_]+", "", header.casefold()) or header


def _headers_for(role: str, named: Mapping[str, str], labelled: bool) -> tuple[str, ...]:
    """A table to predict for may have the training table's headers, or else the default ones."""
    if role not in named:
        return DEFAULT_HEADERS[role]
    return (named[role],) if labelled else (named[role], *DEFAULT_HEADERS[role])


def _find_header(top: list[tuple[int, str]], wanted: tuple[str, ...]) -> Header | None:
    """The first line with a wanted header, split by the separator that gives the most cells."""
    keys = set(map(_key, wanted))
    for number, line in top:
        readings = [
            Header(number, separator, [cell.strip() for cell in cells])
            for separator in _SEPARATORS
            for cells in csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True)
            if keys.intersection(map(_key, cells))
        ]
        best = max(readings, key=lambda reading: len(reading.cells), default=None)
        # A lone cell such as "Sequences" may be a title above the real header.
        if best and (sum(map(bool, best.cells)) > 1 or not _has_header(top[number:], keys)):
            return best
    return None


def _has_header(lines: list[tuple[int, str]], keys: set[str]) -> bool:
    rows = (re.split(f"[{_SEPARATORS}]", line) for _, line in lines)
    return any(len(cells) > 1 and keys.intersection(map(_key, cells)) for cells in rows)


def _column_keys(cells: list[str], named: Mapping[str, str]) -> list[str]:
    """The label's header may be named without its unit: Tm for `Tm (°C)`."""
    keys = list(map(_key, cells))
    if "label" not in named or (label := _key(named["label"])) in keys:
        return keys
    bare = (_key(re.split(r"[(\[]", cell)[0]) for cell in cells)
    return [label if short == label else key for key, short in zip(keys, bare, strict=True)]


def _find_columns(
    header: Header, named: Mapping[str, str], labelled: bool, file: InputFile
) -> dict[str, int]:
    keys = _column_keys(header.cells, named)
    columns: dict[str, int] = {}
    for role in DEFAULT_HEADERS if labelled else ("sequence", "id"):
        taken = {_key(name) for other, name in named.items() if other != role}
        found = [
            name for name in _headers_for(role, named, labelled) if _key(name) in set(keys) - taken
        ]
        if found and keys.count(_key(found[0])) > 1:
            problem = f"expected one column headed {found[0]!r}, found several. Rename the others."
            raise file.error(header.line, problem)
        if found:
            columns[role] = keys.index(_key(found[0]))
    others = [index for index, key in enumerate(keys) if key and index not in columns.values()]
    optional = [role for role in ("validation", "mask") if role in columns and role not in named]
    if labelled and "label" not in named and "label" not in columns:
        if len(others) == 1:
            columns["label"] = others[0]
        elif not others and len(optional) == 1:
            columns["label"] = columns.pop(optional[0])
    is_proteingym = "sequence" not in named and {"mutant", "mutatedsequence"} <= set(keys)
    if is_proteingym and columns.get("sequence") == keys.index("mutatedsequence"):
        columns.setdefault("id", keys.index("mutant"))
    if labelled and (missing := sorted({"label", *named} - columns.keys())):
        role = missing[0]
        raise file.error(
            header.line,
            f"expected a column headed {_headers_for(role, named, labelled)[0]!r}, found "
            f"{shorten(', '.join(header.cells), 200)}. Set data.{role}_column to one of those.",
        )
    return columns


def _rows(lines: Iterable[str], header: Header, file: InputFile) -> Rows:
    """Each row with the line on which it starts, and with at least the header's cells."""
    ended = (f"{line.rstrip(' ')}\n".lstrip("\x1a") for line in lines)
    reader = csv.reader(ended, delimiter=header.separator, skipinitialspace=True, strict=True)
    number, width = header.line + 1, len(header.cells)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (width - len(row))
            if any(cells[width:]):
                raise file.error(
                    number,
                    f"expected {width} cells, as in the header, found {len(cells)}. Put quotes "
                    f"around a cell that has {header.separator!r} in it.",
                )
            if any(cells) and cells != header.cells:  # joined files repeat their header
                yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        problem = f"could not read this row ({error}). Check that its quotes are in pairs."
        raise file.error(number, problem) from error
