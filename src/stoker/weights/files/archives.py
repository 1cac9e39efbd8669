"""Files of `torch.save` and `numpy.savez`, read without running any code in them."""

import math
import re
import warnings
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from stoker import limits
from stoker.errors import WeightsError
from stoker.weights.files.header import GET_AGAIN, TensorInfo
from stoker.weights.files.weight_file import BackendFile, OpenFile, Request, WeightFile, from_array
from stoker.weights.names import join

_NUMERIC_KINDS = "biufc"


class TorchFile(BackendFile):
    def __init__(self, path: Path) -> None:
        self._opened = OpenFile(path)
        content = _unpickle(path)
        if not (tensors := tensors_in(content, str(path))):
            raise WeightsError(
                f"{path}: expected a dictionary of tensors, found a {type(content).__name__} "
                "with none. Save the model's state_dict()."
            )
        super().__init__(str(path), tensors)

    def read(self, name: str, request: Request) -> torch.Tensor:
        self._opened.require_unchanged()  # torch.save writes in place
        return super().read(name, request)


def _unpickle(path: Path) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):  # about pickle protocols and TorchScript
            # Only a path can be mapped, but torch trusts a path's suffix over its content.
            if zipfile.is_zipfile(path) and path.suffix != ".safetensors":
                return torch.load(path, "cpu", weights_only=True, mmap=True)
            with path.open("rb") as file:
                return torch.load(file, "cpu", weights_only=True, mmap=False)
    except Exception as error:  # a damaged pickle can raise anything
        raise WeightsError(_explain_pickle(path, error)) from None


def _explain_pickle(path: Path, error: Exception) -> str:
    if wanted := re.search(r"GLOBAL (\S+)", str(error)):
        return (
            f"{path} is a pickle that wants to run code ({wanted[1]}), so it was not loaded. "
            "If you trust it, load it yourself and pass its tensors to save_weights."
        )
    if "Unsupported operand" in str(error):
        return (
            f"{path} is a pickle that is damaged, or has instructions that could run code, so it "
            "was not loaded. Save a state_dict with torch.save's default pickle protocol."
        )
    if "not in the zipfile format" in str(error):
        return (
            f"{path} is a pickle that this torch can't read without letting it run code, such as "
            "a file from before torch 1.6. If you trust it, load it yourself and pass its tensors "
            "to save_weights."
        )
    if "TorchScript" in str(error):
        return f"{path} is a TorchScript program, which is code. Save its state_dict() instead."
    reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return (
        f"{path} is cut short, damaged or not from torch.save: {reason or 'it ends early'} "
        f"({path.stat().st_size:,} bytes). {GET_AGAIN}"
    )


def tensors_in(content: object, where: str) -> dict[str, torch.Tensor]:
    """The tensors in nested dictionaries, under dotted names. Other values are left out."""
    tensors: dict[str, torch.Tensor] = {}
    for name, value in _flatten(content, where):
        if isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC_KINDS:
            tensor = from_array(value)
        elif isinstance(value, torch.Tensor):
            tensor = value
        else:
            continue
        if tensors.setdefault(name, tensor) is not tensor:
            raise WeightsError(f"{where} holds two tensors under the name {name!r}.")
    return tensors


def _flatten(content: object, where: str) -> Iterator[tuple[str, object]]:
    level = [("", content)] if isinstance(content, Mapping) else []
    # A pickle's dictionaries can hold themselves, or each other many times over.
    budget = limits.PICKLE_ENTRIES
    for _ in range(limits.PICKLE_DEPTH):
        budget -= sum(len(mapping) for _, mapping in level)
        if budget < 0:
            break
        items = [(join(at, key), value) for at, mapping in level for key, value in mapping.items()]
        yield from items
        level = [(name, value) for name, value in items if isinstance(value, dict)]
    if level:
        raise WeightsError(
            f"{where}: its dictionaries pass the limit of {limits.PICKLE_DEPTH} levels or "
            f"{limits.PICKLE_ENTRIES:,} entries."
        )


class NpzFile(WeightFile):
    """Arrays of text or dates are left out."""

    def __init__(self, path: Path) -> None:
        self._tensors: dict[str, TensorInfo] = {}
        super().__init__(str(path), self._tensors)
        self._archive = zipfile.ZipFile(path)
        weakref.finalize(self, self._archive.close)
        for member in self._archive.infolist():
            self._list(member)

    def info(self, name: str) -> TensorInfo:
        return self._tensors[name]

    def read(self, name: str, request: Request) -> torch.Tensor:
        with self._damage_errors(name), self._archive.open(f"{name}.npy") as file:
            tensor = from_array(np.lib.format.read_array(file, allow_pickle=False))
        return request.copy_of(tensor, name)

    def _list(self, member: zipfile.ZipInfo) -> None:
        name = member.filename.removesuffix(".npy")
        with self._damage_errors(name), self._archive.open(member) as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        nbytes = math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            raise WeightsError(
                f"{self.label}: {name!r} is a pickle, which can run code, so it was not loaded. "
                "Save arrays of numbers only."
            )
        if not 0 <= nbytes <= member.file_size:
            raise WeightsError(
                f"{self.label}: {name!r} is cut short: expected {nbytes:,} bytes, found "
                f"{member.file_size:,}. {GET_AGAIN}"
            )
        if dtype.kind in _NUMERIC_KINDS:
            self._tensors[name] = TensorInfo(dtype.name, shape, nbytes)

    @contextmanager
    def _damage_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # from zipfile, its decompressors and numpy's parser
            raise WeightsError(
                f"{self.label}: {name!r} is damaged ({error}). {GET_AGAIN}"
            ) from error
