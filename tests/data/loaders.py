"""Short ways to read a sharded loader."""

import json
from itertools import islice

import stoker
from benchmarks.sharding.checks import real_batches


def plain(batch):
    return batch.tolist() if hasattr(batch, "tolist") else batch


def epoch(sharded, limit=None):
    return [None if sharded.is_filler else plain(batch) for batch in islice(sharded, limit)]


def ids(batches):
    return [int(row[0]) for batch in batches for row in batch]


def on_ranks(make, world_size, epochs=1, limit=None):
    """The real batches of some epochs in order, with the ranks taking turns in this process."""
    ranks = [stoker.shard(make(), rank=rank, world_size=world_size) for rank in range(world_size)]
    return [real_batches([epoch(rank, limit) for rank in ranks]) for _ in range(epochs)]


def resumed(loader, sharded, **options):
    fresh = stoker.shard(loader, **options)
    fresh.load_state_dict(json.loads(json.dumps(sharded.state_dict())))
    return fresh


def assert_resumes_anywhere(make, epochs=3):
    """A resume after any batch gives the rest of that epoch, and the next, as an unbroken run."""
    unbroken = on_ranks(make, 1, epochs + 1)
    sharded = stoker.shard(make())
    for number in range(epochs):
        fresh = resumed(make(), sharded)
        assert epoch(fresh) == unbroken[number]
        for taken, _ in enumerate(sharded, start=1):
            fresh = resumed(make(), sharded)
            assert epoch(fresh) == unbroken[number][taken:], (number, taken)
            assert epoch(fresh) == unbroken[number + 1], (number, taken)
    return unbroken
