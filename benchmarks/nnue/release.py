"""Whole `stoker train` against the first release, and on more threads and processes.

python -m benchmarks.nnue.release
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.nnue.command import NETS, train
from stoker import native
from stoker.terminal import format_bytes, format_count, format_table
from tests.release import RELEASED_COMMIT, install_release

STEPS = {"H=256": 300, "H=1024": 100, "modern": 40, "threats": 20}
Rows = Iterator[tuple[object, ...]]


def speed_of(scratch: Path, net: str, at_once: int = 1, **options: Any) -> float:
    """With `at_once`, the total of that many separate runs, each on a core of its own."""

    def run(core: int) -> float:
        trained = train(scratch, NETS[net], STEPS[net], first_core=core, **options)
        speed = trained.positions_a_second
        shutil.rmtree(trained.folder)
        return speed

    with ThreadPoolExecutor(at_once) as pool:
        return sum(pool.map(run, range(at_once)))


def speeds(scratch: Path, rounds: int, cases: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    found = [[speed_of(scratch, **case) for case in cases.values()] for _ in range(rounds)]
    return dict(zip(cases, map(statistics.median, zip(*found, strict=True)), strict=True))


def compared(name: str, speed: float, other: str, other_speed: float, goal: str) -> tuple[str, ...]:
    ratio = f"{speed / other_speed:.2f}x"
    return name, format_count(speed), other, format_count(other_speed), ratio, goal


def against_release(scratch: Path, arguments: argparse.Namespace) -> Rows:
    released = arguments.released or install_release(scratch)
    yield "one thread", "speed", "against", "its speed", "ratio", "goal"
    for net, goal in ("H=256", "1.7x"), ("H=1024", "1.7x"), ("modern", "2.5x"):
        cases = {"old": {"net": net, "python": released}, "new": {"net": net}}
        if net == "modern":
            cases["threats"] = {"net": "threats"}
        found = speeds(scratch, arguments.rounds, cases)
        yield compared(net, found["new"], RELEASED_COMMIT, found["old"], goal)
    yield compared("threats", found["threats"], "modern", found["new"], "0.33x")


def on_two_cores(scratch: Path, arguments: argparse.Namespace) -> Rows:
    yield "two cores", "speed", "against", "its speed", "ratio", "goal"
    for net, goal in ("H=256", "1.6x"), ("modern", "1.4x"):
        cases = {kind: {"net": net, kind: 2} for kind in ("threads", "processes", "at_once")}
        found = speeds(scratch, arguments.rounds, {"one": {"net": net}, **cases})
        yield compared(f"{net}, threads", found["threads"], "one", found["one"], "1.8x")
        yield compared(f"{net}, processes", found["processes"], "one", found["one"], goal)
        # What this machine allows: its cores may share a cache, memory or one physical core.
        yield compared(f"{net}, separate runs", found["at_once"], "one", found["one"], "")


def serial_share(scratch: Path, _: argparse.Namespace) -> Rows:
    yield "net", "serial ms", "parallel ms", "serial share", "goal"
    for net in "H=256", "H=1024", "modern":
        output = train(
            scratch, NETS[net], STEPS[net], threads=2, module="benchmarks.nnue.serial"
        ).output
        serial, parallel = map(float, output.split()[-2:])
        yield net, f"{serial:.2f}", f"{parallel:.1f}", f"{serial / (serial + parallel):.1%}", "3%"


def memory(scratch: Path, _: argparse.Namespace) -> Rows:
    settings = [*NETS["modern"], "model.hidden=2048", f"model.king_buckets={list(range(32))}"]
    one, many = (train(scratch, settings, 3, threads=threads).peak_bytes for threads in (1, 16))
    yield "peak memory", "1 thread", "16 threads", "ratio", "goal"
    yield "32 buckets, H=2048", format_bytes(one), format_bytes(many), f"{many / one:.2f}x", "1.15x"


def main() -> None:
    tables = {
        "release": against_release,
        "cores": on_two_cores,
        "serial": serial_share,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--released", help="a Python that has the release, to save building it")
    arguments = parser.parse_args()
    print(f"With the {native.load().isa} build. Speeds are positions a second.")
    for name in [arguments.only] if arguments.only else tables:
        with tempfile.TemporaryDirectory() as folder:
            rows = list(tables[name](Path(folder), arguments))
        print("\n" + format_table(rows, right=range(1, len(rows[0]))), flush=True)


if __name__ == "__main__":
    main()
