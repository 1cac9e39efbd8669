"""`CheckpointStore`: where checkpoints are kept, and their format on disk.

A checkpoint is a folder that appears whole or not at all:

step-00001000/manifest.json          the format's version, and the SHA-256 of the other two
              state.json             see `serialize`
              tensors.safetensors

Format 2 only adds keys to the state of format 1: see `ranks`, `containers` and `trainable`.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from stoker import limits
from stoker.errors import CheckpointError, SetupError
from stoker.messages import check_version
from stoker.run.checkpoint.serialize import unpack
from stoker.run.distributed.group import Group
from stoker.run.folder import RunFolder, move_aside
from stoker.weights.module_state import separate
from stoker.writing import atomic_path, remove_partials

VERSION = 2

_MANIFEST, _STATE, _TENSORS = "manifest.json", "state.json", "tensors.safetensors"


class Snapshot(NamedTuple):
    state: dict[str, Any]  # JSON data, which refers to the tensors of all ranks by name
    tensors: dict[str, torch.Tensor]  # this rank's to store: live ones, which the next step changes


class Checkpoint(NamedTuple):
    path: Path
    state: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    def tracked_state(self, name: str, device: torch.device) -> Any:
        """The state that rank 0 tracked under `name`, or an empty one."""
        return unpack(self.state["tracked"].get(name, {}).get("state", {}), self.tensors, device)


class CheckpointStore(Protocol):
    """Every rank calls each method, and gets the same result or an error."""

    def save(self, step: int, snapshot: Snapshot) -> Path:
        """Store rank 0's state and every rank's tensors. Return when they are durable."""

    def load_newest(self) -> Checkpoint | None: ...


class RankZeroStore:
    """Rank 0 writes and reads everything, so only its machine needs the folder."""

    def __init__(
        self, folder: RunFolder, keep: int, group: Group, warn: Callable[[str], None]
    ) -> None:
        self._folder, self._keep, self._group, self._warn = folder, keep, group, warn

    def save(self, step: int, snapshot: Snapshot) -> Path:
        whole = snapshot._replace(tensors=self._group.gather_tensors(snapshot.tensors))

        def write() -> Path:
            self._folder.before_checkpoint(step)
            write_checkpoint(path := self._folder.next_checkpoint_path(step), whole)
            self._prune()
            return path

        return self._group.on_rank_zero(write)

    def load_newest(self) -> Checkpoint | None:
        tensors: dict[str, torch.Tensor] = {}  # sent apart from the rest, without pickle's copies

        def read() -> Checkpoint | None:
            checkpoint = self._read_newest()
            tensors.update(checkpoint.tensors if checkpoint else {})
            return checkpoint and checkpoint._replace(tensors={})

        checkpoint = self._group.on_rank_zero(read)
        return checkpoint and checkpoint._replace(tensors=self._group.broadcast_tensors(tensors))

    def _prune(self) -> None:
        """Leave the newest checkpoint of each of the last `keep` steps."""
        paths = self._folder.checkpoint_paths()
        kept = list({step: path for (step, _), path in paths.items()}.values())[-self._keep :]
        for path in set(paths.values()).difference(kept):
            with suppress(OSError):  # renamed first, so that a kill leaves no half of one
                path.rename(path.with_name(f".{path.name}.partial"))
        remove_partials(self._folder.checkpoints)

    def _read_newest(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are moved aside, with a warning."""
        remove_partials(self._folder.checkpoints)
        damaged: dict[Path, _Damaged] = {}
        for path in reversed(self._folder.checkpoint_paths().values()):
            try:
                checkpoint = read_checkpoint(path)
            except _Damaged as damage:
                damaged[path] = damage
                continue
            for bad, found in damaged.items():
                aside = move_aside(bad, "damaged").name
                self._warn(f"{found} It is now {aside}. Falling back to {path.name}.")
            return checkpoint
        if damaged:
            lines = "".join(f"\n  {each}" for each in damaged.values())
            raise CheckpointError(
                f"Every checkpoint is damaged:{lines}\n"
                "Bring one back from a copy, or start again (--restart, or another folder)."
            )
        return None


class _Damaged(CheckpointError):
    def __init__(self, path: Path, how: str) -> None:
        super().__init__(f"{path} is damaged: {how}.")


def write_checkpoint(path: Path, snapshot: Snapshot) -> None:
    with atomic_path(path) as partial:
        partial.mkdir()
        (partial / _STATE).write_text(json.dumps(snapshot.state, allow_nan=False))
        try:
            save_file(separate(snapshot.tensors), partial / _TENSORS)
        except SafetensorError as error:
            raise SetupError(f"Could not write {path}: {error}.") from error
        shutil.copymode(partial / _STATE, partial / _TENSORS)  # safetensors ignores the umask
        sums = {name: _sha256(partial / name) for name in (_STATE, _TENSORS)}
        (partial / _MANIFEST).write_text(json.dumps({"version": VERSION, "sha256": sums}))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        sums = _read_manifest(path / _MANIFEST)
        for name in (_STATE, _TENSORS):
            if _sha256(path / name) != sums.get(name):
                raise _Damaged(path, f"{name} doesn't match its checksum")
        return Checkpoint(
            path, json.loads((path / _STATE).read_bytes()), load_file(path / _TENSORS)
        )
    except PermissionError as error:
        raise SetupError(f"Could not read {error.filename}: {error.strerror}.") from error
    except OSError as error:
        raise _Damaged(path, f"{Path(error.filename or path).name}: {error.strerror}") from error
    except (ValueError, RecursionError, SafetensorError) as error:
        raise _Damaged(path, f"it can't be parsed ({error})") from error


def _read_manifest(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        manifest = json.loads(file.read(limits.LINE_BYTES))
    match manifest:
        case {"version": 1 | 2, "sha256": dict(sums)}:
            return sums
        case {"version": version}:
            check_version(path.parent, version, VERSION, CheckpointError)
    raise _Damaged(path.parent, f"{path.name} lacks the version or the checksums")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
