"""Run every library on every loader, on real processes."""

import logging
import warnings
from functools import partial

from benchmarks.sharding import peers
from benchmarks.sharding.checks import CHECKS, Stoker, record, score
from benchmarks.sharding.loaders import EVEN, KINDS, UNEVEN
from benchmarks.sharding.ranks import on_ranks


def all_scores():
    """By library, size and loader: which checks hold."""
    run = partial(on_ranks, preload=[__name__])
    on_two = run(2, play, None, True)
    on_three = run(3, play, on_two[0], True)
    from_three = run(2, play, on_three[0], False)
    scores = {}
    for case in on_two[0]:
        (library, _), size, name = case
        outcomes = [
            score(KINDS[name], size, *(column(*source, case) for source in sources))
            for sources in (
                ((on_two, "record"), (on_two, "resumed"), (on_three, "resized")),
                ((on_three, "record"), (on_three, "resumed"), (from_three, "resized")),
            )
        ]
        both = {check: all(outcome[check] for outcome in outcomes) for check in CHECKS}
        kinds = scores.setdefault((library, size), {})
        kinds[name] = max(both, kinds.get(name, both), key=lambda held: sum(held.values()))
    return scores


def column(ranks, part, case):
    return [results[case].get(part) for results in ranks]


def play(rank, world_size, earlier, records):
    """One rank's results for every case: resumed from `earlier`, and if it `records`, unbroken."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = {}

    def work(entrant, contestant):
        for size in (UNEVEN, EVEN):
            for name, kind in KINDS.items():
                make = partial(contestant, kind, size, rank, world_size)
                found = results[entrant, size, name] = {}
                if records:
                    found["record"] = attempt(lambda make: record(make(), world_size), make)
                    found["resumed"] = attempt(resume, make, found["record"])
                if earlier:
                    found["resized"] = attempt(resume, make, earlier[entrant, size, name]["record"])

    work(("stoker", 0), Stoker)
    peers.with_fabric(world_size, partial(work, ("Fabric", 0)))
    for number, settings in enumerate(peers.ACCELERATE_SETTINGS):
        peers.with_accelerate(settings, partial(work, ("Accelerate", number)))
    return results


def resume(make, earlier):
    return make().resumed(earlier.state) if earlier and earlier.state else None


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception:  # scored as a failure
        return None
