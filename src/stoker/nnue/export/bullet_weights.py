"""bullet's float checkpoint, optimiser_state/weights.bin."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.errors import WeightsError
from stoker.nnue.data.net_signatures import BULLET_RECORD
from stoker.nnue.export.layout import stored_shapes
from stoker.nnue.model.architecture import Architecture


def is_bullet_weights(start: bytes) -> bool:
    return BULLET_RECORD.match(start) is not None


def read_bullet_weights(
    path: Path, content: bytes, architecture: Architecture
) -> dict[str, NDArray[np.float32]]:
    """The tensors by a Network's names. bullet holds each as [inputs][outputs]."""
    stored, shapes = _read_records(path, content), stored_shapes(architecture)
    # One matrix holds the rows of all feature sets, the piece-squares first.
    holds = {"l0w": [name for name in shapes if name.startswith(("input.w", "features."))]}
    holds["l0b"] = ["input.bias"]
    for layer in range(len(architecture.dense_sizes)):
        holds[f"l{layer + 1}w"] = [f"layers.{layer}.weight"]
        holds[f"l{layer + 1}b"] = [f"layers.{layer}.bias"]
    if "l0f" in stored:
        holds["l0f"] = ["factoriser"]
    wanted = {key: sum(math.prod(shapes[name]) for name in names) for key, names in holds.items()}
    for key in wanted | stored:
        if wanted.get(key, 0) != len(stored.get(key, ())):
            raise WeightsError(
                f"{path} doesn't fit {architecture}: for {key}, expected {wanted.get(key, 0):,} "
                f"values, found {len(stored.get(key, ())):,}. It holds {', '.join(stored)}. Make "
                "the config's model section match it."
            )
    weights = {}
    for key, names in holds.items():
        ends = np.cumsum([math.prod(shapes[name]) for name in names])
        for name, values in zip(names, np.split(stored[key], ends[:-1]), strict=True):
            shape, is_dense = shapes[name], name.startswith("layers.")
            tensor = values.reshape(shape[::-1]).T if is_dense else values.reshape(shape)
            weights[name] = tensor.astype(np.float32, order="C")
    return weights


def _read_records(path: Path, content: bytes) -> dict[str, NDArray[np.float32]]:
    records, offset = {}, 0
    while offset < len(content):
        match = BULLET_RECORD.match(content, offset)
        count = int.from_bytes(match[2], "little") if match else 0
        if not match or match.end() + 4 * count > len(content):
            raise WeightsError(
                f"{path}, byte {offset:,}: expected a whole tensor of bullet's weights.bin. The "
                "file is cut or damaged: copy it again."
            )
        records[match[1].decode()] = np.frombuffer(content, "<f4", count, match.end())
        offset = match.end() + 4 * count
    return records
