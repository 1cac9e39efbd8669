"""Proof that an engine's 16-bit arithmetic is exact for a net, in every legal position."""

import numpy as np
from numpy.typing import NDArray

from stoker.nnue.export.layout import INT16, Constants, QuantisedNet, element_name
from stoker.nnue.model.architecture import Architecture


def find_overflow(net: QuantisedNet) -> str | None:
    """Describe a 16-bit accumulator or product that may overflow, or return None if none can."""
    features, bias = net.architecture.features, net.arrays["input.bias"].astype(np.int64)
    tables = net.arrays["input.weight"].reshape(features.num_buckets, features.num_features, -1)
    above, below = (
        np.max([features.accumulator_bound(sign * rows.astype(np.int32)) for rows in tables], 0)
        for sign in (1, -1)
    )
    for bound in (bias + above, bias - below):
        if (neuron := _worst_overflow(bound)) is not None:
            return (
                f"The accumulator that sums input.weight[:, {neuron[0]}] may reach "
                f"{bound[neuron]:,} at qa {net.constants.qa}, which doesn't fit 16 bits."
            )
    return _find_product_overflow(net) if _has_16_bit_products(net.architecture) else None


def largest_safe_weight(architecture: Architecture, constants: Constants) -> float:
    """A net whose weights are all within this fits its file, and can't overflow."""
    layout = constants.layout(architecture)
    bounds = [np.iinfo(tensor.dtype).max / tensor.scale for tensor in layout]
    terms = architecture.features.max_active + 1  # of an accumulator: the features and the bias
    bounds.append(INT16.max // terms / constants.qa)
    if _has_16_bit_products(architecture):
        bounds.append(INT16.max // constants.qa / constants.qb)
    return min(bounds)


def _has_16_bit_products(architecture: Architecture) -> bool:
    """Vector code multiplies a clipped activation by its output weight in 16 bits.

    Unclipped activations and the layers of deeper nets have wider products.
    """
    return architecture.form.clipped and not architecture.layers


def _find_product_overflow(net: QuantisedNet) -> str | None:
    weights, qa = net.arrays["layers.0.weight"], net.constants.qa
    if (worst := _worst_overflow(weights.astype(np.int64) * qa)) is None:
        return None
    return (
        f"{element_name('layers.0.weight', worst)} is {weights[worst]} at qb {net.constants.qb}, "
        f"and its product with an activation of {qa} doesn't fit 16 bits: the limit is "
        f"±{INT16.max // qa}."
    )


def _worst_overflow(values: NDArray[np.int64]) -> tuple[np.intp, ...] | None:
    """The index of the value that is furthest outside 16 bits, if any is."""
    excess = np.maximum(values - INT16.max, INT16.min - values)
    return np.unravel_index(excess.argmax(), excess.shape) if excess.max() > 0 else None
