"""Load a checkpoint into any module: match every name, read every tensor, and only then put."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import torch
from torch import nn

from stoker.errors import WeightsError
from stoker.weights.builder import CPU, Device, VarBuilder, View
from stoker.weights.files.archives import tensors_in
from stoker.weights.files.locate import Location
from stoker.weights.files.sources import Request, Source
from stoker.weights.former_names import present_names
from stoker.weights.fresh import Fresh
from stoker.weights.matching import Matching, match_names, match_present_names
from stoker.weights.names import Rename, join, renamer, shape_mismatch, suggest
from stoker.weights.report import LoadReport
from stoker.weights.slots import Slot, initial_values, slots_of

Loadable: TypeAlias = (
    VarBuilder | Mapping[str, torch.Tensor] | Location | bytes | bytearray | memoryview
)

_SUGGESTIONS = 20  # missing names that get the nearest stored ones, which is slow to find
_OPTIONAL = "num_batches_tracked"  # BatchNorm's counter, which older checkpoints lack


def load_weights(
    module: nn.Module,
    source: Loadable,
    *,
    rename: Rename | None = None,
    ignore: str | Iterable[str] = (),
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> LoadReport:
    """Fill `module`, empty or not, and report each decision. After an error it is as it was.

    `rename` turns the module's names into stored ones, as in `VarBuilder.rename`. `ignore` holds
    names, prefixes or glob patterns of tensors to leave out, in the module or the checkpoint.
    `dtype` and `device` default to a builder's, and then to those of the module's own tensors.
    """
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    builder = _builder_for(source).to(device, dtype)
    return _Loading(module, builder, str if rename is None else renamer(rename), patterns).run()


def _builder_for(source: Loadable) -> VarBuilder:
    if isinstance(source, VarBuilder):
        return source
    if isinstance(source, Mapping):
        return VarBuilder.from_tensors(tensors_in(source, "the dictionary"))
    if isinstance(source, bytes | bytearray | memoryview):
        return VarBuilder.from_bytes(source)
    return VarBuilder.open(source)


def _matcher(patterns: list[str]) -> Callable[[str], object]:
    """True for a name that fits one of the glob patterns, or lies under one."""
    globs = [*patterns, *(pattern.rstrip(".") + ".*" for pattern in patterns)]
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)").match


class _Stored(NamedTuple):
    source: Source
    name: str


class _Loading:
    def __init__(
        self,
        module: nn.Module,
        builder: VarBuilder,
        rename: Callable[[str], str],
        ignore: list[str],
    ) -> None:
        self._builder, self._rename, self._ignores = builder, rename, _matcher(ignore)
        self._module = module
        self._stored_views = [(v, v.source) for v in builder._views if isinstance(v.source, Source)]
        self._slots, strays = slots_of(module)
        self._report = LoadReport(" or ".join(view.source.label for view in builder._views))
        self._found: dict[str, _Stored] = {}
        self._ambiguous: dict[str, list[str]] = {}
        self._initial_values = cache(partial(initial_values, module))
        self._faults = [
            f"{name}: extra state, which is neither a parameter nor a buffer"
            for name in strays
            if not self._ignores(name)
        ]

    def run(self) -> LoadReport:
        for view, source in self._stored_views:
            self._match(view, source)
        for slot in list(self._slots):
            self._untie_if_declared(slot)
        plans = [(slot, self._plan(slot)) for slot in self._slots]
        if self._faults:
            raise WeightsError(
                f"{self._report.source} doesn't fit the module, which was left as it was:\n"
                + "".join(f"  {fault}\n" for fault in self._faults)
                + "Pass rename={the module's name: the stored name} for tensors that go by "
                "another name, or ignore=[...] for those that should not be loaded."
            )
        for slot, value in [(slot, plan()) for slot, plan in plans]:
            if value is not slot.tensor:
                slot.put(value)
        self._report_unused()
        return self._report

    def _note(self, decision: str, name: str) -> None:
        self._report.decisions.setdefault(decision, []).append(name)

    def _match(self, view: View, source: Source) -> None:
        """Find in one source the names that no earlier one has."""
        # A builder's renames take and give full names, so its prefix can't be set aside.
        place = View(source, "" if view.renames else view.prefix)
        names = [name for slot in self._slots for name in slot.names if not self._ignores(name)]
        spell = view.stored_name if view.renames else str
        wanted = {name: spell(self._rename(name)) for name in names}
        asked = set(wanted.values())
        offered = dict.fromkeys(n for n in place.names() if n in asked or not self._ignores(n))
        matching = self._best_matching(wanted, offered)
        for name, spelled in wanted.items():
            if name in self._found or name in self._ambiguous:
                continue
            if spelled in matching.found:
                self._found[name] = _Stored(source, place.stored_name(matching.found[spelled]))
                renamed = ["renamed"] if spelled not in (name, join(view.prefix, name)) else []
                for reason in renamed + matching.reasons.get(spelled, []):
                    self._note(reason, name)
            elif spelled in matching.ambiguous:
                self._ambiguous[name] = matching.ambiguous[spelled]

    def _best_matching(self, wanted: dict[str, str], offered: Collection[str]) -> Matching:
        """By the stored names or, if those leave a slot empty, by what they have become."""
        asked = dict.fromkeys(wanted.values())
        plain = match_names(asked, offered)
        unmatched = {name for name, spelled in wanted.items() if spelled not in plain.found}
        if not any(slot.names and unmatched.issuperset(slot.names) for slot in self._slots):
            return plain
        updated = match_present_names(asked, present_names(self._module, offered))
        return max(plain, updated, key=lambda matching: len(matching.found))

    def _untie_if_declared(self, slot: Slot) -> None:
        """Some classes tie a head that their checkpoints say is its own, as for FLAN-T5."""
        if len(slot.holders) < len(slot.names):
            return  # one layer under two names can't hold two values
        names = [name for name in slot.names if name in self._found]
        for name in names[1:]:
            one, other = self._found[names[0]], self._found[name]
            if one != other and other.source.declares_untied() and not _equal(one, other):
                self._slots.append(slot.untie(self._module, name))
                self._note(f"untied from {names[0]}, as the checkpoint's config.json says", name)

    def _plan(self, slot: Slot) -> Callable[[], torch.Tensor]:
        """Note what is wrong with a slot, and return what will give its value."""
        empty = slot.tensor.is_meta
        device = self._builder.device or (CPU if empty else slot.tensor.device)
        cast = Request(device, float_dtype=self._builder.dtype if slot.names else None)
        request = Request(device, cast.dtype_for(slot.tensor.dtype))
        if found := {name: self._found[name] for name in slot.names if name in self._found}:
            return self._plan_reading(slot, found, request)
        value = self._without_stored(slot)
        if nn.parameter.is_lazy(value):
            return lambda: value
        return lambda: value.to(request.device, request.dtype)

    def _plan_reading(
        self, slot: Slot, found: dict[str, _Stored], request: Request
    ) -> Callable[[], torch.Tensor]:
        name, first = next(iter(found.items()))
        for stored in dict.fromkeys(found.values()):
            if fault := _misfit(slot.tensor, stored, first):
                alias = "" if stored.name == name else f" (stored as {stored.name})"
                self._faults.append(f"{name}{alias}: {fault}")
        dtypes = first.source.entry(first.name).dtype, str(request.dtype).removeprefix("torch.")
        if dtypes[0] != dtypes[1]:
            self._note("cast from {} to {}".format(*dtypes), name)
        for tied in slot.names:
            self._report.loaded[tied] = found.get(tied, first).name
            if tied != name:
                self._note(f"tied to {name}", tied)
        return lambda: first.source.read(first.name, request)

    def _without_stored(self, slot: Slot) -> torch.Tensor:
        """The value for a slot that the checkpoint doesn't fill."""
        makers = [v.source for v in self._builder._views if not isinstance(v.source, Source)]
        if doubtful := [name for name in slot.names if name in self._ambiguous]:
            candidates = " or ".join(self._ambiguous[doubtful[0]])
            self._faults.append(f"{doubtful[0]}: ambiguous, so not matched with {candidates}")
        elif not slot.names:
            return self._own_value(slot, "not persistent")
        elif any(map(self._ignores, slot.names)):
            return self._own_value(slot, "ignored")
        elif slot.path.endswith(_OPTIONAL) or (makers and isinstance(makers[0], Fresh)):
            return self._own_value(slot, "not stored")
        elif makers:
            self._note("not stored: set to zero", slot.path)
            return torch.zeros_like(slot.tensor, device=CPU)
        else:
            self._faults.append(f"{slot.names[0]}: missing.{self._nearest(slot.names[0])}")
        return slot.tensor

    def _own_value(self, slot: Slot, why: str) -> torch.Tensor:
        if not slot.tensor.is_meta:
            self._note(f"{why}: kept", slot.path)
            return slot.tensor
        layer, attribute = slot.holders[0]
        if (value := self._initial_values(layer).get(attribute)) is not None:
            self._note(f"{why}: initialised by the module", slot.path)
            return value
        self._faults.append(
            f"{slot.path}: {why}, yet without values on the meta device. Give it values first, "
            "or give its layer a reset_parameters(). empty_weights() leaves buffers their values."
        )
        return slot.tensor

    def _nearest(self, name: str) -> str:
        if len(self._faults) >= _SUGGESTIONS:
            return ""
        taken = {stored.name for stored in self._found.values()}
        return suggest(
            self._rename(name), [n for n in self._builder.root().names() if n not in taken]
        )

    def _report_unused(self) -> None:
        used = set(self._found.values())
        for source, name in used:
            source.asked.add(name)
        for view, source in self._stored_views:
            for name in view.names():
                full = join(view.prefix, name)
                if full in source.ties or (source, full) in used:
                    continue
                if self._ignores(name):
                    self._note("ignored in the checkpoint", full)
                else:
                    self._report.unused.append(full)


def _misfit(tensor: torch.Tensor, stored: _Stored, tied: _Stored) -> str | None:
    entry = stored.source.entry(stored.name)
    if not nn.parameter.is_lazy(tensor) and entry.shape != tensor.shape:
        return shape_mismatch(tensor.shape, entry.shape)
    same_kind = _kind(getattr(torch, entry.dtype)) == _kind(tensor.dtype)
    if isinstance(tensor, nn.Parameter) and not same_kind:
        return f"expected {tensor.dtype}, found {entry.dtype}, which a cast would not preserve"
    if stored != tied and not _equal(stored, tied):
        return (
            f"ambiguous, since it is tied in the module, but {tied.name} and {stored.name} hold "
            "different values. Untie them, or ignore one."
        )
    return None


def _kind(dtype: torch.dtype) -> tuple[bool, ...]:
    """Integers in place of a floating weight are quantized: without their scales they are wrong."""
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.float4_e2m1fn_x2


def _equal(one: _Stored, other: _Stored) -> bool:
    first = one.source.read(one.name, Request(CPU))
    second = other.source.read(other.name, Request(CPU, first.dtype))
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))
