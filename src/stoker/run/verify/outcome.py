"""`Outcome`: all that a trial of a script did, from its records and from the files that it left."""

import json
import pickletools
import re
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stoker.run.folder import RunFolder
from stoker.run.verify.records import Fingerprints, StepRecord
from stoker.run.verify.scratch import Scratch

_WEIGHT_SUFFIXES = {".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".npy", ".npz"}
# Of these, equal weights may give other bytes. Where two unbroken runs agree, a resume must too.
_EXPORT_SUFFIXES = {".pkl", ".pickle", ".joblib", ".onnx", ".h5", ".gguf", ".msgpack", ".nnue"}
_NOT_COMPARED = ("step", "seconds", "lr")  # stoker logs these; the optimizer's state has `lr`
_WARNING = re.compile(r"(?m)^\S+ \S+ Warning: (.*)")


@dataclass
class Outcome:
    steps: list[list[StepRecord]] = field(default_factory=list)  # by step, then by rank
    error: str | None = None  # how the script failed, with the end of its output
    weight_files: Fingerprints = field(default_factory=dict)
    exports: Fingerprints = field(default_factory=dict)  # results that may also hold a time
    other_files: Fingerprints = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def was_stopped(self) -> bool:
        """Whether the recorder ended it, rather than the script itself."""
        return bool(self.steps) and self.steps[-1][0].is_stop

    def read_files(self, scratch: Scratch, working: Path) -> None:
        """Add the metrics, warnings and output files that the script has left."""
        records = [ranks[0] for ranks in self.steps]
        folders = [RunFolder(Path(path)) for path in dict.fromkeys(r.folder for r in records)]
        rows = {(str(folder), row["step"]): row for folder in folders for row in _rows(folder)}
        for record in records:
            row = rows.get((record.folder, record.number), {})
            record.logged = {name: repr(row[name]) for name in row if name not in _NOT_COMPARED}
        logs = (each.log.read_text(errors="replace") for each in folders if each.log.exists())
        self.warnings = list(dict.fromkeys(_WARNING.findall("".join(logs))))
        own = [
            path
            for each in folders
            for path in (each.log, each.metrics, each.checkpoints, each.tensorboard, each.lock_file)
        ]
        start = scratch.inside(working)
        self.weight_files, self.exports, self.other_files = {}, {}, {}  # a start may remove some
        for path in scratch.written_files():
            if "__pycache__" not in path.parts and not any(map(path.is_relative_to, own)):
                base = start if path.is_relative_to(start) else scratch.tree
                self._add_file(str(path.relative_to(base)), path)

    def _add_file(self, name: str, path: Path) -> None:
        if not _has_weights(path):
            files = self.exports if path.suffix in _EXPORT_SUFFIXES else self.other_files
            is_pickle = path.suffix in (".pkl", ".pickle")
            files[name] = _of_pickle(path.read_bytes()) if is_pickle else _fingerprint(path)
            return
        self.weight_files[name] = _fingerprint(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                for member in (each for each in archive.namelist() if each.endswith("/data.pkl")):
                    self.exports[f"{name} (besides its tensors)"] = _of_pickle(archive.read(member))


def _rows(folder: RunFolder) -> list[dict[str, object]]:
    lines = folder.metrics.read_text().split("\n")[:-1] if folder.metrics.exists() else []
    return list(map(json.loads, lines))


def _has_weights(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".tar")).suffix in _WEIGHT_SUFFIXES  # model.pth.tar


def _of_pickle(data: bytes) -> str:
    """Of the set of its numbers and texts, as its bytes also say which of them are one object."""
    with suppress(ValueError):
        operations = pickletools.genops(data)  # which runs none of them
        values = {
            ascii(value)
            for operation, value, _ in operations
            if value is not None and not operation.name.endswith(("GET", "PUT", "FRAME"))
        }
        data = "\n".join(sorted(values)).encode()
    return str(zlib.crc32(data))


def _fingerprint(path: Path) -> str:
    """Of the tensors alone, where the rest of a format may differ between equal files."""
    if _has_weights(path) and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        return str(sorted(m.CRC for m in members if re.search(r"/data/\d+$|\.npy$", m.filename)))
    checksum = 0
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            file.seek(min(8 + int.from_bytes(file.read(8), "little"), path.stat().st_size))
        for block in iter(partial(file.read, 1 << 20), b""):
            checksum = zlib.crc32(block, checksum)
    return str(checksum)
