"""Labelled proteins from tables, split for training, validation and testing."""

import glob
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stoker.errors import CheckpointError, DataError
from stoker.esm.data.labels import Label, Task, make_task, read_labels
from stoker.esm.data.sequences import (
    InputFile,
    Protein,
    describe_lengths,
    fit_length,
    make_protein,
    note_duplicates,
    read_records,
)
from stoker.esm.data.tables import DEFAULT_HEADERS, TableRow, read_table
from stoker.esm.train.config import EsmData, IdFiles
from stoker.messages import shorten
from stoker.reading import read_lines

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "validate", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_UNIPROT = re.compile(r"(?:sp|tr)\|([^|]+)\|([^|]+)")

_Found = tuple[Protein, InputFile]  # with the table or FASTA file that has the sequence


class Sample(NamedTuple):
    sequence: str
    target: float  # the index of a class, or a value


@dataclass(frozen=True)
class Dataset:
    task: Task
    splits: dict[str, list[Sample]]
    summary: str
    listing: list[tuple[str, str, str | float]]  # the id, split and label of each row

    def state_dict(self) -> dict[str, str]:
        """A run tracks this, so that it won't resume on a table that was edited."""
        content = json.dumps([self.task.classes, self.splits]).encode()
        return {"summary": self.summary, "sha256": hashlib.sha256(content).hexdigest()}

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        if state["sha256"] != self.state_dict()["sha256"]:
            raise CheckpointError(
                f"The sequences, labels or splits have changed since this run began.\n"
                f"  then: {state['summary']}\n  now:  {self.summary}\n"
                "Put the data back as it was, or start again with --restart."
            )


@dataclass
class _LabelledRow:
    protein: Protein
    label: Label
    split: str | None  # None leaves the row out
    is_long: bool


def load_dataset(settings: EsmData, seed: int) -> Dataset:
    files: list[InputFile] = []
    entries: list[_LabelledRow] = []
    fastas = list(_files(settings.sequences))
    for split in SPLITS:
        for table in _files(getattr(settings, split)):
            files.append(table)
            entries += _read_entries(table, fastas, split, settings)
    files += [*fastas, *_split_by_ids(entries, settings.ids)]
    entries = [entry for entry in entries if entry.split]
    _split_at_random(entries, settings, seed)
    if all(entry.split != "train" for entry in entries):
        raise DataError(f"{files[0].path}: no row is left to train on. Check the splits.")
    classes, targets = read_labels([entry.label for entry in entries], settings.task)
    _note_leaks_and_new_classes(entries, targets, bool(classes))
    for file in files:
        file.warn()

    splits: dict[str, list[Sample]] = {split: [] for split in SPLITS}
    listing = []
    for entry, target in zip(entries, targets, strict=True):
        split = str(entry.split)
        splits[split].append(Sample(entry.protein.sequence, target))
        listing.append((entry.protein.id, split, classes[int(target)] if classes else target))
    task = make_task(classes, [sample.target for sample in splits["train"]])
    long_count = sum(entry.is_long for entry in entries)
    lengths = describe_lengths(len(entries), long_count, settings.max_residues, settings.long)
    sizes = ", ".join(f"{len(samples):,} {split}" for split, samples in splits.items())
    return Dataset(task, splits, f"{lengths}; {sizes}; {task}", listing)


def _files(setting: float | Sequence[Path] | None) -> Iterator[InputFile]:
    for path in setting if isinstance(setting, Sequence) else ():
        matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
        yield from (InputFile(Path(match)) for match in matches or [str(path)])


def _read_entries(
    table: InputFile, fastas: list[InputFile], split: str, settings: EsmData
) -> list[_LabelledRow]:
    entries = []
    by_column = split == "train" and settings.ids == IdFiles()
    named = settings.named_columns()
    if not by_column:
        named.pop("split", None)
    for row, (whole, source) in _labelled_proteins(table, fastas, named):
        protein = fit_length(whole, settings.max_residues, settings.long, source)
        protein = protein._replace(id=row.id, line=row.line)
        entries.append(
            _LabelledRow(
                protein,
                Label(row.label, row.line, table, row.separator),
                _split_of(row.split, protein, table) if by_column else split,
                is_long=len(whole.sequence) > settings.max_residues,
            )
        )
    if not entries:
        table.warn()
        raise DataError(f"{table.path}: expected rows with a sequence and a label, found none.")
    list(note_duplicates((entry.protein for entry in entries), table))  # notes only when iterated
    return entries


def _labelled_proteins(
    table: InputFile, fastas: list[InputFile], named: Mapping[str, str]
) -> list[tuple[TableRow, _Found]]:
    """The rows that have a label and a protein. With `fastas`, the protein is found by its id."""
    rows = []
    for row in read_table(table, named, labelled=True, by_id=bool(fastas)):
        if row.label:
            rows.append(row)
        else:
            table.note(row.line, "rows with no label were left out.", row.id)
    if not fastas:
        return [(row, (protein, table)) for row in rows if (protein := row.protein(table))]
    matches = _find_records({_normalized_id(row.id).casefold() for row in rows}, fastas)
    found = []
    for row in rows:
        if match := _unique_match(row, matches, table):
            found.append((row, match))
        else:
            table.note(row.line, "rows whose id is not in data.sequences were left out.", row.id)
    if rows and not found:
        raise _no_match_error(rows[0], table, fastas[0])
    return found


