"""Assign training rows to splits, from lists of ids or at random."""

import hashlib
import re
from collections.abc import Mapping

from stoker.errors import DataError
from stoker.esm.data.joins import short_ids
from stoker.esm.data.rows import LabelledRow
from stoker.esm.data.sequences import InputFile
from stoker.esm.data.tables import DEFAULT_HEADERS
from stoker.esm.train.config import EsmData, IdFiles
from stoker.messages import shorten
from stoker.reading import read_lines

SPLITS = ("train", "validation", "test")


def split_by_ids(entries: list[LabelledRow], files: IdFiles) -> list[InputFile]:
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
        for short in short_ids(name):
            known.setdefault(short, []).append(name)
    return known | {name: [name] for name in ids}


def _listed_ids(file: InputFile, known: Mapping[str, list[str]]) -> list[tuple[int, str]]:
    """An id is a whole line, or else its first word or cell."""
    listed = []
    for line, text in read_lines(file.path):
        whole = text.strip().strip('"\x1a')
        first = re.split(r'[\s,;"]', whole.removeprefix(">"))[0]
        if name := next((name for name in (whole, first, *short_ids(first)) if name in known), ""):
            listed += [(line, each) for each in known[name]]
        elif first and first[0] != "#" and first.lower() not in DEFAULT_HEADERS["id"]:
            file.note(line, "ids that have no labelled row were ignored.", whole)
    if not listed:
        raise DataError(
            f"{file.path}: expected ids of the table, one a line, such as "
            f"{shorten(min(known))!r}, found none of them. Check data.id_column."
        )
    return listed


def split_at_random(entries: list[LabelledRow], settings: EsmData, seed: int) -> None:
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
