"""Labelled proteins from tables, split for training, validation and testing."""

import glob
import hashlib
import json
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stoker.errors import CheckpointError, DataError
from stoker.esm.data.fasta_labels import read_body, read_labelled_fasta
from stoker.esm.data.labels import Label, Task, read_labels
from stoker.esm.data.sequences import (
    InputFile,
    Protein,
    describe_lengths,
    first_line,
    fit_length,
    make_protein,
    note_duplicates,
    read_records,
)
from stoker.esm.data.tables import DEFAULT_HEADERS, TableRow, open_table, read_table
from stoker.esm.data.tasks import Example, Target, read_targets
from stoker.esm.train.config import EsmData, IdFiles
from stoker.messages import shorten
from stoker.reading import read_lines

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "validate", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_FLAGS = dict.fromkeys(["true", "yes", "1", "1.0"], True)
_FLAGS |= dict.fromkeys(["false", "no", "0", "0.0", ""], False)
_UNIPROT = re.compile(r"(?:sp|tr)\|([^|]+)\|([^|]+)")

_Found = tuple[Protein, InputFile]  # with the table or FASTA file that has the sequence


class Sample(NamedTuple):
    sequence: str
    target: Target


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
    residues: int  # before any cut
    mask: str | None


def load_dataset(settings: EsmData, seed: int, *, version: int = 2) -> Dataset:
    """Version 1 is for the runs that began with it: one plain label a row, and no `validation`."""
    files: list[InputFile] = []
    entries: list[_LabelledRow] = []
    fastas, masks = list(_files(settings.sequences)), list(_files(settings.masks))
    for split in SPLITS:
        for table in _files(getattr(settings, split)):
            files.append(table)
            entries += _read_entries(table, fastas, split, settings, version)
    files += [*fastas, *masks, *_split_by_ids(entries, settings.ids)]
    entries = [entry for entry in entries if entry.split]
    _add_masks(entries, masks)
    task, targets = _read_targets(entries, settings, version)
    pairs = list(_with_any_label(entries, targets, task))
    entries = [entry for entry, _ in pairs]
    _split_at_random(entries, settings, seed)
    if all(entry.split != "train" for entry in entries):
        raise DataError(f"{files[0].path}: no row is left to train on. Check the splits.")
    _note_leaks_and_new_classes(pairs, task)
    for file in files:
        file.warn()

    splits: dict[str, list[Sample]] = {split: [] for split in SPLITS}
    listing = []
    for entry, target in pairs:
        split = str(entry.split)
        splits[split].append(Sample(entry.protein.sequence, target))
        listing.append((entry.protein.id, split, _show(entry, target, task)))
    task = _with_scale(task, [sample.target for sample in splits["train"]])
    long_count = sum(entry.residues > settings.max_residues for entry in entries)
    lengths = describe_lengths(len(entries), long_count, settings.max_residues, settings.long)
    sizes = ", ".join(f"{len(samples):,} {split}" for split, samples in splits.items())
    return Dataset(task, splits, f"{lengths}; {sizes}; {task}", listing)


def _read_targets(
    entries: list[_LabelledRow], settings: EsmData, version: int
) -> tuple[Task, Sequence[Target]]:
    if not entries:
        return Task(), []
    if version == 1:
        classes, values = read_labels([entry.label for entry in entries], settings.task)
        return Task(classes=classes), values
    examples = [Example(entry.label, entry.residues, entry.mask) for entry in entries]
    task, targets = read_targets(examples, settings.task)
    if (settings.masks or settings.mask_column) and not task.per_residue:
        label = entries[0].label
        raise label.file.error(
            label.line,
            f"expected a label for each residue, as there is a mask, found "
            f"{shorten(label.text, 40)!r}. Check data.label_column, or give no mask.",
        )
    return task, targets


