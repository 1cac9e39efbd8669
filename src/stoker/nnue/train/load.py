"""Load a Network from a run, a checkpoint, a weights file or an engine's net."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker import limits
from stoker.config import load_config
from stoker.errors import ConfigError, StokerError, WeightsError
from stoker.messages import warn
from stoker.nnue.export.bullet_weights import is_bullet_weights, read_bullet_weights
from stoker.nnue.export.file import (
    FLOAT_SUFFIXES,
    Description,
    describe_net,
    first_bytes,
    read_bytes,
    read_net,
)
from stoker.nnue.export.layout import stored_shapes
from stoker.nnue.export.net import QuantisedNet
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.custom import import_named
from stoker.nnue.model.network import Network
from stoker.nnue.train.config import NnueConfig
from stoker.run.checkpoint.format import MANIFEST, read_checkpoint
from stoker.run.folder import RunFolder
from stoker.weights import VarBuilder, save_weights


def make_network(config: NnueConfig) -> Network:
    model, weights = config.model, VarBuilder.fresh(config.seed)
    head = _make_head(model.custom_head, config) if model.custom_head else None
    return Network(**model.shape(), factoriser=model.factoriser, weights=weights, custom_head=head)


def _make_head(reference: str, config: NnueConfig) -> nn.Module:
    make = import_named(reference)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        head = make(config.model.architecture.widths[0]) if callable(make) else make
    if not isinstance(head, nn.Module):
        raise ConfigError(
            f"model.custom_head: expected {reference}(inputs) to give an nn.Module, found a "
            f"{type(head).__name__}. Name a module's class, or a function that makes one."
        )
    return head


def network_of(net: QuantisedNet) -> Network:
    """A net's weights as floats."""
    weights = _merge_factoriser(_as_tensors(net.float_weights()), net.architecture)
    settings = {field.name: getattr(net.architecture, field.name) for field in fields(Architecture)}
    return Network(**settings, factoriser=False, weights=VarBuilder.from_tensors(weights))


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
    elif is_bullet_weights(first_bytes(source)):
        content = read_bytes(source, 4 * limits.NETWORK_WEIGHTS)
        stored = _as_tensors(read_bullet_weights(source, content, network.architecture))
    else:
        described = describe_net(source, config.model.custom_features)
        net = read_net(source, described or _assume(source, config))
        stored = _as_tensors(net.float_weights())
    shape = stored_shapes(network.architecture)["factoriser"]
    stored.setdefault("factoriser", torch.zeros(shape))
    _check_shapes(source, stored, network)
    _refuse_non_finite(source, stored)
    _warn_of_changed_settings(source, _describe(config))
    if network.factoriser is None:
        stored = _merge_factoriser(stored, network.architecture)
    network.load_state_dict(stored)
    return network


def _as_tensors(arrays: Mapping[str, NDArray[np.float32]]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _merge_factoriser(weights: dict[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    if (factoriser := weights.pop("factoriser", None)) is None:
        return weights
    shared = factoriser.repeat(architecture.input_buckets, 1)
    return weights | {"input.weight": weights["input.weight"] + shared}


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
    if not (path.name.startswith("step-") or (path / MANIFEST).exists()):
        raise WeightsError(f"{path}: expected a run's folder, or a checkpoint in one.")
    return dict(read_checkpoint(path).tracked_state("model", torch.device("cpu")))


def _assume(path: Path, config: NnueConfig) -> Description:
    """Describe a net that doesn't describe itself. bullet's raw.bin is known by its size."""
    model, layout = config.model, config.model.init_layout or config.export.layout
    floats = sum(map(math.prod, model.architecture.shapes.values()))
    is_raw = path.is_file() and path.stat().st_size == 4 * floats
    if is_raw and not model.init_layout:
        if model.layers or model.output_buckets > 1 or model.king_buckets:
            raise WeightsError(
                f"{path} holds floats, as bullet's raw.bin does, and their order can't be told "
                "from them. Set model.init_layout to float, or to float-transposed if the dense "
                "weights are transposed. If the net had a factoriser, give weights.bin instead."
            )
        layout = "float"
    return replace(_describe(config), layout=layout)


def _describe(config: NnueConfig) -> Description:
    return Description(config.model.architecture, config.constants)


def _warn_of_changed_settings(path: Path, wanted: Description) -> None:
    """Compare the settings that change no weight's shape, and so pass `_check_shapes`."""
    stored = None
    with suppress(StokerError):  # weights that were copied out of their run have no config
        stored = describe_net(path, wanted.architecture.custom_features) or _describe(
            read_run_config(path)
        )
    before, now = _settings(stored or wanted), _settings(wanted)
    if not any(each.architecture.layer_activations for each in (stored or wanted, wanted)):
        del before["model.layer_activations"]  # they follow model.activation
    for key, was in before.items():
        if was != now[key]:
            warn(f"{path} was trained with {key}: {json.dumps(was)}, not {json.dumps(now[key])}.")


def _settings(description: Description) -> dict[str, object]:
    architecture = description.architecture
    names = ("activation", "mirror", "mirror_side", "king_buckets", "threats", "skip")
    model = {f"model.{name}": getattr(architecture, name) for name in names}
    return model | {
        "model.custom_features": architecture.custom_features,
        "model.layer_activations": architecture.activations,
        "model.output_bucket_table": architecture.head_table,
        "loss.scale": description.constants.scale,
    }


def _check_shapes(path: Path, stored: dict[str, Tensor], network: Network) -> None:
    architecture = network.architecture
    found = {name: list(tensor.shape) for name, tensor in stored.items()}
    shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    shapes["factoriser"] = stored_shapes(architecture)["factoriser"]
    wanted = {name: list(shape) for name, shape in shapes.items()}
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise WeightsError(
                f"{path} doesn't fit {architecture}: for {name}, expected "
                f"{wanted.get(name, 'nothing')}, found {found.get(name, 'nothing')}. "
                "Make the config's model section match it."
            )


def _refuse_non_finite(path: Path, stored: dict[str, Tensor]) -> None:
    """Training might not show it for long: a row is used only by positions with its feature."""
    for name, tensor in stored.items():
        if len(places := (~tensor.float().isfinite()).nonzero()):
            first = places[0].tolist()
            more = f", and {len(places) - 1:,} more in that tensor" * (len(places) > 1)
            raise WeightsError(
                f"{path}: expected finite weights, found {tensor[tuple(first)].item():g} at "
                f"{name}{first}{more}. Use weights from before the run diverged, or an undamaged "
                "copy."
            )
