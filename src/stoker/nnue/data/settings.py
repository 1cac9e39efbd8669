"""The settings that say how chess data is read, filtered and mixed."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from stoker import limits
from stoker.config.schema import Adjustable, InputPath, Section

Perspective = Literal["white", "stm"]
Part = Literal["train", "holdout"]

SHUFFLE_BUFFER = 1 << 21

_Chance = Annotated[float, Field(ge=0, le=1)]


class FilterSettings(Section):
    """Which positions to train on. A rule that is left unset takes its format's default."""

    usual: bool = Field(
        True,
        description="Start from each format's default filter. `filter: false` is short for false.",
    )
    min_ply: int | None = Field(None, ge=0, le=1_000_000, description="Skip earlier plies.")
    max_ply: int | None = Field(None, ge=0, le=1_000_000, description="Skip later plies.")
    max_score: int | None = Field(
        None, ge=0, le=32767, description="Skip scores of a greater magnitude."
    )
    min_pieces: int | None = Field(
        None, ge=2, le=32, description="Skip boards with fewer pieces, kings and pawns included."
    )
    max_pieces: int | None = Field(None, ge=2, le=32, description="Skip boards with more pieces.")
    skip_checks: bool | None = Field(None, description="Skip when the side to move is in check.")
    skip_captures: bool | None = Field(None, description="Skip when the move played captures.")
    skip_promotions: bool | None = Field(None, description="Skip when the move played promotes.")
    skip_castling: bool | None = Field(None, description="Skip when the move played castles.")
    skip_unscored: bool | None = Field(
        None, description="Skip positions without a score, rather than train on their result."
    )
    skip_randomly: float = Field(
        0.0, ge=0, lt=1, description="The share of positions to skip, drawn afresh each epoch."
    )
    skip_by_pieces: Annotated[tuple[_Chance, ...], Field(min_length=33, max_length=33)] | None = (
        Field(
            None,
            description="For 0 to 32 pieces, the share of such positions to skip in each epoch.",
        )
    )
    max_disagreement: int | None = Field(
        None, ge=0, le=32767, description="Skip when a side that didn't win is ahead by more."
    )

    @field_validator("skip_by_pieces", mode="before")
    @classmethod
    def _read_text(cls, value: object) -> object:
        return value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else value

    @property
    def is_random(self) -> bool:
        return bool(self.skip_randomly or self.skip_by_pieces)

    @model_validator(mode="before")
    @classmethod
    def _read_switch(cls, value: object) -> object:
        return {"usual": value} if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for name in ("ply", "pieces"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low is not None and high is not None and low > high:
                raise ValueError(f"min_{name} ({low}) must be at most max_{name} ({high})")
        return self


class ReadingSettings(Section):
    """How the records of a file become positions."""

    filter: FilterSettings = Field(
        default_factory=FilterSettings, description="Which positions to keep."
    )
    score_view: Perspective | None = Field(
        None,
        description="Whom a positive score favours: White or the side to move. "
        "By default, as each format defines it.",
    )
    result_view: Perspective | None = Field(
        None, description="Whose result a file gives: White's or the side to move's."
    )
    skip_bad: Annotated[bool, Adjustable] = Field(
        False, description="Skip and count damaged records, rather than stop at the first."
    )


class LoaderSettings(ReadingSettings):
    """The `BatchLoader` arguments that a config sets: `BatchLoader(..., **loader_options())`."""

    weights: tuple[NonNegativeFloat, ...] | None = Field(
        None,
        description="For each entry of the training data, its share of every batch. "
        "By default, each position counts the same.",
    )
    shuffle_buffer: int = Field(
        SHUFFLE_BUFFER,
        ge=1,
        le=1 << 28,
        description="About how many positions are shuffled together. Each takes 64 bytes.",
    )
    library: InputPath | None = Field(
        None, description="A shared library of your own that reads the files instead."
    )

    def loader_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LoaderSettings.model_fields}


class LoaderOptions(LoaderSettings):
    """All the arguments of `BatchLoader` except `files` and `wdl`, validated."""

    batch_size: int = Field(ge=1, le=limits.BATCH_SIZE)
    scale: PositiveFloat
    offset: NonNegativeFloat
    shuffle: bool
    seed: int
    rank: int = Field(ge=0)
    world_size: PositiveInt
    holdout: float = Field(ge=0, lt=1)
    part: Part
    threads: int | None = Field(ge=1, le=1024)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.rank >= self.world_size:
            raise ValueError(f"rank ({self.rank}) must be below world_size ({self.world_size})")
        if self.part == "holdout" and not self.holdout:
            raise ValueError("part is 'holdout', so holdout must be above 0")
        if self.offset and self.library:
            raise ValueError("a library makes its own targets, so it can't use the win-rate model")
        return self

    def slice_of(self, size: int) -> slice:
        """This rank's part of a batch. Sizes differ by one at most, and rank 0's is never empty."""
        first, stop = (-(-size * rank // self.world_size) for rank in (self.rank, self.rank + 1))
        return slice(first, stop)
