"""The shape of a network, which training, export and integer evaluation share. No torch."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise as consecutive
from typing import Literal, NamedTuple

from stoker import limits
from stoker.errors import ConfigError
from stoker.nnue.model.features import MAX_PIECES, Chess768, FeatureSet, Indices, look_up

MAX_LAYERS = 8

Activation = Literal["screlu", "crelu", "relu", "sqrelu"]


class ActivationForm(NamedTuple):
    """Each activation is `clamp(x, 0, ceiling)`, squared or not."""

    ceiling: float
    squared: bool

    @property
    def clipped(self) -> bool:
        return self.ceiling < math.inf


ACTIVATIONS: dict[Activation, ActivationForm] = {
    "screlu": ActivationForm(1.0, squared=True),
    "crelu": ActivationForm(1.0, squared=False),
    "relu": ActivationForm(math.inf, squared=False),
    "sqrelu": ActivationForm(math.inf, squared=True),
}


@dataclass(frozen=True)
class Architecture:
    """`(features -> hidden) x 2 -> layers... -> 1`, with a head for each output bucket.

    `mirror` and `king_buckets` are those of Chess768. `pairwise` multiplies the two halves of each
    activated accumulator. `layers` are the widths of further layers, with the same activation.
    """

    hidden: int = 256
    activation: Activation = "screlu"
    mirror: bool = False
    king_buckets: tuple[int, ...] | None = None
    output_buckets: int = 1
    pairwise: bool = False
    layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.hidden % 8 or not 8 <= self.hidden <= limits.HIDDEN_SIZE:
            raise ConfigError(
                f"hidden must be a multiple of 8 from 8 to {limits.HIDDEN_SIZE}, not {self.hidden}."
            )
        check_activation(self.activation)
        if not 1 <= self.output_buckets <= MAX_PIECES:
            raise ConfigError(
                f"output_buckets must be from 1 to {MAX_PIECES}, not {self.output_buckets}."
            )
        if len(self.layers) > MAX_LAYERS or not all(
            1 <= width <= limits.HIDDEN_SIZE for width in self.layers
        ):
            raise ConfigError(
                f"layers must be at most {MAX_LAYERS} widths from 1 to {limits.HIDDEN_SIZE}, "
                f"not {list(self.layers)}."
            )
        _ = self.features  # which checks its own settings

    @cached_property
    def features(self) -> FeatureSet:
        return Chess768(self.mirror, self.king_buckets)

    @property
    def form(self) -> ActivationForm:
        return ACTIVATIONS[self.activation]

    @property
    def input_buckets(self) -> int:
        return self.features.num_buckets

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of the joined accumulators, of each further layer, and of the output."""
        return (self.hidden if self.pairwise else 2 * self.hidden, *self.layers, 1)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each weight and bias by its name in `Network.state_dict()`, from input to output.

        A dense layer holds the outputs of all heads, one head after another.
        """
        rows = self.input_buckets * self.features.num_features
        shapes = {"input.weight": (rows, self.hidden), "input.bias": (self.hidden,)}
        for depth, (inputs, outputs) in enumerate(consecutive(self.widths)):
            shapes[f"layers.{depth}.weight"] = (self.output_buckets * outputs, inputs)
            shapes[f"layers.{depth}.bias"] = (self.output_buckets * outputs,)
        return shapes

    @cached_property
    def head_table(self) -> tuple[int, ...]:
        """The output bucket for each number of pieces, kings and pawns included."""
        pieces_in_a_bucket = math.ceil(MAX_PIECES / self.output_buckets)
        return tuple(max(pieces - 2, 0) // pieces_in_a_bucket for pieces in range(MAX_PIECES + 1))

    def heads(self, indices: Indices) -> Indices:
        """The output bucket of each position, given one perspective's features."""
        pieces = (self.features.pieces(indices) >= 0).sum(-1)
        return look_up(self.head_table, pieces.clip(max=MAX_PIECES))

    def __str__(self) -> str:
        head = " -> ".join(map(str, self.widths[1:]))
        if self.output_buckets > 1:
            head = f"({head})x{self.output_buckets}"
        pairwise = ", pairwise" if self.pairwise else ""
        return f"({self.features} -> {self.hidden})x2 -> {head}, {self.activation}{pairwise}"


def check_activation(name: str) -> None:
    if name not in list(ACTIVATIONS):
        raise ConfigError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {name!r}.")


def read_numbers(text: str) -> tuple[int, ...]:
    """King buckets or layer widths, as typed or as pasted from a table in an engine's source."""
    words = re.findall(r"[^\s,;{}\[\]()]+", text)
    if not words or not all(map(str.isdecimal, words)):
        raise ValueError(
            f"expected whole numbers with commas or spaces between them, found {text[:80]!r}"
        )
    return tuple(map(int, words))
