"""A checkpoint on disk, and how one is checked and opened.

step-00001000/
  manifest.json                   the format's version, and a checksum of each other file
  state.json                      see `serialize`
  tensors.safetensors             what rank 0 wrote
  tensors-rank1.safetensors       what another rank wrote: see `sharded`
  unchanged-3fa2c07e.safetensors  a file that other checkpoints link to as well: see `writer`
  tensors.safetensors.index.json  each tensor's file, if there are several files
  .provisional                    if it doesn't count yet: see `checkpointer`

Format 1 has the first three, with SHA-256 checksums. Format 2 adds the others, XXH128 checksums,
and keys in the state: see `ranks`, `containers` and `trainable`.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from stoker import limits
from stoker.errors import CheckpointError, SetupError, WeightsError
from stoker.messages import check_version
from stoker.run.checkpoint.serialize import unpack
from stoker.run.checkpoint.tensor_bytes import Extent, FileTensor, Stored
from stoker.run.folder import PROVISIONAL
from stoker.weights.files.file_names import INDEX_SUFFIX
from stoker.weights.files.header import Header, read_header
from stoker.weights.files.pieces import Piece, parse_pieces, tile
from stoker.writing import atomic_path

VERSION = 2

MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "tensors.safetensors"
INDEX = TENSORS + INDEX_SUFFIX

# XXH128 keeps up with a disk. SHA-256 takes five seconds a gigabyte on CPUs that lack it.
ALGORITHM = "xxh128"
_HASHERS: dict[str, Callable[[], Any]] = {ALGORITHM: xxhash.xxh3_128, "sha256": hashlib.sha256}


class Snapshot(NamedTuple):
    """What a rank gives to be stored."""

    state: dict[str, Any]  # JSON data, which refers to the tensors of all ranks by name
    tensors: dict[str, torch.Tensor]  # this rank's: live ones, which the next step changes
    pieces: Mapping[str, Piece] = {}  # those of `tensors` that are parts of sharded ones


class Checkpoint(NamedTuple):
    path: Path
    state: dict[str, Any]
    tensors: Mapping[str, Stored]

    def tracked_state(self, name: str, device: torch.device) -> Any:
        """The state that rank 0 tracked under `name`, or an empty one."""
        return unpack(self.state["tracked"].get(name, {}).get("state", {}), self.tensors, device)


class Damaged(CheckpointError):
    """A checkpoint's files are not as they were written."""


class Manifest(NamedTuple):
    folder: Path
    algorithm: str
    checksums: dict[str, str]  # by file name

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            with _reading(self.folder):
                if checksum(self.folder / name, self.algorithm) != self.checksums.get(name):
                    raise ValueError(f"{name} doesn't match its checksum")

    def weight_map(self) -> dict[str, str]:
        """The file of each stored tensor or piece."""
        with _reading(self.folder):
            if INDEX not in self.checksums:
                return dict.fromkeys(self.header(TENSORS).tensors, TENSORS)
            self.verify([INDEX])  # and no limit on its size, which grows with the ranks
            return dict(json.loads((self.folder / INDEX).read_bytes())["weight_map"])

    def header(self, name: str) -> Header:
        with _reading(self.folder), (self.folder / name).open("rb") as file:
            if name not in self.checksums:
                raise ValueError(f"{name} has no checksum")
            return read_header(file, name)


def read_checkpoint(path: Path) -> Checkpoint:
    manifest = read_manifest(path)
    manifest.verify(manifest.checksums)
    return open_verified(manifest)


def read_manifest(folder: Path) -> Manifest:
    with _reading(folder), (folder / MANIFEST).open("rb") as file:
        content = json.loads(file.read(limits.HEADER_BYTES))
        fields = content if isinstance(content, dict) else {}
        check_version(folder, fields.get("version"), VERSION, CheckpointError)
        for algorithm in _HASHERS.keys() & fields.keys() if fields.get("version") in (1, 2) else ():
            sums = fields[algorithm]
            if isinstance(sums, dict) and STATE in sums and all(Path(n).name == n for n in sums):
                return Manifest(folder, algorithm, sums)
        raise ValueError(f"{MANIFEST} lacks the version or the checksums")


