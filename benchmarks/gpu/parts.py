"""The parts of `python -m benchmarks.gpu`. Each prints its rows as lines of JSON."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.gpu.training import Row, training
from benchmarks.optimizer import BITSANDBYTES, FUSED, layouts, make_steps
from benchmarks.timing import median_seconds
from stoker import native
from stoker.native.gpu import choices
from stoker.nnue.kernels import sparse_gpu
from stoker.nnue.train.gpu_step import takes_gpu_step
from stoker.optim import gpu
from stoker.run.recipe.recipe import load_recipe


def paths(device: torch.device) -> Iterator[Row]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else native.load().isa
    yield "Device", f"{name}, torch {torch.__version__}", ""
    for kernel in (sparse_gpu.KERNEL, gpu.KERNEL):
        kernel.choice(device)
    takes_gpu_step(load_recipe("nnue-demo", "model.hidden=256").config, device)
    for choice in choices():
        path = f"Triton {choice.triton_version}" if choice.triton_version else "not Triton"
        yield f"{choice.kernel}: path", choice.problem or path, "Triton"
    if any(choice.problem for choice in choices()):
        sys.exit(1)


def tests(device: torch.device) -> Iterator[Row]:
    """Only the files that have such tests, as others import packages that may be missing."""
    files = [
        path
        for path in sorted(Path("tests").rglob("test_*.py"))
        if re.search(r"mark\.(gpu|triton)\b", path.read_text("utf-8"))
    ]
    chosen = ["-m", "gpu or triton"] if device.type == "cuda" else ["-k", "self_check_passes"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", *chosen, *files]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    yield "Tests", child.stdout.splitlines()[-1], "none failed"
    if child.returncode:
        sys.exit(child.stdout)


def optimizer(device: torch.device) -> Iterator[Row]:
    for title, shapes in layouts(30_000_000 if device.type == "cuda" else 1 << 16).items():
        _, steps = make_steps(shapes, device)
        seconds = median_seconds(steps, rounds=15)
        ours = next(value for name, value in seconds.items() if name.startswith("stoker"))
        yield f"AdamW8bit, {title}", f"{1e3 * ours:.3g} ms a step", ""
        for peer, goal in ((FUSED, "at least 1x"), (BITSANDBYTES, "")):
            if peer in seconds:
                yield f"  against {peer}", f"{seconds[peer] / ours:.2f}x as fast", goal


def resume(device: torch.device) -> Iterator[Row]:
    exact = {name: _resumes_exactly(device, name) for name in ("adamw", "adamw8bit")}
    for name, is_exact in exact.items():
        yield f"Resumed NNUE weights, {name}", "identical" if is_exact else "different", "identical"
    if not all(exact.values()):
        sys.exit(1)


def _resumes_exactly(device: torch.device, optimizer: str) -> bool:
    """Train, take away all that came after the middle checkpoint, and give the command again."""
    half = 100 if device.type == "cuda" else 3
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "run")
        command = [sys.executable, "-m", "stoker", "train", "nnue-demo", f"run.dir={folder}"]
        command += [f"run.device={device}", f"run.checkpoint_every={half}"]
        command += [f"train.steps={2 * half}", f"optim.name={optimizer}"]
        _train(command)
        model = folder / "model.safetensors"
        unbroken = model.read_bytes()
        model.unlink()
        shutil.rmtree(max(path for path in (folder / "checkpoints").iterdir() if path.is_dir()))
        return f"from step {half}" in _train(command) and model.read_bytes() == unbroken


def _train(command: list[str]) -> str:
    child = subprocess.run(command, capture_output=True, text=True)
    if child.returncode:
        sys.exit(child.stderr)
    return child.stderr


if __name__ == "__main__":
    parts = {part.__name__: part for part in (paths, tests, training, optimizer, resume)}
    rows = sys.stdout
    with redirect_stdout(sys.stderr):
        for row in parts[sys.argv[1]](torch.device(sys.argv[2])):
            print(json.dumps(row), file=rows, flush=True)
