"""A trunk with a linear head on its mean embedding, and the two files that store one."""

import json
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import AliasPath, BaseModel, Field
from torch import Tensor, nn

from stoker.errors import WeightsError
from stoker.esm.alphabet import CONTEXT
from stoker.esm.architecture import (
    CONFIG_NAME,
    Architecture,
    config_of,
    read_architecture,
    read_config,
)
from stoker.esm.labels import Task
from stoker.esm.model import Trunk
from stoker.esm.packing import Packed
from stoker.esm.proteins import Long
from stoker.weights import VarBuilder, linear, save_weights
from stoker.writing import write_atomically

VERSION = 1
WEIGHTS_NAME = "model.safetensors"


class Usage(BaseModel):
    """How the model was trained, and so how it must be used. It is `stoker` in `config.json`."""

    version: int = VERSION
    task: Task
    max_residues: int = Field(ge=4, le=CONTEXT)
    long: Long
    columns: dict[str, str]


class _Stored(BaseModel):
    stoker: Usage


class _Version(BaseModel):
    version: int = Field(0, validation_alias=AliasPath("stoker", "version"))


def read_usage(folder: Path) -> Usage:
    config = folder / CONFIG_NAME
    is_saved = config.is_file() and (folder / WEIGHTS_NAME).is_file()
    version = read_config(config, _Version).version if is_saved else 0
    if not version:
        raise WeightsError(
            f"{folder} holds no fine-tuned model. Name the folder of a `recipe: esm` run that has "
            "reached its first validation or its end."
        )
    if version > VERSION:
        raise WeightsError(
            f"{config} has format version {version}, but this stoker reads up to {VERSION}. "
            "Upgrade stoker."
        )
    return read_config(config, _Stored).stoker


class Predictor(nn.Module):
    def __init__(
        self, vb: VarBuilder, head: VarBuilder, architecture: Architecture, usage: Usage
    ) -> None:
        super().__init__()
        self.usage = usage
        self.esm = Trunk(vb, architecture)
        self.head = linear(head / "head", architecture.width, usage.task.outputs, init=0.0)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        usage = read_usage(folder)
        vb = VarBuilder.open(folder / WEIGHTS_NAME, device=device)
        return cls(vb, vb, read_architecture(folder / CONFIG_NAME), usage)

    def save(self, folder: Path, trained: dict[str, Tensor]) -> None:
        """Save with `trained` in place of the tensors of those names. transformers reads it too."""
        config = config_of(self.esm.architecture) | {"stoker": self.usage.model_dump()}
        write_atomically(folder / CONFIG_NAME, json.dumps(config, indent=2) + "\n")
        save_weights(self.state_dict() | trained, folder / WEIGHTS_NAME)

    def freeze_all_but(self, tune: Literal["head", "all"] | int) -> None:
        self.esm.requires_grad_(tune == "all")
        if isinstance(tune, int):
            self.esm.encoder.layer[-tune:].requires_grad_()
            self.esm.encoder.emb_layer_norm_after.requires_grad_()

    def embed(self, batch: Packed) -> Tensor:
        return batch.mean(self.esm(batch))

    def forward(self, batch: Packed | Tensor) -> Tensor:
        """[sequences, outputs], from sequences or from their mean embeddings."""
        means = batch if isinstance(batch, Tensor) else self.embed(batch)
        with torch.autocast(means.device.type, enabled=False):  # bfloat16 would tie predictions
            outputs: Tensor = self.head(means)
        return outputs
