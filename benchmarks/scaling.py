"""Whether ten times the input takes about ten times the CPU time, and streams in flat memory.

Each job has a process of its own, which may open only as many files as macOS allows by default.
For Linux.
"""

import argparse
import gc
import gzip
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.chess_data import write_file
from stoker import load_weights, save_weights, shard
from stoker.nnue import BatchLoader
from stoker.run.folder import RunFolder
from stoker.run.logs import MetricsLog
from stoker.terminal import format_count, format_table
from tests.esm.commands import stoker
from tests.esm.tiny import random_proteins, save_tiny_model, write_fasta, write_labelled_table

MOST_TIME_RATIO = 15  # linear is 10, and quadratic 100
OPEN_FILES = 256
SHUFFLE_BUFFER = 1 << 19
BATCH = 32  # of the sharded loaders


class Job(NamedTuple):
    """Both functions take the size, and work in the current folder."""

    size: int
    prepare: Callable[[int], object] | None
    work: Callable[[int], object]
    megabytes: int | None = None  # that its peak may grow by, if it streams


def command(arguments: str) -> Callable[[int], object]:
    return lambda _: stoker(*arguments.split())


def write_games(positions: int) -> None:
    write_file(Path("data"), "binpack", positions)


def write_files(count: int, compress: Callable[[bytes], bytes] = bytes) -> None:
    """Each is long enough to be read in several goes, and so to be left open between them."""
    first = write_file(Path("first"), "bullet", 20_000)
    first.write_bytes(compress(first.read_bytes()))
    Path("data").mkdir()
    for number in range(count):
        Path("data", str(number)).hardlink_to(first)


def read_epoch(_: int) -> None:
    with BatchLoader("data", 16384, shuffle_buffer=SHUFFLE_BUFFER) as loader:
        deque(loader, maxlen=0)


def read_weighted(count: int) -> None:
    """Every batch draws from every entry, so the number of batches is held still."""
    files, weights = sorted(Path("data").iterdir()), [1] * count
    with BatchLoader(files, 16384, weights=weights, shuffle_buffer=SHUFFLE_BUFFER) as loader:
        for _ in range(50):
            loader.next_batch("cpu")


def model_of(tensors: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(tensors // 2)))


def save_model(tensors: int) -> None:
    save_weights(model_of(tensors), "model.safetensors")


def load_model(tensors: int) -> None:
    load_weights(model_of(tensors), "model.safetensors")


def write_sequences(count: int) -> None:
    save_tiny_model(Path("model"))
    write_fasta(Path("input"), random_proteins([50] * count))


def write_rows(count: int) -> None:
    save_tiny_model(Path("model"))
    write_labelled_table(Path("input"), count)


def sharded(length: int, shuffle: bool = True) -> Any:
    return shard(DataLoader(range(length), BATCH, shuffle), rank=0, world_size=4)


def stop_near_the_end(length: int) -> None:
    batches = sharded(length)
    deque(islice(batches, len(batches) - 2), maxlen=0)
    Path("state.json").write_text(json.dumps(batches.state_dict()))


def resume(length: int) -> None:
    batches = sharded(length)
    batches.load_state_dict(json.loads(Path("state.json").read_text()))
    deque(batches, maxlen=0)


def write_metrics(steps: int) -> None:
    with Path("metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            row = {"step": step, "samples": 64 * step, "seconds": step / 7, "loss": 1 / step}
            print(json.dumps(row), file=file)


def reopen_metrics(steps: int) -> None:
    log = MetricsLog()
    log.open(RunFolder(Path()), steps)
    log.close()


EMBED = command("esm embed input -o out.npz --model model")
FINE_TUNE = command(
    "train esm-finetune data.train=input model.name=model run.threads=1 train.epochs=1"
)
CONVERT = command("nnue convert data -o out --to bullet")
SHUFFLE = command("nnue shuffle data -o out --memory 8")
INFO = command("nnue info data")  # its hashes of boards are bounded, at 34 MB and a copy
# Each streaming job starts from a size that fills its buffers. A block of binpack decodes to 12 MB.
JOBS = {
    "positions: an epoch": Job(3_000_000, write_games, read_epoch, 32),
    "positions: info": Job(3_000_000, write_games, INFO, 64),
    "positions: convert": Job(500_000, write_games, CONVERT, 32),
    "positions: shuffle": Job(1_000_000, write_games, SHUFFLE, 32),
    "files: an epoch": Job(300, write_files, read_epoch, 32),
    "files: info": Job(100, write_files, INFO, 64),
    "files: gzip": Job(50, partial(write_files, compress=gzip.compress), read_epoch, 32),
    "files: weighted, 50 batches": Job(50, write_files, read_weighted),
    "tensors: save": Job(4000, None, save_model),
    "tensors: load": Job(4000, save_model, load_model),
    "tensors: list": Job(4000, save_model, command("weights model.safetensors")),
    "sequences: embed": Job(2000, write_sequences, EMBED, 8),
    "rows: embed": Job(2000, write_rows, EMBED, 8),
    "rows: fine-tune": Job(300, write_rows, FINE_TUNE),
    "samples: shard": Job(200_000, None, lambda size: deque(sharded(size, False), maxlen=0), 8),
    "samples: resume, shuffled": Job(200_000, stop_near_the_end, resume),
    "steps: resume the log": Job(30_000, write_metrics, reopen_metrics, 8),
    "steps: report": Job(30_000, write_metrics, command("report .")),
}


def folders(name: str, scratch: Path) -> dict[int, Path]:
    """By size. The smallest only pays for what is imported or set up once."""
    usual = JOBS[name].size
    return {size: scratch / str(size) for size in (usual // 10, usual, 10 * usual)}


def prepare(name: str, scratch: Path) -> None:
    for size, folder in folders(name, scratch).items():
        folder.mkdir()
        if write := JOBS[name].prepare:
            with chdir(folder):
                write(size)


def measure(name: str, scratch: Path) -> list[tuple[float, float]]:
    """At each size, the seconds taken and the peak megabytes so far."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    gc.freeze()  # one sweep of all that torch imported would outweigh a short job
    figures = []
    for size, folder in folders(name, scratch).items():
        with chdir(folder):
            started = time.process_time()
            JOBS[name].work(size)
            seconds = time.process_time() - started
        figures.append((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6))
    return figures


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def row_of(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        apart(prepare, name, Path(scratch))
        _, (seconds, peak), (later_seconds, later_peak) = apart(measure, name, Path(scratch))
    job, ratio, growth = JOBS[name], later_seconds / seconds, later_peak - peak
    is_met = ratio <= MOST_TIME_RATIO and (job.megabytes is None or growth <= job.megabytes)
    return [
        *(name, format_count(job.size), f"{seconds:.2f} s", f"{later_seconds:.2f} s"),
        *(f"{ratio:.1f}", f"<= {MOST_TIME_RATIO}"),
        *(f"{growth:+.0f} MB", f"<= {job.megabytes}" if job.megabytes else ""),
        "met" if is_met else "MISSED",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose names have one of these")
    words = parser.parse_args().words or [""]
    torch.set_num_threads(1)  # a thread that spins as it waits would count as work
    with tempfile.TemporaryDirectory() as scratch:  # plays the games once, for every process
        write_file(Path(scratch, "games"), "binpack", 1)
    rows = [row_of(name) for name in JOBS if any(word in name for word in words)]
    header = ["", "size", "time", "at 10x", "ratio", "goal", "peak at 10x", "goal", ""]
    print(format_table([header, *rows], right=range(1, 8)))
    sys.exit(any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    main()
