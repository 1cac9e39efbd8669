"""The patch that lets 0.35.0 load a DLL on Windows, for trainers that are pinned to it.

That release looks only for Linux libraries, and passes ctypes a Path, which Windows refuses.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stoker.doctor.bnb.install import Install
from stoker.writing import write_atomically

RELEASE = "0.35.0"
DLL = "bitsandbytes/libbitsandbytes_cuda116.dll"


@dataclass(frozen=True)
class _Edit:
    name: str
    original: str  # SHA-256
    patched: str
    change: Callable[[bytes], bytes]


def _pass_path_as_str(source: bytes) -> bytes:
    return source.replace(b"(binary_path)", b"(str(binary_path))")


def _skip_detection(source: bytes) -> bytes:
    """Append a definition that replaces the original, so that no line has to be found."""
    return source + (
        b"\n\n# Added by `stoker doctor --fix`. `stoker doctor --undo` removes it.\n"
        b'def evaluate_cuda_setup():\n    return "%b"\n' % Path(DLL).name.encode()
    )


_EDITS = [
    _Edit(
        "bitsandbytes/cextension.py",
        "e9217646ac43e5ebf461dc2549f9fea47be677a72299e0977830c391b9984e23",
        "1388c7b10f8e2fb023b19a4083c27e4058123a56051930fb341f17739129dc92",
        _pass_path_as_str,
    ),
    _Edit(
        "bitsandbytes/cuda_setup/main.py",
        "194047a3c626ba815eb1e7457bb5227ea30cfb5707edbe5a00ff338523d9de2c",
        "8cfb2832a9e2e469a4fdaeaa0cd66d6d75f0362a7c09ceb41678296954a508a4",
        _skip_detection,
    ),
]
_CHANGED_FILES = {DLL, *(edit.name for edit in _EDITS)}


def sha256(path: Path) -> str | None:
    """None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def applies_to(install: Install) -> bool:
    return install.version == RELEASE and install.environment.system == "Windows"


def is_applied(site: Path) -> bool:
    return all(sha256(site / edit.name) == edit.patched for edit in _EDITS)


def is_only_change(install: Install) -> bool:
    """Whether the install differs from its release by this patch, and by nothing else."""
    changed = set(install.files.get("changed", ()))
    return changed == _CHANGED_FILES and is_applied(Path(install.files["site"]))


def unknown_files(site: Path) -> list[Path]:
    """The files to edit that are neither as released nor as patched."""
    known = {site / edit.name: (edit.original, edit.patched) for edit in _EDITS}
    return [path for path, hashes in known.items() if sha256(path) not in hashes]


def apply(site: Path, dll: Path) -> None:
    write_atomically(site / DLL, dll.read_bytes())
    for edit in _EDITS:
        path = site / edit.name
        if sha256(path) == edit.original:
            write_atomically(path, edit.change(path.read_bytes()))
