"""Load a checkpoint into any module, and report what was done.

Every name is matched and every tensor is read before the module is changed.
"""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import torch
from torch import nn

from stoker.errors import WeightsError
from stoker.terminal import printable
from stoker.weights.builder import CPU, Device, VarBuilder, View
from stoker.weights.files.archives import tensors_in
from stoker.weights.files.locate import Location
from stoker.weights.files.weight_file import Request, WeightFile
from stoker.weights.initializers import Fresh
from stoker.weights.module_state import ModuleTensor, initial_values, module_tensors
from stoker.weights.names import (
    Matching,
    Rename,
    fold_numbers,
    join,
    match_names,
    match_transformers_names,
    renamer,
    shape_mismatch,
    suggest,
)

Loadable: TypeAlias = (
    VarBuilder | Mapping[str, torch.Tensor] | Location | bytes | bytearray | memoryview
)

MAX_SHOWN = 6  # names, once folded, for each decision in a report
MAX_SUGGESTIONS = 20  # missing names that get a suggestion, since finding one is slow
_OPTIONAL = "num_batches_tracked"  # BatchNorm's counter, which older checkpoints lack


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
    folded = _fold(names)
    more = [f"and {len(folded) - limit:,} more"] if limit and len(folded) > limit else []
    return [f"  {title} ({len(names):,})", *(f"    {line}" for line in folded[:limit] + more)]


def _fold(names: Iterable[str]) -> list[str]:
    """Names that differ only in their first number become one: h.{0-11}.attn.bias."""
    numbers: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        parts = name.split(".")
        at = next((place for place, part in enumerate(parts) if part.isdecimal()), 0)
        key = (".".join([*parts[:at], ""]), ".".join(["", *parts[at + 1 :]]))
        numbers[key if parts[at].isdecimal() else (*key, name)].append(parts[at])
    return [key[0] + fold_numbers(found) + key[1] for key, found in numbers.items()]


def load_weights(
    module: nn.Module,
    source: Loadable,
    *,
    rename: Rename | None = None,
    ignore: str | Iterable[str] = (),
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> LoadReport:
    """Fill `module`, empty or not, and report each decision. An error leaves it unchanged.

    `rename` turns the module's names into stored ones, as in `VarBuilder.rename`. `ignore` holds
    names, prefixes or glob patterns of tensors to leave out, in the module or the checkpoint.
    `dtype` and `device` default to a builder's, and then to those of the module's own tensors.
    """
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    builder = _builder_for(source).to(device, dtype)
    return _Loader(module, builder, str if rename is None else renamer(rename), patterns).run()


def _builder_for(source: Loadable) -> VarBuilder:
    if isinstance(source, VarBuilder):
        return source
    if isinstance(source, Mapping):
        return VarBuilder.from_tensors(tensors_in(source, "the dictionary"))
    if isinstance(source, bytes | bytearray | memoryview):
        return VarBuilder.from_bytes(source)
    return VarBuilder.open(source)


def _glob_matcher(patterns: list[str]) -> Callable[[str], object]:
    """True for a name that fits one of the glob patterns, or lies under one."""
    globs = [*patterns, *(pattern.rstrip(".") + ".*" for pattern in patterns)]
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)").match


class _StoredTensor(NamedTuple):
    source: WeightFile
    name: str


