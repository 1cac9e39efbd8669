"""The shape of a network, which training, export and integer evaluation all share."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from stoker import limits
from stoker.errors import ConfigError

INPUTS = 768  # 2 sides, 6 piece types, 64 squares
OWN_KING = 5 * 64  # the first of its 64 inputs
MOST_PIECES = 32
MOST_KING_BUCKETS = 64
MOST_LAYERS = 8

Activation = Literal["screlu", "crelu", "relu", "sqrelu"]


class Form(NamedTuple):
    """Each activation is a clamp from zero up to a ceiling, and then perhaps a square."""

    ceiling: float
    squared: bool

    @property
    def clipped(self) -> bool:
        return self.ceiling < math.inf


FORMS: dict[Activation, Form] = {
    "screlu": Form(1.0, squared=True),
    "crelu": Form(1.0, squared=False),
    "relu": Form(math.inf, squared=False),
    "sqrelu": Form(math.inf, squared=True),
}


@dataclass(frozen=True)
class Architecture:
    """`(768 x king buckets -> hidden) x 2 -> layers... -> 1`, with a head for each output bucket.

    `king_buckets` gives a bucket for each square of the viewer's king: 64 entries from a1, or 32
    (files a to d) with `mirror`. `pairwise` multiplies the two halves of each side's activated
    accumulator. `layers` are the widths of further layers, which use the same activation.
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
        if self.activation not in get_args(Activation):
            raise ConfigError(
                f"activation must be one of {', '.join(get_args(Activation))}, "
                f"not {self.activation!r}."
            )
        if not 1 <= self.output_buckets <= MOST_PIECES:
            raise ConfigError(
                f"output_buckets must be from 1 to {MOST_PIECES}, not {self.output_buckets}."
            )
        if len(self.layers) > MOST_LAYERS or not all(
            1 <= width <= limits.HIDDEN_SIZE for width in self.layers
        ):
            raise ConfigError(
                f"layers must be at most {MOST_LAYERS} widths from 1 to {limits.HIDDEN_SIZE}, "
                f"not {list(self.layers)}."
            )
        if self.king_buckets is not None:
            self._check_king_buckets(self.king_buckets)

    def _check_king_buckets(self, table: tuple[int, ...]) -> None:
        if len(table) != (32 if self.mirror else 64):
            raise ConfigError(
                "king_buckets needs 32 entries (files a to d, own back rank first) with mirror, "
                f"or 64 without. It has {len(table)}, and mirror is {str(self.mirror).lower()}."
            )
        if not all(0 <= bucket < MOST_KING_BUCKETS for bucket in table):
            raise ConfigError(f"king_buckets must hold numbers from 0 to {MOST_KING_BUCKETS - 1}.")

    @property
    def form(self) -> Form:
        return FORMS[self.activation]

    @property
    def input_buckets(self) -> int:
        return max(self.king_buckets or (0,)) + 1

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of the joined accumulators, of each further layer, and of the output."""
        return (self.hidden if self.pairwise else 2 * self.hidden, *self.layers, 1)

    def king_view(self, king: int) -> tuple[int, int]:
        """`(offset, flip)`: with its king on this square, a side sees `offset + (input ^ flip)`."""
        flip = 7 if self.mirror and king % 8 > 3 else 0
        entry = 4 * (king // 8) + (king ^ flip) % 8 if self.mirror else king
        return INPUTS * (self.king_buckets[entry] if self.king_buckets else 0), flip

    def output_bucket(self, pieces: int) -> int:
        """The head that evaluates a position with this many pieces, kings and pawns included."""
        pieces_in_a_bucket = -(-MOST_PIECES // self.output_buckets)
        return min(max(pieces - 2, 0) // pieces_in_a_bucket, self.output_buckets - 1)

    def __str__(self) -> str:
        inputs = str(INPUTS) + (f"x{self.input_buckets}" if self.input_buckets > 1 else "")
        first = f"({inputs}{'hm' if self.mirror else ''} -> {self.hidden})x2"
        rest = " -> ".join(map(str, self.widths[1:]))
        if self.output_buckets > 1:
            rest = f"({rest})x{self.output_buckets}"
        return f"{first} -> {rest}, {self.activation}{', pairwise' if self.pairwise else ''}"