def _with_any_label(
    entries: list[_LabelledRow], targets: Sequence[Target], task: Task
) -> Iterator[tuple[_LabelledRow, Target]]:
    """Labels of residues are cut as their sequence was, which may leave only masked ones."""
    for entry, whole in zip(entries, targets, strict=True):
        if not (task.per_residue and isinstance(whole, tuple)):
            yield entry, whole
        elif _values(target := whole[: len(entry.protein.sequence)]):
            yield entry, target
        else:
            warning = "rows whose residues are all masked were left out."
            entry.label.file.note(entry.label.line, warning, entry.protein.id)


def _values(target: Target) -> list[float]:
    return [x for x in target if not math.isnan(x)] if isinstance(target, tuple) else [target]


def _with_scale(task: Task, training_targets: Sequence[Target]) -> Task:
    values = [value for target in training_targets for value in _values(target)]
    if len(set(training_targets if task.multi_label else values)) < 2:
        raise DataError("Every training row has the same label, so there is nothing to learn.")
    if task.classes:
        return task
    scale = {"mean": statistics.fmean(values), "deviation": statistics.pstdev(values)}
    return task.model_copy(update=scale)


def _show(entry: _LabelledRow, target: Target, task: Task) -> str | float:
    if task.per_residue:
        return entry.label.text
    values = _values(target)
    return ";".join(task.classes[int(index)] for index in values) if task.classes else values[0]


def _add_masks(entries: list[_LabelledRow], files: list[InputFile]) -> None:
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


def _files(setting: float | Sequence[Path] | None) -> Iterator[InputFile]:
    for path in setting if isinstance(setting, Sequence) else ():
        matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
        yield from (InputFile(Path(match)) for match in matches or [str(path)])


def _read_entries(
    table: InputFile, fastas: list[InputFile], split: str, settings: EsmData, version: int
) -> list[_LabelledRow]:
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
        if row.second_sequence and "sequence" not in named and version > 1:
            raise DataError(
                f"{table.path}: expected one protein a row, found a second in the column "
                f"{row.second_sequence!r}. Pairs and complexes are not supported. To train on one "
                "of the two alone, name its column as data.sequence_column."
            )
        protein = fit_length(whole, settings.max_residues, settings.long, source)
        protein = protein._replace(id=row.id, line=row.line)
        own_split = _split_of(row.split, protein, table) if by_column else split
        if by_column and own_split and version > 1 and _is_validation(row, own_split, table):
            own_split = "validation"
        label = Label(row.label, row.line, table, row.separator)
        entries.append(_LabelledRow(protein, label, own_split, len(whole.sequence), row.mask))
    if not entries:
        table.warn()
        raise DataError(f"{table.path}: expected rows with a sequence and a label, found none.")
    list(note_duplicates((entry.protein for entry in entries), table))  # notes only when iterated
    return entries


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
) -> list[tuple[TableRow, _Found]]:
    """The rows that have a label and a protein. With `fastas`, the protein is found by its id."""
    rows = []
    for row in all_rows:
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


def _is_validation(row: TableRow, split: str, file: InputFile) -> bool:
    flag = _FLAGS.get((row.validation or "").lower())
    if flag is None:
        warning = "a `validation` that is neither True nor False was taken for False."
        file.note(row.line, warning, str(row.validation))
    elif flag and split == "test":
        file.note(row.line, "test rows that are marked for validation stayed test rows.", row.id)
    return bool(flag) and split == "train"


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


def _note_leaks_and_new_classes(pairs: list[tuple[_LabelledRow, Target]], task: Task) -> None:
    trained = [(entry, target) for entry, target in pairs if entry.split == "train"]
    sequences = {entry.protein.sequence for entry, _ in trained}
    values = {value for _, target in trained for value in _values(target)}
    for entry, target in pairs:
        label = entry.label
        if entry.split != "train" and entry.protein.sequence in sequences:
            warning = "held-out sequences are in the training rows too, which inflates the score."
            label.file.note(label.line, warning, entry.protein.id)
        if task.classes and (new := set(_values(target)) - values):
            label.file.note(
                label.line, "no training row has this class.", task.classes[int(min(new))]
            )
