"""stoker's own CPU time for each move of `stoker nnue generate`, beside the last release's.

python -m benchmarks.generate [--engine PATH] [--release PYTHON]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from stoker.terminal import format_table
from tests.release import install_release

GAMES, ROUNDS = 32, 3
GOAL_MS = 0.3

# With one job, both versions play in this process, and their engines are its only children.
_MEASURE = """
import json, os, sys
from stoker.cli import main

def play(games):
    before = os.times()
    main(["nnue", "generate", *sys.argv[2:], "--jobs=1", f"--games={games}"], standalone_mode=False)
    return [after - start for after, start in zip(os.times(), before)]

play(1)  # for the imports
user, system, engine_user, engine_system, _ = play(sys.argv[1])
print(json.dumps([user + system, engine_user + engine_system]))
"""


def measure(python: str, engine: str, output: Path) -> tuple[float, float]:
    """Milliseconds of CPU for each move: stoker's, and the engine's with its starts."""
    options = [f"--engine={engine}", "--depth=4", f"--output={output}"]
    command = [python, "-c", _MEASURE, str(GAMES), *options]
    done = subprocess.run(command, check=True, capture_output=True, cwd=output.parent)
    moves = (output.stat().st_size - 36 * GAMES) / 4
    own, engines = json.loads(done.stdout)
    return 1000 * own / moves, 1000 * engines / moves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="/usr/games/stockfish")
    parser.add_argument("--release", help="a Python with the release; by default one is built")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pythons = {"release": arguments.release or install_release(folder), "now": sys.executable}
        times: dict[str, list[tuple[float, float]]] = {version: [] for version in pythons}
        for _ in range(ROUNDS):
            for version, python in pythons.items():
                times[version].append(measure(python, arguments.engine, folder / f"{version}.vf"))
        same = (folder / "release.vf").read_bytes() == (folder / "now.vf").read_bytes()
    medians = {v: [*map(statistics.median, zip(*each, strict=True))] for v, each in times.items()}
    rows = [(v, f"{a:.3f}", f"{b:.3f}", f"{a / (a + b):.0%}") for v, (a, b) in medians.items()]
    print(
        format_table([("ms a move", "stoker", "engine", "stoker's share"), *rows], right={1, 2, 3})
    )
    print(
        f"{medians['release'][0] / medians['now'][0]:.1f}x less than the release; the goal is "
        f"{GOAL_MS} ms. The games are {'the same' if same else 'NOT the same'}."
    )


if __name__ == "__main__":
    main()
