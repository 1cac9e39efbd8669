"""Resolve a path, folder, index or Hub id to weight files, and find each tensor's file."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TypeAlias

from stoker import limits
from stoker.errors import ConfigError, WeightsError
from stoker.weights.files import hub
from stoker.weights.files.file_names import (
    DEFAULT_NAMES,
    OTHER_SUFFIXES,
    PIPELINE_INDEX,
    choose,
    holds_weights,
    is_index,
    require_shards,
    subfolders_with_weights,
    variants_in,
)
from stoker.weights.files.header import (
    SNIFF_BYTES,
    check_signature,
    parse_object,
    read_errors,
    string_map,
)

Location: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_HUB_PART = r"\w[\w.-]*"


@dataclass(frozen=True)
class WeightPaths:
    label: str
    paths: list[Path]
    index: dict[str, Path] | None = None
    remote: "HubFolder | None" = None

    def read_config(self, name: str) -> dict[str, object]:
        """A JSON file beside the weights, such as config.json. Empty if it can't be read."""
        try:
            found = self.remote and self.remote.download_first([name])
            with (found or self.paths[0].with_name(name)).open("rb") as file:
                return parse_object(file.read(limits.HEADER_BYTES), name)
        except (OSError, WeightsError):
            return {}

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


def locate(
    location: Location,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
) -> WeightPaths:
    if not isinstance(location, str | os.PathLike):
        return _locate_all(location, subfolder, variant)
    if remote := HubFolder.named(location, revision, subfolder):
        return remote.locate(variant)
    path = local_path(location, subfolder)
    with read_errors(path):
        if path.is_dir():
            return _locate_in_folder(path, variant)
        if not path.exists():
            raise WeightsError(f"{path}: there is no such file or folder.")
    if variant and variant not in variants_in([path.name], variant):
        raise ConfigError(f"{path} is one file, so it has no variant {variant!r}. Name its folder.")
    return _read_index(path) if is_index(path.name) else WeightPaths(str(path), [path])


def local_path(location: str | os.PathLike[str], subfolder: str | None) -> Path:
    if re.match(r"\w[\w+.-]+://", text := os.fspath(location)) and not os.path.lexists(text):
        raise WeightsError(
            f"{text} is a URL. Download it first, or name a model on the Hub as owner/model, "
            "owner/model/folder or owner/model/file."
        )
    expanded = os.path.expanduser(location)  # noqa: PTH111 (Path's raises for an unknown user)
    return Path(expanded, subfolder or "")


