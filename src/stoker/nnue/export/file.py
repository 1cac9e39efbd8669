"""Write and read a net's file, and the JSON file beside it that describes it."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from stoker import limits
from stoker.errors import WeightsError
from stoker.messages import check_version, first_problem
from stoker.nnue.data.net_signatures import HEADER_MAGIC, STOCKFISH_START, description_path
from stoker.nnue.export.bullet_weights import is_bullet_weights
from stoker.nnue.export.choice import Constants, LayoutChoice, choose_layout, stated_layout
from stoker.nnue.export.codec import Part, decode, encode, file_sizes
from stoker.nnue.export.layout import Entry, Layout
from stoker.nnue.export.net import QuantisedNet
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import MAX_KING_BUCKETS
from stoker.writing import atomic_path

FORMAT_VERSION = 2  # a net that version 1 can describe is still written as that
FLOAT_SUFFIXES = (".safetensors", ".pt", ".pth")  # any other file is taken for a quantised net

_VERSION_1_SETTINGS = 7  # the first fields of Architecture
_LONGEST_TEXT = 1 << 16  # in a net that is read
_HEADER_BYTES = 64  # of a header that starts with HEADER_MAGIC


@dataclass(frozen=True)
class Description:
    """The settings that a net's bytes don't state."""

    architecture: Architecture
    constants: Constants
    sha256: str | None = None  # of the whole file
    layout: LayoutChoice = "bullet"


def write_net(net: QuantisedNet, path: Path) -> None:
    content, placed = encode(net.layout, net.architecture, net.arrays)
    settings = {
        field.name: getattr(net.architecture, field.name)
        for number, field in enumerate(fields(Architecture))
        if number < _VERSION_1_SETTINGS or getattr(net.architecture, field.name) != field.default
    }
    is_bullet = net.layout == choose_layout("bullet", net.architecture, net.constants)
    first = placed[0][0].entry
    description = {
        "version": 1 if is_bullet and len(settings) == _VERSION_1_SETTINGS else FORMAT_VERSION,
        "architecture": settings,
        "constants": asdict(net.constants),
        **({} if is_bullet else {"layout": net.layout.model_dump(exclude_defaults=True)}),
        "sha256": hashlib.sha256(content).hexdigest(),
        "bytes": len(content),
        "dtype": f"{first.dtype}, little-endian, row-major",
        "arrays": [_describe_part(part, first, offset) for part, offset in placed],
    }
    with atomic_path(description_path(path)) as json_file, atomic_path(path) as net_file:
        net_file.write_bytes(content)
        json_file.write_bytes(_format(description).encode())


def _describe_part(part: Part, first: Entry, offset: int) -> dict[str, Any]:
    """The JSON states the first tensor's type for the whole file, so only another one is listed."""
    tensor = part.entry
    factor = int(tensor.factor) if tensor.factor.is_integer() else tensor.factor
    entry = {"name": tensor.name, "shape": part.file_shape, "factor": factor, "offset": offset}
    return entry if tensor.dtype == first.dtype else entry | {"dtype": str(tensor.dtype)}


def _format(description: dict[str, Any]) -> str:
    """JSON with a line for each key and each array. `indent` would give one to each number."""
    lines = []
    for key, value in description.items():
        text = json.dumps(value)
        if isinstance(value, list):
            text = "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def describe_net(net: Path, custom_features: Sequence[object] = ()) -> Description | None:
    """What the JSON file beside a net says, or else what the net's own header does.

    A file can't have code imported: `custom_features` are those that the user has named.
    """
    described = read_description(net)
    if described is None and STOCKFISH_START.match(first_bytes(net)):
        return assume_layout("stockfish15", Description(Architecture(), Constants()))
    named = list(described.architecture.custom_features) if described else []
    if named and named != list(custom_features):
        raise WeightsError(
            f"{net} has the custom features {', '.join(map(str, named))}. Their code is imported "
            "only if you name them too, in model.custom_features or with --custom-features."
        )
    return described


def assume_layout(choice: LayoutChoice, description: Description) -> Description:
    """`description` with this layout, and with the settings that it demands."""
    if (layout := stated_layout(choice)) is None:
        return replace(description, layout=choice)
    constants = replace(description.constants, scale=layout.scale or description.constants.scale)
    return Description(
        layout.applied_to(description.architecture), constants, description.sha256, choice
    )


