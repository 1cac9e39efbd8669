"""The settings of `recipe: esm`."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from stoker import limits
from stoker.config.schema import (
    Adjustable,
    ConfigText,
    InputPath,
    OptimSettings,
    RecipeConfig,
    Section,
    TrainSettings,
)
from stoker.esm.data.sequences import LongPolicy
from stoker.esm.data.tasks import TaskName
from stoker.esm.model.architecture import CONFIG_NAME, CONTEXT, DEFAULT_MODEL, published_name


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _resolve_model(name: object) -> object:
    """Resolve a folder against the config's folder, and give a published model its full name."""
    if not isinstance(name, str):
        return name
    start = name.folder if isinstance(name, ConfigText) else Path()
    folder = os.path.normpath(start.absolute() / os.path.expanduser(name))  # noqa: PTH111
    if os.path.isfile(f"{folder}/{CONFIG_NAME}"):  # noqa: PTH113, Path.is_file can raise
        return folder
    return published_name(name) or name


_Files = Annotated[tuple[InputPath, ...], Field(min_length=1), BeforeValidator(_as_list)]
_Fraction = Annotated[float, Field(ge=0, lt=1)]


class IdFiles(Section):
    train: InputPath | None = Field(
        None, description="A text file of the ids to train on. By default, all the other rows."
    )
    validation: InputPath | None = Field(None, description="A text file of the ids to validate on.")
    test: InputPath | None = Field(None, description="A text file of the ids to test on.")


class EsmData(Section):
    train: _Files = Field(
        description="A CSV or TSV of sequences and labels, or FASTA as FLIP labels it, or a list "
        "of them."
    )
    sequences: _Files | None = Field(
        None,
        description="FASTA files in which each row's sequence is found by its id. The tables then "
        "need only ids and labels.",
    )
    masks: _Files | None = Field(
        None,
        description="FASTA files with a 0 or 1 for each residue, found by id. Only the labels of "
        "residues with a 1 count.",
    )
    validation: _Fraction | _Files = Field(
        0.1,
        description="Tables, or the fraction of the training rows that is drawn at random when "
        "neither a `set` or `split` column nor `ids` names any. These rows choose the best model.",
    )
    test: _Fraction | _Files = Field(
        0.0, description="The same for the rows on which the best model is scored at the end."
    )
    ids: IdFiles = Field(
        default_factory=IdFiles, description="Splits from lists of ids, in place of a column."
    )
    sequence_column: str | None = Field(
        None, description="The sequences' header, if not `sequence` or `seq`."
    )
    label_column: str | None = Field(
        None, description="The labels' header, if not `label` or `target`."
    )
    id_column: str | None = Field(None, description="The ids' header, if not `id` or `accession`.")
    split_column: str | None = Field(
        None, description="The splits' header, if not `set` or `split`."
    )
    mask_column: str | None = Field(
        None, description="The header of the residues' masks, if not `mask`."
    )
    task: TaskName = Field(
        "auto",
        description="`auto` takes text, or up to 10 different whole numbers, for classes. It also "
        "recognises a label for each residue, and lists of classes such as `Cytoplasm;Nucleus`.",
    )
    max_residues: int = Field(
        CONTEXT, ge=4, le=CONTEXT, description="The most residues that the model sees at once."
    )
    long: LongPolicy = Field(
        "window", description="What to do with a sequence past `max_residues`."
    )
    batch_size: int = Field(
        16,
        ge=1,
        le=limits.BATCH_SIZE,
        description="Sequences in a step, on all processes together.",
    )
    batches_per_step: PositiveInt = Field(
        4,
        description="The batches that a step is cut into. More need less memory, and let more "
        "processes share the work.",
    )

    @model_validator(mode="after")
    def _check_fractions(self) -> Self:
        if sum(part for part in (self.validation, self.test) if isinstance(part, float)) >= 1:
            raise ValueError("the fractions of validation and test leave nothing to train on")
        return self

    def named_columns(self) -> dict[str, str]:
        names = {
            "sequence": self.sequence_column,
            "label": self.label_column,
            "id": self.id_column,
            "split": self.split_column,
            "mask": self.mask_column,
        }
        return {role: name for role, name in names.items() if name}


class EsmModel(Section):
    name: Annotated[str, BeforeValidator(_resolve_model)] = Field(
        DEFAULT_MODEL,
        validate_default=True,
        description="A size (8M, 35M, 150M, 650M, 3B or 15B), a Hub id or a folder.",
    )
    tune: Literal["head", "all"] | PositiveInt = Field(
        2, description="Train the `head` alone, this many last layers too, or `all`."
    )


class EsmOptim(OptimSettings):
    lr: Annotated[PositiveFloat, Adjustable] = Field(
        1e-4, description="The peak learning rate of the pretrained layers."
    )
    head_lr_scale: Annotated[PositiveFloat, Adjustable] = Field(
        30.0, description="The head's learning rate is this many times `lr`."
    )


class EsmTrain(TrainSettings):
    validate_every: Annotated[PositiveInt | None, Adjustable] = Field(
        None, description="Steps between validations. By default, an epoch."
    )


class EsmConfig(RecipeConfig):
    data: EsmData = Field(description="The table, its splits and its batches.")
    model: EsmModel = Field(default_factory=EsmModel, description="The pretrained model.")
    optim: EsmOptim = Field(
        default_factory=EsmOptim, description="The optimizer and its learning rate."
    )
    train: EsmTrain = Field(description="How long to train.")