@dataclass(frozen=True)
class HubFolder:
    """A repository on the Hub, or a folder or a file within one."""

    label: str
    repository: hub.Repository
    folder: str = ""
    file: str | None = None

    @classmethod
    def named(
        cls, location: object, revision: str | None, subfolder: str | None
    ) -> "HubFolder | None":
        """For `owner/model` or `owner/model/folder`, unless that is, or may be, a local path."""
        if not isinstance(location, str) or os.path.lexists(location):
            return None
        parts = location.removesuffix("/").split("/")
        model, inside = "/".join(parts[:2]), parts[2:]
        suffixes = (".safetensors", ".json", *OTHER_SUFFIXES)
        is_id = re.fullmatch(f"({_HUB_PART}/)?{_HUB_PART}", model, re.ASCII)
        if not is_id or model.lower().endswith(suffixes) or (inside and os.path.lexists(parts[0])):
            return None
        inside += PurePosixPath(subfolder or "").parts
        if {"", "/", ".."}.intersection(inside):
            return None
        label = "/".join([model, *inside])
        file = inside.pop() if inside and inside[-1].lower().endswith(suffixes) else None
        return cls(label, hub.Repository(model, revision, label), "/".join(inside), file)

    def subfolder(self, name: str) -> "HubFolder":
        return HubFolder(f"{self.label}/{name}", self.repository, self.path(name))

    def path(self, name: str) -> str:
        return PurePosixPath(self.folder, name).as_posix()

    def list_files(self) -> list[str]:
        return self.repository.list_files(self.folder)

    def download_first(self, names: Iterable[str]) -> Path | None:
        return self.repository.download_first(map(self.path, names))

    def download(self, names: Iterable[str]) -> list[Path]:
        return self.repository.download(map(self.path, names))

    def choose(self, variant: str | None) -> list[str]:
        """The names of the checkpoint's index or files. Nothing is downloaded."""
        if self.file:
            return [self.file]
        paths = self.list_files()
        names = [path for path in paths if "/" not in path]
        if not holds_weights(names):
            _suggest_components(self.label, subfolders_with_weights(paths))
        if self.repository.is_offline and variant not in (cached := variants_in(names, variant)):
            if cached and not variant:
                raise WeightsError(
                    f"{self.label}: the Hub can't be reached, and the cache has only the variant "
                    f"{', '.join(sorted(filter(None, cached)))}. Name that variant, or connect."
                )
            self.repository.require_reachable()
        if not paths:
            folders = subfolders_with_weights(self.repository.list_files())
            known = f" These hold weights: {', '.join(folders)}." if folders else ""
            raise WeightsError(f"{self.label}: the model on the Hub has no such folder.{known}")
        return choose(names, self.label, variant)

    def locate(self, variant: str | None) -> WeightPaths:
        # Asking for the usual names takes one request, where listing first would take two.
        first = None if self.file or variant else self.download_first(DEFAULT_NAMES)
        paths = [first] if first else self.download(self.choose(variant))
        if not is_index(paths[0].name):
            return WeightPaths(self.label, paths, None, self)
        self.download(sorted(set(read_weight_map(paths[0]).values())))
        shards = _read_index(paths[0])
        return WeightPaths(self.label, shards.paths, shards.index, self)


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
    require_shards(index, [shard for shard, path in shards.items() if not path.exists()])
    file_of = {name: shards[shard] for name, shard in weight_map.items()}
    return WeightPaths(str(index), list(shards.values()), file_of)


def _locate_all(
    locations: Iterable[str | os.PathLike[str]], subfolder: str | None, variant: str | None
) -> WeightPaths:
    listed = list(locations) if isinstance(locations, Iterable) else []
    if not listed or not all(isinstance(location, str | os.PathLike) for location in listed):
        raise WeightsError(
            f"Expected a path, a Hub id or a list of files, found {locations!r:.60}."
        )
    parts = [locate(local_path(location, subfolder), variant=variant) for location in listed]
    paths = list(dict.fromkeys(path for part in parts for path in part.paths))
    label = parts[0].label + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")
    return WeightPaths(label, paths, parts[0].index if len(parts) == 1 else None)


def _locate_in_folder(folder: Path, variant: str | None) -> WeightPaths:
    files = [path.name for path in folder.iterdir() if not path.is_dir()]
    if not holds_weights(files):
        _suggest_components(str(folder), local_components(folder))
        for pattern in ("[!.]*/*.safetensors", "checkpoints/[!.]*/*.safetensors"):  # of a run
            if last := max(folder.glob(pattern), default=None):
                raise WeightsError(f"{folder} holds no weights itself. Did you mean {last.parent}?")
    names = choose(files, str(folder), variant)
    if is_index(names[0]):
        return _read_index(folder / names[0])
    label = folder / names[0] if len(names) == 1 else folder
    return WeightPaths(str(label), [folder / name for name in names])


def local_components(folder: Path) -> dict[str, list[str]]:
    """The files of each component that has weights, if the folder is a diffusers pipeline."""
    if not os.path.isfile(folder / PIPELINE_INDEX):  # noqa: PTH113, Path's raises on a long name
        return {}
    return subfolders_with_weights([f"{p.parent.name}/{p.name}" for p in folder.glob("*/*")])


def _suggest_components(where: str, folders: Collection[str]) -> None:
    if folders:
        raise WeightsError(
            f"{where} holds no weights itself, but its folders do: {', '.join(folders)}. Name "
            f"one, as in {where}/{max(folders)}."
        )
