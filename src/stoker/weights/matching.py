"""Pair a module's names with a checkpoint's, where they differ only in the usual ways.

Exact names come first. Then wrappers' parts are dropped and old spellings tried, and last one
base prefix is added or removed. What could be paired in two ways is not paired.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from stoker.weights.module_state import WRAPPER_PARTS

_OLD_ENDINGS = {
    "weight": "gamma",
    "bias": "beta",
    "parametrizations.weight.original0": "weight_g",  # torch's first weight_norm
    "parametrizations.weight.original1": "weight_v",
}
_PREFIX_PARTS = 8


class _Shift(NamedTuple):
    """A base prefix, with its dot, that only the module or only the checkpoint has."""

    module: str = ""
    stored: str = ""

    def __str__(self) -> str:
        if self.module:
            return f"the checkpoint lacks the prefix {self.module!r}"
        return f"the checkpoint has the extra prefix {self.stored!r}"


@dataclass
class Matching:
    found: dict[str, str] = field(default_factory=dict)  # the module's name: the stored one
    reasons: dict[str, list[str]] = field(default_factory=dict)
    ambiguous: dict[str, list[str]] = field(default_factory=dict)  # the candidates for a name


def match_names(wanted: Collection[str], stored: Collection[str]) -> Matching:
    matching = Matching({name: name for name in wanted if name in stored})
    if len(matching.found) == len(wanted):
        return matching
    by_bare_name = defaultdict(list)
    for name in stored:
        by_bare_name[_bare(name)].append(name)
    proposals = _propose(_spellings(wanted), by_bare_name)
    _accept(matching, {_Shift(): proposals.pop(_Shift(), {})})
    _accept(matching, _best_shifts(proposals, matching))
    return matching


def match_present_names(wanted: Collection[str], present: Mapping[str, str]) -> Matching:
    """As `match_names`, given {what a tensor is called now: its stored name}."""
    matching = match_names(wanted, present)
    for name, now in matching.found.items():
        matching.found[name] = present[now]
        if present[now] != now:
            matching.reasons.setdefault(name, []).append("renamed by transformers' own table")
    return matching


def _bare(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPER_PARTS), last])


def _spellings(wanted: Collection[str]) -> dict[str, list[str]]:
    """How each name may be stored. A module's own `gamma` is never taken for an old `weight`."""
    spellings = {name: [_bare(name)] for name in wanted}
    own = {bare for [bare] in spellings.values()}
    for known in spellings.values():
        for ending, old_ending in _OLD_ENDINGS.items():
            old = known[0].removesuffix(ending) + old_ending
            if f".{known[0]}".endswith(f".{ending}") and old not in own:
                known.append(old)
    return spellings


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into a prefix, perhaps empty, and the rest."""
    parts = name.split(".", _PREFIX_PARTS)
    for cut in range(len(parts)):
        yield ".".join([*parts[:cut], ""]), ".".join(parts[cut:])


def _propose(
    spellings: Mapping[str, list[str]], stored: Mapping[str, list[str]]
) -> dict[_Shift, dict[str, list[str]]]:
    """For each shift, the stored names that it offers for each of the module's."""
    endings = defaultdict(list)
    for bare, names in stored.items():
        for prefix, rest in _cuts(bare):
            endings[rest].append((prefix, names))
    proposals: dict[_Shift, dict[str, list[str]]] = defaultdict(dict)
    for name, known in spellings.items():
        for spelling in known:
            for prefix, names in endings.get(spelling, ()):
                proposals[_Shift(stored=prefix)].setdefault(name, names)
            for prefix, rest in _cuts(spelling):
                if rest in stored:
                    proposals[_Shift(module=prefix)].setdefault(name, stored[rest])
    return proposals


def _best_shifts(
    proposals: Mapping[_Shift, dict[str, list[str]]], matching: Matching
) -> dict[_Shift, dict[str, list[str]]]:
    """The shifts that pair the most names, and their rivals.

    A base prefix covers most of a model, and nothing that is already paired. That keeps a missing
    `head.weight` from being filled with `ema.head.weight`.
    """
    taken = set(matching.found.values())
    sound = {
        shift: offers
        for shift, offers in proposals.items()
        if len(offers) >= len(matching.found)
        and all(name not in matching.found and taken.isdisjoint(offers[name]) for name in offers)
    }
    most = max(map(len, sound.values()), default=0)
    best = {shift: offers for shift, offers in sound.items() if len(offers) == most}
    first = next(iter(best.values()), {})
    return best | {shift: offers for shift, offers in sound.items() if _is_copy(offers, first)}


def _is_copy(offers: Mapping[str, list[str]], best: Mapping[str, list[str]]) -> bool:
    """Whether they are other tensors for most of the same names, as an EMA without buffers is."""
    if 2 * sum(name in best for name in offers) <= len(best):
        return False
    return set(chain(*offers.values())).isdisjoint(chain(*best.values()))


def _accept(matching: Matching, proposals: Mapping[_Shift, dict[str, list[str]]]) -> None:
    taken = set(matching.found.values())
    for shift, offers in proposals.items():
        for name, offered in offers.items():
            free = [stored for stored in offered if stored not in taken]
            if name in matching.found or not free:
                continue
            if len(proposals) > 1 or len(free) > 1:
                matching.ambiguous.setdefault(name, []).extend(free)
            else:
                matching.found[name] = free[0]
                matching.reasons[name] = _reasons(name, free[0], shift)


def _reasons(name: str, stored: str, shift: _Shift) -> list[str]:
    reasons = [str(shift)] if any(shift) else []
    own, theirs = name.split("."), stored.split(".")
    if wrappers := [part for part in WRAPPER_PARTS if own.count(part) != theirs.count(part)]:
        reasons.append("passed over " + " and ".join(f"'{wrapper}.'" for wrapper in wrappers))
    if (ending := stored.rpartition(".")[2]) != name.rpartition(".")[2]:
        reasons.append(f"stored under the old name {ending!r}")
    return reasons
