"""`Layout`: which tensors an exported net holds and how. It is data, read from YAML."""

import math
import re
from collections import Counter
from dataclasses import fields, replace
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from stoker.config.schema import Section
from stoker.errors import ConfigError
from stoker.messages import first_problem, shorten
from stoker.nnue.model.architecture import Architecture, join_rows

INT16 = np.iinfo(np.int16)  # of an engine's accumulators
PIECES = "PNBRQKpnbrqk"  # the network's own order, in which capitals are the perspective's

_DTYPES = {"i8": "<i1", "i16": "<i2", "i32": "<i4", "f32": "<f4"}
_TERM = r"\d{1,12}(?:\.\d{1,12})?(?:\^\d)?"


def _read_factor(value: object) -> object:
    """A factor may be written as its engine derives it, such as `128 * 256^2 / 255^2`."""
    if not isinstance(value, str):
        return value
    text = re.sub(r"\s*([*/^])\s*", r"\1", value.strip())
    if not re.fullmatch(rf"{_TERM}(?:[*/]{_TERM}){{0,7}}", text):
        raise ValueError(f"expected a number, or numbers with *, / and ^, found {shorten(value)!r}")
    factor = Fraction(1)
    for operator, term in re.findall(rf"([*/]?)({_TERM})", text):
        base, _, power = term.partition("^")
        if not (number := Fraction(base) ** int(power or 1)):
            return 0
        factor = factor / number if operator == "/" else factor * number
    return float(min(factor, Fraction(1 << 64)))


def as_choice(value: object) -> object:
    """A choice, or a list of them, in any letter case and with any spaces: `CReLU + CSReLU`."""
    if isinstance(value, list | tuple):
        return list(map(as_choice, value))
    return value.lower().replace(" ", "") if isinstance(value, str) else value


