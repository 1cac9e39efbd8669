"""Dotted tensor names: joining, renaming, and saying what is wrong with one."""

import difflib
import heapq
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

Rename: TypeAlias = Callable[[str], str] | Mapping[str, str]

_SHORTLIST = 20  # difflib is slow, so it ranks only this many names


def join(*parts: object) -> str:
    return ".".join(filter(None, map(str, parts)))


def renamer(rename: Rename) -> Callable[[str], str]:
    """A function stays as it is. A mapping replaces whole parts of a name, the longest first."""
    if not isinstance(rename, Mapping):
        return rename
    table = {old.strip("."): new.strip(".") for old, new in rename.items()}
    added = table.pop("", "")
    choices = "|".join(map(re.escape, sorted(table, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![^.])(?:{choices})(?![^.])")
    return lambda name: join(added, *pattern.sub(lambda old: table[old[0]], name).split("."))


def natural_order(name: str) -> list[str | tuple[int, str]]:
    """A sort key that puts layers.2 before layers.10."""
    pieces = re.split(r"([0-9]+)", name)
    return [(len(piece), piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def suggest(name: str, names: Collection[str]) -> str:
    """A sentence with the names that are most like `name`, or nothing."""
    pairs = _letter_pairs(name)
    shortlist = heapq.nsmallest(_SHORTLIST, names, key=lambda n: len(pairs ^ _letter_pairs(n)))
    nearest = difflib.get_close_matches(name, shortlist, n=3, cutoff=0.4)
    return f" Nearest: {', '.join(nearest)}." if nearest else ""


def shape_mismatch(expected: Sequence[int], found: Sequence[int]) -> str:
    message = f"expected the shape {list(expected)}, found {list(found)}"
    swapped = [*found[:-2], *reversed(found[-2:])]
    if list(expected) in (swapped, list(reversed(found))):
        return f"{message}, which is its transpose"
    return message


def _letter_pairs(name: str) -> set[tuple[str, str]]:
    return set(pairwise(name))