def read_description(net: Path) -> Description | None:
    """Read the JSON file beside a net, if there is one."""
    path = description_path(net)
    if not path.is_file():
        return None
    remedy = "Export the net again, or delete this file and state the layout yourself."
    try:
        stated = json.loads(read_bytes(path, limits.CONFIG_BYTES))
        version = stated.get("version") if isinstance(stated, dict) else None
        check_version(path, version, FORMAT_VERSION, WeightsError)
        if version not in (1, FORMAT_VERSION):
            raise WeightsError(f"{path}: expected a version, found {version!r}. {remedy}")
        layout = Layout.model_validate(stated.pop("layout")) if "layout" in stated else "bullet"
        return replace(TypeAdapter(Description).validate_python(stated), layout=layout)
    except ValidationError as error:
        problem = first_problem(error)
        raise WeightsError(f"{path}, {problem.key}: {problem.message}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise WeightsError(f"{path}: expected JSON ({error}). {remedy}") from error


def read_net(path: Path, description: Description) -> QuantisedNet:
    """Read a net. Unless its layout states it, the hidden size follows from the file's size."""
    stated, constants = description.architecture, description.constants
    layout = choose_layout(description.layout, stated, constants)
    is_sized = "hidden" in layout.model or any(entry.text for entry in layout.tensors)
    largest = stated if is_sized else replace(stated, hidden=limits.HIDDEN_SIZE)
    _refuse_other_kinds(path)
    content = read_bytes(path, file_sizes(layout, largest)[1] + _LONGEST_TEXT)
    if description.sha256 not in (None, hashlib.sha256(content).hexdigest()):
        raise WeightsError(
            f"{path} is not the net that {description_path(path).name} describes: its checksum "
            "differs. Export it again, or delete that file and state the layout yourself."
        )
    if content.startswith(HEADER_MAGIC) and layout.tensors[0].name:
        content = content[_HEADER_BYTES:]
    architecture = stated if is_sized else _fit(stated, layout, len(content))
    if architecture is None:
        raise WeightsError(_explain_size(path, stated, layout, len(content)))
    try:
        arrays = decode(layout, architecture, content)
    except ValueError as error:
        name = description.layout if isinstance(description.layout, str) else "its layout"
        raise WeightsError(
            f"{path} doesn't fit {name}: {error}. The file is cut, or is for another engine or "
            "another version of it."
        ) from None
    for name, values in arrays.items():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise WeightsError(
                f"{path}: expected finite numbers in {name}. The file is damaged, or has another "
                "layout."
            )
    return QuantisedNet(architecture, constants, layout, arrays)


def first_bytes(path: Path) -> bytes:
    """Enough to tell a file's kind. Nothing if it can't be read, which a later read reports."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(80)
    except OSError:
        return b""


def _refuse_other_kinds(path: Path) -> None:
    start = first_bytes(path)
    if is_bullet_weights(start):
        raise WeightsError(
            f"{path}: expected a net, found bullet's float checkpoint (weights.bin). Give it as "
            "model.init, or give bullet's quantised.bin here."
        )
    if start.startswith(b"BINP"):
        raise WeightsError(f"{path}: expected a net, found a binpack. Give it as data.train.")
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        raise WeightsError(f"{path}: expected a net, found a zstd file. Unpack it with zstd -d.")


def read_bytes(path: Path, max_bytes: int) -> bytes:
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


def _fit(architecture: Architecture, layout: Layout, size: int) -> Architecture | None:
    """`architecture` with the hidden size whose file takes `size` bytes, if there is one."""

    def sizes(hidden: int) -> tuple[int, int]:
        return file_sizes(layout, replace(architecture, hidden=hidden))

    if size in sizes(architecture.hidden):  # with wide padding, a larger one may fit too
        return architecture
    choices = range(8, limits.HIDDEN_SIZE + 1, 8)
    hidden = choices[bisect_right(choices, size, key=lambda hidden: sizes(hidden)[0]) - 1]
    return replace(architecture, hidden=hidden) if size in sizes(hidden) else None


def _explain_size(path: Path, architecture: Architecture, layout: Layout, size: int) -> str:
    message = (
        f"{path}: no hidden size gives {size:,} bytes with {_name_buckets(architecture)}. "
        "The file is cut, or has another layout."
    )
    if architecture.output_bucket_table:
        return message
    for kings, heads in product(range(MAX_KING_BUCKETS), (1, 2, 4, 8, 16, 32)):
        guess = replace(architecture, mirror=True, king_buckets=(kings,) * 32, output_buckets=heads)
        if (fitted := _fit(guess, layout, size)) and fitted.hidden % 32 == 0:
            return f"{message} It would fit hidden {fitted.hidden} with {_name_buckets(fitted)}."
    return message


def _name_buckets(architecture: Architecture) -> str:
    counts = {"king": architecture.input_buckets, "output": architecture.output_buckets}
    names = [f"{count} {kind} buckets" for kind, count in counts.items() if count > 1]
    return " and ".join(names) or "no buckets"
