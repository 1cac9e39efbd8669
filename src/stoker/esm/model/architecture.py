"""ESM-2's tokens, its six published sizes, and the `config.json` of any other. No torch."""

import codecs
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from stoker import limits
from stoker.errors import ConfigError, WeightsError
from stoker.messages import first_problem
from stoker.reading import open_bytes
from stoker.weights.files.hub import Repository

RESIDUES = "LAGVSERTIDPKQNFYMHWCXBUZO"
TOKENS = ("<cls>", "<pad>", "<eos>", "<unk>", *RESIDUES, ".", "-", "<null_1>", "<mask>")
CLS, EOS, MASK = map(TOKENS.index, ("<cls>", "<eos>", "<mask>"))

CONTEXT = 1022  # the most residues that the models saw at once in training

_Count = Annotated[int, Field(ge=1, le=1 << 16)]


class Architecture(BaseModel):
    """The sizes of a model. The aliases and defaults are those of transformers.

    Its str(), with the fields' names and order, is hashed into the names of `infer`'s saved parts.
    """

    model_config = ConfigDict(frozen=True, populate_by_name=True, protected_namespaces=())

    layers: _Count = Field(alias="num_hidden_layers")
    width: _Count = Field(alias="hidden_size")
    heads: _Count = Field(alias="num_attention_heads")
    feed_forward: _Count = Field(alias="intermediate_size")
    token_dropout: bool = False
    eps: PositiveFloat = Field(1e-12, alias="layer_norm_eps")

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"a width of {self.width} makes no {self.heads} heads of even size")
        return self

    def resolve_layer(self, layer: int) -> int:
        """Layer 0 is the token embeddings, and negative numbers count back from the last."""
        if not -self.layers - 1 <= layer <= self.layers:
            raise ConfigError(
                f"There is no layer {layer} in this model. Choose from 0 to {self.layers}, "
                "or -1 for the last."
            )
        return layer % (self.layers + 1)


class _Family(BaseModel):
    """The settings that distinguish ESM-2 from ESM-1b, ESMFold and related DNA models."""

    model_config = ConfigDict(protected_namespaces=())

    model_type: Literal["esm"]
    position_embedding_type: Literal["rotary"]
    vocab_size: Literal[33]
    emb_layer_norm_before: Literal[False] | None = None
    is_folding_model: Literal[False] = False
    tie_word_embeddings: Literal[True] = True


def _published(layers: int, width: int, heads: int) -> Architecture:
    return Architecture(
        layers=layers,
        width=width,
        heads=heads,
        feed_forward=4 * width,
        token_dropout=True,
        eps=1e-5,
    )


MODELS: Mapping[str, Architecture] = MappingProxyType(
    {
        "esm2_t6_8M_UR50D": _published(6, 320, 20),
        "esm2_t12_35M_UR50D": _published(12, 480, 20),
        "esm2_t30_150M_UR50D": _published(30, 640, 20),
        "esm2_t33_650M_UR50D": _published(33, 1280, 20),
        "esm2_t36_3B_UR50D": _published(36, 2560, 40),
        "esm2_t48_15B_UR50D": _published(48, 5120, 40),
    }
)
DEFAULT_MODEL = "650M"
CONFIG_NAME = "config.json"

_SIZES = {name.split("_")[2]: name for name in MODELS}
_SPELLINGS = {
    spelling.lower(): name
    for size, name in _SIZES.items()
    for spelling in (size, f"esm2_{size}", name.removesuffix("_UR50D"), name, f"facebook/{name}")
}


def published_name(name: str) -> str | None:
    """The key in MODELS of `8M`, `esm2_t6_8M`, `facebook/esm2_t6_8M_UR50D` and the like."""
    return _SPELLINGS.get(name.strip().lower().replace("-", "_"))


def find_model(name: str | os.PathLike[str]) -> tuple[str | Path, Architecture]:
    """The folder or Hub id that has the weights, and their architecture. A folder comes first."""
    folder = Path(os.path.expanduser(name))  # noqa: PTH111, Path.expanduser raises on ~draft
    if os.path.isfile(folder / CONFIG_NAME):  # noqa: PTH113, Path.is_file raises on a long name
        return folder, read_architecture(folder / CONFIG_NAME)
    if isinstance(name, str) and (published := published_name(name)):
        return f"facebook/{published}", MODELS[published]
    could_be_hub_id = isinstance(name, str) and name.count("/") == 1 and name[0].isalnum()
    if could_be_hub_id and not os.path.exists(folder):  # noqa: PTH110
        [config] = Repository(str(name), None).download([CONFIG_NAME])
        return str(name), read_architecture(config)
    absent = "" if os.path.lexists(folder) else " There is no such folder."
    raise WeightsError(
        f"Expected a size ({', '.join(_SIZES)}), a Hub id such as facebook/esm2_t6_8M_UR50D, or "
        f"a folder with {CONFIG_NAME} and weights, found {str(name)!r}.{absent}"
    )


def read_architecture(path: Path) -> Architecture:
    read_config(path, _Family)
    return read_config(path, Architecture)


def config_of(architecture: Architecture) -> dict[str, object]:
    """The `config.json` from which transformers builds the same model."""
    family = _Family(model_type="esm", position_embedding_type="rotary", vocab_size=33)
    tokens = {"pad_token_id": TOKENS.index("<pad>"), "mask_token_id": MASK}
    rest = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    rest["max_position_embeddings"] = CONTEXT + 4
    return family.model_dump() | architecture.model_dump(by_alias=True) | tokens | rest


_Fields = TypeVar("_Fields", bound=BaseModel)


def read_config(path: Path, fields: type[_Fields]) -> _Fields:
    with open_bytes(path) as file:
        text = file.read(limits.CONFIG_BYTES + 1)
    if len(text) > limits.CONFIG_BYTES:
        raise WeightsError(f"{path} is larger than the limit of {limits.CONFIG_BYTES:,} bytes.")
    try:
        return fields.model_validate_json(text.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        key, message, value, kind = first_problem(error)
        found = f", found {value!r:.60}" if key and kind != "missing" else ""
        raise WeightsError(
            f"{path} doesn't describe an ESM-2 model that stoker reads: "
            f"{key}{': ' * bool(key)}{message}{found}."
        ) from None
