"""Saving DTensors. Rank 0 writes, and asks the other ranks for one tensor at a time."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save

from stoker.dtensors import (
    distributed_like,
    gathered,
    is_dtensor,
    local,
    local_region,
    mesh_problem,
)
from stoker.errors import WeightsError
from stoker.weights.files.header import LENGTH_BYTES, METADATA
from stoker.weights.module_state import separate

Tensors = Mapping[str, torch.Tensor]

# gloo and NCCL lack types such as int16 and float8, so the bits go as a type that both have.
_SENT_AS = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


def save_together(tensors: Tensors, target: Path, work: Callable[[], Path]) -> Path:
    """Do `work`, which calls `write_gathered`, on rank 0. All ranks get its result or its error."""
    if not dist.is_initialized():
        raise WeightsError(
            f"Could not save {target}: the model is sharded, and its process group is closed. Call "
            "save_weights on every rank, inside the `with stoker.Run(...)` block."
        )
    for name, tensor in tensors.items():
        if is_dtensor(tensor) and (ranks := tensor.device_mesh.size()) != dist.get_world_size():
            raise WeightsError(
                f"Could not save {target}: {name!r} is spread over {ranks} of "
                f"{dist.get_world_size()} ranks. Pass its full_tensor() instead."
            )
        if problem := mesh_problem(tensor):
            raise WeightsError(f"Could not save {target}: {name!r} is {problem}")
    if dist.get_rank() == 0:
        outcome: Path | WeightsError = WeightsError(f"Rank 0 could not save {target}.")
        try:
            outcome = work()
            return outcome
        except Exception as error:
            outcome = WeightsError(f"Rank 0 could not save {target}: {error}")
            raise
        finally:
            _from_rank_zero(outcome)
    while isinstance(message := _from_rank_zero(None), str):
        _whole(tensors[message])
    if isinstance(message, WeightsError):
        raise message
    return Path(message)


def write_gathered(tensors: Tensors, path: Path, metadata: dict[str, str]) -> None:
    """Write what `safetensors.torch.save_file` would, which needs all tensors at once."""
    # With one element for each tensor, the library gives their order and their types' names.
    samples = {
        name: torch.zeros([1] * tensor.dim(), dtype=tensor.dtype, device="cpu")
        for name, tensor in tensors.items()
    }
    sample = save(samples, metadata)
    length = int.from_bytes(sample[:LENGTH_BYTES], "little")
    header = json.loads(sample[LENGTH_BYTES:][:length])
    names, end = [name for name in header if name != METADATA], 0
    for name in names:
        tensor, entry = tensors[name], header[name]
        entry["shape"] = [a * b for a, b in zip(tensor.shape, entry["shape"], strict=True)]
        entry["data_offsets"] = [end, end := end + tensor.nbytes]
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for name in names:
            if is_dtensor(tensors[name]):
                _from_rank_zero(name)
            file.write(_bytes_of(_whole(tensors[name])))


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(tensor) or local_region(tensor) is None:  # a Partial one is added up
        return gathered(tensor)
    bits = local(tensor).resolve_conj().resolve_neg().contiguous().view(_SENT_AS[tensor.itemsize])
    return gathered(distributed_like(bits, tensor)).view(tensor.dtype)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    (dense,) = separate({"": tensor}).values()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def _from_rank_zero(message: object) -> Any:
    dist.broadcast_object_list(holder := [message], 0)
    return holder[0]
