"""The settings that every recipe has, and the types from which a recipe builds its own."""

import glob
import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from stoker.messages import warn
from stoker.writing import refuse_url


class Adjustable:
    """Marks a setting that may change when a run resumes: `Annotated[int, Adjustable]`."""


class ConfigText(str):
    """Text from a config, with the folder that a relative path in it starts from."""

    folder = Path()


def _resolve_path(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    if value == "":
        raise PydanticKnownError("string_too_short", {"min_length": 1})
    if re.search(r"[\x00-\x1f]", os.fspath(value)):  # as "D:\new" gives, in double quotes
        raise ValueError(
            "found a control character in a path. Put a path with backslashes in single quotes"
        )
    refuse_url(value)
    folder = (value.folder if isinstance(value, ConfigText) else Path()).absolute()
    path = Path(os.path.expanduser(value))  # noqa: PTH111, Path.expanduser raises on ~draft
    as_text = _join(folder, path)
    # Out of a symlinked folder, `..` leads to the parent of the link's target.
    last = max((index + 1 for index, part in enumerate(path.parts) if part == ".."), default=0)
    start = folder.joinpath(*path.parts[:last])
    if os.path.realpath(start) == os.path.realpath(os.path.normpath(start)):
        return as_text
    real = _join(Path(os.path.realpath(start)), Path(*path.parts[last:]))
    real_files, text_files = _files_at(real), _files_at(as_text)
    if text_files and not real_files:
        warn(
            f"{value} leads out of a symlinked folder to {real}, where nothing is. "
            f"Using {as_text}. Give the whole path to choose one."
        )
    # Stored runs know their files by the spelling without links resolved, so it stays if it can.
    return as_text if text_files and real_files in (text_files, set()) else real


def _join(folder: Path, path: Path) -> Path:
    if glob.escape(str(path)) != str(path) and not os.path.lexists(folder / path):
        folder = Path(glob.escape(str(folder)))  # the folder's own name is not a pattern
    return Path(os.path.normpath(folder / path))


def _files_at(path: Path) -> set[str]:
    """The real paths of a file or a folder, or of a glob's matches."""
    is_there = os.path.exists(path)  # noqa: PTH110, Path.exists can raise
    matches = [str(path)] if is_there else glob.glob(str(path), recursive=True)  # noqa: PTH207
    return set(map(os.path.realpath, matches))


InputPath = Annotated[Path, BeforeValidator(_resolve_path)]
"""A path or a glob, made absolute from the folder of the file that set it."""


class Section(BaseModel):
    """A group of settings. It is frozen, and refuses keys that it doesn't know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _accept_empty_section(cls, value: object) -> object:
        return {} if value is None else value

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_field(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Take a choice in any letter case, and don't take `true` for the number 1."""
        try:
            result = validate(value)
        except ValidationError as error:
            kinds = {problem["type"] for problem in error.errors()}
            if isinstance(value, str) and kinds & {"literal_error", "string_pattern_mismatch"}:
                return validate(value.lower())
            raise
        if isinstance(value, bool) and type(result) in (int, float):
            raise PydanticKnownError("float_type")
        return result


_MAX_FLOAT32 = 3.4e38


def _within_float32(number: float) -> float:
    if number > _MAX_FLOAT32:
        raise ValueError(f"expected at most {_MAX_FLOAT32:g}, which is what a float32 holds")
    return number


WithinFloat32 = AfterValidator(_within_float32)  # for a number that is computed with as a float
Count = Annotated[PositiveInt, WithinFloat32]
# A variable of the environment is text, and its "false" must not name a tracker's project.
_SwitchOrName = Annotated[bool | str, Field(union_mode="left_to_right")]


class RunSettings(Section):
    dir: InputPath | None = Field(
        None, description="The run's folder. By default, one under `runs/` named for the config."
    )
    device: Annotated[str, StringConstraints(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = Field(
        "auto",
        description="`auto` takes the GPU with the most free memory, or else the CPU.",
        examples=["auto", "cpu", "cuda", "cuda:1", "mps"],
    )
    threads: Annotated[int, Field(ge=1, le=1024)] | Literal["auto"] = Field(
        "auto", description="CPU threads of each process. `auto` divides the cores among them."
    )
    checkpoint_every: PositiveInt | None = Field(1000, description="Steps between checkpoints.")
    checkpoint_minutes: PositiveFloat | None = Field(
        None, description="Also save when this many minutes have passed since the last checkpoint."
    )
    keep: PositiveInt = Field(3, description="How many checkpoints to keep.")
    resume_from: (
        Annotated[int, Field(ge=0, strict=True)] | Annotated[str, Field(min_length=1)] | None
    ) = Field(
        None,
        description="Go back, once, to a step, a named checkpoint, or the path of another run's.",
    )
    log_every: Count = Field(10, description="Steps between lines of `metrics.jsonl`.")
    bf16: bool = Field(False, description="Run forward passes under bfloat16 autocast.")
    timeout: float = Field(
        600.0, gt=0, le=1e6, description="Seconds that a process waits for the others."
    )
    deterministic: bool = Field(
        False,
        description="Have torch use repeatable algorithms, as an exact resume on a GPU needs.",
    )
    tensorboard: bool = Field(False, description="Also write the metrics for TensorBoard.")
    wandb: _SwitchOrName = Field(
        False, description="Also log to Weights & Biases: `true`, or the name of a project."
    )
    mlflow: _SwitchOrName = Field(
        False, description="Also log to MLflow: `true`, or the name of an experiment."
    )
    loggers: tuple[str, ...] = Field(
        (), description="Your own loggers, each as `package.module:Class`."
    )


_Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Section):
    name: Literal["adamw", "adamw8bit"] = Field(
        "adamw", description="The optimizer. `adamw8bit` keeps a quarter of the state."
    )
    lr: Annotated[PositiveFloat, Adjustable] = Field(1e-3, description="The peak learning rate.")
    betas: tuple[_Beta, _Beta] = Field(
        (0.9, 0.999), description="Decay rates of the gradient's mean and of its square's."
    )
    eps: PositiveFloat = Field(1e-8, description="Added to the update's denominator.")
    weight_decay: NonNegativeFloat = Field(0.01, description="Decoupled weight decay.")
    schedule: Annotated[Literal["constant", "step", "linear", "cosine"], Adjustable] = Field(
        "cosine", description="How the learning rate falls after the warm-up."
    )
    warmup: Annotated[NonNegativeFloat, Adjustable] = Field(
        0, description="Steps of the warm-up to `lr`. Below 1, a fraction of the run."
    )
    final_lr: Annotated[NonNegativeFloat, Adjustable] = Field(
        0.0, description="The last learning rate of `linear` and `cosine`, and the floor of `step`."
    )
    step_size: Annotated[PositiveInt | None, Adjustable] = Field(
        None, description="Steps between the drops of `step`. By default, a third of the run."
    )
    gamma: Annotated[float, Adjustable] = Field(
        0.1, gt=0, le=1, description="The factor of each drop of `step`."
    )

    @model_validator(mode="after")
    def _check_final_lr(self) -> Self:
        if self.final_lr > self.lr:
            raise ValueError(f"final_lr ({self.final_lr:g}) must be at most lr ({self.lr:g})")
        return self


class TrainSettings(Section):
    steps: Annotated[Count | None, Adjustable] = Field(
        None, description="The run's length in optimizer steps. Give this or `epochs`."
    )
    epochs: Annotated[Count | None, Adjustable] = Field(
        None, description="The run's length in passes over the data. Give this or `steps`."
    )

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("the run needs a length: set train.steps or train.epochs")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("set train.steps or train.epochs, not both")
        return self


class LaunchSettings(Section):
    """The settings that `stoker train` itself reads from any config."""

    recipe: str = Field(description="`nnue`, `esm`, or your own `package.module:function`.")
    seed: int = Field(
        0, ge=0, lt=1 << 63, description="Seeds the initial weights and the order of the data."
    )
    run: Annotated[RunSettings, Adjustable] = Field(
        default_factory=RunSettings, description="Where and how the run works."
    )


class RecipeConfig(LaunchSettings):
    """A recipe's schema subclasses this, and adds sections such as `data` and `model`."""

    optim: OptimSettings = Field(
        default_factory=OptimSettings, description="The optimizer and its learning rate."
    )
    train: TrainSettings = Field(description="How long to train.")
