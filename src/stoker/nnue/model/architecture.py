"""The shape of a network, which training, export and integer evaluation share. No torch."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from stoker import limits
from stoker.errors import ConfigError
from stoker.nnue.model.custom import import_named
from stoker.nnue.model.feature_sets import (
    PAWN_PAIRS,
    FeatureSet,
    active_features,
    threat_features,
    threat_table,
)
from stoker.nnue.model.features import MAX_PIECES, Chess768, Indices, MirrorSide, look_up

MAX_LAYERS = 8

Activation = Literal["screlu", "crelu", "relu", "sqrelu"]
# csrelu squares first and then clips. Two with a plus are a dual activation: both, side by side.
LayerActivation = Literal[
    Activation, "csrelu", "crelu+csrelu", "csrelu+crelu", "crelu+screlu", "screlu+crelu"
]
Skip = Literal["neuron", "add", "concat"]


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

    The settings are those of a config's `model` section: see docs/nnue-features.md. A custom
    feature set is a FeatureSet, or the `package.module:name` of one, imported when first needed.
    """

    hidden: int = 256
    activation: Activation = "screlu"
    mirror: bool = False
    king_buckets: tuple[int, ...] | None = None
    output_buckets: int = 1
    pairwise: bool = False
    layers: tuple[int, ...] = ()
    mirror_side: MirrorSide = "abcd"
    merged_kings: bool = False
    threats: int | tuple[str, ...] | None = None
    pawn_pairs: bool = False
    custom_features: tuple[str | FeatureSet, ...] = ()
    layer_activations: tuple[LayerActivation, ...] | None = None
    skip: Skip | None = None
    psqt: bool = False
    output_bucket_table: tuple[int, ...] | None = None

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
        _ = self.features, self.head_table  # which check their own settings
        if self.threats is not None:  # so that a known table equals its number
            object.__setattr__(self, "threats", threat_table(self.threats))
        self._check_layer_activations()
        self._check_skip()

    def _check_layer_activations(self) -> None:
        names, known = self.activations, get_args(LayerActivation)
        if len(names) != len(self.layers) or not all(name in known for name in names):
            raise ConfigError(
                f"layer_activations must have an entry for each of the {len(self.layers)} layers, "
                f"out of {', '.join(known)}. It is {list(names)}."
            )

    def _check_skip(self) -> None:
        if self.skip is None:
            return
        if self.skip not in get_args(Skip):
            raise ConfigError(
                f"skip must be one of {', '.join(get_args(Skip))}, not {self.skip!r}."
            )
        if len(self.layers) < (needed := 1 if self.skip == "neuron" else 2):
            raise ConfigError(
                f"skip: {self.skip} needs {needed} or more layers, not {list(self.layers)}."
            )
        first, last = self._activated_widths[0], self._activated_widths[-1]
        if self.skip == "add" and first != last:
            raise ConfigError(
                "skip: add needs the first and the last of layers to be equally wide once "
                f"activated. They have {first} and {last} values; a dual activation gives twice "
                "the width."
            )

    @cached_property
    def features(self) -> Chess768:
        return Chess768(self.mirror, self.king_buckets, self.mirror_side, self.merged_kings)

    @cached_property
    def feature_sets(self) -> dict[str, FeatureSet]:
        """The inputs beside the piece-squares, by their names in `Network.features`."""
        sets = {}
        if self.threats is not None:
            sets["threats"] = threat_features(threat_table(self.threats))
        if self.pawn_pairs:
            sets["pawn_pairs"] = PAWN_PAIRS
        for number, given in enumerate(self.custom_features):
            found = import_named(given) if isinstance(given, str) else given
            if not isinstance(found, FeatureSet):
                raise ConfigError(
                    f"custom_features: expected a stoker.nnue.FeatureSet, but {given} is a "
                    f"{type(found).__name__}. Make one with FeatureSet(size, max_active, function)."
                )
            sets[f"custom{number}"] = found
        return sets

    def feature_set_indices(
        self, indices: NDArray[np.integer], *, only_custom: bool = False
    ) -> dict[str, NDArray[np.int32]]:
        """Each feature set's active features, [..., slots], given a batch's piece-squares."""
        sets = self.feature_sets
        if only_custom:
            sets = {name: each for name, each in sets.items() if name.startswith("custom")}
        if not sets:
            return {}
        boards = self.features.boards(indices).reshape(-1, 64)
        boards.flags.writeable = False  # every set gets the same array
        found = {name: active_features(each, boards) for name, each in sets.items()}
        return {
            name: each.reshape(*indices.shape[:-1], each.shape[1]) for name, each in found.items()
        }

    @property
    def activations(self) -> tuple[LayerActivation, ...]:
        """The activation of each further layer."""
        if self.layer_activations is None:
            return (self.activation,) * len(self.layers)
        return self.layer_activations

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
    def _activated_widths(self) -> list[int]:
        pairs = zip(self.layers, self.activations, strict=True)
        return [width * len(name.split("+")) for width, name in pairs]

    @property
    def dense_sizes(self) -> list[tuple[int, int]]:
        """The inputs and the outputs of each dense layer, in one output bucket."""
        inputs, outputs = [self.widths[0], *self._activated_widths], [*self.layers, 1]
        if self.skip == "neuron":
            outputs[0] += 1
        if self.skip == "concat":
            inputs[-1] += inputs[1]
        return list(zip(inputs, outputs, strict=True))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each weight and bias by its name in `Network.state_dict()`, from input to output.

        A dense layer holds the outputs of all heads, one head after another.
        """
        rows = self.input_buckets * self.features.num_features
        shapes: dict[str, tuple[int, ...]] = {"input.weight": (rows, self.hidden)}
        for name, each in self.feature_sets.items():
            shapes[f"features.{name}"] = (each.size, self.hidden)
        shapes["input.bias"] = (self.hidden,)
        if self.psqt:
            shapes["psqt.weight"] = (rows, self.output_buckets)
        for depth, (inputs, outputs) in enumerate(self.dense_sizes):
            shapes[f"layers.{depth}.weight"] = (self.output_buckets * outputs, inputs)
            shapes[f"layers.{depth}.bias"] = (self.output_buckets * outputs,)
        return shapes

    @cached_property
    def head_table(self) -> tuple[int, ...]:
        """The output bucket for each number of pieces, kings and pawns included."""
        return bucket_table(self.output_buckets, self.output_bucket_table)

    def heads(self, indices: Indices) -> Indices:
        """The output bucket of each position, given one perspective's features."""
        return look_up(self.head_table, (indices >= 0).sum(-1).clip(max=MAX_PIECES))

    def __str__(self) -> str:
        inputs = "+".join([str(self.features), *(str(s.size) for s in self.feature_sets.values())])
        head = " -> ".join(map(str, self.widths[1:]))
        if self.output_buckets > 1:
            head = f"({head})x{self.output_buckets}"
        notes = [
            self.activation,
            "pairwise" if self.pairwise else "",
            "then " + " and ".join(self.layer_activations) if self.layer_activations else "",
            f"skip: {self.skip}" if self.skip else "",
            "psqt" if self.psqt else "",
        ]
        return f"({inputs} -> {self.hidden})x2 -> {head}, {', '.join(filter(None, notes))}"


