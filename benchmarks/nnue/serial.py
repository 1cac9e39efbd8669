"""The `stoker` command, which then prints the median serial and parallel milliseconds of a step.

Parallel is the CPU time of all threads in the kernel's phases. Serial is the rest of the training
thread's time, and the phase in which one thread sorts the batch.
"""

import atexit
import statistics
import time
from itertools import pairwise

from stoker import native
from stoker.cli import main

steps: list[tuple[float, float, float]] = []  # the clock, and the totals below, after each step
wall_in_phases = cpu_in_phases = 0.0


def timed_share_work(function: object, kernel: object, count: int) -> None:
    global wall_in_phases, cpu_in_phases
    c, cpu_times, started = native.load().c, [], time.perf_counter()

    def work(_: int) -> None:
        before = time.thread_time()
        function(kernel)
        cpu_times.append(time.thread_time() - before)

    if kernel.phase == c.PHASE_PREPARE:
        return share_work(function, kernel, count)
    native.run_in_threads(work, count)
    wall_in_phases += time.perf_counter() - started
    cpu_in_phases += sum(cpu_times)
    if kernel.phase == c.PHASE_UPDATE:
        steps.append((time.perf_counter(), wall_in_phases, cpu_in_phases))
    return None


def report() -> None:
    changes = [[1e3 * (b - a) for a, b in zip(*pair, strict=True)] for pair in pairwise(steps)]
    serial = statistics.median(clock - wall for clock, wall, _ in changes)
    print(serial, statistics.median(cpu for *_, cpu in changes))


if __name__ == "__main__":
    share_work, native.share_work = native.share_work, timed_share_work
    atexit.register(report)
    main()
