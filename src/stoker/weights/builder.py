"""VarBuilder, with which one constructor both loads and initialises a model, and its layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import nn

from stoker.errors import ConfigError, SetupError, WeightsError
from stoker.weights.coverage import note_fallback
from stoker.weights.files.locate import Location, locate
from stoker.weights.files.quantised import USE_ITS_LIBRARY, Unsupported, quantisation_of
from stoker.weights.files.safetensors import SafetensorsBuffer
from stoker.weights.files.shards import Shards
from stoker.weights.files.weight_file import Backend, BackendFile, Request, WeightFile
from stoker.weights.initializers import Constant, Fresh, Init, Normal, Uniform, Zeros
from stoker.weights.names import Rename, join, renamer, shape_mismatch, suggest

if TYPE_CHECKING:
    from typing_extensions import Buffer

Device: TypeAlias = torch.device | str | int

CPU = torch.device("cpu")


@dataclass(frozen=True)
class View:
    """One source of tensors, with a prefix and renames. `otherwise` gives a builder several."""

    source: WeightFile | Fresh | Zeros
    prefix: str = ""
    renames: tuple[Callable[[str], str], ...] = ()

    def stored_name(self, name: str) -> str:
        name = join(self.prefix, name)
        for rename in self.renames:
            name = rename(name)
        return self.source.ties.get(name, name) if isinstance(self.source, WeightFile) else name

    def weight_name(self, name: str) -> str:
        """As `stored_name`, or the name of the quantised values that are stored in its place."""
        stored = self.stored_name(name)
        return self._aliases().get(stored, stored)

    def holds(self, name: str) -> bool:
        return isinstance(self.source, Zeros) or self.stored_name(name) in self.source.names

    def names(self) -> list[str]:
        """The stored names under the prefix, without it."""
        aliases = self.source.ties if isinstance(self.source, WeightFile) else {}
        return self._under_prefix([*self.source.names, *aliases])

    def weight_names(self) -> list[str]:
        """As `names`, and the weights whose quantised values are stored under other names."""
        return [*self.names(), *self._under_prefix(self._aliases())]

    def _aliases(self) -> Mapping[str, str]:
        return self.source.quantised_names if isinstance(self.source, WeightFile) else {}

    def _under_prefix(self, names: Iterable[str]) -> list[str]:
        start = f"{self.prefix}." if self.prefix else ""
        return [name.removeprefix(start) for name in names if name.startswith(start)]


@dataclass(frozen=True, repr=False)
class VarBuilder:
    """An immutable view of a source of tensors, with a prefix, a dtype and a device.

    Views are cheap and safe to share between threads. No tensor is read until `get` asks for it.
    """

    _views: tuple[View, ...]  # searched in order
    dtype: torch.dtype | None = None  # of floating tensors; None leaves them as they are stored
    device: torch.device | None = None  # None is the CPU

    @classmethod
    def open(
        cls,
        source: Location,
        *,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        variant: str | None = None,
    ) -> VarBuilder:
        """A file, a list of files, an index, a folder, or a Hub id at a `revision`.

        `subfolder` and `variant` are those of diffusers and transformers: "unet" and "fp16".
        """
        return cls((View(Shards(locate(source, revision, subfolder, variant))),)).to(device, dtype)

    @classmethod
    def from_bytes(
        cls, buffer: Buffer, *, dtype: torch.dtype | None = None, device: Device | None = None
    ) -> VarBuilder:
        """Safetensors in memory. The buffer is neither copied nor ever written to."""
        return cls((View(SafetensorsBuffer(memoryview(buffer))),)).to(device, dtype)

    @classmethod
    def from_tensors(
        cls,
        tensors: Mapping[str, torch.Tensor],
        *,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
    ) -> VarBuilder:
        return cls((View(BackendFile("the dictionary", dict(tensors))),)).to(device, dtype)

    @classmethod
    def from_backend(
        cls, backend: Backend, *, dtype: torch.dtype | None = None, device: Device | None = None
    ) -> VarBuilder:
        return cls((View(BackendFile(type(backend).__name__, backend)),)).to(device, dtype)

    @classmethod
    def zeros(cls, *, dtype: torch.dtype | None = None, device: Device | None = None) -> VarBuilder:
        """Zeros under every name. Initializers are ignored."""
        return cls((View(Zeros()),)).to(device, dtype)

    @classmethod
    def fresh(
        cls, seed: int = 0, *, dtype: torch.dtype | None = None, device: Device | None = None
    ) -> VarBuilder:
        """New tensors from their initializers, each seeded by `seed` and its full name."""
        return cls((View(Fresh(seed)),)).to(device, dtype)

    @property
    def prefix(self) -> str:
        return self._views[0].prefix

    @property
    def metadata(self) -> dict[str, str]:
        """The strings in the headers of safetensors files."""
        return {key: text for file in self._files()[::-1] for key, text in file.metadata.items()}

    def pp(self, name: str | int) -> VarBuilder:
        """Push a prefix: `vb.pp("layers").pp(0)`, or `vb / "layers" / 0`."""
        views = (replace(view, prefix=join(view.prefix, name)) for view in self._views)
        return replace(self, _views=tuple(views))

    __truediv__ = pp

    def set_prefix(self, prefix: str) -> VarBuilder:
        return replace(self, _views=tuple(replace(view, prefix=prefix) for view in self._views))

    def root(self) -> VarBuilder:
        return self.set_prefix("")

    def to(
        self, device: Device | torch.dtype | None = None, dtype: torch.dtype | None = None
    ) -> VarBuilder:
        """Another device, dtype or both, given as to `Tensor.to`."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ConfigError(f"Expected a floating dtype such as torch.bfloat16, found {dtype!r}.")
        chosen = self.device if device is None else _checked_device(device)
        return replace(self, dtype=dtype or self.dtype, device=chosen)

    def rename(self, rename: Rename) -> VarBuilder:
        """Turn each full name that is asked for into the name that is stored.

        Give a function, or a mapping whose keys are whole parts of a name: {"norm": "LayerNorm"}.
        """
        function = renamer(rename)
        views = (replace(view, renames=(function, *view.renames)) for view in self._views)
        return replace(self, _views=tuple(views))

    def otherwise(self, fallback: VarBuilder) -> VarBuilder:
        """Take from `fallback` the names that this builder lacks. A wrong shape stays an error."""
        # Without a prefix, two layers that fall back on one fresh builder would share "weight".
        added = (
            replace(view, prefix=view.prefix or self.prefix)
            if isinstance(view.source, Fresh)
            else view
            for view in fallback._views
        )
        dtype, device = self.dtype or fallback.dtype, self.device or fallback.device
        return VarBuilder((*self._views, *added), dtype, device)

    def get(
        self,
        name: str,
        shape: int | Sequence[int] | None = None,
        *,
        init: Init | float | None = None,
        dtype: torch.dtype | None = None,
        shard: tuple[int, int, int] | None = None,
    ) -> torch.Tensor:
        """The tensor `name` under the prefix, contiguous and safe to train.

        `shape` is that of the whole tensor, even with `shard=(dim, rank, world_size)`. `init`
        says how `fresh` fills it: a number stands for a Constant, and the default is zeros.
        A quantised weight that is cast to a floating dtype is multiplied by its scales, and
        asking for those as well is an error.
        """
        return self._get(name, shape, init, dtype, shard, is_layer=False)

    def _get(
        self,
        name: str,
        shape: int | Sequence[int] | None,
        init: Init | float | None,
        dtype: torch.dtype | None = None,
        shard: tuple[int, int, int] | None = None,
        *,
        is_layer: bool = True,
    ) -> torch.Tensor:
        """A layer has no place for a scale, so its weights are dequantised without a dtype too."""
        expected = None if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)
        _check_arguments(join(self.prefix, name), init, dtype)
        request = Request(self.device or CPU, dtype, self.dtype, shard)
        lacking: list[tuple[WeightFile, str]] = []
        for view in self._views:
            source, stored = view.source, view.weight_name(name)
            if not isinstance(source, WeightFile):
                for file, absent in lacking:
                    note_fallback(file, absent)
                initializer = Constant(init) if isinstance(init, int | float) else init
                return source.make(stored, expected, initializer, request)
            if stored in source.names:
                as_weight = is_layer or stored != view.stored_name(name)
                return _read(source, stored, expected, request, self._files(), as_weight=as_weight)
            lacking.append((source, stored))
        raise self._missing(name)

    def __contains__(self, name: str) -> bool:
        return any(view.holds(name) for view in self._views)

    def names(self) -> list[str]:
        """The stored names under the prefix, without it."""
        return list(dict.fromkeys(name for view in self._views for name in view.names()))

    def unused(self) -> list[str]:
        """The full stored names that have not been read, through any view of these sources."""
        return sorted({n for file in self._files() for n in file.names if n not in file.requested})

    def __repr__(self) -> str:
        sources = " or ".join(view.source.label for view in self._views)
        form = f"prefix={self.prefix!r}, dtype={self.dtype}, device={self.device}"
        return f"VarBuilder({sources}, {form})"

    def __deepcopy__(self, memo: object) -> VarBuilder:
        return self  # so that a module which keeps its builder can be copied

    def _files(self) -> list[WeightFile]:
        return [view.source for view in self._views if isinstance(view.source, WeightFile)]

    def _missing(self, name: str) -> WeightsError:
        path, stored = join(self.prefix, name), self._views[0].stored_name(name)
        renamed = "" if stored == path else f" (renamed from {path})"
        labels = " or ".join(source.label for source in self._files())
        nearest = suggest(stored, self.root().names())
        return WeightsError(f"There is no tensor {stored}{renamed} in {labels}.{nearest}")


