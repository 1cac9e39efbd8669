"""Dotted tensor names: renaming, messages, and matching a module's names with a checkpoint's.

`stoker weights` imports this module, so it must not import torch.
"""

import difflib
import heapq
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import chain, pairwise
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from torch import nn

Rename: TypeAlias = Callable[[str], str] | Mapping[str, str]
_Pairs: TypeAlias = dict[str, list[str]]  # a module's name: the stored names that could match it

MAX_DIGITS = 20  # int() refuses a string of thousands
MAX_CANDIDATES = 30  # difflib is slow, so it ranks only this many names
MAX_PREFIX_PARTS = 8

WRAPPER_PARTS = ("module", "_orig_mod")  # added by DistributedDataParallel and torch.compile
_OLD_ENDINGS = {
    "weight": "gamma",
    "bias": "beta",
    "parametrizations.weight.original0": "weight_g",  # torch's first weight_norm
    "parametrizations.weight.original1": "weight_v",
}


def join(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix and name != "" else prefix or str(name)


def renamer(rename: Rename) -> Callable[[str], str]:
    """The rule as a function. A mapping replaces whole parts of a name, the longest first."""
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
    """Layer numbers as ranges: {0-3,7}. A single number is returned unchanged."""
    if len(numbers) == 1:
        return numbers[0]
    runs: list[list[str]] = []
    for number in sorted(numbers, key=natural_order):
        if runs and len(number) < MAX_DIGITS and int(number) == int(runs[-1][-1]) + 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return "{" + ",".join("-".join(run) for run in runs) + "}"


def suggest(name: str, names: Collection[str]) -> str:
    """A sentence with the names that are most like `name`, or an empty string."""
    bigrams = set(pairwise(name))
    shortlist = heapq.nsmallest(MAX_CANDIDATES, names, lambda n: len(bigrams ^ set(pairwise(n))))
    nearest = difflib.get_close_matches(name, shortlist, n=MAX_CANDIDATES, cutoff=0.4)
    numbers = re.findall(r"\d+", name)
    nearest = sorted(nearest, key=lambda other: re.findall(r"\d+", other) != numbers)[:3]
    return f" Nearest: {', '.join(nearest)}." if nearest else ""


def shape_mismatch(expected: Sequence[int], found: Sequence[int]) -> str:
    message = f"expected the shape {list(expected)}, found {list(found)}"
    swapped = [*found[:-2], *reversed(found[-2:])]
    if list(expected) in (swapped, list(reversed(found))):
        return f"{message}, which is its transpose"
    return message


class _Prefix(NamedTuple):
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
    """Pair a module's names with a checkpoint's, where they differ only in common ways.

    Exact names come first. Then wrapper parts are dropped and old spellings tried, and last one
    base prefix is added or removed. A name that could be paired in two ways is left unpaired.
    """
    matching = Matching({name: name for name in wanted if name in stored})
    if len(matching.found) == len(wanted):
        return matching
    by_unwrapped_name = defaultdict(list)
    for name in stored:
        by_unwrapped_name[_unwrapped(name)].append(name)
    proposals = _propose(_spellings(wanted), by_unwrapped_name)
    _accept(matching, {_Prefix(): proposals.pop(_Prefix(), {})})
    _accept(matching, _best_prefixes(proposals, matching))
    return matching


def _unwrapped(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPER_PARTS), last])


def _spellings(wanted: Collection[str]) -> dict[str, list[str]]:
    """How each name may be stored. A module's own `gamma` is never taken for an old `weight`."""
    spellings = {name: [_unwrapped(name)] for name in wanted}
    own = {unwrapped for [unwrapped] in spellings.values()}
    for known in spellings.values():
        for ending, old_ending in _OLD_ENDINGS.items():
            old = known[0].removesuffix(ending) + old_ending
            if f".{known[0]}".endswith(f".{ending}") and old not in own:
                known.append(old)
    return spellings


