"""Load a checkpoint into any module, and report what was done.

Every name is matched and every tensor is read before the module is changed.
"""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from typing import TypeAlias

import torch
from torch import nn

from stoker.dtensors import distributed_like, is_dtensor, local_region, mesh_problem
from stoker.errors import WeightsError
from stoker.messages import warn
from stoker.weights.adapters import LORA_NAME
from stoker.weights.builder import CPU, Device, VarBuilder
from stoker.weights.coverage import Share, check_shares
from stoker.weights.files.archives import tensors_in
from stoker.weights.files.locate import Location
from stoker.weights.files.quantised import USE_ITS_LIBRARY, Scaled, Unsupported, quantisation_of
from stoker.weights.files.scale_names import WIDE_DTYPES
from stoker.weights.files.weight_file import Request, WeightFile
from stoker.weights.initializers import Fresh
from stoker.weights.lookup import Lookup, StoredTensor
from stoker.weights.module_state import ModuleTensor, initial_values, module_tensors
from stoker.weights.names import Rename, join, renamer, shape_mismatch, suggest
from stoker.weights.report import MAX_SHOWN, LoadReport, fold_names

Loadable: TypeAlias = (
    VarBuilder | Mapping[str, torch.Tensor] | Location | bytes | bytearray | memoryview
)

