"""Labelled proteins from tables, split for training, validation and testing."""

import glob
import hashlib
import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stoker.errors import CheckpointError, DataError
from stoker.esm.data.labels import Task, read_labels
from stoker.esm.data.rows import LabelledRow, add_masks, read_rows
from stoker.esm.data.sequences import InputFile, describe_lengths
from stoker.esm.data.splits import SPLITS, split_at_random, split_by_ids
from stoker.esm.data.tasks import Example, Target, read_targets
from stoker.esm.train.config import EsmData
from stoker.messages import shorten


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


def load_dataset(settings: EsmData, seed: int, *, legacy: bool = False) -> Dataset:
    """`legacy` reads as the first release did: one plain label a row, and no `validation`."""
    files: list[InputFile] = []
    entries: list[LabelledRow] = []
    fastas, masks = list(_files(settings.sequences)), list(_files(settings.masks))
    for split in SPLITS:
        for table in _files(getattr(settings, split)):
            files.append(table)
            entries += read_rows(table, fastas, split, settings, legacy)
    files += [*fastas, *masks, *split_by_ids(entries, settings.ids)]
    entries = [entry for entry in entries if entry.split]
    add_masks(entries, masks)
    task, targets = _read_targets(entries, settings, legacy)
    pairs = list(_with_any_label(entries, targets, task))
    entries = [entry for entry, _ in pairs]
    split_at_random(entries, settings, seed)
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


def _files(setting: float | Sequence[Path] | None) -> Iterator[InputFile]:
    for path in setting if isinstance(setting, Sequence) else ():
        matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
        yield from (InputFile(Path(match)) for match in matches or [str(path)])


def _read_targets(
    entries: list[LabelledRow], settings: EsmData, legacy: bool
) -> tuple[Task, Sequence[Target]]:
    if not entries:
        return Task(), []
    if legacy:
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
    entries: list[LabelledRow], targets: Sequence[Target], task: Task
) -> Iterator[tuple[LabelledRow, Target]]:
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


def _show(entry: LabelledRow, target: Target, task: Task) -> str | float:
    if task.per_residue:
        return entry.label.text
    values = _values(target)
    return ";".join(task.classes[int(index)] for index in values) if task.classes else values[0]


def _note_leaks_and_new_classes(pairs: list[tuple[LabelledRow, Target]], task: Task) -> None:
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