def _prefix_splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into a prefix, perhaps empty, and the rest."""
    parts = name.split(".", MAX_PREFIX_PARTS)
    for cut in range(len(parts)):
        yield ".".join([*parts[:cut], ""]), ".".join(parts[cut:])


def _propose(
    spellings: Mapping[str, list[str]], stored: Mapping[str, list[str]]
) -> dict[_Prefix, _Pairs]:
    """The pairs that each possible base prefix would give."""
    endings = defaultdict(list)
    for unwrapped, names in stored.items():
        for prefix, rest in _prefix_splits(unwrapped):
            endings[rest].append((prefix, names))
    proposals: dict[_Prefix, _Pairs] = defaultdict(dict)
    for name, known in spellings.items():
        for spelling in known:
            for prefix, names in endings.get(spelling, ()):
                proposals[_Prefix(stored=prefix)].setdefault(name, names)
            for prefix, rest in _prefix_splits(spelling):
                if rest in stored:
                    proposals[_Prefix(module=prefix)].setdefault(name, stored[rest])
    return proposals


def _best_prefixes(
    proposals: Mapping[_Prefix, _Pairs], matching: Matching
) -> dict[_Prefix, _Pairs]:
    """The prefixes that pair the most names, and any that match a second copy of the model.

    A base prefix covers most of a model, and nothing that is already paired. That keeps a missing
    `head.weight` from being filled with `ema.head.weight`.
    """
    taken = set(matching.found.values())
    valid = {
        base: pairs
        for base, pairs in proposals.items()
        if len(pairs) >= len(matching.found)
        and all(name not in matching.found and taken.isdisjoint(pairs[name]) for name in pairs)
    }
    max_count = max(map(len, valid.values()), default=0)
    best = {base: pairs for base, pairs in valid.items() if len(pairs) == max_count}
    first = next(iter(best.values()), {})
    return best | {base: pairs for base, pairs in valid.items() if _is_copy(pairs, first)}


def _is_copy(pairs: _Pairs, best: _Pairs) -> bool:
    """Whether other tensors match most of the names in `best`, as an EMA copy's do."""
    if 2 * sum(name in best for name in pairs) <= len(best):
        return False
    return set(chain(*pairs.values())).isdisjoint(chain(*best.values()))


def _accept(matching: Matching, proposals: Mapping[_Prefix, _Pairs]) -> None:
    taken = set(matching.found.values())
    for base, pairs in proposals.items():
        for name, candidates in pairs.items():
            free = [stored for stored in candidates if stored not in taken]
            if name in matching.found or not free:
                continue
            if len(proposals) > 1 or len(free) > 1:
                matching.ambiguous.setdefault(name, []).extend(free)
            else:
                matching.found[name] = free[0]
                matching.reasons[name] = _reasons(name, free[0], base)


def _reasons(name: str, stored: str, base: _Prefix) -> list[str]:
    reasons = [str(base)] if any(base) else []
    own, other = name.split("."), stored.split(".")
    if wrappers := [part for part in WRAPPER_PARTS if own.count(part) != other.count(part)]:
        reasons.append("passed over " + " and ".join(f"'{wrapper}.'" for wrapper in wrappers))
    if (ending := stored.rpartition(".")[2]) != name.rpartition(".")[2]:
        reasons.append(f"stored under the old name {ending!r}")
    return reasons


def match_transformers_names(
    module: "nn.Module", wanted: Collection[str], stored: Iterable[str]
) -> Matching:
    """As `match_names`, after updating the stored names to those of the installed transformers.

    transformers renames layers between versions, and keeps a table of the old names. Tensors that
    it would split, join or permute are left out, as are several that it would give one name.
    """
    try:
        renamed = _transformers_renames(module, stored)
    except (AttributeError, ImportError, TypeError, ValueError):  # the table is not a stable API
        renamed = {}
    uses = Counter(renamed.values())
    stored_as = {new: old for old, new in renamed.items() if uses[new] == 1}
    matching = match_names(wanted, stored_as)
    for name, new in matching.found.items():
        matching.found[name] = stored_as[new]
        if stored_as[new] != new:
            matching.reasons.setdefault(name, []).append("renamed by transformers' own table")
    return matching


def _transformers_renames(module: "nn.Module", stored: Iterable[str]) -> dict[str, str]:
    """{stored name: current name}, or nothing if the module holds no transformers model."""
    modeling = sys.modules.get("transformers.modeling_utils")
    models = [m for m in module.modules() if modeling and isinstance(m, modeling.PreTrainedModel)]
    if not models:
        return {}
    table = import_module("transformers.conversion_mapping")
    loading = import_module("transformers.core_model_loading")
    rules = table.get_model_conversion_mapping(models[0], add_legacy=False)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    in_order = sorted(stored, key=natural_order)  # some rules rely on the order
    results = {name: loading.rename_source_key(name, renamings, converters) for name in in_order}
    return {old: new for old, (new, converter) in results.items() if converter is None}