class Entry(Section):
    """A part of the file: a tensor, fixed bytes, a text, or entries that repeat for each bucket."""

    name: Annotated[str | None, BeforeValidator(as_choice)] = None  # as in Architecture.shapes
    type: Literal["i8", "i16", "i32", "f32"] | None = None
    factor: Annotated[float, Field(ge=1e-6, le=1 << 31), BeforeValidator(_read_factor)] = 1.0
    transpose: bool = False  # [outputs][inputs] rather than [inputs][outputs], as in bullet
    interleave: int | None = Field(None, ge=1)  # [bucket][inputs / n][outputs][n]
    pad_inputs: int = Field(1, ge=1, le=1024)  # with zeros, to a multiple of this
    piece_order: str | None = None  # of the planes of each king bucket
    optional: bool = False  # left out for a net that has no such tensor
    bytes: str | None = None  # in hexadecimal
    text: str | None = None  # after its length, a u32. Reading takes any text.
    each_bucket: tuple["Entry", ...] | None = None
    pad_to: int = Field(1, ge=1, le=1 << 16)  # padding follows, to a multiple of this in the file

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys() - {"pad_to"}
        kinds = given & {"name", "bytes", "text", "each_bucket"}
        if len(kinds) != 1 or (self.name is None and given != kinds):
            raise ValueError(
                "expected a tensor's name with its settings, or else only one of bytes, text and "
                f"each_bucket. Found {', '.join(sorted(given)) or 'nothing'}"
            )
        if self.name is not None and self.type is None:
            raise ValueError(f"{self.name} needs a type: one of {', '.join(_DTYPES)}")
        if self.bytes is not None and not re.fullmatch(r"(\s*[0-9a-fA-F]{2})+\s*", self.bytes):
            raise ValueError(f"bytes must be pairs of hex digits, not {shorten(self.bytes)!r}")
        if (self.interleave or self.pad_inputs > 1) and not self.is_dense_weight:
            raise ValueError("interleave and pad_inputs are for the weight of a dense layer")
        if self.interleave and self.transpose:
            raise ValueError("give interleave or transpose, not both: each states the whole order")
        if self.piece_order and self.name not in ("input.weight", "psqt.weight", "factoriser"):
            raise ValueError("piece_order is for input.weight, psqt.weight and factoriser")
        for entry in self.each_bucket or ():
            if entry.each_bucket or not (entry.name or "layers.").startswith("layers."):
                raise ValueError("each_bucket may hold only dense layers' tensors, bytes and text")
        return self

    @property
    def is_dense_weight(self) -> bool:
        return bool(re.fullmatch(r"layers\.\d+\.weight", self.name or ""))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_DTYPES[self.type or "i8"])

    @property
    def is_integer(self) -> bool:
        return self.type != "f32"

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest weight that can be stored."""
        if not self.is_integer:
            return -math.inf, math.inf
        integer = np.iinfo(self.dtype)
        spare = 1 - 2**-20 if self.type == "i32" else 1  # float32 can't hold its exact limits
        return spare * integer.min / self.factor, spare * integer.max / self.factor


class Layout(Section):
    """A net's file, and how its engine evaluates it. docs/nnue-layouts.md describes the keys."""

    arithmetic: Literal["bullet", "float", "float-tail", "integer-tail"]
    shift: int = Field(0, ge=0, le=30)  # right, of the feature transformer's activations
    scale: int | None = Field(None, ge=1, le=INT16.max)  # replaces the run's loss.scale
    model: dict[str, Any] = Field(default_factory=dict)  # settings that the net must have
    tensors: tuple[Entry, ...]  # in the order of the file

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: dict[str, Any]) -> dict[str, Any]:
        known = [field.name for field in fields(Architecture) if field.name != "custom_features"]
        if unknown := model.keys() - known:
            raise ValueError(f"unknown key {min(unknown)}. The keys here are {', '.join(known)}")
        tables = ("king_buckets", "output_bucket_table")
        stated = {
            key: join_rows(value) if key in tables else as_choice(value)
            for key, value in model.items()
        }
        try:
            whole = TypeAdapter(Architecture).validate_python(stated)
        except ValidationError as error:
            problem = first_problem(error)
            raise ValueError(": ".join(filter(None, (problem.key, problem.message)))) from None
        return {key: getattr(whole, key) for key in model}

    @property
    def saved(self) -> dict[str, Entry]:
        """The tensors, by name."""
        return {entry.name: entry for entry in self._flat() if entry.name}

    def _flat(self) -> list[Entry]:
        return [each for entry in self.tensors for each in entry.each_bucket or [entry]]

    def applied_to(self, architecture: Architecture) -> Architecture:
        """`architecture` with the settings that this layout demands."""
        return replace(architecture, **self.model)

    def fitted_to(self, architecture: Architecture) -> Self:
        """Without the optional tensors that the net lacks. ConfigError if it can't hold the net."""
        for key, wanted in self.model.items():
            if (found := getattr(architecture, key)) != wanted:
                raise ConfigError(f"it needs model.{key}: {_show(wanted)}, not {_show(found)}")
        shapes = stored_shapes(architecture)

        def present(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
            return tuple(
                entry.model_copy(update={"each_bucket": present(entry.each_bucket)})
                if entry.each_bucket
                else entry
                for entry in entries
                if not entry.optional or entry.name in shapes
            )

        fitted = self.model_copy(update={"tensors": present(self.tensors)})
        fitted._check_tensors(architecture)
        return fitted

    def _check_tensors(self, architecture: Architecture) -> None:
        counts = Counter(entry.name for entry in self._flat() if entry.name)
        shapes, own = stored_shapes(architecture), ", ".join(architecture.shapes)
        if unknown := [name for name in counts if name not in shapes]:
            raise ConfigError(f"it lists {unknown[0]}, but the net's tensors are {own}")
        for name in [*architecture.shapes, *counts]:
            if counts[name] != 1:
                raise ConfigError(f"it must list {name} once, and does so {counts[name]} times")
        planes = PIECES[: architecture.features.num_features // 64]
        for name, entry in self.saved.items():
            if sorted(entry.piece_order or planes) != sorted(planes):
                raise ConfigError(f"the piece_order of {name} must have each of {planes} once")
            if padded_inputs(entry, shapes[name]) % (entry.interleave or 1):
                raise ConfigError(
                    f"{name} has {shapes[name][-1]} inputs, which is no multiple of its interleave"
                )


def stored_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """The tensors that a layout may list: the net's, and a factoriser."""
    factoriser = (architecture.features.num_features, architecture.hidden)
    return architecture.shapes | {"factoriser": factoriser}


def padded_inputs(entry: Entry, shape: tuple[int, ...]) -> int:
    return shape[-1] + -shape[-1] % entry.pad_inputs


def _show(value: object) -> str:
    text = str(list(value) if isinstance(value, tuple) else value).replace("'", "")
    return {"None": "null", "True": "true", "False": "false"}.get(text, text)
