"""The settings of `recipe: nnue`."""

import math
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from stoker import limits
from stoker.config.schema import (
    Adjustable,
    ConfigText,
    Count,
    InputPath,
    OptimSettings,
    RecipeConfig,
    Section,
    TrainSettings,
    WithinFloat32,
)
from stoker.errors import ConfigError
from stoker.nnue.data.settings import LoaderSettings
from stoker.nnue.export.choice import BUNDLED, Constants, choose_layout, name_or_path
from stoker.nnue.export.layout import INT16, Layout, as_choice
from stoker.nnue.model.architecture import (
    MAX_LAYERS,
    Activation,
    Architecture,
    LayerActivation,
    Skip,
    join_rows,
)
from stoker.nnue.model.custom import import_named
from stoker.nnue.model.features import MAX_KING_BUCKETS, MAX_PIECES, MirrorSide


def _as_list(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _as_paths(value: object) -> object:
    return _as_list(value) if isinstance(value, str | os.PathLike) else value


def _resolve_layout(value: object) -> object:
    if not isinstance(value, str) or name_or_path(value) in BUNDLED:
        return name_or_path(value) if isinstance(value, str) else value
    return str(TypeAdapter(InputPath).validate_python(value))


def _import_early(value: object) -> object:
    """While the config's folder is known, since the module may lie there."""
    if isinstance(value, str):
        import_named(value, value.folder if isinstance(value, ConfigText) else Path())
    return value


_Layout = Annotated[str, BeforeValidator(_resolve_layout)]
_Code = Annotated[str, BeforeValidator(_import_early)]
_Files = Annotated[tuple[InputPath, ...], Field(min_length=1), BeforeValidator(_as_paths)]
_Activations = Annotated[tuple[LayerActivation, ...], BeforeValidator(as_choice)]
_Share = Annotated[float, Field(ge=0, lt=1)]
_Bucket = Annotated[int, Field(ge=0, lt=MAX_KING_BUCKETS)]
_Width = Annotated[int, Field(ge=1, le=limits.HIDDEN_SIZE)]
_Clip = Annotated[PositiveFloat, WithinFloat32]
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
        "screlu", description="The accumulators' activation, and by default each further layer's."
    )
    mirror: bool = Field(
        False, description="A side whose king is on files e to h sees the board mirrored."
    )
    mirror_side: MirrorSide = Field(
        "abcd", description="The files on which `mirror` keeps the king. Stockfish has `efgh`."
    )
    merged_kings: bool = Field(
        False, description="Both kings share one plane, so that a king bucket has 704 features."
    )
    king_buckets: Annotated[tuple[_Bucket, ...], BeforeValidator(join_rows)] | None = Field(
        None,
        description="The feature transformer's bucket for each square of a side's own king, from "
        "its a1: 64 numbers, or 32 (files a to d) with `mirror`.",
    )
    factoriser: bool = Field(
        True, description="With king buckets, also train weights that all buckets share."
    )
    threats: int | tuple[str, ...] | None = Field(
        None,
        description="Threat inputs: 79856, 66864, 60144 or 59808 for a known table, or the victims "
        "of each type of attacker, such as `[PNR, PNBRQ, PNBR, PNBR, PNBRQ, '']`.",
    )
    pawn_pairs: bool = Field(False, description="Inputs for pawns on the same or adjacent files.")
    custom_features: Annotated[tuple[_Code, ...], BeforeValidator(_as_list)] = Field(
        (), max_length=8, description="Your own `FeatureSet`s, each as `package.module:name`."
    )
    output_buckets: int = Field(
        1, ge=1, le=MAX_PIECES, description="Heads, of which the number of pieces picks one."
    )
    output_bucket_table: Annotated[tuple[int, ...], BeforeValidator(join_rows)] | None = Field(
        None, description="The head for 0 to 32 pieces: 33 numbers. By default, equal ranges."
    )
    pairwise: bool = Field(False, description="Multiply the two halves of each accumulator.")
    layers: tuple[_Width, ...] = Field(
        (), max_length=MAX_LAYERS, description="The widths of further layers, such as `[16, 32]`."
    )
    layer_activations: _Activations | None = Field(
        None, description="The activation of each of `layers`. Two with a `+` are a dual one."
    )
    skip: Skip | None = Field(
        None,
        description="`neuron` adds one more output of the first of `layers` to the net's. `add` "
        "and `concat` join that layer's activations to the inputs of the output layer.",
    )
    psqt: bool = Field(False, description="Add a piece-square table's value to the output.")
    custom_head: _Code | None = Field(
        None, description="A module of your own in place of `layers`, as `package.module:name`."
    )
    clip: _Clip | None = Field(
        1.98, description="After each step, weights are clipped to this, to fit in integers."
    )
    layer_clips: tuple[_Clip | None, ...] | None = Field(
        None,
        description="Replaces `clip` for each of `layers`, and then for the output layer. A null "
        "leaves that layer free.",
    )
    arithmetic: Literal["auto", "int16", "float32"] = Field(
        "auto",
        description="How the CPU trains the feature transformer: in [the engine's integers]"
        "(nnue-speed.md#int16), or in floats. `auto` is `int16` for a new run where that applies.",
    )
    init: InputPath | None = Field(
        None,
        description="Start from a run, a checkpoint, a weights file, a net, or bullet's "
        "`weights.bin` or `raw.bin`.",
    )
    init_layout: _Layout | None = Field(
        None, description="The layout of an `init` with no JSON file. By default, `export.layout`."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        architecture = self.architecture  # which refuses a table of the wrong length
        if self.custom_head and (self.layers or self.layer_clips):
            raise ValueError("custom_head takes the place of layers and layer_clips")
        if self.layer_clips is not None and len(self.layer_clips) != len(self.layers) + 1:
            raise ValueError(
                f"layer_clips needs {len(self.layers) + 1} entries, for each of layers and for the "
                f"output layer. It has {len(self.layer_clips)}"
            )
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


class WinRateModel(Section):
    """The names and the defaults are nnue-pytorch's. All are in the units of the data's scores."""

    in_offset: float = Field(
        270.0, ge=0, le=INT16.max, description="The net's evaluation that wins half."
    )
    in_scaling: float = Field(
        340.0, ge=1, le=INT16.max, description="The width of the net's curve."
    )
    out_offset: float = Field(
        270.0, ge=0, le=INT16.max, description="The data's score that wins half."
    )
    out_scaling: float = Field(
        380.0, ge=1, le=INT16.max, description="The width of the data's curve."
    )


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
    l1: float = Field(
        0.0, ge=0, description="Add this times the mean of the feature transformer's activations."
    )
    win_rate_model: WinRateModel | None = Field(
        None,
        description="Replaces both sigmoids. Its keys are `in_offset` (270), `in_scaling` (340), "
        "`out_offset` (270) and `out_scaling` (380), or `true` takes them all.",
    )

    @field_validator("win_rate_model", mode="before")
    @classmethod
    def _read_switch(cls, value: object) -> object:
        return ({} if value else None) if isinstance(value, bool) else value

    @property
    def win_rate(self) -> tuple[float, float]:
        """The argument of `Network.loss`."""
        if (model := self.win_rate_model) is None:
            return 0.0, 1.0
        return model.in_offset / self.scale, model.in_scaling / self.scale

    def target_options(self) -> dict[str, Any]:
        """The arguments of `BatchLoader` that turn a score into an expected result."""
        if (model := self.win_rate_model) is None:
            return {"scale": self.scale}
        return {"scale": model.out_scaling, "offset": model.out_offset}

    def wdl_at(self, step: int, total_steps: int) -> float:
        """The wdl of the step that follows `step` finished ones."""
        progress = min(step / max(total_steps - 1, 1), 1.0)
        return self.wdl + progress * (self.last_wdl - self.wdl)

    @property
    def last_wdl(self) -> float:
        return self.wdl if self.final_wdl is None else self.final_wdl


class NnueOptim(OptimSettings):
    name: Literal["adamw", "adamw8bit", "ranger"] = Field(  # type: ignore[assignment]
        "adamw",
        description="The optimizer. `adamw8bit` keeps a quarter of the state. `ranger` is RAdam "
        "with lookahead.",
    )


_LENGTHS = ("steps", "epochs", "superbatches")
_Wdl = Annotated[float, Field(ge=0, le=1)]


class Stage(Section):
    """A length, and what the stage changes in the config's `data`, `optim` and `loss`."""

    steps: Count | None = None
    epochs: Count | None = None
    superbatches: Count | None = None
    data: _Files | None = None
    weights: tuple[NonNegativeFloat, ...] | None = None
    lr: PositiveFloat | None = None
    final_lr: NonNegativeFloat | None = None
    schedule: Literal["constant", "step", "linear", "cosine"] | None = None
    warmup: NonNegativeFloat | None = None
    step_size: PositiveInt | None = None
    gamma: Annotated[float, Field(gt=0, le=1)] | None = None
    wdl: _Wdl | None = None
    final_wdl: _Wdl | None = None

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if len(self.given(*_LENGTHS)) != 1:
            raise ValueError("a stage needs exactly one of steps, epochs and superbatches")
        return self

    def given(self, *names: str) -> dict[str, Any]:
        return self.model_dump(include=set(names), exclude_none=True)


_Stages = Annotated[tuple[Stage, ...], Field(min_length=1, max_length=100)]


class NnueTrain(TrainSettings):
    validate_every: Annotated[PositiveInt | None, Adjustable] = Field(
        None,
        description="Steps between validations. By default, a twentieth of the run or 1,000, "
        "whichever is less, but seldom enough to take little of its time.",
    )
    superbatches: Annotated[Count | None, Adjustable] = Field(
        None, description="The run's length in superbatches, in place of `steps`."
    )
    batches_per_superbatch: Count = Field(6104, description="The steps in a superbatch.")
    stages: Annotated[_Stages | None, Adjustable] = Field(
        None,
        description="In place of a length: [stages](nnue-long-runs.md#stages), each with its own "
        "length, data, learning rate and `wdl`.",
    )
    average_from: PositiveInt | None = Field(
        None, description="The run's result is the mean of the weights from this step on."
    )

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        given = [f"train.{name}" for name in (*_LENGTHS, "stages") if getattr(self, name)]
        if not given:
            raise ValueError("the run needs a length: set train.steps or train.epochs")
        if len(given) > 1:
            raise ValueError(f"set {given[0]} or {given[1]}, not both")
        return self


class NnueExport(Section):
    layout: _Layout = Field(
        "bullet", description=f"A YAML file, or one of {', '.join(f'`{n}`' for n in BUNDLED)}."
    )
    qa: _Constant = Field(Constants.qa, description="The integer for 1.0 in the accumulators.")
    qb: _Constant = Field(Constants.qb, description="The integer for 1.0 in the output weights.")
    qc: _Constant = Field(Constants.qc, description="Replaces `qb` in a net with further `layers`.")
    round_early: float = Field(
        0.1,
        ge=0,
        le=0.5,
        description="For this last share of a cosine or linear schedule, the output weights are "
        "already rounded, so that the others make up for it. Only for `bullet`, with no "
        "further `layers`.",
    )
    every: PositiveInt | None = Field(
        None, description="Also export a net after each this many steps, into the run's `nets/`."
    )
    allow_overflow: bool = Field(
        False, description="Export a net that 16-bit sums or products can't hold, with a warning."
    )


class NnueConfig(RecipeConfig):
    data: NnueData = Field(description="The training data, and how to read it.")
    model: NnueModel = Field(default_factory=NnueModel, description="The network.")
    loss: NnueLoss = Field(default_factory=NnueLoss, description="The target and the loss.")
    optim: NnueOptim = Field(
        default_factory=NnueOptim, description="The optimizer and its learning rate."
    )
    train: NnueTrain = Field(description="How long to train.")
    export: Annotated[NnueExport, Adjustable] = Field(
        default_factory=NnueExport, description="How weights become the engine's integers."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for number, stage in enumerate(self.stage_configs()):
            if stage.optim.final_lr > stage.optim.lr:
                raise ValueError(
                    f"train.stages.{number}: final_lr ({stage.optim.final_lr:g}) must be at most "
                    f"lr ({stage.optim.lr:g})"
                )
        if self.export.every and self.model.custom_head:
            raise ValueError("export.every: no layout holds a model.custom_head")
        return self

    def stage_configs(self) -> list[Self]:
        """Each stage as the config of a run with no stages."""
        return [self._as_run(*each) for each in enumerate(self.train.stages or ())] or [self]

    def _as_run(self, number: int, stage: Stage) -> Self:
        own_data = {"train": stage.data, "weights": None} if stage.data else {}
        own_wdl = {} if stage.wdl is None else {"final_wdl": None}
        optim = stage.given("lr", "final_lr", "schedule", "warmup", "step_size", "gamma")
        sections = {
            "data": self.data.model_copy(update=own_data | stage.given("weights")),
            "loss": self.loss.model_copy(update=own_wdl | stage.given("wdl", "final_wdl")),
            "optim": self.optim.model_copy(update=optim),
            "train": self.train.model_copy(update={"stages": None} | stage.given(*_LENGTHS)),
        }
        return self.model_copy(update={**sections, "seed": self.seed + number})

    @property
    def layout(self) -> Layout:
        """Read only when needed, so that a run can be used after its layout's file has gone."""
        export = self.export
        layout = choose_layout(export.layout, self.model.architecture, self.constants)
        changed = export.model_dump(include={"qa", "qb", "qc"}, exclude_defaults=True)
        if changed and export.layout != "bullet" and layout.arithmetic != "float":
            raise ConfigError(
                f"export.{min(changed)} is for the layout bullet, and {export.layout} states its "
                "own factors. Leave it out, and set the factors in a layout's file."
            )
        return layout

    @property
    def constants(self) -> Constants:
        return Constants(self.export.qa, self.export.qb, self.export.qc, round(self.loss.scale))

    def unrounded_steps(self, total_steps: int) -> int:
        """The steps before the output weights are kept rounded (`export.round_early`).

        Only schedules that decay to the run's end round. With the others, a run that is made
        longer must repeat the steps of the shorter one.
        """
        has_one_layer = not (self.model.layers or self.model.custom_head)
        decays = self.optim.schedule in ("cosine", "linear")
        is_bullet = self.export.layout == "bullet"
        if has_one_layer and decays and is_bullet and not self.train.average_from:
            return total_steps - int(self.export.round_early * total_steps)
        return total_steps
