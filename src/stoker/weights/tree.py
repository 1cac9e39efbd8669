"""A checkpoint's tensors as a tree, in which layers that repeat are shown once."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stoker.errors import WeightsError
from stoker.terminal import format_bytes, format_count, format_table, printable
from stoker.weights.files.file_names import (
    PIPELINE_INDEX,
    is_index,
    subfolders_with_weights,
    variants_in,
)
from stoker.weights.files.header import TensorInfo, format_of, read_errors, read_header
from stoker.weights.files.locate import (
    HubFolder,
    Location,
    WeightPaths,
    local_components,
    local_path,
    locate,
    read_weight_map,
)
from stoker.weights.names import fold_numbers, natural_order

MAX_DEPTH = 32  # the rest of a longer name is shown as one part


@dataclass
class _Node:
    info: TensorInfo | None = None  # a name can be both a tensor and a prefix
    children: dict[str, "_Node"] = field(default_factory=dict)
    nbytes: int = 0

    def layout(self) -> tuple[object, ...]:
        """Equal for layers whose names, shapes and dtypes are all equal."""
        return self.info, frozenset((name, node.layout()) for name, node in self.children.items())


class _Listing(NamedTuple):
    label: str
    tensors: Mapping[str, TensorInfo]
    file_count: int


def describe(
    location: Location,
    revision: str | None,
    subfolder: str | None = None,
    variant: str | None = None,
) -> str:
    """One tree, or one for each component of a diffusers pipeline."""
    if remote := HubFolder.named(location, revision, subfolder):
        try:
            paths = [] if remote.file else remote.list_files()
        except WeightsError:  # some mirrors serve files but no listings; if not, this explains
            return _draw(*_list_located(locate(location, revision, subfolder, variant)))
        components = subfolders_with_weights(paths) if PIPELINE_INDEX in paths else {}
        parts = _variant_of_each(components, variant).items()
        listings = [_list_remote(remote.subfolder(name), own) for name, own in parts]
        listings = listings or [_list_remote(remote, variant)]
    elif isinstance(location, str | os.PathLike):
        path = local_path(location, subfolder)
        parts = _variant_of_each(local_components(path), variant).items()
        listings = [_list_located(locate(path / name, variant=own)) for name, own in parts]
        listings = listings or [_list_located(locate(path, variant=variant))]
    else:
        listings = [_list_located(locate(location, None, subfolder, variant))]
    return "\n\n".join(_draw(*listing) for listing in listings)


def _variant_of_each(
    components: Mapping[str, list[str]], variant: str | None
) -> dict[str, str | None]:
    """As in diffusers, a component that lacks the variant has its plain files, unless all do."""
    has = {name: variant in variants_in(files, variant) for name, files in components.items()}
    return {name: variant if has[name] or not any(has.values()) else None for name in components}


def _list_located(files: WeightPaths) -> _Listing:
    listed = {path: _list_tensors(path) for path in files.paths}
    tensors = {name: listed[path][name] for name, path in files.route(listed).items()}
    return _Listing(files.label, tensors, len(files.paths))


def _list_remote(remote: HubFolder, variant: str | None) -> _Listing:
    names = remote.choose(variant)
    if has_index := is_index(names[0]):
        names = sorted(set(read_weight_map(*remote.download(names)).values()))
    tensors: dict[str, TensorInfo] = {}
    for name in names:
        header = remote.repository.read_header(remote.path(name))
        listed = _list_tensors(*remote.download([name])) if header is None else header
        if not has_index and (shared := tensors.keys() & listed.keys()):
            raise WeightsError(
                f"{remote.label}: {min(shared)!r} is in several of {', '.join(names[:5])}, and no "
                f"index says which to use. Name one, as in {remote.label}/{name}."
            )
        tensors.update(listed)
    return _Listing(remote.label, tensors, len(names))


def _draw(label: str, tensors: Mapping[str, TensorInfo], file_count: int) -> str:
    root = _build_tree(tensors)
    values = sum(math.prod(info.shape) for info in tensors.values())
    counts = [_plural(len(tensors), "tensor"), f"{format_count(values)} values"]
    total = f"{format_bytes(root.nbytes)} in {_plural(file_count, 'file')}"
    title = printable(f"{label}: {', '.join(counts)}, {total}")
    return f"{title}\n{format_table(_rows(root, ''), right=[3])}".rstrip()


def _list_tensors(path: Path) -> Mapping[str, TensorInfo]:
    if format_of(path) == "safetensors":
        with read_errors(path), path.open("rb") as file:
            return read_header(file, str(path)).tensors
    from stoker.weights.files.shards import open_file  # only the other formats need torch

    source = open_file(path)
    return {name: source.info(name) for name in source.names}


def _build_tree(tensors: Mapping[str, TensorInfo]) -> _Node:
    root = _Node()
    for name, info in tensors.items():
        node = root
        for part in name.split(".", MAX_DEPTH):
            node.nbytes += info.nbytes
            node = node.children.setdefault(part, _Node())
        node.info = info
        node.nbytes += info.nbytes
    return root


def _folded(node: _Node) -> list[tuple[str, _Node, int]]:
    """The children as (label, node, copies), numbered ones of one layout together."""
    alike: dict[object, list[str]] = defaultdict(list)
    for name in sorted(node.children, key=natural_order):
        alike[node.children[name].layout() if name.isdecimal() else name].append(name)
    return [(fold_numbers(names), node.children[names[0]], len(names)) for names in alike.values()]


def _rows(parent: _Node, indent: str) -> Iterator[tuple[str, str, str, str]]:
    children = _folded(parent)
    for place, (label, node, copies) in enumerate(children, 1):
        while not node.info and len(only := _folded(node)) == 1:
            [(part, node, times)] = only
            label, copies = f"{label}.{part}", copies * times
        branch, stem = ("└─ ", "   ") if place == len(children) else ("├─ ", "│  ")
        shape, dtype = (str(list(node.info.shape)), node.info.dtype) if node.info else ("", "")
        times_each = f"{copies} x " if copies > 1 else ""
        yield indent + branch + label, shape, dtype, times_each + format_bytes(node.nbytes)
        yield from _rows(node, indent + stem)


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
