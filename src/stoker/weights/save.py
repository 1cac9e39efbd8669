"""Write safetensors atomically, with each tied tensor once, and in shards if asked."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from stoker.dtensors import is_dtensor, local
from stoker.errors import ConfigError, SetupError, WeightsError
from stoker.weights.files.file_names import INDEX_SUFFIX, OTHER_SUFFIXES
from stoker.weights.files.header import (
    DTYPES,
    LENGTH_BYTES,
    METADATA,
    TIES,
    TIES_VERSION,
    string_map,
)
from stoker.weights.files.locate import read_weight_map
from stoker.weights.module_state import plain_state, separate
from stoker.weights.save_sharded import save_together, write_gathered
from stoker.writing import atomic_path, refuse_url, write_atomically

_STORABLE = {getattr(torch, name) for name, _ in DTYPES.values()}


def save_weights(
    weights: nn.Module | Mapping[str, torch.Tensor],
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
) -> Path:
    """Save to a .safetensors file, or as model.safetensors in a folder. Return the path to open.

    Past `max_shard_bytes` the result is shards and an index, as transformers lays them out.
    `VarBuilder.open(path).metadata` gives the metadata back. If the weights are DTensors, as after
    `fully_shard`, every rank must call it. Rank 0 then writes, gathering one tensor at a time.
    """
    refuse_url(path)
    target = _target(Path(path).expanduser())
    if max_shard_bytes is not None and not (type(max_shard_bytes) is int and max_shard_bytes > 0):
        raise ConfigError(f"max_shard_bytes: expected a positive integer, not {max_shard_bytes!r}.")
    strings = {"format": "pt"} | string_map(dict(metadata or {}), f"{target}: the metadata")
    if TIES in strings:
        raise ConfigError(f"{target}: the metadata key {TIES!r} is reserved. Choose another.")
    tensors = _tensors_of(weights, target)
    if any(map(is_dtensor, tensors.values())):
        return save_together(
            tensors, target, lambda: _save(tensors, target, strings, max_shard_bytes)
        )
    return _save(tensors, target, strings, max_shard_bytes)


def _save(
    named: Mapping[str, torch.Tensor],
    target: Path,
    strings: dict[str, str],
    max_shard_bytes: int | None,
) -> Path:
    tensors, ties = _without_ties(named)
    shards = _split(tensors, max_shard_bytes)
    index = target.with_name(target.name + INDEX_SUFFIX)
    with _folder_lock(target.parent):
        superseded = _shards_of(index)
        if len(shards) == 1:
            _write(target, tensors, strings, ties)
            _remove([index, *superseded])
            return target
        _write_shards(target, index, shards, strings, ties)
        _remove([target, *superseded - _shards_of(index)])  # names may have been reused
        return index


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    """Without the lock, ranks that save to one folder would remove each other's shards."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # some disks can't lock; the write reports any other error
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may hold it open
        yield


def _target(path: Path) -> Path:
    if path.suffix.lower() == ".safetensors" and not path.is_dir():
        return path
    if path.is_dir() or not (path.exists() or path.suffix.lower() in (".json", *OTHER_SUFFIXES)):
        return path / "model.safetensors"
    raise ConfigError(f"{path}: expected a folder, or a name that ends in .safetensors.")


def _tensors_of(
    weights: nn.Module | Mapping[str, torch.Tensor], target: Path
) -> Mapping[str, torch.Tensor]:
    if isinstance(weights, nn.Module):
        weights = plain_state(weights)
    for name, tensor in weights.items():
        if not isinstance(name, str) or name == METADATA:
            problem = "can't be a tensor's name"
        elif not isinstance(tensor, torch.Tensor):
            problem = f"is a {type(tensor).__name__}, not a tensor"
        elif tensor.is_meta or nn.parameter.is_lazy(tensor):
            problem = "has no values yet: load or initialise it first"
        elif tensor.layout != torch.strided or tensor.dtype not in _STORABLE:
            problem = f"is {tensor.layout} {tensor.dtype}, which safetensors can't hold"
        else:
            continue
        raise WeightsError(f"Could not save {target}: {name!r} {problem}.")
    return weights


def _without_ties(
    tensors: Mapping[str, torch.Tensor],
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Each tensor under its first name, and {alias: first name} for its other names."""
    first_names: dict[object, str] = {}
    kept, ties = {}, {}
    for name, tensor in tensors.items():
        view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        identity = (tensor.device, local(tensor).data_ptr(), view) if tensor.numel() else name
        if first_names.setdefault(identity, name) == name:
            kept[name] = tensor
        else:
            ties[name] = first_names[identity]
    return kept, ties


def _split(tensors: dict[str, torch.Tensor], limit: int | None) -> list[dict[str, torch.Tensor]]:
    shards: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if limit and shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _write_shards(
    target: Path,
    index: Path,
    shards: list[dict[str, torch.Tensor]],
    metadata: dict[str, str],
    ties: dict[str, str],
) -> None:
    """Write the shards under unused names, so that replacing the index is the one atomic change."""
    files = dict(zip(_free_paths(target, len(shards)), shards, strict=True))
    content = {
        "metadata": {"total_size": sum(t.nbytes for shard in shards for t in shard.values())},
        "weight_map": {name: path.name for path, shard in files.items() for name in shard},
    }
    try:
        for path, shard in files.items():
            _write(path, shard, metadata, ties)
        write_atomically(index, json.dumps(content, indent=2) + "\n")
    except BaseException:
        _remove(list(files.keys() - _shards_of(index)))
        raise


def _free_paths(target: Path, total: int) -> list[Path]:
    def paths(attempt: int) -> list[Path]:
        ending = f"-of-{total:05}" + (f".{attempt}" if attempt else "")
        return [target.with_stem(f"{target.stem}-{n:05}{ending}") for n in range(1, total + 1)]

    return next(free for free in map(paths, count()) if not any(map(os.path.lexists, free)))


def _write(
    path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str], ties: dict[str, str]
) -> None:
    if aliases := {alias: name for alias, name in ties.items() if name in tensors}:
        metadata = metadata | {TIES: json.dumps({"version": TIES_VERSION, "names": aliases})}
    with atomic_path(path) as partial:
        partial.touch()
        default_mode = partial.stat().st_mode
        try:
            if any(map(is_dtensor, tensors.values())):
                write_gathered(tensors, partial, metadata)
            else:
                save_file(separate(tensors), partial, metadata)
        except SafetensorError as error:
            raise SetupError(f"Could not write {path}: {error}.") from error
        partial.chmod(default_mode)  # safetensors' files are private to their owner
        _sort_metadata(partial)


def _sort_metadata(path: Path) -> None:
    """safetensors writes metadata in a random order, but equal weights should give equal files."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
        header[METADATA] = dict(sorted(header[METADATA].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        if len(text) <= length:
            file.seek(LENGTH_BYTES)
            file.write(text.ljust(length))


def _shards_of(index: Path) -> set[Path]:
    """The shards of an earlier save under this name, and no other file that the index lists."""
    try:
        names = set(read_weight_map(index).values())
    except WeightsError:
        return set()
    stem = index.name.removesuffix(INDEX_SUFFIX).rpartition(".")[0]
    return {index.parent / name for name in names if name.startswith(f"{stem}-0")}


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
