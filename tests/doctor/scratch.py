"""Scratch environments for the doctor to examine and repair."""

import base64
import hashlib
import json
import os
import sysconfig
import venv
import zipfile
from pathlib import Path

from click.testing import CliRunner

from stoker.cli import main

# Enough of torch for the step that the doctor tries, at a hundredth of the cost of its import.
TINY_TORCH = """\
from types import SimpleNamespace

__version__ = "2.13.0"
version = SimpleNamespace(cuda=None)
cuda = SimpleNamespace(is_available=lambda: False)

class Tensor:
    def __init__(self, value): self.value = value
    def __add__(self, other): return Tensor(self.value + other)
    def __lt__(self, other): return Tensor(self.value < other)
    def abs(self): return Tensor(abs(self.value))
    def item(self): return self.value
    def all(self): return self
    mean = all

def zeros(*size, **options): return Tensor(0.0)
def ones_like(tensor): return Tensor(1.0)
"""
OPTIMIZER = """\
class AdamW8bit:
    def __init__(self, parameters, lr): (self.weights,), self.lr = parameters, lr
    def step(self): {}
"""
STEPS = "self.weights.value -= self.lr"


class Scratch:
    def __init__(self, folder):
        venv.create(folder, symlinks=os.name != "nt")
        self.folder = folder
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        self.python = Path(sysconfig.get_path("scripts", "venv", {"base": folder}), "python")

    def write(self, files):
        for name, content in files.items():
            (self.site / name).parent.mkdir(parents=True, exist_ok=True)
            (self.site / name).write_bytes(content.encode())

    def pretend_to_be_windows(self):
        self.write({"windows.pth": "import platform; platform.system = lambda: 'Windows'\n"})

    def doctor(self, *options):
        """The command's result, and its findings."""
        arguments = ["doctor", "--json", "--python", str(self.folder), *map(str, options)]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return result, json.loads(result.stdout)["findings"] if result.stdout else []

    def contents(self):
        """Every file with its hash, and every folder."""
        return {
            path: path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
            for path in self.folder.rglob("*")
            if not path.is_symlink()
        }


def tiny_release(version, *, start="", step=STEPS, more=()):
    """The files of a stand-in for bitsandbytes, with a true RECORD."""
    info = f"bitsandbytes-{version}.dist-info"
    files = {
        "bitsandbytes/__init__.py": start,
        "bitsandbytes/optim.py": OPTIMIZER.format(step),
        "bitsandbytes/libbitsandbytes_cpu.so": version,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: bitsandbytes\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **dict(more),
    }
    lines = [f"{info}/RECORD,,\n"]
    for name, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content.encode()).digest())
        lines.append(f"{name},sha256={digest.decode().rstrip('=')},{len(content)}\n")
    return files | {f"{info}/RECORD": "".join(lines)}


def write_wheel(folder, version, **behaviour):
    with zipfile.ZipFile(folder / f"bitsandbytes-{version}-py3-none-any.whl", "w") as wheel:
        for name, content in tiny_release(version, **behaviour).items():
            wheel.writestr(name, content)


def codes(findings, check="bitsandbytes"):
    return [finding["code"] for finding in findings if finding["check"] == check]
