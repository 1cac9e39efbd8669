"""Files of `torch.save` and `numpy.savez`, read without running any code in them."""

import math
import warnings
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker import limits
from stoker.errors import WeightsError
from stoker.messages import shorten
from stoker.weights.files.header import GET_AGAIN, TensorInfo, read_errors
from stoker.weights.files.pickles import read_tensors
from stoker.weights.files.scale_names import ScaleNames
from stoker.weights.files.weight_file import (
    BackendFile,
    OpenFile,
    Request,
    Unreadable,
    WeightFile,
    from_array,
)
from stoker.weights.names import join

_NUMERIC_KINDS = "biufc"
_CHECKED_BYTES = 1 << 20  # at a time


class TorchFile(BackendFile):
    def __init__(self, path: Path) -> None:
        self._opened = OpenFile(path)
        self._archive = _Archive(path) if zipfile.is_zipfile(path) else None
        content = _unpickle(path, can_map=bool(self._archive and self._archive.is_uncompressed))
        if not (tensors := tensors_in(content, str(path))):
            raise WeightsError(
                f"{path}: expected a dictionary of tensors, found a {type(content).__name__} "
                "with none. Save the model's state_dict()."
            )
        super().__init__(str(path), tensors)

    def read(self, name: str, request: Request) -> torch.Tensor:
        self._opened.require_unchanged()  # torch.save writes in place
        tensor = self._fetch(name)
        if self._archive:
            self._archive.check_storage(tensor.untyped_storage())
        return request.copy_of(tensor, name)


class _Archive:
    """Checks the CRCs of a `torch.save` file, which torch.load doesn't.

    A storage is checked when it is first read, so an optimizer's state beside a model stays unread.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with read_errors(path), _damage_errors(path, "its directory"):
            self._zip = zipfile.ZipFile(path)
        weakref.finalize(self, self._zip.close)
        members = self._zip.infolist()
        self.is_uncompressed = all(each.compress_type == zipfile.ZIP_STORED for each in members)
        # A CRC is zero in a file that was saved with them turned off.
        self._unchecked = [member for member in members if member.CRC]
        self._sizes_and_crcs = {(member.file_size, member.CRC) for member in members}
        self._checked_addresses: set[int] = set()
        self._check(each for each in self._unchecked if each.filename.endswith("/data.pkl"))

    def check_storage(self, storage: torch.UntypedStorage) -> None:
        """torch doesn't say which member a storage is, so it is known by its size and CRC."""
        if not (self._unchecked and storage.nbytes()):
            return
        if storage.data_ptr() not in self._checked_addresses:
            data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data
            if (data.nbytes, zlib.crc32(data)) not in self._sizes_and_crcs:
                # Damaged, or else converted while it was read, as a sparse tensor is.
                self._check(self._unchecked)
                self._unchecked = []
            self._checked_addresses.add(storage.data_ptr())

    def _check(self, members: Iterable[zipfile.ZipInfo]) -> None:
        for member in members:
            with _damage_errors(self._path, repr(member.filename)), self._zip.open(member) as file:
                while file.read(_CHECKED_BYTES):
                    pass


@contextmanager
def _damage_errors(where: object, part: str) -> Iterator[None]:
    try:
        yield
    except WeightsError:
        raise
    except Exception as error:  # from zipfile, its decompressors and the parsers of its members
        raise WeightsError(f"{where}: {part} is damaged ({error}). {GET_AGAIN}") from error


def _unpickle(path: Path, *, can_map: bool) -> object:
    """torch would map a compressed member too, and take its bytes for the values."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about pickle protocols and TorchScript
            # Only a path can be mapped, but torch trusts a path's suffix over its content.
            if can_map and path.suffix != ".safetensors":
                return torch.load(path, "cpu", weights_only=True, mmap=True)
            with path.open("rb") as file:
                return torch.load(file, "cpu", weights_only=True, mmap=False)
    except Exception as error:  # a damaged pickle can raise anything
        if "TorchScript" in str(error):
            raise WeightsError(
                f"{path} is a TorchScript program, which is code. Save its state_dict() instead."
            ) from None
    return _tensors_beside_objects(path)


def _tensors_beside_objects(path: Path) -> object:
    """For a file that `weights_only` refuses."""
    with read_errors(path), path.open("rb") as file:
        try:
            content, origins = read_tensors(file)
        except RecursionError:
            raise WeightsError(_past_limits(str(path))) from None
        except Exception as error:  # as above
            reason = shorten(str(error).strip().partition("\n")[0]) or "it ends early"
            raise WeightsError(
                f"{path} is cut short, damaged or not from torch.save: {reason} "
                f"({path.stat().st_size:,} bytes). {GET_AGAIN}"
            ) from None
    if content is None and origins:
        raise WeightsError(
            f"{path} is a pickle that wants to run code ({shorten(', '.join(origins))}), and has "
            "no tensors that can be read without. If you trust it, load it yourself and pass its "
            "tensors to save_weights."
        )
    return {} if content is None else content


def tensors_in(content: object, where: str) -> dict[str, Any]:
    """The tensors in nested dictionaries, under dotted names. Other values are left out."""
    tensors: dict[str, torch.Tensor | Unreadable] = {}
    tensor: torch.Tensor | Unreadable
    numbers: dict[str, float] = {}
    for name, value in _flatten(content, where):
        if isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC_KINDS:
            tensor = from_array(value)
        elif isinstance(value, torch.Tensor | Unreadable):
            tensor = value
        else:
            if isinstance(value, float | np.floating):
                numbers[name] = float(value)
            continue
        if tensors.setdefault(name, tensor) is not tensor:
            raise WeightsError(f"{where} holds two tensors under the name {name!r}.")
    return _scales_among(numbers, tensors) | tensors


def _scales_among(numbers: dict[str, float], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """A scale that was saved as a plain number must not be left out with the others."""
    names = ScaleNames(numbers, {})
    return {
        scale: torch.tensor(numbers[scale], dtype=torch.float64, device="cpu")
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.itemsize == 1
        for scale in names.near(name)
    }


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
        raise WeightsError(_past_limits(where))


def _past_limits(where: str) -> str:
    return (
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
        with _damage_errors(self.label, repr(name)), self._archive.open(f"{name}.npy") as file:
            tensor = from_array(np.lib.format.read_array(file, allow_pickle=False))
        return request.copy_of(tensor, name)

    def _list(self, member: zipfile.ZipInfo) -> None:
        name = member.filename.removesuffix(".npy")
        with _damage_errors(self.label, repr(name)), self._archive.open(member) as file:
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
