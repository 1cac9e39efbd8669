"""Parse a label column into classes or numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveFloat

from stoker.esm.data.sequences import InputFile
from stoker.messages import shorten

_MAX_NUMBERED_CLASSES = 10
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
# A number that may have a bound or a unit: >100, 12.5 nM, 61 ± 2.
_QUANTITY = re.compile(r"[<>≤≥~=\s]*([+\u2212-]?[\d.,]++(?:[eE][+-]?\d++)?)(?:\s*±.*|\D*)")
_MAX_CLASSES_SHOWN = 12


class Label(NamedTuple):
    text: str
    line: int
    file: InputFile
    separator: str  # of the label's table


class Task(BaseModel):
    """Classification if there are classes, or else regression of (label - mean) / deviation."""

    model_config = ConfigDict(frozen=True)

    classes: tuple[str, ...] = ()
    mean: float = 0.0
    deviation: PositiveFloat = 1.0
    per_residue: bool = False
    multi_label: bool = False  # a sequence may have any number of the classes

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    def __str__(self) -> str:
        each = " for each residue" * self.per_residue + ", several to a row" * self.multi_label
        if not self.classes:
            return f"regression{each}, with labels of {self.mean:.4g} on average"
        names = [shorten(name, 24) for name in self.classes[:_MAX_CLASSES_SHOWN]]
        more = ", ..." * (len(self.classes) > _MAX_CLASSES_SHOWN)
        return f"{len(self.classes):,} classes{each}: {', '.join(names)}{more}"


def read_labels(labels: Sequence[Label], kind: str) -> tuple[tuple[str, ...], list[float]]:
    """The classes, if any, and for each label the index of its class, or else its value."""
    unit = "%" if all(label.text.endswith("%") for label in labels) else ""
    readings = [parse_number(label.text.removesuffix(unit).rstrip()) for label in labels]
    distinct = dict(zip((label.text for label in labels), readings, strict=True))
    if kind == "auto" and unit and all(distinct.values()):
        kind = "regression"
    elif kind == "auto" and not all(distinct.values()):
        kind = "regression" if _are_measurements(distinct) else "classification"
    if kind == "classification" and (unit or not all(map(_is_integer, distinct.values()))):
        return read_classes(labels)
    values = _numbers(labels, readings)
    levels = sorted(set(values))
    if kind == "classification" or (kind == "auto" and _are_class_numbers(levels)):
        indices = {level: index for index, level in enumerate(levels)}
        return tuple(f"{level:.0f}" for level in levels), [indices[value] for value in values]
    return (), values


def read_classes(labels: Sequence[Label]) -> tuple[tuple[str, ...], list[float]]:
    """Spellings that differ only in case or spacing are one class, named by the commonest."""
    texts = [unicodedata.normalize("NFC", " ".join(label.text.split())) for label in labels]
    names: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        names.setdefault(text.casefold(), text)
    for text, (_, line, file, _) in zip(texts, labels, strict=True):
        if text != (name := names[text.casefold()]):
            warning = "labels that differ only in case were taken for one class."
            file.note(line, warning, f"{text} as {name}")
    indices = {name: index for index, name in enumerate(sorted(names))}
    return tuple(names[name] for name in indices), [indices[text.casefold()] for text in texts]


def parse_number(text: str) -> dict[str, float]:
    """The text's value under each decimal mark with which it is a number. 1,234 has two."""
    plain = _GROUPING.sub("", text.replace("\u2212", "-"))
    values = {
        mark: float(plain.replace(other, "").replace(mark, "."))
        for mark, other in (".,", ",.")
        if _NUMBERS[mark].fullmatch(plain)
    }
    return {mark: value for mark, value in values.items() if abs(value) < 1e100}


def _are_measurements(distinct: Mapping[str, dict[str, float]]) -> bool:
    """Whether labels that aren't all plain numbers are measurements with a typo or a unit."""
    numbers = []
    for text, values in distinct.items():
        quantity = _QUANTITY.fullmatch(text)
        if found := values or (quantity and parse_number(quantity[1])):
            numbers.append(min(found.values()))
    return len(numbers) > len(distinct) / 2 and not _are_class_numbers(sorted(set(numbers)))


def _are_class_numbers(levels: Sequence[float]) -> bool:
    return len(levels) <= _MAX_NUMBERED_CLASSES and all(map(float.is_integer, levels))


def _is_integer(readings: dict[str, float]) -> bool:
    return bool(readings) and all(map(float.is_integer, readings.values()))


def _numbers(labels: Sequence[Label], readings: Sequence[dict[str, float]]) -> list[float]:
    marks: dict[InputFile, set[str]] = {label.file: set() for label in labels}
    for label, values in zip(labels, readings, strict=True):
        if len(values) == 1:
            marks[label.file].update(values)
    return [
        _number(label, values, marks[label.file])
        for label, values in zip(labels, readings, strict=True)
    ]


def _number(label: Label, values: dict[str, float], marks: set[str]) -> float:
    """`marks` are the decimal marks that the file's other labels are sure to use."""
    text = shorten(label.text, 40)
    if not values:
        raise label.file.error(
            label.line,
            f"expected a number as the label, found {text!r}. Write it with no unit, or remove "
            "it, or set data.task to classification.",
        )
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    if len(marks) == 1:
        return values[next(iter(marks))]
    if not marks and "." in label.text:
        return values["."]
    if not marks and label.separator == ";":  # the separator of locales with a decimal comma
        return values[","]
    low, high = sorted(values.values(), key=abs)
    raise label.file.error(
        label.line,
        f"the label {text!r} could be {low:g} or {high:g}. Write the labels with a decimal point "
        "and no thousands separator.",
    )
