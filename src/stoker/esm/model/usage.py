"""What a fine-tuned model predicts and what it expects, as its `config.json` records them."""

from pathlib import Path

from pydantic import AliasPath, BaseModel, Field

from stoker.errors import WeightsError
from stoker.esm.data.labels import Task
from stoker.esm.data.sequences import Long
from stoker.esm.model.alphabet import CONTEXT
from stoker.esm.model.architecture import CONFIG_NAME, read_config

VERSION = 1
WEIGHTS_NAME = "model.safetensors"


class Usage(BaseModel):
    """Stored under the key `stoker`, beside the architecture."""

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
