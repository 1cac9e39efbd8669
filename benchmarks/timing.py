"""Timing for a noisy machine: contestants take turns, and each one's median counts."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(
    contestants: Mapping[str, Callable[[], object]], rounds: int = 5
) -> dict[str, float]:
    """The median wall time of one call to each, after one call to warm it up."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, contestant in contestants.items():
            started = time.perf_counter()
            contestant()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
