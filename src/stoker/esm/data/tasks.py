"""Decide which task a column of labels is, and turn the labels into its targets."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from stoker import limits
from stoker.esm.data.labels import Label, Task, parse_number, read_classes, read_labels
from stoker.messages import shorten

TaskName = Literal[
    "auto",
    "classification",
    "regression",
    "multi_label",
    "residue_classification",
    "residue_regression",
]
# A class's index or a value; one for each residue, NaN where it is masked; or the classes present.
Target = float | tuple[float, ...]

_LIST_SEPARATORS = ";|, "
_MISSING_VALUES = {"", "na", "nan", "none", "null"}
_IGNORED = "-100"  # among the numbers of classes: the ignore_index of PyTorch and transformers
_MIN_RESIDUES = 4  # in a shorter sequence, a label of the same length is chance
_MAX_DIGITS = 12  # of a label that is one number, and not a digit for each residue
_MIN_ROWS_TO_JUDGE = 10


class Example(NamedTuple):
    label: Label
    residues: int  # in its sequence, before any cut
    mask: str | None  # as it is written


def read_targets(examples: Sequence[Example], name: TaskName) -> tuple[Task, list[Target]]:
    """The task, but for a regression's mean and deviation, and each example's target."""
    labels = [example.label for example in examples]
    if name.startswith("residue_") or (name == "auto" and _are_per_residue(examples)):
        return _residue_targets(examples, name.removeprefix("residue_"))
    separator = _class_separator(labels, is_stated=name == "multi_label")
    if name == "auto":
        _refuse_vectors(labels)
        _refuse_digit_strings(examples)
    if name == "multi_label" or (name == "auto" and separator):
        return _class_sets(labels, separator or ";")
    classes, targets = read_labels(labels, name)
    if name == "auto" and classes:
        _refuse_unique_classes(examples, targets)
    return Task(classes=classes), list(targets)


def _items(text: str, separator: str) -> list[str]:
    """The items of a list, which may be in brackets and quotes, as pandas and NumPy write one."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    parts = text.split() if separator == " " else text.split(separator)
    return [part.strip().strip("'\"") for part in parts]


def _listed(text: str) -> list[str]:
    return _items(text, next((mark for mark in _LIST_SEPARATORS if mark in text), " "))


def _by_residue(text: str, residues: int) -> list[str]:
    """A list's items, or else a character for each residue."""
    items = _listed(text)
    return (
        items if len(items) == residues or (len(items) > 1 and len(text) != residues) else [*text]
    )


def _are_per_residue(examples: Sequence[Example]) -> bool:
    """Whether most labels are as long as their sequences, and not words or numbers by chance."""
    fitting = [
        (label.text, residues)
        for label, residues, _ in examples
        if residues >= _MIN_RESIDUES and len(_by_residue(label.text, residues)) == residues
    ]
    if len(fitting) <= len(examples) / 2:
        return False
    texts = {text for text, _ in fitting}
    if any(len(text) != residues for text, residues in fitting):
        return True  # lists
    if all(map(parse_number, texts)):
        return any(text.isdigit() and (text[0] == "0" or text[_MAX_DIGITS:]) for text in texts)
    has_few_letters = len(set("".join(texts))) <= 3
    return has_few_letters or len(texts) > len(fitting) / 2 or len(set(map(len, texts))) > 2


def _residue_targets(examples: Sequence[Example], kind: str) -> tuple[Task, list[Target]]:
    rows = list(map(_unmasked, examples))
    firsts: dict[str, Label] = {}
    for example, row in zip(examples, rows, strict=True):
        for text in dict.fromkeys(row).keys() - firsts.keys() - {""}:
            firsts[text] = example.label._replace(text=text)
    if kind != "regression" and all(text == _IGNORED or text.isdigit() for text in firsts):
        firsts.pop(_IGNORED, None)
    texts = sorted(firsts, key=lambda text: (firsts[text].line, text))
    if kind != "regression" and all(len(text) == 1 for text in texts):
        classes = tuple(sorted(texts))  # case counts: H and h are two classes of topology
        values = [float(classes.index(text)) for text in texts]
    else:
        classes, values = read_labels([firsts[text] for text in texts], kind)
    value_of = {"": math.nan, _IGNORED: math.nan} | dict(zip(texts, values, strict=True))
    targets: list[Target] = [tuple(map(value_of.__getitem__, row)) for row in rows]
    return Task(classes=classes, per_residue=True), targets


