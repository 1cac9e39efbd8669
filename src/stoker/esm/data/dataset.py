"""Labelled proteins from tables, split for training, validation and testing."""

import glob
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stoker.errors import CheckpointError, DataError
from stoker.esm.data.findings import Findings, shortened
from stoker.esm.data.ids import Match, look_up, short_ids
from stoker.esm.data.labels import Label, Task, make_task, read_labels
from stoker.esm.data.sequences import Protein, describe_lengths, fit_length, noting_duplicates
from stoker.esm.data.tables import USUAL_HEADERS, read_table
from stoker.esm.train.config import EsmData, IdFiles
from stoker.reading import read_lines

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "validate", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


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
class _Entry:
    protein: Protein
    label: Label
    split: str | None  # None leaves it out
    is_long: bool


def load_dataset(settings: EsmData, seed: int) -> Dataset:
    files: list[Findings] = []
    entries: list[_Entry] = []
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
    _note_leaks_and_new_classes(entries, targets if classes else None)
    for findings in files:
        findings.warn()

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


def _files(setting: float | Sequence[Path] | None) -> Iterator[Findings]:
    for path in setting if isinstance(setting, Sequence) else ():
        matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
        yield from (Findings(Path(match)) for match in matches or [str(path)])


def _read_entries(
    table: Findings, fastas: list[Findings], split: str, settings: EsmData
) -> list[_Entry]:
    entries = []
    by_column = split == "train" and settings.ids == IdFiles()
    named = settings.named_columns()
    if not by_column:
        named.pop("split", None)
    for row, whole, source in _labelled_proteins(table, fastas, named):
        protein = fit_length(whole, settings.max_residues, settings.long, source)
        protein = protein._replace(id=row.id, line=row.line)
        entries.append(
            _Entry(
                protein,
                Label(row.label, row.line, table, row.separator),
                _split_of(row.split, protein, table) if by_column else split,
                is_long=len(whole.sequence) > settings.max_residues,
            )
        )
    if not entries:
        table.warn()
        raise DataError(f"{table.path}: expected rows with a sequence and a label, found none.")
    list(noting_duplicates((entry.protein for entry in entries), table))
    return entries


def _labelled_proteins(
    table: Findings, fastas: list[Findings], named: Mapping[str, str]
) -> list[Match]:
    rows = []
    for row in read_table(table, named, labelled=True, by_id=bool(fastas)):
        if row.label:
            rows.append(row)
        else:
            table.note(row.line, "rows with no label were left out.", row.id)
    if fastas:
        return look_up(rows, table, fastas)
    return [Match(row, protein, table) for row in rows if (protein := row.protein(table))]


def _split_of(cell: str | None, protein: Protein, findings: Findings) -> str | None:
    if cell is None:
        return "train"
    if not cell:
        findings.note(protein.line, "rows with no split were left out.", protein.id)
        return None
    if cell.lower() not in _SPLIT_WORDS:
        problem = f"expected train, validation or test as the split, found {shortened(cell)!r}."
        raise findings.error(protein.line, f"{problem} Correct it, or rename the column.")
    return _SPLIT_WORDS[cell.lower()]


def _split_by_ids(entries: list[_Entry], files: IdFiles) -> list[Findings]:
    pool = [entry for entry in entries if entry.split == "train"]
    known = _by_any_id({entry.protein.id for entry in pool})
    lists = {split: Findings(path) for split in SPLITS if (path := getattr(files, split))}
    assigned: dict[str, str] = {}
    for split, findings in lists.items():
        for line, name in _listed_ids(findings, known):
            if (earlier := assigned.setdefault(name, split)) != split:
                problem = f"{shortened(name)} is also in {lists[earlier].path}. Keep it in one."
                raise findings.error(line, problem)
    for entry in pool:
        entry.split = assigned.get(entry.protein.id, None if files.train else "train")
        if entry.split is None:
            finding = "rows that are in no file of ids were left out."
            entry.label.findings.note(entry.protein.line, finding, entry.protein.id)
    return list(lists.values())


def _by_any_id(ids: set[str]) -> dict[str, list[str]]:
    known: dict[str, list[str]] = {}
    for name in sorted(ids):
        for short in short_ids(name):
            known.setdefault(short, []).append(name)
    return known | {name: [name] for name in ids}


def _listed_ids(findings: Findings, known: Mapping[str, list[str]]) -> list[tuple[int, str]]:
    """An id is a whole line, or else its first word or cell."""
    listed = []
    for line, text in read_lines(findings.path):
        whole = text.strip().strip('"\x1a')
        first = re.split(r'[\s,;"]', whole.removeprefix(">"))[0]
        if name := next((name for name in (whole, first, *short_ids(first)) if name in known), ""):
            listed += [(line, each) for each in known[name]]
        elif first and first[0] != "#" and first.lower() not in USUAL_HEADERS["id"]:
            findings.note(line, "ids that have no labelled row were ignored.", whole)
    if not listed:
        raise DataError(
            f"{findings.path}: expected ids of the table, one a line, such as "
            f"{shortened(min(known))!r}, found none of them. Check data.id_column."
        )
    return listed


def _split_at_random(entries: list[_Entry], settings: EsmData, seed: int) -> None:
    """Rows with the same sequence stay together, and the rows' order makes no difference."""
    pool = [entry for entry in entries if entry.split == "train"]
    sequences = sorted(
        {entry.protein.sequence for entry in pool},
        key=lambda sequence: hashlib.sha256(f"{seed} {sequence}".encode()).digest(),
    )
    total = len(sequences)
    drawn: dict[str, str] = {}
    for split in ("test", "validation"):
        share = getattr(settings, split)
        if isinstance(share, float) and share and all(entry.split != split for entry in entries):
            count = min(max(round(share * total), 1), len(sequences) - 1)
            drawn |= {sequences.pop(): split for _ in range(count)}
    for entry in pool:
        entry.split = drawn.get(entry.protein.sequence, "train")


def _note_leaks_and_new_classes(entries: list[_Entry], classes: list[float] | None) -> None:
    trained = {entry.protein.sequence for entry in entries if entry.split == "train"}
    targets = classes or [0] * len(entries)
    learned = {
        target for entry, target in zip(entries, targets, strict=True) if entry.split == "train"
    }
    for entry, target in zip(entries, targets, strict=True):
        label = entry.label
        if entry.split != "train" and entry.protein.sequence in trained:
            finding = "held-out sequences are in the training rows too, which flatters the score."
            label.findings.note(label.line, finding, entry.protein.id)
        if classes and target not in learned:
            label.findings.note(label.line, "no training row has this class.", label.text)
