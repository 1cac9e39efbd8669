"""How an engine evaluates a position: each family of layouts has its own arithmetic.

"One" is the integer that stands for 1.0 in a value. Every one follows from the layout's factors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stoker.errors import ConfigError
from stoker.nnue.export.layout import Layout
from stoker.nnue.model.architecture import ACTIVATIONS, Activation, Architecture

Values = NDArray[Any]  # int64, or float64


class Evaluator:
    """Takes each perspective's piece-squares, padded or not. The side to move is first."""

    def __init__(
        self, architecture: Architecture, layout: Layout, arrays: Mapping[str, Values], scale: int
    ) -> None:
        self._architecture, self._arrays, self._scale = architecture, arrays, scale
        self._arithmetic = _FAMILIES[layout.arithmetic](architecture, layout)

    def __call__(self, stm: ArrayLike, nstm: ArrayLike) -> int:
        architecture, indices = self._architecture, np.array([stm, nstm], np.int64)
        rows, bucket = architecture.features.rows(indices), int(architecture.heads(indices[0]))
        output = self._head(self._accumulate(indices, rows), bucket)
        if architecture.psqt:
            ours, theirs = self._sum("psqt.weight", rows)[:, bucket, None]
            half = self._arithmetic.halve(ours - theirs)
            output += self._arithmetic.as_output(half, "psqt.weight")
        return self._arithmetic.evaluation(output, self._scale)

    def accumulators(self, stm: ArrayLike, nstm: ArrayLike) -> Values:
        """[2, hidden], with no limit on their width."""
        indices = np.array([stm, nstm], np.int64)
        return self._accumulate(indices, self._architecture.features.rows(indices))

    def _accumulate(self, indices: Values, rows: Values) -> Values:
        architecture = self._architecture
        sums: Values = self._sum("input.weight", rows) + self._values("input.bias", slice(None))
        if "factoriser" in self._arrays:
            shared = np.where(rows < 0, rows, rows % architecture.features.num_features)
            sums += self._sum("factoriser", shared)
        for name, active in architecture.feature_set_indices(indices).items():
            sums += self._sum(f"features.{name}", active)
        return sums

    def _head(self, accumulators: Values, bucket: int) -> Values:
        arithmetic, skip = self._arithmetic, self._architecture.skip
        last = len(self._architecture.layers)
        sums = first = self._dense(0, bucket, arithmetic.first_inputs(accumulators).ravel())
        if skip == "neuron":
            sums = first[:-1]
        for layer in range(1, last + 1):
            inputs = self._activate(sums, layer - 1, layer)
            if layer == last and skip == "add":
                inputs += self._activate(first, 0, layer)
            if layer == last and skip == "concat":
                inputs = np.concatenate([inputs, self._activate(first, 0, layer)])
            sums = self._dense(layer, bucket, inputs)
        if skip == "neuron":
            return sums + arithmetic.as_output(first[-1:], "layers.0.bias")
        return sums

    def _activate(self, sums: Values, source: int, layer: int) -> Values:
        names = self._architecture.activations[source].split("+")
        return np.concatenate([self._arithmetic.activate(sums, n, source, layer) for n in names])

    def _dense(self, layer: int, bucket: int, inputs: Values) -> Values:
        _, width = self._architecture.dense_sizes[layer]
        rows = slice(bucket * width, (bucket + 1) * width)
        weight, bias = (self._values(f"layers.{layer}.{part}", rows) for part in ("weight", "bias"))
        return self._arithmetic.from_products(weight @ inputs, layer) + bias

    def _sum(self, name: str, rows: Values) -> Values:
        sums: Values = np.where(rows[..., None] < 0, 0, self._values(name, rows)).sum(axis=1)
        return sums

    def _values(self, name: str, rows: slice | Values) -> Values:
        return self._arithmetic.read(name, self._arrays[name][rows])


def check_arithmetic(layout: Layout, architecture: Architecture) -> None:
    """Raise ConfigError unless the layout's types and factors suit its arithmetic."""
    _FAMILIES[layout.arithmetic](architecture, layout)


