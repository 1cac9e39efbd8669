"""Load a Network from a run, a checkpoint, a weights file or an engine's net."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from stoker.config import load_config
from stoker.errors import StokerError, WeightsError
from stoker.messages import warn
from stoker.nnue.export.file import FLOAT_SUFFIXES, Description, read_description, read_net
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.network import Network
from stoker.nnue.train.config import NnueConfig
from stoker.run.checkpoint.store import read_checkpoint
from stoker.run.folder import RunFolder
from stoker.weights import VarBuilder, save_weights


def make_network(config: NnueConfig) -> Network:
    weights = VarBuilder.fresh(config.seed)
    return Network(**config.model.shape(), factoriser=config.model.factoriser, weights=weights)


def save_network(network: Network, run_folder: Path, step: int) -> None:
    save_weights(network, RunFolder(run_folder).weights, metadata={"step": str(step)})


def find_weights(path: Path) -> Path:
    """For a run's folder, its latest weights, even while it trains. Otherwise, `path`."""
    folder = RunFolder(path)
    if not folder.config.is_file():
        return path
    if (latest := folder.latest_weights()) is None:
        raise WeightsError(f"{path} holds no weights yet. Wait for the run's first checkpoint.")
    return latest


def read_run_config(weights: Path) -> NnueConfig:
    """The config of the run that holds this weights file or checkpoint."""
    if not weights.exists():
        raise WeightsError(f"{weights}: no such file or folder.")
    folder = RunFolder.containing(weights)
    if not folder.config.is_file():
        raise WeightsError(
            f"{weights}: expected a run's folder, with {folder.config.name} in it, or a "
            "checkpoint there."
        )
    if (recipe := load_config(folder).get("recipe")) != "nnue":
        raise WeightsError(f"{folder}: expected a run of the recipe nnue, found one of {recipe}.")
    return load_config(folder, schema=NnueConfig)


def load_network(path: Path, config: NnueConfig) -> Network:
    """The network of `config`, with the weights at `path`.

    A quantised net without its JSON file is taken to have the config's layout and constants.
    """
    network, source = make_network(config), find_weights(path)
    if source.is_dir():
        stored = _read_checkpoint(source)
    elif source.suffix.lower() in FLOAT_SUFFIXES:
        builder = VarBuilder.open(source)
        stored = {name: builder.get(name) for name in builder.names()}
    else:
        stored = _read_quantised(source, _describe(config))
    factoriser = stored.pop("factoriser", torch.zeros(_factoriser_shape(network.architecture)))
    _check_shapes(source, stored | {"factoriser": factoriser}, network.architecture)
    _warn_of_changed_settings(source, _describe(config))
    if network.factoriser is not None:
        stored["factoriser"] = factoriser
    else:
        shared = factoriser.repeat(network.architecture.input_buckets, 1)
        stored["input.weight"] = stored["input.weight"] + shared
    network.load_state_dict(stored)
    return network


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
    if not path.name.startswith("step-"):
        raise WeightsError(f"{path}: expected a run's folder, or a checkpoint in one.")
    return dict(read_checkpoint(path).tracked_state("model", torch.device("cpu")))


def _read_quantised(path: Path, assumed: Description) -> dict[str, Tensor]:
    net = read_net(path, read_description(path) or assumed)
    return {name: torch.from_numpy(array) for name, array in net.float_weights().items()}


def _describe(config: NnueConfig) -> Description:
    return Description(config.model.architecture, config.constants)


def _warn_of_changed_settings(path: Path, wanted: Description) -> None:
    """Compare the settings that change no weight's shape, and so pass `_check_shapes`."""
    stored = None
    with suppress(StokerError):  # weights that were copied out of their run have no config
        stored = read_description(path) or _describe(read_run_config(path))
    for key, was in _settings(stored or wanted).items():
        if was != (now := _settings(wanted)[key]):
            message = f"{path} was trained with {key}: {json.dumps(was)}, not {json.dumps(now)}."
            warn(message)


def _settings(description: Description) -> dict[str, object]:
    names = ("activation", "mirror", "king_buckets")
    model = {f"model.{name}": getattr(description.architecture, name) for name in names}
    return model | {"loss.scale": description.constants.scale}


def _factoriser_shape(architecture: Architecture) -> tuple[int, ...]:
    return architecture.features.num_features, architecture.hidden


def _check_shapes(path: Path, stored: dict[str, Tensor], architecture: Architecture) -> None:
    found = {name: list(tensor.shape) for name, tensor in stored.items()}
    shapes = architecture.shapes | {"factoriser": _factoriser_shape(architecture)}
    wanted = {name: list(shape) for name, shape in shapes.items()}
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise WeightsError(
                f"{path} doesn't fit {architecture}: for {name}, expected "
                f"{wanted.get(name, 'nothing')}, found {found.get(name, 'nothing')}. "
                "Make the config's model section match it."
            )
