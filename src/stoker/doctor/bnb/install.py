"""A bitsandbytes install as the probes found it, and the release that could replace it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from packaging.version import InvalidVersion, Version

from stoker.doctor.environment import Environment
from stoker.doctor.interpreter import Facts, ProbeResult

FIRST_WITH_CPU_OPTIMIZERS = (0, 50)

# Each release with the oldest Python and torch that its metadata allows, the best first.
_RELEASES = [
    ("0.50.2", (3, 10), (2, 4)),
    ("0.48.2", (3, 9), (2, 3)),
    ("0.45.5", (3, 8), (2, 0)),
]
_PLATFORMS = {
    ("Linux", "x86_64"),
    ("Linux", "aarch64"),
    ("Windows", "AMD64"),
    ("Windows", "x86_64"),
    ("Darwin", "arm64"),
}


@dataclass(frozen=True)
class Install:
    environment: Environment
    files: Facts
    step: ProbeResult

    @classmethod
    def examine(cls, environment: Environment) -> Self:
        python = environment.python
        return cls(environment, python.probe("bnb_files").facts, python.probe("bnb_step"))

    @property
    def version(self) -> str:
        return self.files.get("version") or "a copy that pip didn't install"

    @property
    def release(self) -> tuple[int, ...] | None:
        return _release(self.files.get("version", ""))

    @property
    def has_gpu(self) -> bool:
        return bool(self.step.facts.get("device", "cpu") != "cpu")

    @property
    def has_wheels(self) -> bool:
        return (self.environment.system, self.environment.machine) in _PLATFORMS

    @property
    def shadow(self) -> Path | None:
        """A copy that Python imports instead of the one that pip installed."""
        if self.files.get("is_editable") or not self.files.get("folder"):
            return None
        folder = Path(self.files["folder"])
        site = self.files.get("site", self.environment.site)
        return None if folder.resolve() == Path(site, "bitsandbytes").resolve() else folder

    @property
    def working_release(self) -> str | None:
        """The best release for this Python, torch and device, if there is one."""
        torch = _release(self.step.facts.get("torch", ""))
        if torch is None or not self.has_wheels:
            return None
        for name, min_python, min_torch in _RELEASES:
            fits = self.environment.version >= min_python and torch >= min_torch
            if fits and (self.has_gpu or Version(name).release >= FIRST_WITH_CPU_OPTIMIZERS):
                return name
        return None

    @property
    def replacement(self) -> str | None:
        """The release to install, unless that would only bring the same files again."""
        is_intact = self.files.get("libraries") and not self.files.get("changed")
        is_same = self.version == self.working_release and not self.files.get("is_editable")
        return None if is_intact and is_same else self.working_release

    @property
    def site(self) -> Path:
        """The folder to install into. An install that other environments share is left alone."""
        own, user = self.environment.site, self.environment.user_site
        return Path(user if user and self.files.get("site") == user else own)

    def install_command(self, release: str) -> list[str]:
        """With --no-deps, pip can't touch torch."""
        missing = [name for name in ("numpy", "packaging") if name not in self.environment.modules]
        is_own = Path(self.files.get("site", self.site)) == self.site
        options = ["--no-deps", "--force-reinstall" if is_own else "--ignore-installed"]
        options += [] if self.site == Path(self.environment.site) else ["--user"]
        return self.environment.pip(
            "install", *options, "--only-binary=:all:", f"bitsandbytes=={release}", *missing
        )


def _release(version: str) -> tuple[int, ...] | None:
    try:
        return Version(version).release
    except InvalidVersion:
        return None