def _read(
    source: WeightFile,
    name: str,
    expected: tuple[int, ...] | None,
    request: Request,
    files: list[WeightFile],
    *,
    as_weight: bool,
) -> torch.Tensor:
    """Quantised values are given as they are stored unless they are cast to a floating dtype."""
    asked = request.dtype or request.float_dtype
    quantisation = None
    if (as_weight and not request.dtype) or (asked and asked.is_floating_point):
        quantisation = quantisation_of(source, name, files=files)
    if quantisation and not as_weight:
        stored = getattr(torch, source.info(name).dtype)
        if request.dtype_for(stored) == stored:
            quantisation = None
    if isinstance(quantisation, Unsupported):
        raise WeightsError(
            f"{source.label}: {name} can't be dequantised: it is {quantisation.reason}. "
            f"{USE_ITS_LIBRARY}"
        )
    if expected is not None and (found := source.info(name).shape) != expected:
        raise WeightsError(f"{source.label}: {name}: {shape_mismatch(expected, found)}.")
    if not quantisation:
        if name in source.applied_scales:
            raise _scaled_twice_error(source, name)
        source.requested.add(name)
        return source.read(name, request)
    scale = quantisation.names.scale
    if scale in source.requested and scale not in source.applied_scales:
        raise _scaled_twice_error(source, scale)
    source.applied_scales.add(scale)
    source.requested.update([name, *quantisation.companions])
    return quantisation.read(request)


