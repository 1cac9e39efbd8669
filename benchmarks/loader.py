"""BatchLoader alone, shuffling included, against a vectorised NumPy decoder; and its memory.

Times are the process's CPU seconds for each position that the filter keeps, so the loader's own
thread is counted. Pass real files to time them as well.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.chess_data import write_file
from stoker.nnue import BatchLoader
from stoker.nnue.data.blocks import BlockReader
from stoker.nnue.data.catalog import open_files
from stoker.nnue.data.decode import Decoder, empty_samples
from stoker.nnue.data.settings import SHUFFLE_BUFFER, ReadingSettings
from stoker.terminal import format_bytes, format_table

BATCH_SIZE = 16384
RECORD = np.dtype(
    [
        ("occupied", "u1", 8),
        ("pieces", "u1", 16),
        ("score", "<i2"),
        ("result", "u1"),
        ("rest", "V5"),
    ]
)
POSITIONS = {
    "bullet": 8_000_000,
    "marlin": 5_000_000,
    "viri": 5_000_000,
    "binpack": 5_000_000,
    "text": 500_000,
    "plain": 200_000,
}

GOALS = {
    "bullet": ">= 3x",
    "binpack, decoding alone": "nnue-pytorch: 18.7 million on a Zen 5",
}

_CODES = np.arange(16, dtype=np.int16)
_STM_FEATURE = 384 * (_CODES >> 3) + 64 * (_CODES & 7)
_NSTM_FEATURE = _STM_FEATURE[_CODES ^ 8]
_USED = np.arange(32) < np.arange(33)[:, None]  # by the number of pieces


def numpy_batches(path: Path) -> Iterator[tuple[np.ndarray, ...]]:
    """Rows, features and targets in file order. It neither checks, shuffles nor pads."""
    with path.open("rb") as file:
        while len(records := np.fromfile(file, RECORD, BATCH_SIZE)):
            occupied = np.ascontiguousarray(records["occupied"])
            cells = np.flatnonzero(np.unpackbits(occupied, bitorder="little").view(bool))
            squares = cells.astype(np.int16) & 63
            pairs = records["pieces"].astype("<u2")
            codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
            codes = codes[_USED.take(np.bitwise_count(occupied.view("<u8")[:, 0]), axis=0)]
            expected = 1 / (1 + np.exp(records["score"] * np.float32(-1 / 400)))
            target = records["result"] * np.float32(0.25) + 0.5 * expected
            stm, nstm = (
                _STM_FEATURE.take(codes) + squares,
                _NSTM_FEATURE.take(codes) + (squares ^ 56),
            )
            yield cells >> 6, stm, nstm, target


def check_numpy_decoder(path: Path) -> None:
    _, stm, nstm, target = next(numpy_batches(path))
    with BatchLoader(path, BATCH_SIZE, shuffle=False) as loader:
        _, batch = loader.next_batch()
    np.testing.assert_array_equal(batch.stm[batch.stm >= 0], stm)
    np.testing.assert_array_equal(batch.nstm[batch.nstm >= 0], nstm)
    np.testing.assert_allclose(batch.target, target, atol=1e-6)


def numpy_epoch(path: Path) -> int:
    return sum(len(target) for *_, target in numpy_batches(path))


def loader_epoch(loader: BatchLoader) -> int:
    return sum(batch.size for batch in loader)


def loader_for(path: Path) -> BatchLoader:
    """Data that fits one shuffle buffer is decoded only once, so a small file gets a small one."""
    with BatchLoader(path, BATCH_SIZE) as whole:
        positions = whole.count_batches() * BATCH_SIZE
    return BatchLoader(
        path, BATCH_SIZE, threads=1, shuffle_buffer=min(SHUFFLE_BUFFER, positions // 2)
    )


def decoding_of(path: Path) -> Callable[[], int]:
    """Decoding, checking and filtering alone. This counts the positions that are dropped, too."""
    [file] = open_files([path], ReadingSettings())
    decoder = Decoder(ReadingSettings(), "ChessSample")
    samples = empty_samples(SHUFFLE_BUFFER)

    def decode() -> int:
        with BlockReader() as reader:
            blocks = (reader.read(file, index).data for index in range(min(file.blocks, 8)))
            return sum(decoder.decode_into(samples, file.dialect, data, 0).seen for data in blocks)

    return decode


def nanoseconds(epochs: dict[str, Callable[[], int]], rounds: int) -> dict[str, float]:
    """The median for each position given. Contestants take turns, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in epochs}
    for _ in range(rounds + 1):
        for name, epoch in epochs.items():
            started = time.process_time()
            positions = epoch()
            wait_for_loader_threads()
            times[name].append((time.process_time() - started) * 1e9 / positions)
    return {name: statistics.median(rounds[1:]) for name, rounds in times.items()}


def wait_for_loader_threads() -> None:
    """They go on to the next epoch's first buffer, which must not be charged to a rival."""
    while True:
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.001:
            return


def speed_rows(folder: Path, real_files: list[Path], rounds: int) -> list[list[str]]:
    files = {name: write_file(folder / name, name, size) for name, size in POSITIONS.items()}
    files |= {path.name: path for path in real_files}
    check_numpy_decoder(files["bullet"])
    epochs = {
        "NumPy, bullet": partial(numpy_epoch, write_file(folder / "numpy", "bullet", 2_000_000))
    }
    epochs |= {name: partial(loader_epoch, loader_for(path)) for name, path in files.items()}
    epochs["binpack, decoding alone"] = decoding_of(files["binpack"])
    times = nanoseconds(epochs, rounds)
    rows = [["one thread", "ns a position", "million a second", "against NumPy", "goal"]]
    for name, cost in times.items():
        ratio, goal = times["NumPy, bullet"] / cost, GOALS.get(name, "")
        rows.append([name, f"{cost:.1f}", f"{1000 / cost:.1f}", f"{ratio:.2f}x", goal])
    return rows


def peak_memory() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def memory_of_epoch(path: Path) -> tuple[int, int]:
    """The peak after importing torch, and after a whole epoch."""
    before = peak_memory()
    loader_epoch(BatchLoader(path, BATCH_SIZE))
    return before, peak_memory()


def memory_rows(folder: Path) -> list[list[str]]:
    rows, peaks = (
        [["file", "peak memory", "above importing torch", "against the first", "goal"]],
        [],
    )
    for size, goal in ((300_000_000, ""), (3_000_000_000, "<= 1.1x, < 1 GB above")):
        path = write_file(folder / "large", "bullet", size // RECORD.itemsize)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            before, peak = pool.submit(memory_of_epoch, path).result()
        peaks.append(peak)
        rows.append(
            [*map(format_bytes, (size, peak, peak - before)), f"{peak / peaks[0]:.2f}x", goal]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, help="real data, of any format")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["speed", "memory"], help="memory needs 3 GB of disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "memory":
            rows = speed_rows(Path(folder), arguments.files, arguments.rounds)
            print(format_table(rows, right=[1, 2, 3]), end="\n\n")
        if arguments.only != "speed" and sys.platform == "linux":
            print(format_table(memory_rows(Path(folder)), right=[0, 1, 2, 3]))


if __name__ == "__main__":
    main()
