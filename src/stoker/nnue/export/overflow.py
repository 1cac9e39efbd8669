"""Proof that an engine's 16-bit arithmetic is exact for a net, in every legal position."""

import numpy as np
from numpy.typing import NDArray

from stoker.nnue.export.layout import (
    INT16_MAX,
    INT16_MIN,
    Constants,
    QuantisedNet,
    element,
    layout,
)
from stoker.nnue.model.architecture import Architecture


def find_overflow(net: QuantisedNet) -> str | None:
    """Describe a 16-bit accumulator or product that may overflow, or return None if none can."""
    features = net.architecture.features
    buckets = net.arrays["input.weight"].reshape(-1, features.num_features, net.architecture.hidden)
    bias = net.arrays["input.bias"].astype(np.int64)
    highest = bias + np.max(
        [features.accumulator_bound(rows.astype(np.int32)) for rows in buckets], axis=0
    )
    lowest = bias - np.max(
        [features.accumulator_bound(-rows.astype(np.int32)) for rows in buckets], axis=0
    )
    for bound in (highest, lowest):
        if (neuron := _worst_misfit(bound)) is not None:
            return (
                f"The accumulator that sums input.weight[:, {neuron[0]}] may reach "
                f"{bound[neuron]:,} at qa {net.constants.qa}, which doesn't fit 16 bits."
            )
    return _find_product_overflow(net) if _has_16_bit_products(net.architecture) else None


def largest_safe_weight(architecture: Architecture, constants: Constants) -> float:
    """A net whose weights are all within this fits its file, and can't overflow."""
    bounds = [INT16_MAX / array.factor for array in layout(architecture, constants)]
    bounds.append(
        INT16_MAX // (architecture.features.max_active + 1) / constants.qa
    )  # the pieces and the bias
    if _has_16_bit_products(architecture):
        bounds.append(INT16_MAX // constants.qa / constants.qb)
    return min(bounds)


def _has_16_bit_products(architecture: Architecture) -> bool:
    """Vector code multiplies a clipped activation by its output weight in 16 bits.

    Unclipped activations and the layers of deeper nets have wider products.
    """
    return architecture.form.clipped and not architecture.layers


def _find_product_overflow(net: QuantisedNet) -> str | None:
    weights, qa = net.arrays["layers.0.weight"], net.constants.qa
    if (worst := _worst_misfit(weights.astype(np.int64) * qa)) is None:
        return None
    return (
        f"{element('layers.0.weight', worst)} is {weights[worst]} at qb {net.constants.qb}, and "
        f"its product with an activation of {qa} doesn't fit 16 bits: the limit is "
        f"±{INT16_MAX // qa}."
    )


def _worst_misfit(values: NDArray[np.int64]) -> tuple[np.intp, ...] | None:
    excess = np.maximum(values - INT16_MAX, INT16_MIN - values)
    return np.unravel_index(excess.argmax(), excess.shape) if excess.max() > 0 else None
