"""From a layout's name or file to the Layout of one net."""

from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from stoker.config import load_config
from stoker.errors import ConfigError
from stoker.nnue.export.evaluate import check_arithmetic
from stoker.nnue.export.layout import INT16, Entry, Layout
from stoker.nnue.model.architecture import Architecture

# The first three hold any net, so they are made for it. The others are files.
_MADE_TO_FIT = ("bullet", "float", "float-transposed")
BUNDLED = (*_MADE_TO_FIT, "float-tail", "integer-tail", "stockfish15")

LayoutChoice = str | Layout  # a name in BUNDLED, a YAML file's path, or what such a file held


@dataclass(frozen=True)
class Constants:
    """The integers for 1.0 in bullet's layout, and the centipawns for an output of 1.0."""

    qa: int = 255  # in the accumulators
    qb: int = 64  # in the output layer, where that is the only dense layer
    qc: int = 1024  # in every dense layer of a deeper net
    scale: int = 400

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 1 <= value <= INT16.max:
                raise ConfigError(f"{name} must be from 1 to {INT16.max}, not {value}.")


def choose_layout(choice: LayoutChoice, architecture: Architecture, constants: Constants) -> Layout:
    """The one place that chooses a layout: for writing, reading, evaluating and the checks."""
    if choice == "bullet":
        return _bullet_layout(architecture, constants)
    if (layout := stated_layout(choice)) is None:
        return _float_layout(architecture, transpose=choice == "float-transposed")
    try:
        fitted = layout.fitted_to(architecture)
        check_arithmetic(fitted, architecture)
    except ConfigError as error:
        name = f" {choice}" if isinstance(choice, str) else ""
        raise ConfigError(
            f"The layout{name} doesn't fit {architecture}: {error}. Change the model or the layout."
        ) from None
    return fitted


def stated_layout(choice: LayoutChoice) -> Layout | None:
    """The layout as its file has it, or None if it is one that is made for each net."""
    if isinstance(choice, Layout):
        return choice
    if choice in _MADE_TO_FIT:
        return None
    if choice in BUNDLED:
        return _bundled_layout(choice)
    if not Path(choice).is_file():
        raise ConfigError(
            f"{choice}: no such layout. Give a YAML file, or one of {', '.join(BUNDLED)}."
        )
    return load_config(choice, schema=Layout)


def name_or_path(text: str) -> str:
    """A bundled layout's name in any letter case becomes that name."""
    return text.lower() if text.lower() in BUNDLED else text


@cache
def _bundled_layout(name: str) -> Layout:
    return load_config(Path(__file__).with_name("layouts") / f"{name}.yaml", schema=Layout)


def _bullet_layout(architecture: Architecture, constants: Constants) -> Layout:
    """For a net with further layers engines share no 16-bit layout, so that one is ours."""
    qa, qb, qc = constants.qa, constants.qb, constants.qc
    of_weights, of_biases = (qc, qc) if architecture.layers else (qb, qa * qb)

    def entry(name: str) -> Entry:
        if name == "psqt.weight":
            return Entry(name=name, type="i32", factor=of_biases)
        if not name.startswith("layers."):
            return Entry(name=name, type="i16", factor=qa)
        if name.endswith(".weight"):
            return Entry(name=name, type="i16", factor=of_weights, transpose=True)
        return Entry(name=name, type="i16", factor=of_biases)

    *tensors, last = map(entry, architecture.shapes)
    return Layout(arithmetic="bullet", tensors=(*tensors, last.model_copy(update={"pad_to": 64})))


def _float_layout(architecture: Architecture, transpose: bool) -> Layout:
    """As bullet's raw.bin, whose dense weights are transposed if its author's list says so."""
    tensors = (
        Entry(name=name, type="f32", transpose=transpose and name.startswith("layers."))
        for name in architecture.shapes
    )
    return Layout(arithmetic="float", tensors=tuple(tensors))
