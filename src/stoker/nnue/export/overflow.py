"""Proof that an engine's integer arithmetic is exact for a net, in every legal position."""

import numpy as np
from numpy.typing import NDArray

from stoker.nnue.export.evaluate import input_one, largest_first_input
from stoker.nnue.export.layout import INT16, Layout
from stoker.nnue.export.net import QuantisedNet, element_name
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import sum_of_largest

_INT32 = np.iinfo(np.int32)
_TAILS = ("float-tail", "integer-tail")


def find_overflow(net: QuantisedNet, *, count_byte_rows: bool = True) -> str | None:
    """Describe an accumulator, a product or a sum that may overflow, or return None if none can.

    Without `count_byte_rows`, the accumulators leave out feature sets that are stored in 8 bits.
    """
    if net.layout.arithmetic == "float":
        return None
    for sign in (1, -1):
        bound = net.arrays["input.bias"] + sign * _largest_sums(net, sign, count_byte_rows)
        if (neuron := _worst_overflow(bound)) is not None:
            return (
                f"The accumulator that sums input.weight[:, {neuron[0]}] may reach "
                f"{bound[neuron]:,} at qa {_factor(net.layout, 'input.weight')}, which doesn't fit "
                "16 bits."
            )
    if net.layout.arithmetic in _TAILS:
        return _find_pair_overflow(net) or _find_sum_overflow(net)
    return _find_product_overflow(net) if _has_16_bit_products(net.architecture) else None


def _largest_sums(net: QuantisedNet, sign: int, count_byte_rows: bool) -> NDArray[np.int64]:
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
        if count_byte_rows or net.layout.saved[f"features.{name}"].type != "i8":
            rows = sign * net.arrays[f"features.{name}"].astype(np.int32)
            bound += sum_of_largest(np.maximum(rows, 0, out=rows), each.max_active)
    return bound


def largest_safe_weights(architecture: Architecture, layout: Layout) -> dict[str, float]:
    """While each tensor is within its limit, no sum of pieces' rows and no layer can overflow."""
    qa = _factor(layout, "input.weight")
    terms = architecture.features.max_active + 1  # of an accumulator: the pieces and the bias
    safe = dict.fromkeys(["input.weight", "input.bias"], INT16.max // terms / qa)
    for layer, largest in _largest_inputs(architecture, layout).items():
        name, (inputs, _) = f"layers.{layer}.weight", architecture.dense_sizes[layer]
        terms = inputs + (layer > 0)  # a later layer's sum holds its bias
        safe[name] = _INT32.max // (terms * largest) / layout.saved[name].factor
    first = layout.saved["layers.0.weight"]
    if _has_16_bit_products(architecture):
        safe["layers.0.weight"] = INT16.max // qa / first.factor
    elif _has_16_bit_pairs(layout):
        largest = largest_first_input(architecture, layout)
        safe["layers.0.weight"] = INT16.max // (2 * largest) / first.factor
    return safe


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


def _has_16_bit_pairs(layout: Layout) -> bool:
    """Without VNNI, `maddubs` adds each two adjacent products of bytes in 16 bits, saturating."""
    return layout.arithmetic in _TAILS and layout.saved["layers.0.weight"].type == "i8"


def _find_pair_overflow(net: QuantisedNet) -> str | None:
    if not _has_16_bit_pairs(net.layout):
        return None
    largest = largest_first_input(net.architecture, net.layout)
    for side in _by_sign(net.arrays["layers.0.weight"]):
        sums = largest * (side[:, ::2] + side[:, 1::2])
        if (worst := _worst_overflow(sums)) is not None:
            return (
                f"{element_name('layers.0.weight', (worst[0], 2 * worst[1]))} and the weight after "
                f"it, times activations of {largest}, may reach {sums[worst]:,}, which doesn't fit "
                "the 16 bits of maddubs."
            )
    return None


def _largest_inputs(architecture: Architecture, layout: Layout) -> dict[int, int]:
    """For each layer of a tail that sums in 32 bits. Inputs with no clip count as 1.0."""
    if layout.arithmetic not in _TAILS:
        return {}
    largest, last = {0: largest_first_input(architecture, layout)}, len(architecture.layers)
    if layout.arithmetic == "integer-tail":
        largest |= {layer: input_one(layout, layer) for layer in range(1, last + 1)}
        largest[last] *= 2 if architecture.skip == "add" else 1
    return largest


def _find_sum_overflow(net: QuantisedNet) -> str | None:
    for layer, largest in _largest_inputs(net.architecture, net.layout).items():
        bias = net.arrays[f"layers.{layer}.bias"] if layer else 0  # layer 0's follows the shift
        for side in _by_sign(net.arrays[f"layers.{layer}.weight"]):
            sums = largest * side.sum(axis=1) + bias
            if abs(sums[row := np.abs(sums).argmax()]) > _INT32.max:
                return (
                    f"The sum of layers.{layer}.weight[{row}] may reach {sums[row]:,}, which "
                    "doesn't fit 32 bits."
                )
    return None


def _by_sign(weights: NDArray[np.integer]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The positive weights, and the negative ones. No input is negative."""
    wide = weights.astype(np.int64)
    return np.maximum(wide, 0), np.minimum(wide, 0)


def _worst_overflow(values: NDArray[np.int64]) -> tuple[np.intp, ...] | None:
    """The index of the value that is furthest outside 16 bits, if any is."""
    excess = np.maximum(values - INT16.max, INT16.min - values)
    return np.unravel_index(excess.argmax(), excess.shape) if excess.max() > 0 else None