class _Arithmetic(ABC):
    """What differs between families. The defaults are those of integers."""

    def __init__(self, architecture: Architecture, layout: Layout) -> None:
        self.architecture, self.layout, self.saved = architecture, layout, layout.saved
        self.last = len(architecture.layers)
        self.check()

    @abstractmethod
    def check(self) -> None: ...

    @abstractmethod
    def first_inputs(self, accumulators: Values) -> Values:
        """From the accumulators, [2, hidden], to each perspective's inputs of layer 0."""

    @abstractmethod
    def from_products(self, sums: Values, layer: int) -> Values:
        """A layer's sums of products, with the one of its bias."""

    @abstractmethod
    def activate(self, sums: Values, name: str, source: int, layer: int) -> Values:
        """The outputs of layer `source`, as inputs of `layer`."""

    def read(self, name: str, stored: Values) -> Values:
        return stored.astype(np.int64)

    def halve(self, values: Values) -> Values:
        return _divide(values, 2)

    def as_output(self, values: Values, tensor: str) -> Values:
        """Values that have this tensor's one, with that of the output."""
        return _divide(values * self.one(f"layers.{self.last}.bias"), self.one(tensor))

    def evaluation(self, output: Values, scale: int) -> int:
        return int(_divide(output * scale, self.one(f"layers.{self.last}.bias"))[0])

    def one(self, name: str) -> int:
        tensor = self.saved[name]
        if not (tensor.is_integer and tensor.factor.is_integer()):
            raise self.refusal(f"an integer type and a whole factor for {name}")
        return int(tensor.factor)

    def accumulator_one(self) -> int:
        names = [name for name in self.saved if not name.startswith(("layers.", "psqt."))]
        return self.shared_one(names)

    def shared_one(self, names: list[str]) -> int:
        if len(ones := set(map(self.one, names))) > 1:
            raise self.refusal(f"the same factor for {', '.join(names)}")
        return ones.pop()

    def refuse_shift(self) -> None:
        if self.layout.shift:
            raise self.refusal("a shift of 0")

    def refusal(self, needed: str) -> ConfigError:
        return ConfigError(f"the arithmetic {self.layout.arithmetic} needs {needed}")


