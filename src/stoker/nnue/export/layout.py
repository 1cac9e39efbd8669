"""The 16-bit arrays of a net, and the way between them and float weights."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ConfigError, WeightsError
from stoker.nnue.model.architecture import Architecture

INT16_MIN, INT16_MAX = -(1 << 15), (1 << 15) - 1


@dataclass(frozen=True)
class Constants:
    """The integers that stand for 1.0, and the centipawns that an output of 1.0 is worth."""

    qa: int = 255  # in the accumulators
    qb: int = 64  # in the output layer, where that is the only dense layer
    qc: int = 1024  # in every dense layer of a deeper net
    scale: int = 400

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 1 <= value <= INT16_MAX:
                raise ConfigError(f"{name} must be from 1 to {INT16_MAX}, not {value}.")


class Array(NamedTuple):
    """One array of a net's file, which holds `round(weight * factor)`."""

    name: str  # as in Network.state_dict()
    shape: tuple[int, ...]
    factor: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def layout(architecture: Architecture, constants: Constants) -> list[Array]:
    """The arrays of a net, in the order of its file."""
    hidden, heads, widths = architecture.hidden, architecture.output_buckets, architecture.widths
    arrays = [
        Array("input.weight", architecture.shapes["input.weight"], constants.qa),
        Array("input.bias", (hidden,), constants.qa),
    ]
    if architecture.layers:
        weight_factor = bias_factor = constants.qc
    else:
        weight_factor, bias_factor = constants.qb, constants.qa * constants.qb
    for layer in range(len(widths) - 1):
        rows = heads * widths[layer + 1]
        arrays.append(Array(f"layers.{layer}.weight", (rows, widths[layer]), weight_factor))
        arrays.append(Array(f"layers.{layer}.bias", (rows,), bias_factor))
    return arrays


@dataclass(frozen=True, eq=False)
class QuantisedNet:
    architecture: Architecture
    constants: Constants
    arrays: dict[str, NDArray[np.int16]]

    @property
    def layout(self) -> list[Array]:
        return layout(self.architecture, self.constants)

    def float_weights(self) -> dict[str, NDArray[np.float32]]:
        return {
            name: (self.arrays[name] / factor).astype(np.float32) for name, _, factor in self.layout
        }


def quantise(
    weights: Mapping[str, NDArray[np.floating]], architecture: Architecture, constants: Constants
) -> QuantisedNet:
    """Round float weights, whose factoriser is already folded in. Refuse any that doesn't fit."""
    arrays = {
        array.name: _round(weights[array.name], array) for array in layout(architecture, constants)
    }
    return QuantisedNet(architecture, constants, arrays)


def _round(weights: NDArray[np.floating], array: Array) -> NDArray[np.int16]:
    scaled = weights.astype(np.float64) * array.factor
    rounded = np.trunc(scaled + np.copysign(0.5, scaled))  # halves away from zero, as bullet does
    fits = (rounded >= INT16_MIN) & (rounded <= INT16_MAX)
    if fits.all():
        return rounded.astype(np.int16)
    worst = np.unravel_index(np.argmax(np.where(fits, 0, np.abs(scaled))), scaled.shape)
    found = f"{element(array.name, worst)} is {weights[worst]:.4g}"
    if not np.isfinite(weights[worst]):
        raise WeightsError(f"{found}. Export a checkpoint from before the training diverged.")
    raise WeightsError(
        f"{found}, which times {array.factor:,} doesn't fit 16 bits: the limit is "
        f"±{INT16_MAX / array.factor:.4g}, and {np.count_nonzero(~fits):,} of {array.size:,} "
        "values pass it. Export with smaller constants, or train with a lower model.clip."
    )


def element(name: str, index: tuple[int | np.integer, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]"
