"""Write and read a net's file, and the JSON file beside it that describes it."""

import hashlib
import json
from bisect import bisect_right
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from stoker import limits
from stoker.errors import WeightsError
from stoker.messages import check_version, first_problem
from stoker.nnue.export.layout import Constants, Layout, QuantisedNet, SavedTensor, offsets
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import MAX_KING_BUCKETS
from stoker.writing import atomic_path

FORMAT_VERSION = 1
FLOAT_SUFFIXES = (".safetensors", ".pt", ".pth")  # any other file is taken for a quantised net

_PADDING = b"bullet"  # repeated as far as needed
_HEADER_MAGIC, _HEADER_BYTES = b"CBNF", 64  # some engines put this before the tensors


@dataclass(frozen=True)
class Description:
    """The settings that a net's bytes don't state."""

    architecture: Architecture
    constants: Constants
    sha256: str | None = None  # of the whole file


def description_path(net: Path) -> Path:
    return net.with_name(f"{net.name}.json")


def write_net(net: QuantisedNet, path: Path) -> None:
    content, arrays = bytearray(), []
    for tensor, end in zip(net.layout, offsets(net.layout)[1:], strict=True):
        arrays.append(_describe_tensor(tensor, net.layout[0], len(content)))
        content += tensor.encode(net.arrays[tensor.name])
        content.extend(islice(cycle(_PADDING), end - len(content)))
    description = {
        "version": FORMAT_VERSION,
        **asdict(Description(net.architecture, net.constants, hashlib.sha256(content).hexdigest())),
        "bytes": len(content),
        "dtype": f"{net.layout[0].dtype}, little-endian, row-major",
        "arrays": arrays,
    }
    with atomic_path(description_path(path)) as json_file, atomic_path(path) as net_file:
        net_file.write_bytes(content)
        json_file.write_bytes(_format(description).encode())


def _describe_tensor(tensor: SavedTensor, first: SavedTensor, offset: int) -> dict[str, Any]:
    """The JSON states the first tensor's type for the whole file, so only another one is listed."""
    shape = tensor.shape[::-1] if tensor.transpose else tensor.shape
    entry = {"name": tensor.name, "shape": shape, "factor": tensor.scale, "offset": offset}
    if tensor.dtype != first.dtype:
        entry["dtype"] = str(tensor.dtype)
    if tensor.transpose:
        entry["transposed"] = True
    return entry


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
        check_version(path, version, FORMAT_VERSION, WeightsError)
        if version != FORMAT_VERSION:
            raise WeightsError(f"{path}: expected a version, found {version!r}. {remedy}")
        return TypeAdapter(Description).validate_python(fields)
    except ValidationError as error:
        problem = first_problem(error)
        raise WeightsError(f"{path}, {problem.key}: {problem.message}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise WeightsError(f"{path}: expected JSON ({error}). {remedy}") from error


def read_net(path: Path, description: Description) -> QuantisedNet:
    """Read a net. Its hidden size follows from the file's size, not from `description`."""
    stated, constants = description.architecture, description.constants
    largest = constants.layout(replace(stated, hidden=limits.HIDDEN_SIZE))
    content = _read(path, _HEADER_BYTES + _sizes(largest)[0] + largest[-1].pad_to)
    if description.sha256 not in (None, hashlib.sha256(content).hexdigest()):
        raise WeightsError(
            f"{path} is not the net that {description_path(path).name} describes: its checksum "
            "differs. Export it again, or delete that file and state the layout yourself."
        )
    start = _HEADER_BYTES if content.startswith(_HEADER_MAGIC) else 0
    architecture = _fit(stated, constants, len(content) - start)
    if architecture is None:
        raise WeightsError(_explain_size(path, stated, constants, len(content) - start))
    layout = constants.layout(architecture)
    arrays = {
        tensor.name: tensor.decode(content, start + offset)
        for tensor, offset in zip(layout, offsets(layout), strict=False)
    }
    return QuantisedNet(architecture, constants, arrays)


def _read(path: Path, max_bytes: int) -> bytes:
    try:
        if path.stat().st_size <= max_bytes:
            with path.open("rb") as file:
                return file.read(max_bytes)  # a device has no size, and may have no end
    except OSError as error:
        raise WeightsError(f"Could not read {path}: {error.strerror or error}.") from error
    raise WeightsError(
        f"{path}: expected at most {max_bytes:,} bytes, found {path.stat().st_size:,}. "
        "Check that this is the right file, and that its layout is stated in full."
    )


def _sizes(layout: Layout) -> tuple[int, int]:
    """A file's bytes without the padding at its end, which is optional, and with it."""
    *_, last, end = offsets(layout)
    return last + layout[-1].nbytes, end


def _fit(architecture: Architecture, constants: Constants, size: int) -> Architecture | None:
    """`architecture` with the hidden size whose file takes `size` bytes, if there is one."""

    def sizes(hidden: int) -> tuple[int, int]:
        return _sizes(constants.layout(replace(architecture, hidden=hidden)))

    choices = range(8, limits.HIDDEN_SIZE + 1, 8)
    hidden = choices[bisect_right(choices, size, key=lambda hidden: sizes(hidden)[0]) - 1]
    return replace(architecture, hidden=hidden) if size in sizes(hidden) else None


def _explain_size(path: Path, architecture: Architecture, constants: Constants, size: int) -> str:
    message = (
        f"{path}: no hidden size gives {size:,} bytes with {_name_buckets(architecture)}. "
        "The file is cut, or has another layout."
    )
    for kings, heads in product(range(MAX_KING_BUCKETS), (1, 2, 4, 8, 16, 32)):
        guess = replace(architecture, mirror=True, king_buckets=(kings,) * 32, output_buckets=heads)
        if (fitted := _fit(guess, constants, size)) and fitted.hidden % 32 == 0:
            return f"{message} It would fit hidden {fitted.hidden} with {_name_buckets(fitted)}."
    return message


def _name_buckets(architecture: Architecture) -> str:
    counts = {"king": architecture.input_buckets, "output": architecture.output_buckets}
    names = [f"{count} {kind} buckets" for kind, count in counts.items() if count > 1]
    return " and ".join(names) or "no buckets"
