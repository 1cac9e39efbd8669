"""LoadReport, and its printed form."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stoker.terminal import printable
from stoker.weights.names import fold_numbers

MAX_SHOWN = 6  # names, once folded, for each decision in a report


@dataclass(repr=False)
class LoadReport:
    """What `load_weights` did. Print it for a summary; its fields hold every name."""

    source: str
    loaded: dict[str, str] = field(default_factory=dict)  # the module's name: the stored one
    decisions: dict[str, list[str]] = field(default_factory=dict)  # what was done: to which names
    unused: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        count = len(set(self.loaded.values()))
        lines = [f"Loaded {count:,} tensor{'s' * (count != 1)} from {self.source}"]
        for decision, names in self.decisions.items():
            lines += _section(decision, names, MAX_SHOWN)
        if self.unused:
            lines += _section("unused", self.unused, None)
        return printable("\n".join(lines))


def _section(title: str, names: list[str], limit: int | None) -> list[str]:
    folded = fold_names(names)
    more = [f"and {len(folded) - limit:,} more"] if limit and len(folded) > limit else []
    return [f"  {title} ({len(names):,})", *(f"    {line}" for line in folded[:limit] + more)]


def fold_names(names: Iterable[str]) -> list[str]:
    """Names that differ only in their first number become one: h.{0-11}.attn.bias."""
    numbers: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        parts = name.split(".")
        at = next((place for place, part in enumerate(parts) if part.isdecimal()), 0)
        key = (".".join([*parts[:at], ""]), ".".join(["", *parts[at + 1 :]]))
        numbers[key if parts[at].isdecimal() else (*key, name)].append(parts[at])
    return [key[0] + fold_numbers(found) + key[1] for key, found in numbers.items()]
