"""A net on disk: bullet's layout, with a JSON file beside it that says how to read it."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from stoker import limits
from stoker.errors import WeightsError
from stoker.nnue.export.layout import Constants, QuantisedNet, layout
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import MAX_KING_BUCKETS
from stoker.writing import atomic_path

FORMAT_VERSION = 1
NET_NAME = "quantised.bin"  # in a run's folder
FLOAT_SUFFIXES = (".safetensors", ".pt", ".pth")  # any other file is taken for a quantised net

_ALIGNMENT = 64
_PADDING = b"bullet" * 11
_HEADER_MAGIC, _HEADER_BYTES = b"CBNF", 64  # some engines put this before the arrays


@dataclass(frozen=True)
class Description:
    """What a reader needs beyond a net's bytes."""

    architecture: Architecture
    constants: Constants
    sha256: str | None = None  # of the whole file


def description_path(net: Path) -> Path:
    return net.with_name(f"{net.name}.json")


def write_net(net: QuantisedNet, path: Path) -> None:
    content, arrays = bytearray(), []
    for array in net.layout:
        arrays.append({**array._asdict(), "offset": len(content)})
        content += net.arrays[array.name].astype("<i2").tobytes()
    content += _PADDING[: -len(content) % _ALIGNMENT]
    description = {
        "version": FORMAT_VERSION,
        **asdict(Description(net.architecture, net.constants, hashlib.sha256(content).hexdigest())),
        "bytes": len(content),
        "dtype": "int16, little-endian, row-major",
        "arrays": arrays,
    }
    with atomic_path(description_path(path)) as json_file, atomic_path(path) as net_file:
        net_file.write_bytes(content)
        json_file.write_bytes(_format(description).encode())


def _format(description: dict[str, Any]) -> str:
    """JSON with a line for each key and each array. `indent` would give one to each number."""
    lines = []
    for key, value in description.items():
        text = json.dumps(value)
        if isinstance(value, list):
            text = "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_description(net: Path) -> Description | None:
    """Read the JSON file beside a net, if there is one."""
    path = description_path(net)
    if not path.is_file():
        return None
    remedy = "Export the net again, or delete this file and state the layout yourself."
    try:
        fields = json.loads(_read(path, limits.CONFIG_BYTES))
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise WeightsError(
                f"{path} has format version {version}, and this stoker reads up to "
                f"{FORMAT_VERSION}. Upgrade stoker."
            )
        if version != FORMAT_VERSION:
            raise WeightsError(f"{path}: expected a version, found {version!r}. {remedy}")
        return TypeAdapter(Description).validate_python(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        cause = problem["msg"].removeprefix("Value error, ").removesuffix(".")
        raise WeightsError(f"{path}, {place}: {cause}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise WeightsError(f"{path}: expected JSON ({error}). {remedy}") from error


def read_net(path: Path, description: Description) -> QuantisedNet:
    """Read a net whose hidden size, whatever `description` says, follows from the file's size."""
    largest = replace(description.architecture, hidden=limits.HIDDEN_SIZE)
    content = _read(path, _size_of(largest) + _ALIGNMENT + _HEADER_BYTES)
    if description.sha256 not in (None, hashlib.sha256(content).hexdigest()):
        raise WeightsError(
            f"{path} is not the net that {description_path(path).name} describes: its checksum "
            "differs. Export it again, or delete that file and state the layout yourself."
        )
    offset = _HEADER_BYTES if content.startswith(_HEADER_MAGIC) else 0
    architecture = _fit(description.architecture, len(content) - offset)
    if architecture is None:
        raise WeightsError(_explain_size(path, description.architecture, len(content) - offset))
    arrays = {}
    for array in layout(architecture, description.constants):
        arrays[array.name] = np.frombuffer(content, "<i2", array.size, offset).reshape(array.shape)
        offset += 2 * array.size
    return QuantisedNet(architecture, description.constants, arrays)


def _read(path: Path, most_bytes: int) -> bytes:
    try:
        if path.stat().st_size <= most_bytes:
            with path.open("rb") as file:
                return file.read(most_bytes)  # a device has no size, and may have no end
    except OSError as error:
        raise WeightsError(f"Could not read {path}: {error.strerror or error}.") from error
    raise WeightsError(
        f"{path}: expected at most {most_bytes:,} bytes, found {path.stat().st_size:,}. "
        "Check that this is the right file, and that its layout is stated in full."
    )


def _size_of(architecture: Architecture) -> int:
    return sum(2 * array.size for array in layout(architecture, Constants()))


def _fit(architecture: Architecture, size: int) -> Architecture | None:
    """`architecture` with the hidden size that takes `size` bytes, with or without padding."""
    at_8, at_16 = (_size_of(replace(architecture, hidden=hidden)) for hidden in (8, 16))
    further_eights, padding = divmod(size - at_8, at_16 - at_8)
    hidden = 8 + 8 * further_eights
    if 8 <= hidden <= limits.HIDDEN_SIZE and (
        not padding or padding == -(size - padding) % _ALIGNMENT
    ):
        return replace(architecture, hidden=hidden)
    return None


def _explain_size(path: Path, architecture: Architecture, size: int) -> str:
    message = (
        f"{path}: no hidden size gives {size:,} bytes with {_name_buckets(architecture)}. "
        "The file is cut, or has another layout."
    )
    for kings, heads in product(range(MAX_KING_BUCKETS), (1, 2, 4, 8, 16, 32)):
        guess = replace(architecture, mirror=True, king_buckets=(kings,) * 32, output_buckets=heads)
        if (fitted := _fit(guess, size)) and fitted.hidden % 32 == 0:
            return f"{message} It would fit hidden {fitted.hidden} with {_name_buckets(fitted)}."
    return message


def _name_buckets(architecture: Architecture) -> str:
    counts = {"king": architecture.input_buckets, "output": architecture.output_buckets}
    names = [f"{count} {kind} buckets" for kind, count in counts.items() if count > 1]
    return " and ".join(names) or "no buckets"