def bucket_table(buckets: int, table: Sequence[int] | None = None) -> tuple[int, ...]:
    """The output bucket for 0 to 32 pieces: `table`, checked, or else equal ranges from 2 up."""
    if table is None:
        pieces_in_a_bucket = math.ceil(MAX_PIECES / buckets)
        return tuple(max(pieces - 2, 0) // pieces_in_a_bucket for pieces in range(MAX_PIECES + 1))
    if len(table) != MAX_PIECES + 1:
        raise ConfigError(
            f"output_bucket_table needs {MAX_PIECES + 1} entries, for 0 to {MAX_PIECES} pieces. "
            f"It has {len(table)}."
        )
    if not 0 <= min(table) <= max(table) < buckets:
        raise ConfigError(
            f"output_bucket_table must hold numbers from 0 to {buckets - 1}, as output_buckets is "
            f"{buckets}. It has {min(table)} to {max(table)}."
        )
    return tuple(table)


def check_activation(name: str) -> None:
    if name not in list(ACTIVATIONS):
        raise ConfigError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {name!r}.")


def join_rows(value: object) -> object:
    """A table may be written as a board, with a list or a line of numbers for each rank."""
    if isinstance(value, str):
        return read_numbers(value)
    if not isinstance(value, list | tuple):
        return value
    rows = (read_numbers(row) if isinstance(row, str) else row for row in value)
    return [entry for row in rows for entry in (row if isinstance(row, list | tuple) else [row])]


def read_numbers(text: str) -> tuple[int, ...]:
    """King buckets or layer widths, as typed or as pasted from a table in an engine's source."""
    words = re.findall(r"[^\s,;{}\[\]()]+", text)
    if not words or not all(map(str.isdecimal, words)):
        raise ValueError(
            f"expected whole numbers with commas or spaces between them, found {text[:80]!r}"
        )
    return tuple(map(int, words))
