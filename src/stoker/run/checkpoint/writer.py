"""Writing one rank's tensors, and linking to those that the checkpoint before holds already.

A file lists a digest of each of its tensors, taken over every byte, so it makes no difference how a
tensor was changed. If at least half of an earlier file is unchanged, the new checkpoint gets a hard
link to it, and the index sends readers elsewhere for the rest. So each folder is complete by
itself, and the file system frees a file when its last checkpoint is pruned.

safetensors' own writer needs all tensors in host memory at once, and can't stop half way.
"""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from stoker import limits
from stoker.errors import CheckpointError
from stoker.run.checkpoint.format import ALGORITHM, TENSORS, Damaged, read_manifest, try_link
from stoker.run.checkpoint.tensor_bytes import byte_chunks, digest
from stoker.weights.files.header import DTYPES, LENGTH_BYTES, METADATA, parse_object
from stoker.weights.files.pieces import Piece, pieces_metadata

MIN_SHARED_BYTES = 1 << 20  # less is written again, so that a small checkpoint is one file

_DIGESTS = "stoker.digests"  # in a file's metadata
_CODES = {getattr(torch, name): code for code, (name, _) in DTYPES.items()}
_ALIGNMENT = 8


class TensorWriter:
    """Writes in two parts, so that the second can run while the `live` tensors change."""

    def __init__(
        self,
        folder: Path,
        rank: int,
        tensors: dict[str, torch.Tensor],
        pieces: Mapping[str, Piece],
        previous: Path | None,
    ) -> None:
        self.checksums: dict[str, str] = {}  # by file name
        self.weight_map: dict[str, str] = {}  # each tensor's file
        self._folder, self._tensors, self._pieces = folder, tensors, pieces
        self._name = f"tensors-rank{rank}.safetensors" if rank else TENSORS
        self._previous = previous
        self._digests: dict[str, str] = {}
        self._files: list[_OutputFile] | None = None

    def write_first(self, live: Collection[str]) -> None:
        """After this, only the other tensors are read."""
        self._digests = {key: digest(tensor) for key, tensor in self._tensors.items()}
        unchanged = self._link_unchanged()
        groups = {self._name: [key for key in self._tensors if key not in self.weight_map]}
        if self._size(unchanged) >= MIN_SHARED_BYTES:  # apart, for the next checkpoint to link to
            groups[self._name] = [key for key in groups[self._name] if key not in unchanged]
            groups[_shared_name("".join(unchanged))] = list(unchanged)
        self._files = []
        for name, keys in groups.items():
            if keys or (name == TENSORS and name not in self.checksums):
                # Wide types come first, so that each tensor is aligned.
                keys.sort(key=lambda key: (key not in live, -self._tensors[key].itemsize))
                for index, (part, header) in enumerate(self._split(keys)):
                    path = self._folder / name
                    path = path.with_stem(f"{path.stem}-part{index + 1}") if index else path
                    self.weight_map |= dict.fromkeys(part, path.name)
                    self._files.append(file := _OutputFile(path, part))
                    file.append([header])
                    file.write_tensors(self._tensors, sum(key in live for key in part))

    def finish(self) -> None:
        """Return when all is on the disk."""
        if self._files is None:
            self.write_first(())
        for file in self._files or ():
            file.write_tensors(self._tensors, len(file.keys))
            self.checksums[file.path.name] = file.sync()
        self._tensors.clear()

    def _link_unchanged(self) -> dict[str, str]:
        """Link the files that are worth it. Return the unchanged tensors that are in none."""
        unlinked: dict[str, str] = {}
        with suppress(Damaged):  # whatever can't be linked is written
            if not self._previous or self._size(self._tensors) < MIN_SHARED_BYTES:
                return {}
            manifest = read_manifest(self._previous)
            earlier = manifest.weight_map() if manifest.algorithm == ALGORITHM else {}
            for name in dict.fromkeys(earlier[key] for key in self._tensors if key in earlier):
                header = manifest.header(name)
                stored = parse_object(header.metadata.get(_DIGESTS, "{}"), name)
                same = {
                    key: own
                    for key, own in self._digests.items()
                    if own == stored.get(key) and earlier.get(key) == name
                }
                size, total = self._size(same), sum(t.nbytes for t in header.tensors.values())
                # A name that the new checkpoint lacks would still be seen by readers of the folder.
                is_covered = header.tensors.keys() <= self._tensors.keys()
                if size < max(total / 2, MIN_SHARED_BYTES) or not is_covered:
                    unlinked |= same
                    continue
                manifest.verify([name])  # or damage would pass to every later checkpoint
                is_all = same.keys() == self._tensors.keys()
                link = self._name if is_all else _shared_name(manifest.checksums[name])
                if try_link(self._previous / name, self._folder / link):
                    self.checksums[link] = manifest.checksums[name]
                    self.weight_map |= dict.fromkeys(same, link)
        return unlinked

    def _split(self, keys: list[str]) -> list[tuple[list[str], bytes]]:
        """The keys and the header of each file, as no reader takes a header past the limit."""
        if len(header := self._header(keys)) <= limits.HEADER_BYTES:
            return [(keys, header)]
        if len(keys) < 2:
            raise CheckpointError(f"The name of a tensor is too long to store: {keys!s:.80}")
        return self._split(keys[: len(keys) // 2]) + self._split(keys[len(keys) // 2 :])

    def _header(self, keys: list[str]) -> bytes:
        metadata = {"format": "pt", _DIGESTS: json.dumps({k: self._digests[k] for k in keys})}
        metadata |= pieces_metadata({k: self._pieces[k] for k in keys if k in self._pieces})
        fields: dict[str, object] = {METADATA: metadata}
        end = 0
        for key in keys:
            tensor = self._tensors[key]
            code, shape = _CODES[tensor.dtype], list(tensor.shape)
            if code == "F4":  # the header counts nibbles, and torch pairs of them
                shape[-1] *= 2
            start, end = end, end + tensor.nbytes
            fields[key] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(fields, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        return len(text).to_bytes(LENGTH_BYTES, "little") + text

    def _size(self, keys: Collection[str]) -> int:
        return sum(self._tensors[key].nbytes for key in keys)


class _OutputFile:
    """Open only while it is written, and unbuffered, as a forked worker would flush a buffer."""

    def __init__(self, path: Path, keys: list[str]) -> None:
        self.path, self.keys = path, keys  # those left to write
        self._hasher = xxhash.xxh3_128()

    def write_tensors(self, tensors: Mapping[str, torch.Tensor], count: int) -> None:
        keys, self.keys = self.keys[:count], self.keys[count:]
        self.append(chunk for key in keys for chunk in byte_chunks(tensors[key]))

    def append(self, chunks: Iterator[memoryview] | list[bytes]) -> None:
        with self.path.open("ab", buffering=0) as file:
            for chunk in chunks:
                self._hasher.update(chunk)
                while chunk:  # a disk that fills up takes a part first, and fails on the rest
                    chunk = chunk[file.write(chunk) :]

    def sync(self) -> str:
        """Returns the checksum."""
        with self.path.open("ab", buffering=0) as file:
            os.fsync(file.fileno())
        return self._hasher.hexdigest()


def _shared_name(identity: str) -> str:
    return f"unchanged-{xxhash.xxh3_64_hexdigest(identity.encode())}.safetensors"
