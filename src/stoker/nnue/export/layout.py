"""`Layout`: which tensors an exported net holds and how, and quantising weights to fit one."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ConfigError, WeightsError
from stoker.nnue.model.architecture import Architecture

INT16 = np.iinfo(np.int16)  # of the stored weights, and of an engine's accumulators


@dataclass(frozen=True)
class Constants:
    """The integers that stand for 1.0, and the centipawns that an output of 1.0 is worth."""

    qa: int = 255  # in the accumulators
    qb: int = 64  # in the output layer, where that is the only dense layer
    qc: int = 1024  # in every dense layer of a deeper net
    scale: int = 400

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 1 <= value <= INT16.max:
                raise ConfigError(f"{name} must be from 1 to {INT16.max}, not {value}.")

    def layout(self, architecture: Architecture) -> "Layout":
        """The one place that chooses a layout, for writing, reading and the overflow checks."""
        return default_layout(architecture, self)


@dataclass(frozen=True)
class SavedTensor:
    """One tensor of a net's file, which holds `round(weight * scale)`, little-endian."""

    name: str  # as in Architecture.shapes
    shape: tuple[int, ...]  # in the network, before any transpose
    scale: float
    dtype: np.dtype[np.signedinteger] = INT16.dtype
    transpose: bool = False
    pad_to: int = 1  # padding follows the tensor, up to a multiple of this many bytes in the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def encode(self, values: NDArray[np.signedinteger]) -> bytes:
        return values.astype(self.dtype.newbyteorder("<")).tobytes("F" if self.transpose else "C")

    def decode(self, content: bytes, offset: int) -> NDArray[np.signedinteger]:
        values = np.frombuffer(content, self.dtype.newbyteorder("<"), math.prod(self.shape), offset)
        return values.reshape(self.shape, order="F" if self.transpose else "C")


Layout = list[SavedTensor]  # in the order of the file


def default_layout(architecture: Architecture, constants: Constants) -> Layout:
    """bullet's layout. For a net with further layers engines share none, so that one is ours."""
    qa, qb = constants.qa, constants.qb
    scales = {"input.weight": qa, "input.bias": qa}
    if not architecture.layers:
        scales |= {"layers.0.weight": qb, "layers.0.bias": qa * qb}
    *tensors, last = (
        SavedTensor(name, shape, scales.get(name, constants.qc))
        for name, shape in architecture.shapes.items()
    )
    return [*tensors, replace(last, pad_to=64)]


def offsets(layout: Layout) -> list[int]:
    """The byte at which each tensor starts, and then the size of the file."""
    starts = [0]
    for tensor in layout:
        end = starts[-1] + tensor.nbytes
        starts.append(end + -end % tensor.pad_to)
    return starts


@dataclass(frozen=True, eq=False)
class QuantisedNet:
    architecture: Architecture
    constants: Constants
    arrays: dict[str, NDArray[np.signedinteger]]  # in the network's shapes

    @property
    def layout(self) -> Layout:
        return self.constants.layout(self.architecture)

    def float_weights(self) -> dict[str, NDArray[np.float32]]:
        return {
            tensor.name: (self.arrays[tensor.name] / tensor.scale).astype(np.float32)
            for tensor in self.layout
        }


def quantise(
    weights: Mapping[str, NDArray[np.floating]], architecture: Architecture, constants: Constants
) -> QuantisedNet:
    """Round float weights, whose factoriser is already folded in. Refuse any that doesn't fit."""
    layout = constants.layout(architecture)
    arrays = {tensor.name: _round(weights[tensor.name], tensor) for tensor in layout}
    return QuantisedNet(architecture, constants, arrays)


def _round(weights: NDArray[np.floating], tensor: SavedTensor) -> NDArray[np.signedinteger]:
    scaled, integer = weights.astype(np.float64) * tensor.scale, np.iinfo(tensor.dtype)
    rounded = np.trunc(scaled + np.copysign(0.5, scaled))  # halves away from zero, as bullet does
    fits = (rounded >= integer.min) & (rounded <= integer.max)
    if fits.all():
        return rounded.astype(tensor.dtype)
    worst = np.unravel_index(np.argmax(np.where(fits, 0, np.abs(scaled))), scaled.shape)
    found = f"{element_name(tensor.name, worst)} is {weights[worst]:.4g}"
    if not np.isfinite(weights[worst]):
        raise WeightsError(f"{found}. Export a checkpoint from before the training diverged.")
    raise WeightsError(
        f"{found}, which times {tensor.scale:,} doesn't fit {integer.bits} bits: the limit is "
        f"±{integer.max / tensor.scale:.4g}, and {np.count_nonzero(~fits):,} of {fits.size:,} "
        "values pass it. Export with smaller constants, or train with a lower model.clip."
    )


def element_name(name: str, index: tuple[int | np.integer, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]"
