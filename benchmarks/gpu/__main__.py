"""Every GPU test and benchmark, and one table, within ten minutes.

It needs no network, and stoker need not be installed: it runs this checkout, and builds the C
library with CMake if that has not been done.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = {"paths": 50, "tests": 240, "training": 150, "optimizer": 60, "resume": 90}
NEEDED = (
    "backports" if sys.version_info < (3, 14) else "compression",  # for zstd
    "cffi",
    "click",
    "filelock",
    "huggingface_hub",
    "joblib",
    "numpy",
    "packaging",
    "pydantic",
    "pynvml",
    "pytest",
    "rich",
    "safetensors",
    "xxhash",
    "yaml",
)


def build_library() -> None:
    """Into the source tree, where git ignores it."""
    with tempfile.TemporaryDirectory() as folder:
        for arguments in (
            ["-S", ROOT, "-B", folder],
            ["--build", folder, "--parallel", str(os.cpu_count())],
            ["--install", folder, "--prefix", ROOT / "src"],
        ):
            subprocess.run(["cmake", *arguments], stdout=subprocess.DEVNULL, check=True)


def run_part(part: str, options: list[str], seconds: float | None) -> tuple[list[list[str]], bool]:
    """Its rows, and whether it passed. A crash or a hang costs only this part."""
    command = [sys.executable, "-m", "benchmarks.gpu.parts", part, *options]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, process_group=0) as child:
        try:
            output, _ = child.communicate(timeout=seconds)
            problem = child.returncode and f"FAILED with status {child.returncode}"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            output, problem = child.communicate()[0], f"FAILED to end in {seconds:.0f} s"
        except KeyboardInterrupt:
            os.killpg(child.pid, signal.SIGKILL)
            raise
    rows = [json.loads(line) for line in output.splitlines()]
    return ([*rows, [part, problem, ""]], False) if problem else (rows, True)


def use_this_checkout(parser: argparse.ArgumentParser) -> None:
    if missing := [name for name in NEEDED if not find_spec(name)]:
        parser.error(f"this Python can't import {', '.join(missing)}: see docs/gpu.md")
    source = str(ROOT / "src")
    sys.path.insert(0, source)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [source, os.getenv("PYTHONPATH")]))
    probe = [sys.executable, "-c", "from stoker import native; native.load()"]
    if subprocess.run(probe, capture_output=True).returncode:
        print("Building the C library", file=sys.stderr)
        try:
            build_library()
        except (OSError, subprocess.CalledProcessError) as error:
            parser.error(f"building the C library needs cmake, and gcc or clang: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(SECONDS)}")
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU and tiny, to see that it all runs"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - SECONDS.keys():
        parser.error(f"expected any of {', '.join(SECONDS)}, found {', '.join(sorted(unknown))}")
    use_this_checkout(parser)
    import torch

    from stoker.terminal import format_table, say

    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no CUDA device. To try this command without one, pass --rehearse")
    table, all_passed, deadline = [["", "found", "goal"]], True, time.monotonic()
    for part in options.parts or SECONDS:
        say(f"Running {part}")
        deadline += SECONDS[part]  # so that it also gets what earlier parts left over
        device, seconds = (
            ("cpu", None) if options.rehearse else ("cuda", deadline - time.monotonic())
        )
        rows, passed = run_part(part, [device], seconds)
        table, all_passed = table + rows, all_passed and passed
    print(format_table(table))
    if options.rehearse:
        print("\nThis was a rehearsal on the CPU. Its figures say nothing about speed.")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
