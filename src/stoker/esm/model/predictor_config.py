"""A fine-tuned model's task and input settings, in its `config.json`. No torch."""

from pathlib import Path

from pydantic import AliasPath, BaseModel, Field

from stoker.errors import WeightsError
from stoker.esm.data.labels import Task
from stoker.esm.data.sequences import LongPolicy
from stoker.esm.model.architecture import CONFIG_NAME, CONTEXT, read_config
from stoker.messages import check_version
from stoker.run.folder import RunFolder

VERSION = 2  # 2 added labels of residues, and several to a row. Other models are still saved as 1.


class PredictorConfig(BaseModel):
    """Stored under the key `stoker`, beside the architecture."""

    version: int
    task: Task
    max_residues: int = Field(ge=4, le=CONTEXT)
    long: LongPolicy
    columns: dict[str, str]


class _ConfigJson(BaseModel):
    stoker: PredictorConfig


class _Version(BaseModel):
    version: int = Field(0, validation_alias=AliasPath("stoker", "version"))


def read_predictor_config(folder: Path) -> PredictorConfig:
    config = folder / CONFIG_NAME
    is_saved = config.is_file() and RunFolder(folder).weights.is_file()
    version = read_config(config, _Version).version if is_saved else 0
    if not version:
        raise WeightsError(
            f"{folder} holds no fine-tuned model. Name the folder of a `recipe: esm` run that has "
            "reached its first validation or its end."
        )
    check_version(config, version, VERSION, WeightsError)
    return read_config(config, _ConfigJson).stoker
