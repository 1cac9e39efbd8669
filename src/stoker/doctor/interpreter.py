"""Run probes in a child process, so that a crash or a hang is only a finding."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from stoker.errors import ConfigError, SetupError

_PROBES = Path(__file__).with_name("probes.py")
_OUTPUT_BYTES = 1 << 16  # kept from the end of a probe's output

Facts = dict[str, Any]


@dataclass(frozen=True)
class ProbeResult:
    facts: Facts  # all that the probe learned, even if it then failed
    error: str | None  # an exception, a crash or the time limit, in one line
    output: str = ""


@dataclass(frozen=True)
class Interpreter:
    path: str
    timeout: float  # seconds for each probe
    _running: set[subprocess.Popen[bytes]] = field(default_factory=set, compare=False)

    @classmethod
    def find(cls, name: str | None, timeout: float) -> Self:
        """`name` is a Python program, its environment's folder, a command, or None for this one."""
        if name is None:
            return cls(sys.executable, timeout)
        inside = ("bin/python", "Scripts/python.exe", "python.exe")
        for candidate in (name, *(str(Path(name, each)) for each in inside)):
            if found := shutil.which(candidate):
                # Not resolved: a venv's Python is a link, and its target is outside the venv.
                return cls(str(Path(found).absolute()), timeout)
        raise ConfigError(f"{name}: expected a Python program, or an environment with one in it.")

    def probe(self, name: str, *arguments: str) -> ProbeResult:
        """Run the function `name` of probes.py, which writes only to a scratch folder."""
        with _scratch_folder() as scratch:
            answers, printed = Path(scratch, "answers"), Path(scratch, "printed")
            answers.touch()
            command = [self.path, "-B", str(_PROBES), str(answers), name, *arguments]
            ending = self._run(command, scratch, printed)
            facts: Facts = {}
            for line in answers.read_text("utf-8").split("\n")[:-1]:
                facts |= json.loads(line)
            with printed.open("rb") as file:
                file.seek(max(printed.stat().st_size - _OUTPUT_BYTES, 0))
                output = file.read().decode(errors="replace")
        if "error" in facts:  # it is None if the probe succeeded
            return ProbeResult(facts, facts["error"], output)
        last_line = output.strip().rpartition("\n")[2][:200]
        return ProbeResult(facts, f"{ending}: {last_line}" if last_line else ending, output)

    def stop(self) -> None:
        """End the probes that other threads are waiting for."""
        for child in list(self._running):
            _kill(child)

    def _run(self, command: list[str], scratch: str, printed: Path) -> str:
        with printed.open("wb") as file:
            try:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    env=os.environ | _probe_variables(scratch),
                    start_new_session=True,
                )
            except OSError as error:
                return f"could not start ({error.strerror})"
        self._running.add(child)
        try:
            return _describe_exit(child.wait(self.timeout))
        except subprocess.TimeoutExpired:
            return f"gave no answer within {self.timeout:g} s"
        finally:
            _kill(child)
            child.wait()
            self._running.discard(child)


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="stoker-doctor-", ignore_cleanup_errors=True)
    except OSError as error:
        raise SetupError(
            f"Could not make a temporary folder: {error.strerror}. Free some space, or set TMPDIR."
        ) from error


def _probe_variables(scratch: str) -> dict[str, str]:
    """Keep libraries' caches out of the user's folders, and the libraries off the network."""
    caches = ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
    return dict.fromkeys(caches, scratch) | {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"}


def _kill(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        with suppress(OSError):
            if sys.platform == "win32":
                child.kill()
            else:
                os.killpg(child.pid, signal.SIGKILL)  # with its own child processes


def _describe_exit(status: int) -> str:
    with suppress(ValueError):
        return f"crashed with {signal.Signals(-status).name}"
    return f"ended early with status {status}"
