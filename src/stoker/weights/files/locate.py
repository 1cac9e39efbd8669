"""Resolve a path, folder, index or Hub id to weight files, and find each tensor's file."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

from stoker import limits
from stoker.errors import WeightsError
from stoker.weights.files import hub
from stoker.weights.files.header import (
    SNIFF_BYTES,
    check_signature,
    parse_object,
    read_errors,
    string_map,
)

Location: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

INDEX_SUFFIX = ".index.json"
OTHER_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".npz")
# The files to look for in a folder or a Hub repository, in transformers' order of preference.
_DEFAULT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARDS = ".*[.]safetensors"  # the one pattern for which several files make one checkpoint
_PREFERENCE = (
    *map(re.escape, _DEFAULT_NAMES[:2]),
    ".*[.]safetensors[.]index[.]json",
    _SHARDS,
    *map(re.escape, _DEFAULT_NAMES[2:]),
    ".*[.]index[.]json",
    f".*({'|'.join(map(re.escape, OTHER_SUFFIXES))})",
)
_CONFIG = "config.json"
_SHARD_NUMBER = re.compile(r"-([0-9]{5})-of-([0-9]{5})\b")


@dataclass(frozen=True)
class WeightPaths:
    label: str
    paths: list[Path]
    index: dict[str, Path] | None = None
    repository: hub.Repository | None = None

    def declares_untied(self) -> bool:
        """Whether a config.json beside the weights says that the head has a tensor of its own."""
        try:
            found = self.repository and self.repository.download_first([_CONFIG])
            with (found or self.paths[0].with_name(_CONFIG)).open("rb") as file:
                config = parse_object(file.read(limits.HEADER_BYTES), _CONFIG)
        except (OSError, WeightsError):
            return False
        return config.get("tie_word_embeddings") is False

    def route(self, names: Mapping[Path, Collection[str]]) -> dict[str, Path]:
        """The file to read each tensor from, given the names in each file."""
        index = self.index or {}
        for name, path in index.items():
            if name not in names[path]:
                raise WeightsError(
                    f"{self.label}: the index puts {name!r} in {path}, which doesn't hold it. "
                    "Get the index and the shards from the same version."
                )
        file_of: dict[str, Path] = {}
        for path in self.paths:
            for name in names[path]:
                if file_of.setdefault(name, path) != path and name not in index:
                    raise WeightsError(
                        f"{name!r} is in both {file_of[name]} and {path}, and no index says which "
                        "to use. Open the index, or only the files that belong together."
                    )
        return file_of | index


def locate(location: Location, revision: str | None = None) -> WeightPaths:
    if not isinstance(location, str | os.PathLike):
        return _locate_all(location)
    path = Path(os.path.expanduser(location))  # noqa: PTH111 (Path's raises for an unknown user)
    with read_errors(path):
        if path.is_dir():
            return _locate_in_folder(path)
        if path.exists():
            is_index = path.suffix.lower() == ".json"
            return _read_index(path) if is_index else WeightPaths(str(path), [path])
    if isinstance(location, str) and is_hub_id(location):
        return _locate_on_hub(location, revision)
    raise WeightsError(f"{path}: there is no such file or folder.")


def is_hub_id(text: str) -> bool:
    """Whether the text has the form of a Hub id, and is not a local path."""
    return (
        re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII) is not None
        and not text.lower().endswith((".safetensors", ".json", *OTHER_SUFFIXES))
        and not os.path.lexists(text)
    )


def read_weight_map(index: Path) -> dict[str, str]:
    """Each tensor's file name, checked to lie within the index's folder."""
    with read_errors(index), index.open("rb") as file:
        if (size := index.stat().st_size) > limits.HEADER_BYTES:
            raise WeightsError(
                f"{index} has {size:,} bytes, past the limit of {limits.HEADER_BYTES:,}."
            )
        text = file.read(size)
    check_signature(text[:SNIFF_BYTES], str(index))
    fields = parse_object(text, str(index))
    if not fields.get("weight_map"):
        raise WeightsError(f"{index}: expected an index with a weight_map. Try its folder instead.")
    weight_map = string_map(fields["weight_map"], f"{index}: its weight_map")
    for shard in set(weight_map.values()):
        # Not resolved, since the Hub's cache is made of symlinks. Windows' rules cover POSIX's.
        path = PureWindowsPath(shard)
        if path.anchor or ".." in path.parts or not shard.isprintable():
            raise WeightsError(
                f"{index} points outside its folder, to {shard!r}. Shards must lie beside it."
            )
    return weight_map


def _read_index(index: Path) -> WeightPaths:
    weight_map = read_weight_map(index)
    shards = {shard: index.parent / shard for shard in sorted(set(weight_map.values()))}
    _require_shards(index, [shard for shard, path in shards.items() if not path.exists()])
    file_of = {name: shards[shard] for name, shard in weight_map.items()}
    return WeightPaths(str(index), list(shards.values()), file_of)


def _require_shards(where: Path, missing: list[str]) -> None:
    if missing:
        more = f" and {len(missing) - 5:,} more" if len(missing) > 5 else ""
        raise WeightsError(
            f"{where}: missing shard {', '.join(missing[:5])}{more}. Download every shard "
            "into the same folder."
        )


def _locate_all(locations: Iterable[str | os.PathLike[str]]) -> WeightPaths:
    listed = list(locations) if isinstance(locations, Iterable) else []
    if not listed or not all(isinstance(location, str | os.PathLike) for location in listed):
        raise WeightsError(
            f"Expected a path, a Hub id or a list of files, found {locations!r:.60}."
        )
    parts = [locate(Path(location)) for location in listed]
    paths = list(dict.fromkeys(path for part in parts for path in part.paths))
    label = parts[0].label + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")
    return WeightPaths(label, paths, parts[0].index if len(parts) == 1 else None)


def _locate_in_folder(folder: Path) -> WeightPaths:
    files = [path.name for path in folder.iterdir() if not path.is_dir()]
    if not any(re.fullmatch("|".join(_PREFERENCE), name, re.IGNORECASE) for name in files):
        _suggest_subfolder(folder)
    names = _choose(files, str(folder))
    if names[0].lower().endswith(INDEX_SUFFIX):
        return _read_index(folder / names[0])
    if numbered := _SHARD_NUMBER.search(names[0]):
        total = numbered[2]
        shards = (f"-{number:05}-of-{total}" for number in range(1, int(total) + 1))
        expected = {names[0].replace(numbered[0], shard) for shard in shards}
        _require_shards(folder, sorted(expected.difference(names)))
    label = folder / names[0] if len(names) == 1 else folder
    return WeightPaths(str(label), [folder / name for name in names])


def _suggest_subfolder(folder: Path) -> None:
    """Raise if the weights are in a subfolder, as those of a run's folder are."""
    for pattern in ("[!.]*/*.safetensors", "checkpoints/[!.]*/*.safetensors"):
        if last := max(folder.glob(pattern), default=None):
            raise WeightsError(f"{folder} holds no weights itself. Did you mean {last.parent}?")


def _choose(names: Collection[str], where: str) -> list[str]:
    """The files of a folder that make up its checkpoint. Safetensors are preferred."""
    visible = sorted(name for name in names if not name.startswith("."))
    for pattern in _PREFERENCE:
        found = [name for name in visible if re.fullmatch(pattern, name, re.IGNORECASE)]
        if len(found) > 1 and pattern != _SHARDS:
            raise WeightsError(f"{where} holds {', '.join(found[:5])}. Name the one to open.")
        if found:
            return found
    raise WeightsError(
        f"{where} holds no weights: expected .safetensors, {', '.join(OTHER_SUFFIXES)} or an index."
    )


def _locate_on_hub(model: str, revision: str | None) -> WeightPaths:
    repository = hub.Repository(model, revision)
    first = repository.download_first(_DEFAULT_NAMES)
    paths = [first] if first else repository.download(_choose(repository.list_files(), model))
    if not paths[0].name.endswith(INDEX_SUFFIX):
        return WeightPaths(model, paths, None, repository)
    repository.download(sorted(set(read_weight_map(paths[0]).values())))
    shards = _read_index(paths[0])
    return WeightPaths(model, shards.paths, shards.index, repository)