def _unmasked(example: Example) -> list[str]:
    """Each residue's label, or an empty one if it is masked or missing."""
    label, residues, mask = example
    items = _by_residue(label.text, residues)
    flags = ["1"] * residues if mask is None else _by_residue(mask, residues)
    for what, found in (("label", items), ("0 or 1 of the mask", flags)):
        if len(found) != residues:
            raise label.file.error(
                label.line,
                f"expected a {what} for each of the {residues:,} residues, found {len(found):,}. "
                "Correct the row or, if labels are of whole sequences, set data.task.",
            )
    if odd := set(flags) - {"0", "1", "0.0", "1.0"}:
        problem = f"expected only 0 and 1 in the mask, found {shorten(min(odd), 20)!r}."
        raise label.file.error(label.line, f"{problem} Write 1 for each residue that counts.")
    return [
        item if flag[0] == "1" and item.lower() not in _MISSING_VALUES else ""
        for item, flag in zip(items, flags, strict=True)
    ]


def _class_separator(labels: Sequence[Label], *, is_stated: bool) -> str | None:
    """The mark between the classes of one row, if the labels show that it is one.

    Commas and spaces occur within names too, so they need more evidence than `;` and `|`.
    """
    texts = {label.text for label in labels}
    if not is_stated and all(map(parse_number, texts)):
        return None
    for separator in _LIST_SEPARATORS:
        lists = {tuple(filter(None, _items(text.casefold(), separator))) for text in texts}
        joined = [items for items in lists if len(items) > 1]
        uses = Counter(item for items in lists for item in set(items))
        if separator in ";|" or (separator == "," and any(text[0] == "[" for text in texts)):
            is_shown = any(uses[item] > 1 for items in joined for item in items)
        else:
            is_reordered = len(set(map(frozenset, joined))) < len(joined)
            is_shown = is_reordered or any(all((x,) in lists for x in items) for items in joined)
        if is_shown or (joined and is_stated and separator != " "):
            return separator
    return None


def _class_sets(labels: Sequence[Label], separator: str) -> tuple[Task, list[Target]]:
    rows = [list(filter(None, _items(label.text, separator))) for label in labels]
    parts = [label._replace(text=x) for label, row in zip(labels, rows, strict=True) for x in row]
    classes, indices = read_classes(parts)
    if len(labels) * len(classes) > limits.MULTI_LABEL_CELLS:
        raise labels[0].file.error(
            labels[0].line,
            f"{len(labels):,} rows times {len(classes):,} classes is more than the limit of "
            f"{limits.MULTI_LABEL_CELLS:,}. Leave out the rarest classes.",
        )
    remaining = iter(indices)
    targets: list[Target] = [tuple(sorted({next(remaining) for _ in row})) for row in rows]
    return Task(classes=classes, multi_label=True), targets


def _refuse_vectors(labels: Sequence[Label]) -> None:
    """Lists of numbers are several targets, unless they could be the numbers of a row's classes."""
    vectors = [
        (label, items)
        for label in labels
        if len(items := _listed(label.text)) > 1
        and not parse_number(label.text)
        and all(map(parse_number, items))
    ]
    if len(vectors) <= len(labels) / 2:
        return
    for label, items in vectors:
        if not all(map(str.isdigit, items)) or len(set(items)) < len(items):
            raise label.file.error(
                label.line,
                f"expected one label, or one for each residue, found {len(items):,} numbers in "
                f"{shorten(label.text, 40)!r}. Several targets at once are not supported: train a "
                "model for each, or list each row's classes by name, as in `Cytoplasm;Nucleus`.",
            )


def _refuse_digit_strings(examples: Sequence[Example]) -> None:
    """Flags written together, one for each class or residue, would be read as one number."""
    texts = {example.label.text for example in examples}
    if not all(map(str.isdigit, texts)):
        return
    is_binary = set("".join(texts)) <= {"0", "1"}
    is_padded = any(text[0] == "0" and text[1:] for text in texts)
    for label, residues, _ in examples:
        text = label.text
        has_several_flags = is_binary and is_padded and text.count("1") > 1
        if has_several_flags or (len(text) > _MAX_DIGITS and (is_binary or is_padded)):
            raise label.file.error(
                label.line,
                f"expected a number, or a digit for each of the {residues:,} residues, found "
                f"{len(text):,} digits in {shorten(text, 40)!r}. List a row's classes by name, as "
                "in `Cytoplasm;Nucleus`, or set data.task.",
            )


def _refuse_unique_classes(examples: Sequence[Example], targets: Sequence[float]) -> None:
    sizes = Counter(targets)
    alone = [each for each, target in zip(examples, targets, strict=True) if sizes[target] == 1]
    if len(examples) >= _MIN_ROWS_TO_JUDGE and len(alone) > 0.75 * len(examples):
        label, residues, _ = alone[0]
        raise label.file.error(
            label.line,
            f"expected classes that several rows share, found {len(sizes):,} different labels in "
            f"{len(examples):,} rows, such as {shorten(label.text, 40)!r}. Labels of residues need "
            f"one character each: this has {len(label.text):,} for {residues:,}. Text, spans and "
            "structures are not supported. Check data.label_column, or set data.task.",
        )
