"""Warnings about a file, one for each kind of oddity however often it occurs."""

import warnings
from collections import Counter
from pathlib import Path

from stoker.errors import DataError, StokerWarning

_LINES_SHOWN = 5


class Findings:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def note(self, line: int, finding: str, detail: str = "") -> None:
        self._counts[finding] += 1
        if self._counts[finding] <= _LINES_SHOWN:
            place = f"{line} ({shortened(detail)})" if detail else str(line)
            self._places.setdefault(finding, []).append(place)

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {problem}")

    def warn(self) -> None:
        for finding, places in self._places.items():
            where = f"line{'s' * (len(places) > 1)} {', '.join(places)}"
            if others := self._counts[finding] - len(places):
                where += f" and {others:,} more"
            warnings.warn(f"{self.path}, {where}: {finding}", StokerWarning, stacklevel=2)


def shortened(text: str, most: int = 40) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
