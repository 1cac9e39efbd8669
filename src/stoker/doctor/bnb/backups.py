"""Copies of an install from before each repair, kept beside it in .stoker-backups/1, 2, ...

A backup holds each file under its SHA-256, and a manifest. Until the repair has been checked,
the manifest's `after` is null, so one that was interrupted can always be undone.
"""

import csv
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from stoker.doctor.bnb.patch import sha256
from stoker.errors import SetupError
from stoker.writing import atomic_path, write_atomically

_FOLDER = ".stoker-backups"
_MANIFEST = "manifest.json"


class _Manifest(BaseModel):
    version: Literal[1] = 1
    release: str
    before: dict[str, str]  # each file's path in the site folder, and its SHA-256
    after: dict[str, str] | None = None


@dataclass(frozen=True)
class Backup:
    folder: Path
    manifest: _Manifest

    @classmethod
    def latest(cls, site: Path) -> Self | None:
        numbers = [int(path.name) for path in (site / _FOLDER).glob("*") if path.name.isdecimal()]
        if not numbers:
            return None
        folder = site / _FOLDER / str(max(numbers))
        return cls(folder, _read_manifest(folder / _MANIFEST))

    @classmethod
    def take(cls, site: Path, release: str) -> Self:
        latest = cls.latest(site)
        if latest and latest.manifest.after is None:
            return latest  # it holds the install as it was before the repair that was interrupted
        folder = site / _FOLDER / str(int(latest.folder.name) + 1 if latest else 1)
        with atomic_path(folder) as partial:
            partial.mkdir()
            manifest = _Manifest(release=release, before=_hash_files(site))
            for name, digest in manifest.before.items():
                shutil.copy2(site / name, partial / digest)
            (partial / _MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
        return cls(folder, manifest)

    @property
    def site(self) -> Path:
        return self.folder.parent.parent

    def confirm(self) -> None:
        """Record that the repair worked, and the files' hashes after it."""
        self._record(_hash_files(self.site))

    def changed_since(self) -> list[str]:
        """The files that changed after the repair. Restoring would discard those changes."""
        if self.manifest.after is None:
            return []
        differing = _hash_files(self.site).items() ^ self.manifest.after.items()
        return sorted({name for name, _ in differing if "__pycache__" not in name})

    def restore(self) -> None:
        """Restore the exact bytes, remove the files added since, and then remove this backup."""
        before, now = self.manifest.before, _hash_files(self.site)
        differing = {name: digest for name, digest in before.items() if now.get(name) != digest}
        for name, digest in differing.items():
            if sha256(self.folder / digest) != digest:
                raise SetupError(
                    f"{self.folder}: its copy of {name} is damaged, so nothing was restored. "
                    f"Install bitsandbytes {self.manifest.release} again with pip."
                )
        self._record(None)
        for name, digest in differing.items():
            with atomic_path(self.site / name) as partial:
                shutil.copy2(self.folder / digest, partial)
        for name in now.keys() - before.keys():
            _remove_file(self.site / name, self.site)
        # Renamed first, so that a half-removed backup is never taken for a complete one.
        shutil.rmtree(self.folder.rename(self.folder.with_suffix(f".used{os.getpid()}")))
        with suppress(OSError):
            self.folder.parent.rmdir()

    def _record(self, after: dict[str, str] | None) -> None:
        manifest = self.manifest.model_copy(update={"after": after})
        write_atomically(self.folder / _MANIFEST, manifest.model_dump_json(indent=1))


def _read_manifest(path: Path) -> _Manifest:
    try:
        return _Manifest.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        if isinstance(error, ValidationError) and error.errors()[0]["loc"] == ("version",):
            raise SetupError(f"{path} was written by a newer stoker. Use that one.") from None
        raise SetupError(
            f"{path} is missing or damaged. Move its folder away, and repair bitsandbytes with pip."
        ) from error


def _hash_files(site: Path) -> dict[str, str]:
    """The SHA-256 of each file of the package, its metadata and its RECORD, such as scripts."""
    folders = [site / "bitsandbytes", *site.glob("bitsandbytes-*.dist-info")]
    names = {path.relative_to(site).as_posix() for each in folders for path in each.rglob("*")}
    for record in site.glob("bitsandbytes-*.dist-info/RECORD"):
        rows = csv.reader(record.read_text("utf-8", "replace").splitlines())
        names.update(row[0] for row in rows if row)
    return {name: digest for name in sorted(names) if (digest := sha256(site / name))}


def _remove_file(path: Path, site: Path) -> None:
    """Empty folders go too: Python would import one as a package, or list it as a release."""
    path.unlink()
    with suppress(OSError):
        for folder in takewhile(lambda folder: folder != site, path.parents):
            folder.rmdir()