def open_verified(manifest: Manifest) -> Checkpoint:
    """Reads the state and the files' headers, but no tensor."""
    folder, weight_map = manifest.folder, manifest.weight_map()
    tensors: dict[str, FileTensor] = {}
    with _reading(folder):
        for file in dict.fromkeys(weight_map.values()):
            header, path = manifest.header(file), folder / file
            pieces = parse_pieces(header.metadata, header.tensors, file)
            for key, info in header.tensors.items():
                if weight_map.get(key) == file:  # else a later version is in another file
                    piece = pieces.get(key) or Piece(key, info.shape, (0,) * len(info.shape))
                    new = FileTensor(getattr(torch, info.dtype), torch.Size(piece.whole_shape))
                    extent = Extent(path, header.offsets[key], piece.region(info.shape))
                    tensors.setdefault(piece.name, new).extents.append(extent)
        for name, tensor in tensors.items():
            if not tile([extent.region for extent in tensor.extents], tensor.shape):
                raise ValueError(f"its files hold only a part of {name}")
        return Checkpoint(folder, json.loads((folder / STATE).read_bytes()), tensors)


def write_json_files(
    folder: Path, state: str, checksums: Mapping[str, str], weight_map: Mapping[str, str]
) -> None:
    """Complete a folder whose tensor files, with these checksums, are written."""
    texts = {STATE: state}
    if checksums.keys() != {TENSORS}:
        texts[INDEX] = json.dumps({"weight_map": weight_map})
    for name, text in texts.items():
        (folder / name).write_text(text)
    sums = {name: checksum(folder / name) for name in texts} | dict(checksums)
    (folder / MANIFEST).write_text(json.dumps({"version": VERSION, ALGORITHM: sums}))


def copy_checkpoint(source: Path, target: Path) -> None:
    """The copy appears whole or not at all, and shares its tensor files where the disk allows.

    What a user has added is copied too, and never linked, as it may be rewritten in place.
    """
    with atomic_path(target) as partial:
        partial.mkdir()
        # By the manifest, as NFS may not list yet what another machine has just written.
        for path in filter(Path.is_file, _own_files(source)):
            if path.suffix != ".safetensors" or not try_link(path, partial / path.name):
                shutil.copyfile(path, partial / path.name)
        for path in added_by_user(source):
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, partial / path.name, symlinks=True)
            else:
                shutil.copyfile(path, partial / path.name, follow_symlinks=False)


def added_by_user(checkpoint: Path) -> set[Path]:
    return set(checkpoint.iterdir()) - _own_files(checkpoint) - {checkpoint / PROVISIONAL}


def _own_files(checkpoint: Path) -> set[Path]:
    with suppress(CheckpointError):
        return {checkpoint / name for name in (MANIFEST, *read_manifest(checkpoint).checksums)}
    return set()


def is_copy(first: Path, second: Path) -> bool:
    try:
        return (first / MANIFEST).read_bytes() == (second / MANIFEST).read_bytes()
    except FileNotFoundError:
        return False


def try_link(source: Path, target: Path) -> bool:
    """FAT and mounted buckets have no hard links, and none can lead to another disk."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def checksum(path: Path, algorithm: str = ALGORITHM) -> str:
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, _HASHERS[algorithm]).hexdigest())


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise SetupError(f"Could not read {error.filename}: {error.strerror}.") from error
    except OSError as error:
        name = Path(error.filename or folder).name
        raise Damaged(f"{folder} is damaged: {name}: {error.strerror}.") from error
    except (json.JSONDecodeError, UnicodeError, RecursionError, WeightsError) as error:
        raise Damaged(f"{folder} is damaged: it can't be parsed ({error}).") from error
    except ValueError as error:
        raise Damaged(f"{folder} is damaged: {error}.") from error
