"""Six checks on the batches that the ranks got. They ask for no particular order or seeding."""

import itertools
import json
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

import stoker
from benchmarks.sharding.loaders import Kind
from benchmarks.sharding.parts import ID

CHECKS = ("runs", "sampling", "once", "equal steps", "resume", "resize")
STOP = 6  # batches of the second epoch, over all ranks, before the stop: divisible by 1, 2 and 3


@dataclass
class Record:
    """One rank's batches, each a list of rows, or None for a filler."""

    epochs: list[list]
    head: list  # the second epoch up to the stop
    state: object


class Stoker:
    """Like `peers.Peer`, it gives epochs of batches, and resumes from a state in a new process."""

    def __init__(self, kind: Kind, size: int, rank: int, world_size: int):
        seed_globals(random.SystemRandom().getrandbits(32))  # nothing may depend on these
        loader = kind.make(size, rank, world_size)
        self.loader = stoker.shard(loader, rank=rank, world_size=world_size)

    def epoch(self, number):
        return (None if self.loader.is_filler else rows(batch) for batch in self.loader)

    def state(self):
        return json.loads(json.dumps(self.loader.state_dict()))

    def resumed(self, state):
        self.loader.load_state_dict(state)
        return list(self.epoch(1))


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def rows(batch):
    return batch.reshape(-1, 4).tolist()


def record(library, world_size) -> Record:
    first, second = list(library.epoch(0)), library.epoch(1)
    head = list(itertools.islice(second, STOP // world_size if len(first) > 1 else 0))
    state = library.state() if head else None
    return Record([first, head + list(second)], head, state)


def score(kind: Kind, size: int, records: list[Record], resumed, resized) -> dict[str, bool]:
    """The last three have an entry for each rank, which is None where the library raised."""
    if None in records:
        return dict.fromkeys(CHECKS, False)
    epochs = [[record.epochs[epoch] for record in records] for epoch in (0, 1)]
    heads = [record.head for record in records]
    is_short = records[0].state is None  # one batch a rank: there is no mid-epoch to stop in
    return {
        "runs": True,
        "sampling": _keeps_sampling(kind, size, epochs),
        "once": all(_is_whole(kind, size, epoch, len(records)) for epoch in epochs),
        "equal steps": all(len({len(batches) for batches in epoch}) == 1 for epoch in epochs),
        "resume": is_short or resumed == [r.epochs[1][len(r.head) :] for r in records],
        "resize": is_short or (None not in resized and _is_whole(kind, size, heads + resized, 3)),
    }


def real_batches(ranks):
    """Interleave the ranks' batches, without fillers."""
    return [batch for row in itertools.zip_longest(*ranks) for batch in row if batch is not None]


def _ids(ranks):
    return [int(row[ID]) for batch in real_batches(ranks) for row in batch]


def _keeps_sampling(kind, size, epochs):
    allowed = set(kind.ids(size))
    return (_ids(epochs[0]) != _ids(epochs[1])) == kind.shuffles and all(
        kind.holds(batch, number) and allowed.issuperset(row[ID] for row in batch)
        for number, epoch in enumerate(epochs)
        for batch in real_batches(epoch)
    )


def _is_whole(kind, size, ranks, world_size):
    found, allowed = Counter(_ids(ranks)), Counter(kind.ids(size))
    missing = (kind.draws(size) if kind.draws else allowed.total()) - found.total()
    may_miss = 4 * world_size - 1 if kind.drops_last else 0  # a short batch on every rank
    return found <= allowed and 0 <= missing <= may_miss