MAX_SUGGESTIONS = 20  # missing names that get a suggestion, since finding one is slow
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
    """Fill `module`, empty or not, and report each decision. An error leaves it unchanged.

    `rename` turns the module's names into stored ones, as in `VarBuilder.rename`. `ignore` holds
    names, prefixes or glob patterns of tensors to leave out, in the module or the checkpoint.
    `dtype` and `device` default to a builder's, and then to those of the module's own tensors.
    Of a DTensor, as after `fully_shard`, each rank reads only its own shard.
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
        self._lookup = Lookup(module, self._targets, rename, self._ignores, self._record)
        self._scales: set[StoredTensor] = set()  # those that dequantising has used
        self._unsupported: dict[str, list[str]] = defaultdict(list)  # why: the module's names
        self._filled: list[ModuleTensor] = []  # by the builder's fallback
        self._initial_values = cache(partial(initial_values, module))
        self._problems = [
            f"{name}: extra state, which is neither a parameter nor a buffer"
            for name in extra_state
            if not self._ignores(name)
        ]

    def run(self) -> LoadReport:
        for view, source in self._files:
            self._lookup.search(view, source)
        for target in list(self._targets):
            self._untie_if_declared(target)
        plans = [(target, self._plan(target)) for target in self._targets]
        self._refuse_unsupported()
        unused = self._unused()
        unplaced = list(_unplaced_adapters(unused))
        if self._problems:
            raise WeightsError(
                f"{self._report.source} doesn't fit the module, which was left as it was:\n"
                + "".join(f"  {problem}\n" for problem in (*self._problems, *unplaced))
                + "Pass rename={the module's name: the stored name} for tensors that go by "
                "another name, or ignore=[...] for those that should not be loaded."
            )
        self._check_coverage(unused)
        for message in unplaced:
            warn(message)
        for target, value in [(target, plan()) for target, plan in plans]:
            if value is not target.tensor:
                target.assign(value)
        for source, name in (*self._lookup.found.values(), *self._scales):
            source.requested.add(name)
        for source, name in self._scales:
            source.applied_scales.add(name)
        self._report.unused = [name for names in unused.values() for name in names]
        return self._report

    def _record(self, decision: str, name: str) -> None:
        self._report.decisions.setdefault(decision, []).append(name)

    def _untie_if_declared(self, target: ModuleTensor) -> None:
        """Some classes tie a head that their checkpoint declares untied, as FLAN-T5's does."""
        if len(target.owners) < len(target.names):
            return  # one layer under two names can't hold two values
        names = [name for name in target.names if name in self._lookup.found]
        for name in names[1:]:
            one, other = self._lookup.found[names[0]], self._lookup.found[name]
            if one != other and _declares_untied(other.source) and not _equal(one, other):
                if is_dtensor(target.tensor):
                    return  # FSDP would tie them again, so they are reported as ambiguous
                self._targets.append(target.untie(self._module, name))
                self._record(f"untied from {names[0]}, as the checkpoint's config.json says", name)

    def _plan(self, target: ModuleTensor) -> Callable[[], torch.Tensor]:
        """Record any problem with the target, and return a function that gives its new value."""
        tensor = target.tensor
        device = self._builder.device or _default_device(tensor)
        cast = Request(device, float_dtype=self._builder.dtype if target.names else None)
        request = Request(device, cast.dtype_for(tensor.dtype))
        if is_dtensor(tensor) and (problem := _shard_problem(tensor, request)):
            self._problems.append(f"{target.path}: {problem}")
        if found := {
            name: self._lookup.found[name] for name in target.names if name in self._lookup.found
        }:
            read = self._plan_reading(target, found, request)
        elif nn.parameter.is_lazy(value := self._fallback_value(target)):
            return lambda: value
        elif is_dtensor(value) or not is_dtensor(tensor):
            return lambda: value.to(request.device, request.dtype)
        else:
            read = partial(Request.copy_of, tensor=value, name=target.path)
        return (
            partial(_read_shard, read, request, tensor)
            if is_dtensor(tensor)
            else partial(read, request)
        )

    def _plan_reading(
        self, target: ModuleTensor, found: dict[str, StoredTensor], request: Request
    ) -> Callable[[Request], torch.Tensor]:
        name, first = next(iter(found.items()))
        scaled = self._dequantising(name, first, request.dtype)
        for stored in dict.fromkeys(found.values()):
            if problem := _mismatch(target.tensor, stored, first, is_scaled=bool(scaled)):
                alias = "" if stored.name == name else f" (stored as {stored.name})"
                self._problems.append(f"{name}{alias}: {problem}")
        dtypes = first.source.info(first.name).dtype, str(request.dtype).removeprefix("torch.")
        if scaled:
            self._record("dequantised from {} to {}".format(*dtypes), name)
        elif dtypes[0] != dtypes[1]:
            self._record("cast from {} to {}".format(*dtypes), name)
        for tied in target.names:
            self._report.loaded[tied] = found.get(tied, first).name
            if tied != name:
                self._record(f"tied to {name}", tied)
        return scaled.read if scaled else partial(first.source.read, first.name)

    @cached_property
    def _taken(self) -> set[str]:
        """The stored names that the module loads for itself. Complete once all are matched."""
        return {stored.name for stored in self._lookup.found.values()}

    def _dequantising(
        self, name: str, stored: StoredTensor, dtype: torch.dtype | None
    ) -> Scaled | None:
        """How to apply the tensor's scales, unless it has none or the module holds them too."""
        source = stored.source
        files = [file for _, file in self._files]
        found = quantisation_of(source, stored.name, self._taken, files)
        if found is None:
            return None
        is_cast = dtype != getattr(torch, source.info(stored.name).dtype)
        is_float = bool(dtype and dtype.is_floating_point)
        holds_true_values = str(dtype).removeprefix("torch.") in WIDE_DTYPES
        ignored = bool(found.companions) and all(map(self._ignores, found.companions))
        if isinstance(found, Unsupported):
            if is_float and not ignored:
                self._unsupported[found.reason].append(name)
        elif holds_true_values and not ignored:
            self._scales.update(StoredTensor(source, other) for other in found.companions)
            return found
        elif is_cast or not ignored:
            lack = "which is ignored" if ignored else "for which the module has no place"
            self._problems.append(
                f"{name}: its values mean nothing without {found.names.scale}, {lack}. Load both, "
                "or load it as float16 or wider to have the scale multiplied in."
            )
        return None

    def _refuse_unsupported(self) -> None:
        if self._unsupported:
            raise WeightsError(
                f"{self._report.source} holds weights that stoker can't dequantise, so the module "
                "was left as it was:\n"
                + "".join(
                    f"  {', '.join(fold_names(names)[:MAX_SHOWN])} ({len(names):,}): {reason}\n"
                    for reason, names in self._unsupported.items()
                )
                + USE_ITS_LIBRARY
            )

    def _fallback_value(self, target: ModuleTensor) -> torch.Tensor:
        """The value for a target that the checkpoint doesn't fill."""
        fallbacks = [v.source for v in self._builder._views if not isinstance(v.source, WeightFile)]
        if ambiguous := [name for name in target.names if name in self._lookup.ambiguous]:
            candidates = " or ".join(self._lookup.ambiguous[ambiguous[0]])
            self._problems.append(f"{ambiguous[0]}: ambiguous, so not matched with {candidates}")
        elif not target.names:
            return self._own_value(target, "not persistent")
        elif any(map(self._ignores, target.names)):
            return self._own_value(target, "ignored")
        elif target.path.endswith(_OPTIONAL):
            return self._own_value(target, "not stored")
        elif self._is_base_of_adapter(target):
            self._record("not in the adapter: kept", target.path)
        elif fallbacks and isinstance(fallbacks[0], Fresh):
            self._filled.append(target)
            return self._own_value(target, "not stored")
        elif fallbacks:
            self._filled.append(target)
            self._record("not stored: set to zero", target.path)
            return torch.zeros_like(target.tensor, device=CPU)
        else:
            self._problems.append(f"{target.names[0]}: missing.{self._nearest(target.names[0])}")
        return target.tensor

    def _is_base_of_adapter(self, target: ModuleTensor) -> bool:
        """An adapter's file leaves the rest of the model as it is, if that has values."""
        only_adapters = 0 < len(self._lookup.adapter_files) == len(self._builder._views)
        is_base = self._lookup.adapters.adapter_of.keys().isdisjoint(target.names)
        if only_adapters and is_base and target.tensor.is_meta and not self._problems:
            self._problems.append(
                "An adapter's file lacks the base model, which is empty here. Load both: "
                "VarBuilder.open(adapter).otherwise(VarBuilder.open(base))"
            )
        return only_adapters and is_base

    def _own_value(self, target: ModuleTensor, why: str) -> torch.Tensor:
        if not target.tensor.is_meta:
            self._record(f"{why}: kept", target.path)
            return target.tensor
        layer, attribute = target.owners[0]
        # A layer's own initializer would not make LoRA's second matrix zero.
        value = (
            None if LORA_NAME.search(target.path) else self._initial_values(layer).get(attribute)
        )
        if value is not None:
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
        return suggest(
            self._rename(name), [n for n in self._builder.root().names() if n not in self._taken]
        )

    def _unused(self) -> dict[WeightFile, list[str]]:
        used = {*self._lookup.found.values(), *self._scales}
        unused: dict[WeightFile, list[str]] = defaultdict(list)
        for view, source in self._files:
            for name in view.names():
                full = join(view.prefix, name)
                if full in source.ties or (source, full) in used:
                    continue
                if self._ignores(name):
                    self._record("ignored in the checkpoint", full)
                else:
                    unused[source].append(full)
        return unused

    def _check_coverage(self, unused: Mapping[WeightFile, list[str]]) -> None:
        shares = {file: Share(file, unused=unused.get(file, [])) for _, file in self._files}
        for target in self._targets:
            if names := [name for name in target.names if name in self._lookup.found]:
                shares[self._lookup.found[names[0]].source].given[names[0]] = _size(target)
        for share in shares.values():
            if not (share.given or share.unused):  # the builder's prefix may leave it no names
                share.unused = [name for name in share.source.names if not self._ignores(name)]
        check_shares(list(shares.values()), {each.path: _size(each) for each in self._filled})


