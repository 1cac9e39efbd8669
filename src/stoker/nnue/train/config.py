"""The settings of `recipe: nnue`."""

import math
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from stoker import limits
from stoker.config.schema import Adjustable, InputPath, RecipeConfig, Section, TrainSettings
from stoker.nnue.data.settings import LoaderSettings
from stoker.nnue.export.layout import INT16, Constants
from stoker.nnue.model.architecture import MAX_LAYERS, Activation, Architecture, read_numbers
from stoker.nnue.model.features import MAX_KING_BUCKETS, MAX_PIECES


def _as_list(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _as_paths(value: object) -> object:
    return _as_list(value) if isinstance(value, str | os.PathLike) else value


def _join_rows(value: object) -> object:
    """A table may be written as a board, with a list or a line of numbers for each rank."""
    if not isinstance(value, list | tuple | str):
        return value
    rows = (read_numbers(row) if isinstance(row, str) else _as_list(row) for row in _as_list(value))
    return [entry for row in rows for entry in row]


_Files = Annotated[tuple[InputPath, ...], Field(min_length=1), BeforeValidator(_as_paths)]
_Share = Annotated[float, Field(ge=0, lt=1)]
_Bucket = Annotated[int, Field(ge=0, lt=MAX_KING_BUCKETS)]
_Width = Annotated[int, Field(ge=1, le=limits.HIDDEN_SIZE)]
_Constant = Annotated[int, Field(ge=1, le=INT16.max)]


class NnueData(LoaderSettings):
    train: _Files = Field(description="Files, folders and globs of games or positions.")
    validation: _Share | _Files = Field(
        0.02,
        description="Files, or the share of the training games to hold out. 0 validates nothing.",
    )
    validation_positions: Annotated[int, Adjustable] = Field(
        1 << 17,
        ge=1,
        le=limits.BATCH_SIZE,
        description="Validate on at most this many positions, drawn once and kept in memory.",
    )
    batch_size: int = Field(
        16384, ge=1, le=limits.BATCH_SIZE, description="Positions in a step, over all processes."
    )

    @model_validator(mode="before")
    @classmethod
    def _no_default_holdout_with_a_library(cls, value: object) -> object:
        """Only stoker's own readers know where games end."""
        if isinstance(value, dict) and value.get("library"):
            return {"validation": 0.0} | value
        return value

    @property
    def holdout(self) -> float:
        return self.validation if isinstance(self.validation, float) else 0.0


class NnueModel(Section):
    hidden: int = Field(
        256, ge=8, le=limits.HIDDEN_SIZE, multiple_of=8, description="Neurons in each accumulator."
    )
    activation: Activation = Field(
        "screlu", description="The activation after each layer but the last."
    )
    mirror: bool = Field(
        False, description="A side whose king is on files e to h sees the board mirrored."
    )
    king_buckets: Annotated[tuple[_Bucket, ...], BeforeValidator(_join_rows)] | None = Field(
        None,
        description="The feature transformer's bucket for each square of a side's own king, from "
        "its a1: 64 numbers, or 32 (files a to d) with `mirror`.",
    )
    factoriser: bool = Field(
        True, description="With king buckets, also train weights that all buckets share."
    )
    output_buckets: int = Field(
        1, ge=1, le=MAX_PIECES, description="Heads, of which the number of pieces picks one."
    )
    pairwise: bool = Field(False, description="Multiply the two halves of each accumulator.")
    layers: tuple[_Width, ...] = Field(
        (), max_length=MAX_LAYERS, description="The widths of further layers, such as `[16, 32]`."
    )
    clip: float | None = Field(
        1.98, gt=0, description="After each step, weights are clipped to this, to fit in integers."
    )
    init: InputPath | None = Field(
        None, description="Start from a run, a checkpoint, a weights file or a quantised net."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        architecture = self.architecture  # which refuses a table of the wrong length
        weights = sum(map(math.prod, architecture.shapes.values()))
        if weights > limits.NETWORK_WEIGHTS:
            raise ValueError(
                f"{architecture} has {weights:,} weights, past the limit of "
                f"{limits.NETWORK_WEIGHTS:,}. Use narrower layers or fewer buckets"
            )
        return self

    @property
    def architecture(self) -> Architecture:
        return Architecture(**self.shape())

    def shape(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Architecture)}


class NnueLoss(Section):
    wdl: float = Field(
        0.5, ge=0, le=1, description="The weight of the game's result. The rest is the score's."
    )
    final_wdl: float | None = Field(
        None, ge=0, le=1, description="If set, `wdl` moves linearly to this over the run."
    )
    scale: float = Field(
        400.0,
        ge=1,
        le=INT16.max,
        description="A score stands for the result `sigmoid(score/scale)`. `stoker nnue info` "
        "suggests one.",
    )
    power: float = Field(
        2.0, ge=1, le=16, description="The loss is `|sigmoid(output) - target|` to this power."
    )

    def wdl_at(self, step: int, total_steps: int) -> float:
        """The wdl of the step that follows `step` finished ones."""
        progress = min(step / max(total_steps - 1, 1), 1.0)
        return self.wdl + progress * (self.last_wdl - self.wdl)

    @property
    def last_wdl(self) -> float:
        return self.wdl if self.final_wdl is None else self.final_wdl


class NnueTrain(TrainSettings):
    validate_every: Annotated[PositiveInt | None, Adjustable] = Field(
        None,
        description="Steps between validations. By default, a twentieth of the run or 1,000, "
        "whichever is less, but seldom enough to take little of its time.",
    )


class NnueExport(Section):
    qa: _Constant = Field(Constants.qa, description="The integer for 1.0 in the accumulators.")
    qb: _Constant = Field(Constants.qb, description="The integer for 1.0 in the output weights.")
    qc: _Constant = Field(Constants.qc, description="Replaces `qb` in a net with further `layers`.")
    round_early: float = Field(
        0.1,
        ge=0,
        le=0.5,
        description="For this last share of a cosine or linear schedule, the output weights are "
        "already rounded, so that the others make up for it. Not with further `layers`.",
    )
    allow_overflow: bool = Field(
        False, description="Export a net that 16-bit sums or products can't hold, with a warning."
    )


class NnueConfig(RecipeConfig):
    data: NnueData = Field(description="The training data, and how to read it.")
    model: NnueModel = Field(default_factory=NnueModel, description="The network.")
    loss: NnueLoss = Field(default_factory=NnueLoss, description="The target and the loss.")
    train: NnueTrain = Field(description="How long to train.")
    export: Annotated[NnueExport, Adjustable] = Field(
        default_factory=NnueExport, description="How weights become the engine's integers."
    )

    @property
    def constants(self) -> Constants:
        return Constants(self.export.qa, self.export.qb, self.export.qc, round(self.loss.scale))

    def unrounded_steps(self, total_steps: int) -> int:
        """The steps before the output weights are kept rounded (`export.round_early`).

        Only schedules that decay to the run's end round. With the others, a run that is made
        longer must repeat the steps of the shorter one.
        """
        rounds = self.optim.schedule in ("cosine", "linear") and not self.model.layers
        return total_steps - int(rounds * self.export.round_early * total_steps)
