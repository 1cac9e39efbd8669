"""Whole `stoker train` runs on the demo's games, each in a process of its own. Linux only."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

TEN_BUCKETS = [0, 1, 2, 3, 4, 4, 5, 5, *[6] * 4, *[7] * 4, *[8] * 8, *[9] * 8]
MODERN = (
    "model={hidden: 1024, activation: crelu, pairwise: true, mirror: true, layers: [16, 32]}",
    f"model.king_buckets={TEN_BUCKETS}",
    "model.output_buckets=8",
    "optim.lr=3e-3",
)
NETS = {
    "H=256": ("model.hidden=256",),
    "H=1024": ("model.hidden=1024",),
    "modern": MODERN,
    "threats": (*MODERN, "model.threats=60144"),
}
_CORES = sorted(os.sched_getaffinity(0))


@dataclass
class Trained:
    folder: Path
    peak_bytes: int
    output: str

    @property
    def positions_a_second(self) -> float:
        """From the first row of the log to the last, so with validation but without the start."""
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        first, *_, last = (row for row in rows if "loss" in row)
        return (last["samples"] - first["samples"]) / (last["seconds"] - first["seconds"])


def train(
    scratch: Path,
    settings: Sequence[str],
    steps: int,
    *,
    threads: int = 1,
    processes: int = 1,
    python: str | Path = sys.executable,
    module: str = "stoker",
    first_core: int = 0,
) -> Trained:
    """All threads, the loader's too, are held to as many cores as there are training threads."""
    folder = Path(mkdtemp(dir=scratch)) / "run"
    command = [python, "-m", module, "train", "nnue-demo", "data.batch_size=16384", *settings]
    command += [f"train.steps={steps}", f"run.dir={folder}", f"run.threads={threads}"]
    command += ["run.device=cpu", "run.log_every=5", "export.allow_overflow=true"]
    process = subprocess.Popen(
        command + ["--nproc", str(processes)] * (processes > 1),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, _CORES[first_core:][: threads * processes]),
    )
    with process.stdout:
        output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit(output)
    return Trained(folder, usage.ru_maxrss * 1024, output)