def _default_device(tensor: torch.Tensor) -> torch.device:
    if not tensor.is_meta:
        return tensor.device
    return torch.device(tensor.device_mesh.device_type) if is_dtensor(tensor) else CPU


def _shard_problem(tensor: torch.Tensor, request: Request) -> str | None:
    if local_region(tensor) is None:
        return "a DTensor, but only the placements Shard and Replicate can be loaded"
    is_moved = (request.device.type, request.dtype) != (tensor.device.type, tensor.dtype)
    if is_moved and not tensor.is_meta:
        return (
            f"sharded as {tensor.dtype} on {tensor.device}, which can't change now. Leave out "
            "dtype and device, or build the model under empty_weights()."
        )
    return mesh_problem(tensor)


def _read_shard(
    read: Callable[[Request], torch.Tensor], request: Request, like: torch.Tensor
) -> torch.Tensor:
    """A file is read along one dimension, and any other that is sharded is cut afterwards."""
    region = local_region(like) or ()
    parts = [(dim, each.start, each.stop - each.start) for dim, each in enumerate(region)]
    cuts = [part for part, size in zip(parts, like.shape, strict=True) if part[2] < size]
    shard = read(request._replace(part=cuts[0] if cuts else None))
    for cut in cuts[1:]:
        shard = shard.narrow(*cut).clone(memory_format=torch.contiguous_format)
    return distributed_like(shard, like)


def _unplaced_adapters(unused: Mapping[WeightFile, list[str]]) -> Iterator[str]:
    for source, names in unused.items():
        if lora := [name for name in names if LORA_NAME.search(name)]:
            yield (
                f"{source.label}: the module has no place for {len(lora):,} LoRA tensors, such as "
                f"{lora[0]}, and stoker doesn't merge them. Add the adapter to the module first, "
                "or pass ignore='*lora*'."
            )


def _size(target: ModuleTensor) -> int:
    return 0 if nn.parameter.is_lazy(target.tensor) else target.tensor.numel()


def _declares_untied(source: WeightFile) -> bool:
    return source.config().get("tie_word_embeddings") is False


def _mismatch(
    tensor: torch.Tensor, stored: StoredTensor, tied: StoredTensor, *, is_scaled: bool
) -> str | None:
    info = stored.source.info(stored.name)
    if not nn.parameter.is_lazy(tensor) and info.shape != tensor.shape:
        return shape_mismatch(tensor.shape, info.shape)
    same_kind = _dtype_kind(getattr(torch, info.dtype)) == _dtype_kind(tensor.dtype)
    if isinstance(tensor, nn.Parameter) and not (same_kind or is_scaled):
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


def _values(stored: StoredTensor, dtype: torch.dtype | None) -> torch.Tensor:
    found, request = quantisation_of(*stored), Request(CPU, dtype)
    return (
        found.read(request)
        if isinstance(found, Scaled)
        else stored.source.read(stored.name, request)
    )


def _equal(one: StoredTensor, other: StoredTensor) -> bool:
    first = _values(one, None)
    second = _values(other, first.dtype)
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))
