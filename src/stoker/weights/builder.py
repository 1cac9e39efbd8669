"""VarBuilder: one constructor that both loads a model and initialises it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

import torch

from stoker.errors import ConfigError, SetupError, WeightsError
from stoker.weights.files.checkpoint import Checkpoint
from stoker.weights.files.locate import Location, locate
from stoker.weights.files.mapped import SafetensorsBuffer
from stoker.weights.files.sources import Backend, Request, Source, Tensors
from stoker.weights.fresh import Fresh, Zeros
from stoker.weights.initializers import Constant, Init
from stoker.weights.names import Rename, join, renamer, shape_mismatch, suggest

if TYPE_CHECKING:
    from typing_extensions import Buffer

Device: TypeAlias = torch.device | str | int

CPU = torch.device("cpu")


@dataclass(frozen=True)
class View:
    """A place in one source."""

    source: Source | Fresh | Zeros
    prefix: str = ""
    renames: tuple[Callable[[str], str], ...] = ()

    def stored_name(self, name: str) -> str:
        name = join(self.prefix, name)
        for rename in self.renames:
            name = rename(name)
        return self.source.ties.get(name, name) if isinstance(self.source, Source) else name

    def holds(self, name: str) -> bool:
        if isinstance(self.source, Zeros):
            return True
        held = self.source.made if isinstance(self.source, Fresh) else self.source.names
        return self.stored_name(name) in held

    def names(self) -> list[str]:
        """The stored names under the prefix, without it."""
        if isinstance(self.source, Source):
            held = [*self.source.names, *self.source.ties]
        else:
            held = list(self.source.made) if isinstance(self.source, Fresh) else []
        start = f"{self.prefix}." if self.prefix else ""
        return [name.removeprefix(start) for name in held if name.startswith(start)]


@dataclass(frozen=True, repr=False)
class VarBuilder:
    """An immutable view of a source of tensors, with a prefix, a dtype and a device.

    Views are cheap and safe to share between threads. No tensor is read until `get` asks for it.
    """

    _views: tuple[View, ...]  # asked in order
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
    ) -> VarBuilder:
        """A file, a list of files, an index, a folder, or a Hub id at a `revision`."""
        return cls((View(Checkpoint(locate(source, revision))),)).to(device, dtype)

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
        return cls((View(Tensors("the dictionary", dict(tensors))),)).to(device, dtype)

    @classmethod
    def from_backend(
        cls, backend: Backend, *, dtype: torch.dtype | None = None, device: Device | None = None
    ) -> VarBuilder:
        return cls((View(Tensors(type(backend).__name__, backend)),)).to(device, dtype)

    @classmethod
    def zeros(cls, *, dtype: torch.dtype | None = None, device: Device | None = None) -> VarBuilder:
        """Zeros under every name, whatever the init hint."""
        return cls((View(Zeros()),)).to(device, dtype)

    @classmethod
    def fresh(
        cls, seed: int = 0, *, dtype: torch.dtype | None = None, device: Device | None = None
    ) -> VarBuilder:
        """New tensors from their init hints, each seeded by `seed` and its full name."""
        return cls((View(Fresh(seed)),)).to(device, dtype)

    @property
    def prefix(self) -> str:
        return self._views[0].prefix

    @property
    def metadata(self) -> dict[str, str]:
        """The strings in the headers of safetensors files."""
        return {
            key: text for source in self._stored()[::-1] for key, text in source.metadata.items()
        }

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
        chosen = self.device if device is None else _usable(device)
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
        # Or else two layers that each fall back on the same fresh builder would share "weight".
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
        """
        expected = None if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)
        _check_arguments(join(self.prefix, name), init, dtype)
        request = Request(self.device or CPU, dtype, self.dtype, shard)
        for view in self._views:
            source, stored = view.source, view.stored_name(name)
            if not isinstance(source, Source):
                hint = Constant(init) if isinstance(init, int | float) else init
                return source.make(stored, expected, hint, request)
            if stored in source.names:
                if expected is not None and (found := source.entry(stored).shape) != expected:
                    mismatch = shape_mismatch(expected, found)
                    raise WeightsError(f"{source.label}: {stored}: {mismatch}.")
                source.asked.add(stored)
                return source.read(stored, request)
        raise self._missing(name)

    def __contains__(self, name: str) -> bool:
        return any(view.holds(name) for view in self._views)

    def names(self) -> list[str]:
        """The stored names under the prefix, without it."""
        return list(dict.fromkeys(name for view in self._views for name in view.names()))

    def unused(self) -> list[str]:
        """The full stored names that nobody has asked for, through any view of these sources."""
        return sorted({n for s in self._stored() for n in s.names if n not in s.asked})

    def __repr__(self) -> str:
        sources = " or ".join(view.source.label for view in self._views)
        form = f"prefix={self.prefix!r}, dtype={self.dtype}, device={self.device}"
        return f"VarBuilder({sources}, {form})"

    def __deepcopy__(self, memo: object) -> VarBuilder:
        return self  # so that a module which keeps its builder can be copied

    def _stored(self) -> list[Source]:
        return [view.source for view in self._views if isinstance(view.source, Source)]

    def _missing(self, name: str) -> WeightsError:
        path, stored = join(self.prefix, name), self._views[0].stored_name(name)
        renamed = "" if stored == path else f" (renamed from {path})"
        labels = " or ".join(source.label for source in self._stored())
        nearest = suggest(stored, self.root().names())
        return WeightsError(f"There is no tensor {stored}{renamed} in {labels}.{nearest}")


def _check_arguments(name: str, init: object, dtype: object) -> None:
    """Even a hint that this source ignores, since the constructor will meet other sources."""
    if not (init is None or isinstance(init, int | float) or callable(init)):
        raise ConfigError(f"{name}: expected a number or a hint such as Normal(), found {init!r}.")
    if not (dtype is None or isinstance(dtype, torch.dtype)):
        raise ConfigError(f"{name}: expected a dtype such as torch.bfloat16, found {dtype!r}.")


def _usable(device: Device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:  # all are torch's ways
        reason = str(error).partition("\n")[0]
        raise SetupError(f"Weights can't go to the device {device!r}: {reason}") from error
