"""The safetensors header, read and checked without torch.

A file is a little-endian u64, a JSON header of that many bytes, and the tensors back to back.
"""

import json
import math
import reprlib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from stoker import limits
from stoker.errors import WeightsError

LENGTH_BYTES = 8
METADATA = "__metadata__"
TIES = "stoker.ties"  # in the metadata: the names that were left out because they are tied
TIES_VERSION = 1

# The format's name: torch's name, and the bits of one element.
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


class Entry(NamedTuple):
    """What is known of a tensor before it is read. The dtype and shape are as torch has them."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Header:
    entries: dict[str, Entry]
    offsets: dict[str, int]  # from the start of the file
    metadata: dict[str, str]
    ties: dict[str, str]  # a name that was left out: the name of its tensor


def header_length(start: bytes, size: int, where: str) -> int:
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


def parse_header(text: bytes, size: int, where: str) -> Header:
    """Check that the header describes exactly a file of `size` bytes."""
    fields = parse_object(text, f"{where}: its header")
    metadata = string_map(fields.pop(METADATA, None) or {}, f"{where}: its {METADATA}")
    data_start = LENGTH_BYTES + len(text)
    entries, offsets = {}, {}
    for name, field in fields.items():
        try:
            entries[name], offset = parse_entry(field)
        except ValueError as error:
            raise WeightsError(f"{where}: tensor {name!r} {error}. {GET_AGAIN}") from None
        offsets[name] = data_start + offset
    header = Header(entries, offsets, metadata, _parse_ties(metadata.pop(TIES, None), where))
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


def parse_entry(field: object) -> tuple[Entry, int]:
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
    return Entry(dtype, tuple(shape), nbytes), start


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
    spans = sorted((at, header.entries[name].nbytes, name) for name, at in header.offsets.items())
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
        fault = "is cut short" if size < end else "has bytes after its last tensor"
        raise WeightsError(f"{where} {fault}: expected {end:,} bytes, found {size:,}. {GET_AGAIN}")
