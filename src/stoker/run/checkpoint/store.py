"""The folder of checkpoints. Each is a folder that appears whole or not at all.

step-00001000/manifest.json          the format's version, and the SHA-256 of the other two
              state.json             see `packing`
              tensors.safetensors
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from stoker import limits
from stoker.errors import CheckpointError, SetupError
from stoker.run.checkpoint.serialize import unpack
from stoker.run.folder import move_aside
from stoker.weights.module_state import separate
from stoker.writing import atomic_path, remove_partials

VERSION = 1

_MANIFEST, _STATE, _TENSORS = "manifest.json", "state.json", "tensors.safetensors"
_NAME = re.compile(r"step-(\d+)(?:-(\d+))?")  # a second save at one step gets a suffix


class Checkpoint(NamedTuple):
    path: Path
    state: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    def tracked_state(self, name: str, device: torch.device) -> Any:
        """The state that was tracked under `name`, or an empty one."""
        return unpack(self.state["tracked"].get(name, {}).get("state", {}), self.tensors, device)


class _Damaged(CheckpointError):
    def __init__(self, path: Path, how: str) -> None:
        super().__init__(f"{path} is damaged: {how}.")


class CheckpointStore:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "checkpoints"

    def paths(self) -> dict[tuple[int, int], Path]:
        """Each checkpoint by its step and its number among that step's, oldest first."""
        names = filter(None, (_NAME.fullmatch(path.name) for path in self._folder.glob("step-*")))
        return dict(sorted(((int(n[1]), int(n[2] or 1)), self._folder / n[0]) for n in names))

    def write(self, step: int, state: object, tensors: Mapping[str, torch.Tensor]) -> Path:
        again = max((number for at, number in self.paths() if at == step), default=0)
        target = self._folder / (f"step-{step:08}" + f"-{again + 1}" * bool(again))
        with atomic_path(target) as partial:
            partial.mkdir()
            (partial / _STATE).write_text(json.dumps(state, allow_nan=False))
            try:
                save_file(separate(tensors), partial / _TENSORS)
            except SafetensorError as error:
                raise SetupError(f"Could not write {target}: {error}.") from error
            shutil.copymode(partial / _STATE, partial / _TENSORS)  # safetensors ignores the umask
            sums = {name: _sha256(partial / name) for name in (_STATE, _TENSORS)}
            (partial / _MANIFEST).write_text(json.dumps({"version": VERSION, "sha256": sums}))
        return target

    def prune(self, keep: int) -> None:
        """Leave the newest checkpoint of each of the last `keep` steps."""
        paths = self.paths()
        kept = list({step: path for (step, _), path in paths.items()}.values())[-keep:]
        for path in set(paths.values()).difference(kept):
            with suppress(OSError):  # renamed first, so that a kill leaves no half of one
                path.rename(path.with_name(f".{path.name}.partial"))
        remove_partials(self._folder)

    def read_newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are moved aside, with a warning."""
        remove_partials(self._folder)
        damaged: dict[Path, _Damaged] = {}
        for path in reversed(self.paths().values()):
            try:
                checkpoint = read_checkpoint(path)
            except _Damaged as damage:
                damaged[path] = damage
                continue
            for bad, found in damaged.items():
                aside = move_aside(bad, "damaged").name
                warn(f"{found} It is now {aside}. Falling back to {path.name}.")
            return checkpoint
        if damaged:
            lines = "".join(f"\n  {each}" for each in damaged.values())
            raise CheckpointError(
                f"Every checkpoint is damaged:{lines}\n"
                "Bring one back from a copy, or start again (--restart, or another folder)."
            )
        return None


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
        case {"version": int(version)} if version > VERSION:
            raise CheckpointError(
                f"{path.parent} has format version {version}, and this stoker reads up to "
                f"{VERSION}. Upgrade stoker."
            )
        case {"version": 1, "sha256": dict(sums)}:
            return sums
    raise _Damaged(path.parent, f"{path.name} lacks the version or the checksums")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
