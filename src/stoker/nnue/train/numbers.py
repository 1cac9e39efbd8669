"""Lists of numbers, as typed or as pasted from a table in an engine's source."""

import re


def read_numbers(text: str) -> tuple[int, ...]:
    words = re.findall(r"[^\s,;{}\[\]()]+", text)
    if not words or not all(map(str.isdecimal, words)):
        raise ValueError(
            f"expected whole numbers with commas or spaces between them, found {text[:80]!r}"
        )
    return tuple(map(int, words))
