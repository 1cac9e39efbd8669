"""`QuantisedNet`: a net's tensors as its layout stores them, and rounding weights to make one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import WeightsError
from stoker.nnue.export.choice import Constants, LayoutChoice, choose_layout
from stoker.nnue.export.evaluate import Evaluator
from stoker.nnue.export.layout import Entry, Layout, stored_shapes
from stoker.nnue.model.architecture import Architecture


@dataclass(frozen=True, eq=False)
class QuantisedNet:
    architecture: Architecture
    constants: Constants
    layout: Layout  # fitted to the architecture
    arrays: dict[str, NDArray[Any]]  # in the network's shapes

    @property
    def scale(self) -> int:
        """The engine's evaluation for an output of 1.0."""
        return self.layout.scale or self.constants.scale

    def evaluator(self) -> Evaluator:
        return Evaluator(self.architecture, self.layout, self.arrays, self.scale)

    def float_weights(self) -> dict[str, NDArray[np.float32]]:
        return {
            name: (self.arrays[name] / tensor.factor).astype(np.float32)
            for name, tensor in self.layout.saved.items()
        }


def quantise(
    weights: Mapping[str, NDArray[np.floating]],
    architecture: Architecture,
    constants: Constants,
    choice: LayoutChoice = "bullet",
) -> QuantisedNet:
    """Round float weights, whose factoriser is already folded in. Refuse any that doesn't fit."""
    layout = choose_layout(choice, architecture, constants)
    weights = {**weights, "factoriser": np.zeros(stored_shapes(architecture)["factoriser"])}
    arrays = {name: _round(name, weights[name], tensor) for name, tensor in layout.saved.items()}
    return QuantisedNet(architecture, constants, layout, arrays)


def _round(name: str, weights: NDArray[np.floating], tensor: Entry) -> NDArray[Any]:
    scaled: NDArray[np.float64] = np.multiply(weights, tensor.factor, dtype=np.float64)
    if tensor.is_integer:  # halves away from zero, as bullet does
        np.trunc(np.add(scaled, np.copysign(0.5, weights), out=scaled), out=scaled)
    kind = np.iinfo(tensor.dtype) if tensor.is_integer else np.finfo(tensor.dtype)
    fits = (scaled >= kind.min) & (scaled <= kind.max)
    if fits.all():
        return scaled.astype(tensor.dtype)
    worst = np.unravel_index(np.argmax(np.where(fits, 0, np.abs(scaled))), scaled.shape)
    found = f"{element_name(name, worst)} is {weights[worst]:.4g}"
    if not np.isfinite(weights[worst]):
        raise WeightsError(f"{found}. Export a checkpoint from before the training diverged.")
    raise WeightsError(
        f"{found}, which times {tensor.factor:,.8g} doesn't fit {kind.bits} bits: the limit is "
        f"±{kind.max / tensor.factor:.4g}, and {np.count_nonzero(~fits):,} of {fits.size:,} "
        "values pass it. Export with smaller constants, or train with a lower model.clip, or with "
        "this layout as export.layout."
    )


def element_name(name: str, index: tuple[int | np.integer, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]"
