"""The Python environment under examination."""

import shutil
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from stoker.doctor.findings import Finding, shell_line
from stoker.doctor.interpreter import Interpreter
from stoker.errors import SetupError

_MIN_PYTHON = (3, 11)


@dataclass(frozen=True)
class Environment:
    python: Interpreter
    version: tuple[int, ...]
    system: str  # as the platform module names it
    machine: str
    bits: int
    site: str  # where pip installs
    user_site: str | None
    modules: list[str]  # the installed ones among those that the doctor checks

    @classmethod
    def of(cls, python: Interpreter) -> Self:
        result = python.probe("python")
        if result.error:
            raise SetupError(f"{python.path} is not a working Python 3.8 or later: {result.error}")
        facts = {name: value for name, value in result.facts.items() if name != "error"}
        return cls(python, tuple(facts.pop("version")), **facts)

    def pip(self, action: str, *arguments: str) -> list[str]:
        """The command that runs pip for this environment, which may have none of its own."""
        if "pip" not in self.modules and find_spec("pip"):
            return [sys.executable, "-m", "pip", "--python", self.python.path, action, *arguments]
        if "pip" not in self.modules and shutil.which("uv"):
            return ["uv", "pip", action, "--python", self.python.path, *arguments]
        return [self.python.path, "-m", "pip", action, *arguments]

    def doctor_command(self, *options: str) -> str:
        target = [] if self.python.path == sys.executable else ["--python", self.python.path]
        return shell_line("stoker", "doctor", *target, *options)

    def finding(self) -> Finding:
        version = ".".join(map(str, self.version))
        detail = f"{version} on {self.system} {self.machine}, at {self.python.path}"
        if self.bits != 64:
            fix = "make the environment again with a 64-bit Python"
            return Finding("python", "fail", f"{detail}\ntorch needs 64 bits", "32-bit", fix)
        if self.version < _MIN_PYTHON:
            detail += "\ntoo old for stoker itself, which needs 3.11"
        return Finding("python", "ok", detail)