def _no_match_error(row: TableRow, table: InputFile, fasta: InputFile) -> DataError:
    first = next(read_records(fasta), None)
    if first is None:
        return DataError(f"{fasta.path}: expected protein sequences, found none.")
    return table.error(
        row.line,
        f"expected ids of {fasta.path}, such as {shorten(first.id)!r}, found "
        f"{shorten(row.id)!r}, and no other row matches either. Check data.id_column.",
    )


def _normalized_id(name: str) -> str:
    return " ".join(name.removeprefix(">").split())


def _find_records(wanted: set[str], files: Iterable[InputFile]) -> dict[str, list[_Found]]:
    """Only the wanted records are checked and kept, as a file may be a whole database."""
    matches: dict[str, list[_Found]] = {}
    for file in files:
        for record in read_records(file):
            names = {record.id, _normalized_id(record.header), *_short_ids(record.id)}
            keys = wanted.intersection(map(str.casefold, names))
            if keys and (protein := make_protein(record.id, record.line, record.pieces, file)):
                for key in keys:
                    matches.setdefault(key, []).append((protein, file))
    return matches


def _unique_match(
    row: TableRow, matches: Mapping[str, list[_Found]], table: InputFile
) -> _Found | None:
    name = _normalized_id(row.id)
    close = matches.get(name.casefold(), [])
    best = [match for match in close if match[0].id == name] or close
    if len(different := {match[0].sequence: match for match in best}) > 1:
        places = [f"{file.path}, line {protein.line}" for protein, file in different.values()]
        raise table.error(
            row.line,
            f"expected one sequence for {shorten(row.id)}, found different ones in "
            f"{' and '.join(places[:2])}. Give each an id of its own.",
        )
    return best[0] if best else None


def _short_ids(name: str) -> tuple[str, ...]:
    """The accession and the entry name in UniProt's `sp|P69905|HBA_HUMAN`."""
    match = _UNIPROT.fullmatch(name)
    return match.groups() if match else ()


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


def _split_by_ids(entries: list[_LabelledRow], files: IdFiles) -> list[InputFile]:
    """Assign the training rows to the splits that list their ids. Returns the lists' files."""
    pool = [entry for entry in entries if entry.split == "train"]
    known = _ids_by_alias({entry.protein.id for entry in pool})
    lists = {split: InputFile(path) for split in SPLITS if (path := getattr(files, split))}
    assigned: dict[str, str] = {}
    for split, file in lists.items():
        for line, name in _listed_ids(file, known):
            if (earlier := assigned.setdefault(name, split)) != split:
                problem = f"{shorten(name)} is also in {lists[earlier].path}. Keep it in one."
                raise file.error(line, problem)
    for entry in pool:
        entry.split = assigned.get(entry.protein.id, None if files.train else "train")
        if entry.split is None:
            warning = "rows that are in no file of ids were left out."
            entry.label.file.note(entry.protein.line, warning, entry.protein.id)
    return list(lists.values())


def _ids_by_alias(ids: set[str]) -> dict[str, list[str]]:
    known: dict[str, list[str]] = {}
    for name in sorted(ids):
        for short in _short_ids(name):
            known.setdefault(short, []).append(name)
    return known | {name: [name] for name in ids}


def _listed_ids(file: InputFile, known: Mapping[str, list[str]]) -> list[tuple[int, str]]:
    """An id is a whole line, or else its first word or cell."""
    listed = []
    for line, text in read_lines(file.path):
        whole = text.strip().strip('"\x1a')
        first = re.split(r'[\s,;"]', whole.removeprefix(">"))[0]
        if name := next((name for name in (whole, first, *_short_ids(first)) if name in known), ""):
            listed += [(line, each) for each in known[name]]
        elif first and first[0] != "#" and first.lower() not in DEFAULT_HEADERS["id"]:
            file.note(line, "ids that have no labelled row were ignored.", whole)
    if not listed:
        raise DataError(
            f"{file.path}: expected ids of the table, one a line, such as "
            f"{shorten(min(known))!r}, found none of them. Check data.id_column."
        )
    return listed


def _split_at_random(entries: list[_LabelledRow], settings: EsmData, seed: int) -> None:
    """Rows with the same sequence stay together, and the rows' order makes no difference."""
    pool = [entry for entry in entries if entry.split == "train"]
    sequences = sorted(
        {entry.protein.sequence for entry in pool},
        key=lambda sequence: hashlib.sha256(f"{seed} {sequence}".encode()).digest(),
    )
    total = len(sequences)
    drawn: dict[str, str] = {}
    for split in ("test", "validation"):
        fraction = getattr(settings, split)
        if isinstance(fraction, float) and fraction and all(e.split != split for e in entries):
            count = min(max(round(fraction * total), 1), len(sequences) - 1)
            drawn |= {sequences.pop(): split for _ in range(count)}
    for entry in pool:
        entry.split = drawn.get(entry.protein.sequence, "train")


def _note_leaks_and_new_classes(
    entries: list[_LabelledRow], targets: list[float], has_classes: bool
) -> None:
    pairs = list(zip(entries, targets, strict=True))
    trained_sequences = {entry.protein.sequence for entry in entries if entry.split == "train"}
    trained_targets = {target for entry, target in pairs if entry.split == "train"}
    for entry, target in pairs:
        label = entry.label
        if entry.split != "train" and entry.protein.sequence in trained_sequences:
            warning = "held-out sequences are in the training rows too, which inflates the score."
            label.file.note(label.line, warning, entry.protein.id)
        if has_classes and target not in trained_targets:
            label.file.note(label.line, "no training row has this class.", label.text)
