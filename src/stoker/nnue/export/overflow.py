"""Proof that an engine's integer arithmetic is exact for a net, in every legal position."""

import numpy as np
from numpy.typing import NDArray

from stoker.nnue.export.evaluate import input_one
from stoker.nnue.export.layout import INT16, Layout
from stoker.nnue.export.net import QuantisedNet, element_name
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import sum_of_largest

_INT32 = np.iinfo(np.int32)


def find_overflow(net: QuantisedNet) -> str | None:
    """Describe an accumulator, a product or a sum that may overflow, or return None if none can."""
    if net.layout.arithmetic == "float":
        return None
    for sign in (1, -1):
        bound = net.arrays["input.bias"] + sign * _largest_sums(net, sign)
        if (neuron := _worst_overflow(bound)) is not None:
            return (
                f"The accumulator that sums input.weight[:, {neuron[0]}] may reach "
                f"{bound[neuron]:,} at qa {_factor(net.layout, 'input.weight')}, which doesn't fit "
                "16 bits."
            )
    if net.layout.arithmetic == "integer-tail":
        return _find_tail_overflow(net)
    return _find_product_overflow(net) if _has_16_bit_products(net.architecture) else None


def _largest_sums(net: QuantisedNet, sign: int) -> NDArray[np.int64]:
    """For each neuron, a bound on `sign` times the sum of a position's rows.

    A feature set is taken to list no feature twice.
    """
    features = net.architecture.features
    tables = net.arrays["input.weight"].reshape(features.num_buckets, features.num_features, -1)
    shared = net.arrays.get("factoriser", 0)
    bound: NDArray[np.int64] = np.max(
        [features.accumulator_bound(sign * (rows.astype(np.int32) + shared)) for rows in tables], 0
    )
    for name, each in net.architecture.feature_sets.items():
        rows = sign * net.arrays[f"features.{name}"].astype(np.int32)
        bound += sum_of_largest(np.maximum(rows, 0, out=rows), each.max_active)
    return bound


def largest_safe_weight(architecture: Architecture, layout: Layout) -> float:
    """While all weights are within this, no sum of pieces' rows and no product can overflow."""
    qa = _factor(layout, "input.weight")
    terms = architecture.features.max_active + 1  # of an accumulator: the pieces and the bias
    bounds = [INT16.max // terms / qa]
    if _has_16_bit_products(architecture):
        bounds.append(INT16.max // qa / _factor(layout, "layers.0.weight"))
    return min(bounds)


def _factor(layout: Layout, name: str) -> int:
    return round(layout.saved[name].factor)


def _has_16_bit_products(architecture: Architecture) -> bool:
    """Vector code multiplies a clipped activation by its output weight in 16 bits.

    Unclipped activations and the layers of deeper nets have wider products.
    """
    return architecture.form.clipped and not architecture.layers


def _find_product_overflow(net: QuantisedNet) -> str | None:
    weights, qa = net.arrays["layers.0.weight"], _factor(net.layout, "input.weight")
    qb = _factor(net.layout, "layers.0.weight")
    if (worst := _worst_overflow(weights.astype(np.int64) * qa)) is None:
        return None
    return (
        f"{element_name('layers.0.weight', worst)} is {weights[worst]} at qb {qb}, "
        f"and its product with an activation of {qa} doesn't fit 16 bits: the limit is "
        f"±{INT16.max // qa}."
    )


def _find_tail_overflow(net: QuantisedNet) -> str | None:
    """The later layers sum in 32 bits. Inputs with no clip are taken to stay below 1.0."""
    last = len(net.architecture.layers)
    for layer in range(1, last + 1):
        weights = net.arrays[f"layers.{layer}.weight"].astype(np.int64)
        addends = 2 if layer == last and net.architecture.skip == "add" else 1
        largest_input = addends * input_one(net.layout, layer)
        for side in (np.maximum(weights, 0), np.minimum(weights, 0)):
            sums = largest_input * side.sum(axis=1) + net.arrays[f"layers.{layer}.bias"]
            if abs(sums[row := np.abs(sums).argmax()]) > _INT32.max:
                return (
                    f"The sum of layers.{layer}.weight[{row}] may reach {sums[row]:,}, which "
                    "doesn't fit 32 bits."
                )
    return None


def _worst_overflow(values: NDArray[np.int64]) -> tuple[np.intp, ...] | None:
    """The index of the value that is furthest outside 16 bits, if any is."""
    excess = np.maximum(values - INT16.max, INT16.min - values)
    return np.unravel_index(excess.argmax(), excess.shape) if excess.max() > 0 else None