class _Loader:
    """One call of `load_weights`. A target is one of the module's tensors."""

    def __init__(
        self,
        module: nn.Module,
        builder: VarBuilder,
        rename: Callable[[str], str],
        ignore: list[str],
    ) -> None:
        self._builder, self._rename, self._ignores = builder, rename, _glob_matcher(ignore)
        self._module = module
        self._files = [(v, v.source) for v in builder._views if isinstance(v.source, WeightFile)]
        self._targets, extra_state = module_tensors(module)
        self._report = LoadReport(" or ".join(view.source.label for view in builder._views))
        self._found: dict[str, _StoredTensor] = {}
        self._ambiguous: dict[str, list[str]] = {}
        self._initial_values = cache(partial(initial_values, module))
        self._problems = [
            f"{name}: extra state, which is neither a parameter nor a buffer"
            for name in extra_state
            if not self._ignores(name)
        ]

    def run(self) -> LoadReport:
        for view, source in self._files:
            self._match(view, source)
        for target in list(self._targets):
            self._untie_if_declared(target)
        plans = [(target, self._plan(target)) for target in self._targets]
        if self._problems:
            raise WeightsError(
                f"{self._report.source} doesn't fit the module, which was left as it was:\n"
                + "".join(f"  {problem}\n" for problem in self._problems)
                + "Pass rename={the module's name: the stored name} for tensors that go by "
                "another name, or ignore=[...] for those that should not be loaded."
            )
        for target, value in [(target, plan()) for target, plan in plans]:
            if value is not target.tensor:
                target.assign(value)
        self._report_unused()
        return self._report

    def _record(self, decision: str, name: str) -> None:
        self._report.decisions.setdefault(decision, []).append(name)

    def _match(self, view: View, source: WeightFile) -> None:
        """Find in one WeightFile the names that no earlier one has."""
        # A builder's renames take and give full names, so with renames the prefix is kept.
        scope = View(source, "" if view.renames else view.prefix)
        names = [name for each in self._targets for name in each.names if not self._ignores(name)]
        key_of = view.stored_name if view.renames else str
        wanted = {name: key_of(self._rename(name)) for name in names}  # name: key to look up
        keys = set(wanted.values())
        available = dict.fromkeys(n for n in scope.names() if n in keys or not self._ignores(n))
        matching = self._best_matching(wanted, available)
        for name, key in wanted.items():
            if name in self._found or name in self._ambiguous:
                continue
            if key in matching.found:
                self._found[name] = _StoredTensor(source, scope.stored_name(matching.found[key]))
                renamed = ["renamed"] if key not in (name, join(view.prefix, name)) else []
                for reason in renamed + matching.reasons.get(key, []):
                    self._record(reason, name)
            elif key in matching.ambiguous:
                self._ambiguous[name] = matching.ambiguous[key]

    def _best_matching(self, wanted: dict[str, str], available: Collection[str]) -> Matching:
        """Match the stored names. If a tensor is left unmatched, try transformers' renames too."""
        keys = dict.fromkeys(wanted.values())
        plain = match_names(keys, available)
        unmatched = {name for name, key in wanted.items() if key not in plain.found}
        if not any(target.names and unmatched.issuperset(target.names) for target in self._targets):
            return plain
        updated = match_transformers_names(self._module, keys, available)
        return max(plain, updated, key=lambda matching: len(matching.found))

    def _untie_if_declared(self, target: ModuleTensor) -> None:
        """Some classes tie a head that their checkpoint declares untied, as FLAN-T5's does."""
        if len(target.owners) < len(target.names):
            return  # one layer under two names can't hold two values
        names = [name for name in target.names if name in self._found]
        for name in names[1:]:
            one, other = self._found[names[0]], self._found[name]
            if one != other and other.source.declares_untied() and not _equal(one, other):
                self._targets.append(target.untie(self._module, name))
                self._record(f"untied from {names[0]}, as the checkpoint's config.json says", name)

    def _plan(self, target: ModuleTensor) -> Callable[[], torch.Tensor]:
        """Record any problem with the target, and return a function that gives its new value."""
        empty = target.tensor.is_meta
        device = self._builder.device or (CPU if empty else target.tensor.device)
        cast = Request(device, float_dtype=self._builder.dtype if target.names else None)
        request = Request(device, cast.dtype_for(target.tensor.dtype))
        if found := {name: self._found[name] for name in target.names if name in self._found}:
            return self._plan_reading(target, found, request)
        value = self._fallback_value(target)
        if nn.parameter.is_lazy(value):
            return lambda: value
        return lambda: value.to(request.device, request.dtype)

    def _plan_reading(
        self, target: ModuleTensor, found: dict[str, _StoredTensor], request: Request
    ) -> Callable[[], torch.Tensor]:
        name, first = next(iter(found.items()))
        for stored in dict.fromkeys(found.values()):
            if problem := _mismatch(target.tensor, stored, first):
                alias = "" if stored.name == name else f" (stored as {stored.name})"
                self._problems.append(f"{name}{alias}: {problem}")
        dtypes = first.source.info(first.name).dtype, str(request.dtype).removeprefix("torch.")
        if dtypes[0] != dtypes[1]:
            self._record("cast from {} to {}".format(*dtypes), name)
        for tied in target.names:
            self._report.loaded[tied] = found.get(tied, first).name
            if tied != name:
                self._record(f"tied to {name}", tied)
        return lambda: first.source.read(first.name, request)

    def _fallback_value(self, target: ModuleTensor) -> torch.Tensor:
        """The value for a target that the checkpoint doesn't fill."""
        fallbacks = [v.source for v in self._builder._views if not isinstance(v.source, WeightFile)]
        if ambiguous := [name for name in target.names if name in self._ambiguous]:
            candidates = " or ".join(self._ambiguous[ambiguous[0]])
            self._problems.append(f"{ambiguous[0]}: ambiguous, so not matched with {candidates}")
        elif not target.names:
            return self._own_value(target, "not persistent")
        elif any(map(self._ignores, target.names)):
            return self._own_value(target, "ignored")
        elif target.path.endswith(_OPTIONAL) or (fallbacks and isinstance(fallbacks[0], Fresh)):
            return self._own_value(target, "not stored")
        elif fallbacks:
            self._record("not stored: set to zero", target.path)
            return torch.zeros_like(target.tensor, device=CPU)
        else:
            self._problems.append(f"{target.names[0]}: missing.{self._nearest(target.names[0])}")
        return target.tensor

    def _own_value(self, target: ModuleTensor, why: str) -> torch.Tensor:
        if not target.tensor.is_meta:
            self._record(f"{why}: kept", target.path)
            return target.tensor
        layer, attribute = target.owners[0]
        if (value := self._initial_values(layer).get(attribute)) is not None:
            self._record(f"{why}: initialised by the module", target.path)
            return value
        self._problems.append(
            f"{target.path}: {why}, yet without values on the meta device. Give it values first, "
            "or give its layer a reset_parameters(). empty_weights() leaves buffers their values."
        )
        return target.tensor

    def _nearest(self, name: str) -> str:
        if len(self._problems) >= MAX_SUGGESTIONS:
            return ""
        taken = {stored.name for stored in self._found.values()}
        return suggest(
            self._rename(name), [n for n in self._builder.root().names() if n not in taken]
        )

    def _report_unused(self) -> None:
        used = set(self._found.values())
        for source, name in used:
            source.requested.add(name)
        for view, source in self._files:
            for name in view.names():
                full = join(view.prefix, name)
                if full in source.ties or (source, full) in used:
                    continue
                if self._ignores(name):
                    self._record("ignored in the checkpoint", full)
                else:
                    self._report.unused.append(full)


def _mismatch(tensor: torch.Tensor, stored: _StoredTensor, tied: _StoredTensor) -> str | None:
    info = stored.source.info(stored.name)
    if not nn.parameter.is_lazy(tensor) and info.shape != tensor.shape:
        return shape_mismatch(tensor.shape, info.shape)
    same_kind = _dtype_kind(getattr(torch, info.dtype)) == _dtype_kind(tensor.dtype)
    if isinstance(tensor, nn.Parameter) and not same_kind:
        return f"expected {tensor.dtype}, found {info.dtype}, which a cast would not preserve"
    if stored != tied and not _equal(stored, tied):
        return (
            f"ambiguous, since it is tied in the module, but {tied.name} and {stored.name} hold "
            "different values. Untie them, or ignore one."
        )
    return None


def _dtype_kind(dtype: torch.dtype) -> tuple[bool, ...]:
    """Integers in place of a floating weight are quantized: without their scales they are wrong."""
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.float4_e2m1fn_x2


def _equal(one: _StoredTensor, other: _StoredTensor) -> bool:
    first = one.source.read(one.name, Request(CPU))
    second = other.source.read(other.name, Request(CPU, first.dtype))
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))
