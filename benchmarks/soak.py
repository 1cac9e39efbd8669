"""Whether a long `stoker train` leaks memory, threads or file handles.

The run goes through files of several formats again and again, and validates and saves often.
"""

import argparse
import gzip
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.chess_data import write_file
from stoker.terminal import format_table

FORMATS = ("binpack", "viri", "bullet", "text")
POSITIONS = 100_000  # in each file
CHECKPOINT_EVERY = 50
SETTINGS = {
    "recipe": "nnue",
    "run": {"dir": "run", "checkpoint_every": CHECKPOINT_EVERY, "log_every": 1},
    "data": {
        "train": "data",
        "batch_size": 4096,
        "shuffle_buffer": POSITIONS,  # far less than the data, so that files are always being read
        "validation_positions": 8192,
    },
    "model": {"hidden": 64},
    "train": {"steps": 10**9, "validate_every": 25},
}


class Sample(NamedTuple):
    megabytes: float
    threads: int
    handles: int


# From the early part to the late one. A compressed file is open for most of each epoch.
ALLOWED_GROWTH = Sample(megabytes=16, threads=0, handles=1)
LABELS = ("resident memory, MB", "threads", "file handles")


def write_inputs(folder: Path) -> None:
    (folder / "data").mkdir()
    for format in FORMATS:
        path = write_file(folder / "data" / format, format, POSITIONS)
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes(), compresslevel=1))
    (folder / "soak.yaml").write_text(json.dumps(SETTINGS))


def take_sample(process: psutil.Process) -> Sample:
    handles = process.num_handles() if psutil.WINDOWS else process.num_fds()
    return Sample(process.memory_info().rss / 1e6, process.num_threads(), handles)


def watch(folder: Path, seconds: float) -> list[Sample]:
    """Samples at even intervals, from the run's first checkpoint on."""
    command = [sys.executable, "-m", "stoker", "train", "soak.yaml"]
    output, samples = folder / "output.txt", []
    with output.open("wb") as log, psutil.Popen(command, cwd=folder, stderr=log) as process:

        def is_running_after(pause: float) -> bool:
            try:
                process.wait(pause)
            except psutil.TimeoutExpired:
                return True
            raise SystemExit(f"The run ended by itself:\n{output.read_text()[-2000:]}")

        try:
            while is_running_after(0.2) and not any(folder.glob("run/checkpoints/step-*")):
                pass
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and is_running_after(seconds / 500):
                samples.append(take_sample(process))
        finally:
            if process.poll() is None:
                process.terminate()
    return samples


def typical(samples: list[Sample]) -> Sample:
    """Medians, which pass over what a checkpoint or a validation holds for a moment."""
    return Sample(*map(statistics.median_low, zip(*samples, strict=True)))


def describe_work(folder: Path) -> str:
    rows = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    last = json.loads(rows[-1])
    return (
        f"{last['step']:,} steps, about {last['samples'] / (2 * len(FORMATS) * POSITIONS):,.0f} "
        f"epochs, {last['step'] // CHECKPOINT_EVERY:,} checkpoints, "
        f"{sum('val_loss' in row for row in rows):,} validations"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1.0)
    seconds = 60 * parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        samples = watch(Path(scratch), seconds)
        print(describe_work(Path(scratch)))
    fifth = len(samples) // 5  # the first lets pools and caches fill
    early, late = typical(samples[fifth : 2 * fifth]), typical(samples[-fifth:])
    rows = [["", "second fifth", "last fifth", "growth", "goal", ""]]
    for label, before, after, allowed in zip(LABELS, early, late, ALLOWED_GROWTH, strict=True):
        figures = [f"{before:.0f}", f"{after:.0f}", f"{after - before:+.0f}", f"<= {allowed}"]
        rows.append([label, *figures, "met" if after - before <= allowed else "LEAK"])
    print(format_table(rows, right=range(1, 5)))
    sys.exit(any(row[-1] == "LEAK" for row in rows))


if __name__ == "__main__":
    main()