def _scaled_twice_error(source: WeightFile, scale: str) -> WeightsError:
    return WeightsError(
        f"{source.label}: {scale} is read by name, but stoker also multiplies it into its weight "
        "when that is cast, so it could be applied twice. Don't read the scale, or get the weight "
        "as it is stored, by passing its own dtype. To look at both, open the file a second time."
    )


def _check_arguments(name: str, init: object, dtype: object) -> None:
    """Check `init` even if this source ignores it: the same constructor will get other sources."""
    if not (init is None or isinstance(init, int | float) or callable(init)):
        raise ConfigError(
            f"{name}: expected an initializer such as Normal() or 0.0, found {init!r}."
        )
    if not (dtype is None or isinstance(dtype, torch.dtype)):
        raise ConfigError(f"{name}: expected a dtype such as torch.bfloat16, found {dtype!r}.")


def _checked_device(device: Device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:  # torch raises each
        reason = str(error).partition("\n")[0]
        raise SetupError(f"Weights can't go to the device {device!r}: {reason}") from error


def linear(
    vb: VarBuilder,
    in_features: int,
    out_features: int,
    *,
    bias: bool = True,
    init: Init | float | None = None,
) -> nn.Linear:
    """`init` is the weight's initializer. The default is torch's own."""
    bound = 1 / math.sqrt(max(in_features, 1))
    default = Uniform(-bound, bound)
    layer = nn.Linear(in_features, out_features, bias, device="meta")
    _set_parameters(layer, vb, weight=default if init is None else init, bias=default)
    return layer


def embedding(
    vb: VarBuilder, num_embeddings: int, embedding_dim: int, *, init: Init | float | None = None
) -> nn.Embedding:
    shape = (num_embeddings, embedding_dim)
    weight = vb._get("weight", shape, Normal() if init is None else init)
    layer: nn.Embedding = nn.Embedding.from_pretrained(weight, freeze=False)
    return layer


def layer_norm(vb: VarBuilder, size: int, *, eps: float = 1e-5, bias: bool = True) -> nn.LayerNorm:
    layer = nn.LayerNorm(size, eps, bias=bias, device="meta")
    _set_parameters(layer, vb, weight=1.0, bias=0.0)
    return layer


def _set_parameters(layer: nn.Module, vb: VarBuilder, **inits: Init | float) -> None:
    for name, empty in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(vb._get(name, empty.shape, inits[name])))
