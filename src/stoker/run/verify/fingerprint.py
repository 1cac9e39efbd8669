"""Short texts that are equal if two batches or states are, bit for bit."""

import dataclasses
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import PurePath

import numpy as np
import torch

from stoker.dtensors import gathered, local
from stoker.run.verify.records import OPAQUE, Fingerprints

_PLAIN = (type(None), Number, str, bytes, PurePath, np.generic, torch.dtype, torch.device)
_LONGEST_SHOWN = 40
_SAMPLED_WEIGHTS = 16


def fingerprints(value: object, path: str) -> Fingerprints:
    return dict(_parts(value, path))


def sample_weights(parameter: torch.Tensor) -> list[float]:
    """A few evenly spaced values, for comparing up to rounding. Of a DTensor, on all ranks."""
    parameter = gathered(parameter)
    if not (_is_dense(parameter) and parameter.is_floating_point()):
        return []
    flat = parameter.detach().reshape(-1)
    # An odd stride, so that the sample is not one column of a matrix whose width is a power of two.
    return flat[:: len(flat) // _SAMPLED_WEIGHTS | 1].cpu().double().tolist()


def _parts(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, torch.Tensor):
        yield path, _of_tensor(local(value))
    elif isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            yield from _parts(value.tolist(), path)
        else:
            yield path, f"{value.dtype}{list(value.shape)} #{zlib.crc32(value.tobytes()):08x}"
    elif isinstance(value, _PLAIN):
        yield path, _of_text(repr(value))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _parts(item, f"{path}/{key}")
    elif isinstance(value, set | frozenset):
        yield path, _of_text(f"{{{', '.join(sorted(map(repr, value)))}}}")
    elif isinstance(value, list | tuple | deque):
        if all(isinstance(item, _PLAIN) for item in value):
            yield path, _of_text(repr(list(value)))
        else:
            yield from _parts(dict(enumerate(value)), path)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _parts(getattr(value, field.name, None), f"{path}/{field.name}")
    else:
        yield path, f"{OPAQUE}{type(value).__name__}"


def _of_text(text: str) -> str:
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"{text[: _LONGEST_SHOWN - 13]}... #{zlib.crc32(text.encode(errors='replace')):08x}"


def _of_tensor(tensor: torch.Tensor) -> str:
    if type(tensor) is not torch.Tensor and _has_own_memory(tensor):
        tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)  # to run no code of a subclass
    if tensor.layout != torch.strided and not tensor.is_nested:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return f"{_of_tensor(sparse.values())} at {_of_tensor(sparse.indices())}"
    if not _is_dense(tensor):
        return f"{OPAQUE}{type(tensor).__name__}"
    plain = tensor.detach()
    flat = plain.cpu().resolve_conj().resolve_neg().contiguous().as_strided([plain.numel()], [1])
    checksum = zlib.crc32(flat.view(torch.uint8).numpy().data)
    return f"{str(plain.dtype).removeprefix('torch.')}{list(plain.shape)} #{checksum:08x}"


def _has_own_memory(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _is_dense(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_meta or tensor.is_nested
    return _has_own_memory(tensor) and not special and tensor.layout == torch.strided
