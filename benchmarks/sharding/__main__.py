"""Score stoker, Fabric and Accelerate on the same loaders, and time what `shard` adds to a batch.

Every loader runs on 2 and on 3 gloo processes, and each run is resumed on both. A loader passes a
check if it does so on both; Accelerate counts its best of three settings for each loader.
"""

import argparse
from functools import partial
from itertools import repeat

import torch
from torch.utils.data import DataLoader

import stoker
from benchmarks.sharding.checks import CHECKS
from benchmarks.sharding.contest import all_scores
from benchmarks.sharding.loaders import EVEN, KINDS, UNEVEN
from benchmarks.timing import median_seconds
from stoker.terminal import format_table

GOAL_MICROSECONDS = 150
BATCHES = 1000
DATA = {UNEVEN: "uneven", EVEN: "even"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["overhead", "scores"])
    parser.add_argument("--each", action="store_true", help="list every loader's failed checks")
    options = parser.parse_args()
    if options.only != "scores":
        print(format_table(overhead_rows(), right=range(1, 5)), end="\n\n")
    if options.only != "overhead":
        scores = all_scores()
        print(format_table(score_rows(scores), right=range(2, 9)))
        if options.each:
            print("", format_table(failure_rows(scores)), sep="\n")


def overhead_rows():
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(32 * BATCHES))

    class Subclass(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    class Images(torch.utils.data.IterableDataset):
        def __iter__(self):
            return repeat(torch.rand(64, 3, 224, 224), BATCHES)

    loaders = {
        "shuffled, batches of 32": DataLoader(range(32 * BATCHES), batch_size=32, shuffle=True),
        "shuffled, batches of 256": DataLoader(range(256 * BATCHES), batch_size=256, shuffle=True),
        "subclass, batches of 32": Subclass(range(32 * BATCHES), batch_size=32, shuffle=True),
        "stream, batches of 32": DataLoader(Numbers(), batch_size=32),
        "stream, batches of 39 MB": DataLoader(Images(), batch_size=None),
    }
    yield "µs a batch", "DataLoader", "sharded", "added", "goal"
    for name, loader in loaders.items():
        contestants = {
            "plain": partial(drain, loader),
            "sharded": partial(drain, stoker.shard(loader)),
        }
        plain, sharded = (1e6 * time / BATCHES for time in median_seconds(contestants).values())
        yield name, f"{plain:.0f}", f"{sharded:.0f}", f"{sharded - plain:.0f}", GOAL_MICROSECONDS


def drain(loader):
    for _ in loader:
        pass


def score_rows(scores):
    yield f"of {len(KINDS)} loaders", "data", *CHECKS, "all six"
    for (library, size), kinds in scores.items():
        counts = (sum(held[check] for held in kinds.values()) for check in CHECKS)
        yield library, DATA[size], *counts, sum(all(held.values()) for held in kinds.values())


def failure_rows(scores):
    for (library, size), kinds in scores.items():
        for name, held in kinds.items():
            if failed := [check for check in CHECKS if not held[check]]:
                yield library, DATA[size], name, ", ".join(failed) if held["runs"] else "runs"


if __name__ == "__main__":
    main()
