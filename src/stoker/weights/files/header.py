"""Detect a weight file's format, and parse and check a safetensors header. Imports no torch.

A safetensors file is a little-endian u64, a JSON header of that many bytes, and the tensors back
to back.
"""

import codecs
import json
import math
import os
import reprlib
import stat
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from stoker import limits
from stoker.errors import WeightsError

LENGTH_BYTES = 8
METADATA = "__metadata__"
TIES = "stoker.ties"  # in the metadata: the names that were left out because they are tied
TIES_VERSION = 1

# safetensors' name: torch's name, and the bits of one element.
DTYPES = {
    "BOOL": ("bool", 8),
    "U8": ("uint8", 8),
    "I8": ("int8", 8),
    "U16": ("uint16", 16),
    "I16": ("int16", 16),
    "U32": ("uint32", 32),
    "I32": ("int32", 32),
    "U64": ("uint64", 64),
    "I64": ("int64", 64),
    "F4": ("float4_e2m1fn_x2", 4),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "F32": ("float32", 32),
    "F64": ("float64", 64),
    "C64": ("complex64", 64),
}
GET_AGAIN = "Download or save it again."

SNIFF_BYTES = 256
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_WRONG_FORMATS = {
    (b"version https://git-lfs", b"version https://hawser"): (
        "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    ),
    (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--"): (
        "is an HTML page, not the weights. Download the file itself: on the Hub, its address "
        "has /resolve/ where the page's has /blob/."
    ),
    (b"gguf",): "is a GGUF file, which stoker doesn't read. Use the model's safetensors.",
    (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it first.",
}


class TensorInfo(NamedTuple):
    """A stored tensor's dtype and shape, in torch's terms, and its size."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Header:
    tensors: dict[str, TensorInfo]
    offsets: dict[str, int]  # from the start of the file
    metadata: dict[str, str]
    ties: dict[str, str]  # alias: the name under which its tensor is stored


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a WeightsError with the path."""
    try:
        yield
    except OSError as error:
        raise WeightsError(f"Could not read {path}: {error.strerror or error}.") from error


def format_of(path: Path) -> Literal["safetensors", "torch", "npz"]:
    with read_errors(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise WeightsError(f"{path} is not an ordinary file. Save the weights to one first.")
        with path.open("rb") as file:
            start = file.read(SNIFF_BYTES)
        if _is_zip(start):
            return "npz" if _holds_arrays(path) else "torch"
    if start.startswith(_PICKLE_STARTS) and not _is_safetensors(start):
        return "torch"
    check_signature(start, str(path))
    return "safetensors"


def check_signature(start: bytes, where: str) -> None:
    """Raise if a file's first bytes show a format that is often mistaken for weights."""
    if not start:
        raise WeightsError(f"{where} is empty. {GET_AGAIN}")
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    for signatures, explanation in _WRONG_FORMATS.items():
        if text.startswith(signatures) and not _is_safetensors(start):
            raise WeightsError(f"{where} {explanation}")


def _is_zip(start: bytes) -> bool:
    return start.startswith(_ZIP_MAGIC) and not _is_safetensors(start)


def _is_safetensors(start: bytes) -> bool:
    """The low bytes of a header's length can spell any signature, but its high ones are zero."""
    return start[4:].startswith(b"\0\0\0\0{")


def _holds_arrays(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise WeightsError(
            f"{path} is cut short or damaged: expected a zip directory at the end of its "
            f"{path.stat().st_size:,} bytes ({error}). {GET_AGAIN}"
        ) from error


def read_header(file: BinaryIO, where: str) -> Header:
    size = os.fstat(file.fileno()).st_size
    length = _header_length(file.read(SNIFF_BYTES), size, where)
    file.seek(LENGTH_BYTES)
    return _parse_header(file.read(length), size, where)


def buffer_header(data: memoryview, where: str) -> Header:
    start = bytes(data[:SNIFF_BYTES])
    check_signature(start, where)
    if _is_zip(start):
        raise WeightsError(
            f"Expected safetensors in {where}, found a zip archive, as torch.save and "
            "numpy.savez write. Put it in a file, and use VarBuilder.open."
        )
    text = data[LENGTH_BYTES:][: _header_length(start, len(data), where)]
    return _parse_header(bytes(text), len(data), where)


def _header_length(start: bytes, size: int, where: str) -> int:
    """The header's length, from the first bytes of a file of `size` bytes."""
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if size < LENGTH_BYTES:
        raise WeightsError(
            f"{where} is cut short: expected at least {LENGTH_BYTES} bytes, found {size}. "
            f"{GET_AGAIN}"
        )
    if length > limits.HEADER_BYTES:
        claim = f"its header claims {length:,} bytes, past the limit of {limits.HEADER_BYTES:,}"
        if start[LENGTH_BYTES:].startswith(b"{"):
            raise WeightsError(f"{where}: {claim}. {GET_AGAIN}")
        raise WeightsError(
            f"{where}: expected weights, but it starts with {start[:24]!r}. "
            f"As safetensors, {claim}."
        )
    if LENGTH_BYTES + length > size:
        raise WeightsError(
            f"{where} is cut short: expected {LENGTH_BYTES + length:,} bytes for the header "
            f"alone, found {size:,}. {GET_AGAIN}"
        )
    return length


def _parse_header(text: bytes, size: int, where: str) -> Header:
    """Check that the header describes exactly a file of `size` bytes."""
    fields = parse_object(text, f"{where}: its header")
    metadata = string_map(fields.pop(METADATA, None) or {}, f"{where}: its {METADATA}")
    data_start = LENGTH_BYTES + len(text)
    tensors, offsets = {}, {}
    for name, field in fields.items():
        try:
            tensors[name], offset = parse_tensor_info(field)
        except ValueError as error:
            raise WeightsError(f"{where}: tensor {name!r} {error}. {GET_AGAIN}") from None
        offsets[name] = data_start + offset
    header = Header(tensors, offsets, metadata, _parse_ties(metadata.pop(TIES, None), where))
    _check_layout(header, data_start, size, where)
    return header


def parse_object(text: bytes | str, what: str) -> dict[str, object]:
    """A JSON object in which no key is repeated."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise WeightsError(f"{what} lists {key!r} twice. {GET_AGAIN}")
        return fields

    try:
        parsed = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise WeightsError(f"{what} is not valid JSON ({error}). {GET_AGAIN}") from None
    if not isinstance(parsed, dict):
        raise WeightsError(f"{what}: expected a JSON object, found {reprlib.repr(parsed)}.")
    return parsed


def string_map(value: object, what: str) -> dict[str, str]:
    if isinstance(value, dict) and all(isinstance(x, str) for x in (*value, *value.values())):
        return value
    raise WeightsError(f"{what} should map strings to strings, but is {reprlib.repr(value)}.")


def parse_tensor_info(field: object) -> tuple[TensorInfo, int]:
    match field:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            pass
        case _:
            raise ValueError(f"should have dtype, shape and data_offsets: {reprlib.repr(field)}")
    if code not in DTYPES:
        raise ValueError(f"has the dtype {reprlib.repr(code)}, which torch can't hold")
    if not _is_shape(shape):
        raise ValueError(f"has the impossible shape {reprlib.repr(shape)}")
    dtype, bits = DTYPES[code]
    if code == "F4":  # the header counts nibbles, and torch pairs of them
        if not shape or shape[-1] % 2:
            raise ValueError(f"is F4 with the shape {shape}, but torch needs an even last size")
        shape[-1], bits = shape[-1] // 2, 8
    nbytes = math.prod(shape) * bits // 8
    if start < 0 or stop - start != nbytes:
        raise ValueError(
            f"has offsets out of range: {dtype} {shape} takes {nbytes:,} bytes, "
            f"but they run from {start:,} to {stop:,}"
        )
    return TensorInfo(dtype, tuple(shape), nbytes), start


def _is_shape(shape: list[int]) -> bool:
    return (
        len(shape) <= limits.TENSOR_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(filter(None, shape)) < 1 << 63
    )


def _parse_ties(text: str | None, where: str) -> dict[str, str]:
    if text is None:
        return {}
    record = parse_object(text, f"{where}: its {TIES}")
    if record.get("version") != TIES_VERSION:
        raise WeightsError(
            f"{where} records tied tensors in format {record.get('version')!r}, but this stoker "
            f"reads format {TIES_VERSION}. Upgrade stoker."
        )
    return string_map(record.get("names"), f"{where}: its {TIES}")


def _check_layout(header: Header, data_start: int, size: int, where: str) -> None:
    spans = sorted((at, header.tensors[name].nbytes, name) for name, at in header.offsets.items())
    end, previous = data_start, ""
    for start, nbytes, name in spans:
        if start < end:
            raise WeightsError(
                f"{where}: tensors {previous!r} and {name!r} overlap at byte {start:,}. {GET_AGAIN}"
            )
        if start > end:
            raise WeightsError(
                f"{where}: tensor {name!r} has offsets out of range: expected it at byte {end:,} "
                f"of {size:,}, found it at {start:,}. {GET_AGAIN}"
            )
        end, previous = start + nbytes, name
    if end != size:
        problem = "is cut short" if size < end else "has bytes after its last tensor"
        raise WeightsError(
            f"{where} {problem}: expected {end:,} bytes, found {size:,}. {GET_AGAIN}"
        )
