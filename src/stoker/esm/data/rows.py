"""Read the rows of a table or of labelled FASTA: a protein, its label and its stated split."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import DataError
from stoker.esm.data.fasta_labels import read_body, read_labelled_fasta
from stoker.esm.data.joins import Found, join_by_id
from stoker.esm.data.labels import Label
from stoker.esm.data.sequences import (
    InputFile,
    Protein,
    first_line,
    fit_length,
    note_duplicates,
    read_records,
)
from stoker.esm.data.tables import DEFAULT_HEADERS, TableRow, open_table, read_table
from stoker.esm.train.config import EsmData, IdFiles
from stoker.messages import shorten

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "validate", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_FLAGS = dict.fromkeys(["true", "yes", "1", "1.0"], True)
_FLAGS |= dict.fromkeys(["false", "no", "0", "0.0", ""], False)


@dataclass
class LabelledRow:
    protein: Protein
    label: Label
    split: str | None  # None leaves the row out
    residues: int  # before any cut
    mask: str | None


def read_rows(
    table: InputFile, fastas: list[InputFile], split: str, settings: EsmData, legacy: bool
) -> list[LabelledRow]:
    entries = []
    by_column = split == "train" and settings.ids == IdFiles()
    named = settings.named_columns()
    if not by_column:
        named.pop("split", None)
    if _is_fasta(table.path):
        rows = _pool_test_sets(read_labelled_fasta(table, by_id=bool(fastas)), table)
    else:
        rows = read_table(table, named, labelled=True, by_id=bool(fastas))
    for row, (whole, source) in _labelled_proteins(rows, table, fastas):
        if row.second_sequence and "sequence" not in named and not legacy:
            raise DataError(
                f"{table.path}: expected one protein a row, found a second in the column "
                f"{row.second_sequence!r}. Pairs and complexes are not supported. To train on one "
                "of the two alone, name its column as data.sequence_column."
            )
        protein = fit_length(whole, settings.max_residues, settings.long, source)
        protein = protein._replace(id=row.id, line=row.line)
        own_split = _split_of(row.split, protein, table) if by_column else split
        if by_column and own_split and not legacy and _is_validation(row, own_split, table):
            own_split = "validation"
        label = Label(row.label, row.line, table, row.separator)
        entries.append(LabelledRow(protein, label, own_split, len(whole.sequence), row.mask))
    if not entries:
        table.warn()
        raise DataError(f"{table.path}: expected rows with a sequence and a label, found none.")
    list(note_duplicates((entry.protein for entry in entries), table))  # notes only when iterated
    return entries


def add_masks(entries: list[LabelledRow], files: list[InputFile]) -> None:
    masks: dict[str, str] = {}
    for file in files:
        for record in read_records(file):
            if masks.setdefault(record.id, body := read_body(record, file)) != body:
                problem = f"expected one mask for {shorten(record.id)}, found two different ones."
                raise file.error(record.line, f"{problem} Remove one.")
    for entry in entries if files else ():
        if (name := entry.protein.id) not in masks:
            problem = f"expected a mask for {shorten(name)} in {files[0].path}, found none."
            raise entry.label.file.error(entry.label.line, f"{problem} Add one.")
        entry.mask = masks[name]


def _is_fasta(path: Path) -> bool:
    """A table may come through a pipe, which can't be looked at first, or be headed `>id,label`."""
    if not (path.is_file() and first_line(path)[1].startswith(">")):
        return False
    header, _ = open_table(InputFile(path), DEFAULT_HEADERS["id"])
    return header is None or len(header.cells) == 1


def _pool_test_sets(rows: Iterable[TableRow], file: InputFile) -> Iterator[TableRow]:
    """To biotrainer, a SET of any other name is one more test set, and `pred` is not used."""
    for row in rows:
        if not row.split or row.split.lower() in _SPLIT_WORDS:
            yield row
        elif row.split.lower() == "pred":
            yield row._replace(split="")
        else:
            file.note(row.line, "sets of other names were added to the test rows.", row.split)
            yield row._replace(split="test")


def _labelled_proteins(
    all_rows: Iterable[TableRow], table: InputFile, fastas: list[InputFile]
) -> list[tuple[TableRow, Found]]:
    """The rows that have a label and a protein. With `fastas`, the protein is found by its id."""
    rows = []
    for row in all_rows:
        if row.label:
            rows.append(row)
        else:
            table.note(row.line, "rows with no label were left out.", row.id)
    if not fastas:
        return [(row, (protein, table)) for row in rows if (protein := row.protein(table))]
    return join_by_id(rows, table, fastas)


def _split_of(cell: str | None, protein: Protein, file: InputFile) -> str | None:
    if cell is None:
        return "train"
    if not cell:
        file.note(protein.line, "rows with no split were left out.", protein.id)
        return None
    if cell.lower() not in _SPLIT_WORDS:
        problem = f"expected train, validation or test as the split, found {shorten(cell)!r}."
        raise file.error(protein.line, f"{problem} Correct it, or rename the column.")
    return _SPLIT_WORDS[cell.lower()]


def _is_validation(row: TableRow, split: str, file: InputFile) -> bool:
    flag = _FLAGS.get((row.validation or "").lower())
    if flag is None:
        warning = "a `validation` that is neither True nor False was taken for False."
        file.note(row.line, warning, str(row.validation))
    elif flag and split == "test":
        file.note(row.line, "test rows that are marked for validation stayed test rows.", row.id)
    return bool(flag) and split == "train"
