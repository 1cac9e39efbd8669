"""Dotted tensor names: joining, renaming, and saying what is wrong with one."""

import difflib
import heapq
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

Rename: TypeAlias = Callable[[str], str] | Mapping[str, str]

_LONGEST_NUMBER = 20  # digits; int() refuses thousands
_SHORTLIST = 30  # difflib is slow, so it ranks only this many names


def join(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix and name != "" else prefix or str(name)


def renamer(rename: Rename) -> Callable[[str], str]:
    """A function stays as it is. A mapping replaces whole parts of a name, the longest first."""
    if not isinstance(rename, Mapping):
        return rename
    table = {old.strip("."): new.strip(".") for old, new in rename.items()}
    added = table.pop("", "")
    choices = "|".join(map(re.escape, sorted(table, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![^.])(?:{choices})(?![^.])")

    def renamed(name: str) -> str:
        parts = pattern.sub(lambda old: table[old[0]], name).split(".")
        return join(added, ".".join(filter(None, parts)))

    return renamed


def natural_order(name: str) -> list[str | tuple[int, str]]:
    """A sort key that puts layers.2 before layers.10."""
    pieces = re.split(r"(\d+)", name)
    return [(len(piece), piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def fold_numbers(numbers: Sequence[str]) -> str:
    """Numbered parts of names in short: {0-3,7}. One alone stays as it is."""
    if len(numbers) == 1:
        return numbers[0]
    runs: list[list[str]] = []
    for number in sorted(numbers, key=natural_order):
        if runs and len(number) < _LONGEST_NUMBER and int(number) == int(runs[-1][-1]) + 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return "{" + ",".join("-".join(run) for run in runs) + "}"


def suggest(name: str, names: Collection[str]) -> str:
    """A sentence with the names that are most like `name`, or nothing."""
    pairs = _letter_pairs(name)
    shortlist = heapq.nsmallest(_SHORTLIST, names, key=lambda n: len(pairs ^ _letter_pairs(n)))
    nearest = difflib.get_close_matches(name, shortlist, n=_SHORTLIST, cutoff=0.4)
    numbers = re.findall(r"\d+", name)
    nearest = sorted(nearest, key=lambda other: re.findall(r"\d+", other) != numbers)[:3]
    return f" Nearest: {', '.join(nearest)}." if nearest else ""


def shape_mismatch(expected: Sequence[int], found: Sequence[int]) -> str:
    message = f"expected the shape {list(expected)}, found {list(found)}"
    swapped = [*found[:-2], *reversed(found[-2:])]
    if list(expected) in (swapped, list(reversed(found))):
        return f"{message}, which is its transpose"
    return message


def _letter_pairs(name: str) -> set[tuple[str, str]]:
    return set(pairwise(name))
