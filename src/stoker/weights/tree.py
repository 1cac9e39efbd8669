"""A checkpoint's tensors as a tree, in which layers that repeat are shown once."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stoker.terminal import format_bytes, format_count, format_table, printable
from stoker.weights.files.header import TensorInfo, format_of, read_errors, read_header
from stoker.weights.files.hub import Repository
from stoker.weights.files.locate import Location, is_hub_id, locate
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


def describe(location: Location, revision: str | None) -> str:
    on_hub = isinstance(location, str) and is_hub_id(location)
    if on_hub and (remote := Repository(str(location), revision).read_headers()):
        return _draw(str(location), *remote)
    files = locate(location, revision)
    listed = {path: _list_tensors(path) for path in files.paths}
    tensors = {name: listed[path][name] for name, path in files.route(listed).items()}
    return _draw(files.label, tensors, len(files.paths))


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