class _Bullet(_Arithmetic):
    """With one layer, products keep all their bits. In a deeper net they are rounded."""

    def check(self) -> None:
        self.refuse_shift()
        self.qa = self.accumulator_one()
        if self.architecture.psqt:
            self.one("psqt.weight")
        if self.last:
            self.qc = self.shared_one([name for name in self.saved if name.startswith("layers.")])
        elif self.one("layers.0.bias") != self.qa * self.one("layers.0.weight"):
            raise self.refusal("layers.0.bias to have the factors of both weights, multiplied")

    def first_inputs(self, accumulators: Values) -> Values:
        architecture, qa = self.architecture, self.qa
        if not (self.last or architecture.pairwise):
            return _activated(accumulators, architecture.activation, qa)[0]
        values = self._rounded(accumulators, architecture.activation, qa)
        if not architecture.pairwise:
            return values
        products = _pair_products(values)
        return (products + qa // 2) // qa if self.last else products

    def from_products(self, sums: Values, layer: int) -> Values:
        if layer:
            return _divide(sums, self.qc)
        has_two_ones = self.last or self.architecture.pairwise or self.architecture.form.squared
        return _divide(sums, self.qa) if has_two_ones else sums

    def activate(self, sums: Values, name: str, source: int, layer: int) -> Values:
        return self._rounded(sums, name, self.qc)

    def _rounded(self, sums: Values, name: str, one: int) -> Values:
        values, is_squared = _activated(sums, name, one)
        return (values + one // 2) // one if is_squared else values


class _Float(_Arithmetic):
    """Each stored value is divided by its factor, and the rest is done in 64-bit floats."""

    def check(self) -> None:
        self.refuse_shift()

    def read(self, name: str, stored: Values) -> Values:
        return stored.astype(np.float64) / self.saved[name].factor

    def first_inputs(self, accumulators: Values) -> Values:
        values, _ = _activated(accumulators, self.architecture.activation, 1)
        return _pair_products(values) if self.architecture.pairwise else values

    def from_products(self, sums: Values, layer: int) -> Values:
        return sums

    def activate(self, sums: Values, name: str, source: int, layer: int) -> Values:
        return _activated(sums, name, 1)[0]

    def halve(self, values: Values) -> Values:
        return values / 2

    def as_output(self, values: Values, tensor: str) -> Values:
        return values

    def evaluation(self, output: Values, scale: int) -> int:
        return int(output[0] * scale)


class _ShiftedInputs(_Arithmetic):
    """Both tails give layer 0 the activated accumulators, shifted right with no rounding."""

    def check(self) -> None:
        architecture, weight = self.architecture, self.saved["layers.0.weight"]
        form, self.qa = architecture.form, self.accumulator_one()
        if not (self.last and form.clipped and weight.is_integer):
            raise self.refusal("further layers, crelu or screlu, and an integer layers.0.weight")
        largest = _activated_one(architecture, self.qa)
        highest = 255 if weight.type == "i8" else 32767  # engines multiply a byte by a byte
        if not 0 < (top := largest >> self.layout.shift) <= highest:
            raise self.refusal(
                f"a shift that brings the activations of {largest:,} within 1 to {highest}, not "
                f"to {top:,}"
            )
        self.first_one = largest / 2**self.layout.shift * weight.factor  # of layer 0's products

    def first_inputs(self, accumulators: Values) -> Values:
        values, _ = _activated(accumulators, self.architecture.activation, self.qa)
        inputs = _pair_products(values) if self.architecture.pairwise else values
        return inputs >> self.layout.shift


class _FloatTail(_ShiftedInputs, _Float):
    def read(self, name: str, stored: Values) -> Values:
        is_float = name.startswith(("layers.", "psqt.")) and name != "layers.0.weight"
        return super().read(name, stored) if is_float else stored.astype(np.int64)

    def from_products(self, sums: Values, layer: int) -> Values:
        return sums if layer else sums / self.first_one


class _IntegerTail(_ShiftedInputs):
    """A value is rescaled by a shift, so the factors must differ by powers of two."""

    def check(self) -> None:
        super().check()
        if self.architecture.psqt:
            self.one("psqt.weight")
        self.first_shift = self._shift(self.first_one, self.one("layers.0.bias"), 0, 1e-4)
        routes = [(layer - 1, layer) for layer in range(1, self.last + 1)]
        if self.architecture.skip in ("add", "concat"):
            routes.append((0, self.last))
        for source, layer in routes:
            for name in self.architecture.activations[source].split("+"):
                self.activate(np.zeros(1, np.int64), name, source, layer)

    def from_products(self, sums: Values, layer: int) -> Values:
        return sums if layer else _shifted(sums, self.first_shift)

    def activate(self, sums: Values, name: str, source: int, layer: int) -> Values:
        one, wanted = self.one(f"layers.{source}.bias"), input_one(self.layout, layer)
        if name == "csrelu":  # clipped after the shift, which in Stockfish divides by 0.8% too much
            values, is_squared = sums.clip(-2 * one, 2 * one) ** 2, True
        else:
            values, is_squared = _activated(sums, name, one)
        values = _shifted(values, self._shift(one ** (1 + is_squared), wanted, layer, 0.01))
        return np.minimum(values, wanted) if name == "csrelu" else values

    def _shift(self, one: float, wanted: int, layer: int, tolerance: float) -> int:
        shift = round(math.log2(one / wanted))
        if not math.isclose(one / wanted, 2**shift, rel_tol=tolerance):
            factor = self.saved["layers.0.weight"].factor * wanted * 2**shift / one
            advice = "" if layer else f". A factor of {factor:.8g} for layers.0.weight would do"
            raise self.refusal(
                f"factors that differ by a power of two, but those of layers.{layer} make it "
                f"turn {one:.8g} into {wanted}{advice}"
            )
        return shift


_FAMILIES: dict[str, type[_Arithmetic]] = {
    "bullet": _Bullet,
    "float": _Float,
    "float-tail": _FloatTail,
    "integer-tail": _IntegerTail,
}


def largest_first_input(architecture: Architecture, layout: Layout) -> int:
    """In a tail, the largest input of layer 0."""
    return _activated_one(architecture, int(layout.saved["input.weight"].factor)) >> layout.shift


def _activated_one(architecture: Architecture, qa: int) -> int:
    one: int = qa ** ((1 + architecture.form.squared) * (1 + architecture.pairwise))
    return one


def input_one(layout: Layout, layer: int) -> int:
    """In an integer tail, the one of a later layer's inputs: its bias is added with no shift."""
    weight, bias = (layout.saved[f"layers.{layer}.{part}"] for part in ("weight", "bias"))
    one = bias.factor / weight.factor
    if not (weight.is_integer and bias.is_integer and math.isclose(one, round(one), rel_tol=1e-4)):
        raise ConfigError(
            f"the arithmetic integer-tail needs integer types for layers.{layer}, and its bias's "
            "factor to be a whole multiple of its weight's"
        )
    return round(one)


def _activated(values: Values, name: str, one: int) -> tuple[Values, bool]:
    """The exact activation, and whether it is squared, so that its one is `one` squared."""
    if name == "csrelu":
        return values.clip(-one, one) ** 2, True
    form = ACTIVATIONS[cast(Activation, name)]
    clamped = values.clip(0, one if form.clipped else None)
    return (clamped**2 if form.squared else clamped), form.squared


def _pair_products(values: Values) -> Values:
    left, right = np.hsplit(values, 2)
    products: Values = left * right
    return products


def _shifted(values: Values, right: int) -> Values:
    return values >> right if right >= 0 else values << -right


def _divide(values: Values, divisor: int) -> Values:
    """Division that truncates towards zero, as in C."""
    return np.where(values < 0, -(-values // divisor), values // divisor)
