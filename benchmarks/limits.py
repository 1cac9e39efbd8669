"""How long it takes to refuse input past each limit, under a memory cap. For Linux.

Times are CPU seconds. A new process also pays for starting Python and for its imports, among
which torch alone takes more than a second.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir

from stoker.terminal import format_bytes, format_table
from tests.oversized import CASES, MEMORY_CAP, Case, memory_cap

GOAL_SECONDS = 1.0


def refusal_seconds(case: Case) -> float:
    started = time.process_time()
    with memory_cap():
        message = case.refusal()
    if case.says not in message:
        raise SystemExit(f"Expected a refusal that says {case.says!r}, found {message!r}.")
    return time.process_time() - started


def command_seconds(arguments: str, stdin: bytes) -> float:
    before = os.times()
    command = [sys.executable, "-m", "stoker", *arguments.split()]
    subprocess.run(command, input=stdin, capture_output=True, check=False)
    after = os.times()
    return (after.children_user + after.children_system) - (
        before.children_user + before.children_system
    )


def measure(case: Case) -> tuple[float, float | None]:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        case.write_files()
        whole = command_seconds(case.action, case.stdin) if isinstance(case.action, str) else None
        return refusal_seconds(case), whole


def main() -> None:
    times = {name: measure(case) for name, case in CASES.items()}
    rows = [["input", "refusal", f"<= {GOAL_SECONDS:g} s", "in a new process"]]
    for name, (refusal, whole) in times.items():
        verdict = "met" if refusal <= GOAL_SECONDS else "MISSED"
        rows.append([name, f"{refusal:.2f} s", verdict, f"{whole:.2f} s" if whole else ""])
    print(format_table(rows, right=[1, 3]))
    print(f"\nAll {len(times)} were refused within {format_bytes(MEMORY_CAP)} of further memory.")
    sys.exit(any(refusal > GOAL_SECONDS for refusal, _ in times.values()))


if __name__ == "__main__":
    main()
