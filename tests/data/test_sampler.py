"""Samplers that are hard to repeat."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler, WeightedRandomSampler

import stoker
from benchmarks.sharding import parts
from stoker.errors import CheckpointError, DataError, StokerWarning
from tests.data.loaders import assert_resumes_anywhere, epoch, on_ranks, resumed

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def loader(sampler, size=12):
    return DataLoader(range(size), batch_size=3, sampler=sampler)


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


class Pool(Sampler):
    """Goes through the data over several short epochs."""

    def __init__(self):
        self.pool = []

    def __iter__(self):
        for _ in range(6):
            self.pool = self.pool or random.sample(range(12), 12)
            yield self.pool.pop()


class Curriculum(Sampler):
    """Grows by its own count, and runs itself to tell its length."""

    size = 0

    def __iter__(self):
        self.size += 3
        return iter(range(self.size))

    def __len__(self):
        return sum(1 for _ in self)


class SeededBySystem(Sampler):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter(self.rng.permutation(12))


class Unrepeatable(Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(12))


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield random.randrange(12)


class Refilling:
    def __iter__(self):
        batch = []
        for index in range(12):
            batch.append(index)
            if len(batch) == 3:
                yield batch
                batch.clear()


class Strided(Sampler):
    def __init__(self, rank, world_size):
        self.rank, self.world_size, self.num_samples = rank, world_size, 12 // world_size

    def __len__(self):
        return self.num_samples

    def __iter__(self):
        return iter(range(self.rank, 12, self.world_size))


class SlicedInConstructor(Sampler):
    def __init__(self, rank, world_size):
        self.rank, self.world_size, self.ids = rank, world_size, range(rank, 12, world_size)

    def __len__(self):
        return len(self.ids)

    def __iter__(self):
        return iter(self.ids)


def test_a_pool_that_outlasts_an_epoch_is_kept():
    first, second, *_ = assert_resumes_anywhere(lambda: loader(Pool()))
    assert sorted(flat(first + second)) == list(range(12))


def test_a_sampler_counts_epochs_as_it_would_alone():
    alone = parts.CountingSampler(12)
    epochs = assert_resumes_anywhere(lambda: loader(parts.CountingSampler(12)))
    assert [flat(batches) for batches in epochs] == [list(alone) for _ in epochs]


def test_asking_for_the_length_changes_nothing():
    sharded = stoker.shard(loader(Curriculum()))
    assert [(len(sharded), len(sharded), len(epoch(sharded))) for _ in range(2)] == [
        (1,) * 3,
        (2,) * 3,
    ]


def test_an_rng_that_the_system_seeded_is_seeded_again():
    assert_resumes_anywhere(lambda: loader(SeededBySystem()), epochs=1)


def test_an_order_that_cannot_repeat_is_named():
    with pytest.raises(DataError, match="Unrepeatable gave two different orders"):
        on_ranks(lambda: loader(Unrepeatable()), 2)
    sharded = stoker.shard(loader(Unrepeatable()))
    with pytest.warns(StokerWarning, match="Unrepeatable.*can't be resumed"):
        epoch(sharded, 3)
        with pytest.raises(CheckpointError, match="Unrepeatable"):
            epoch(resumed(loader(Unrepeatable()), sharded))


@pytest.mark.parametrize("sampler", [Endless, lambda: itertools.cycle(range(11))])
def test_an_endless_sampler_is_read_lazily(sampler):
    sharded = stoker.shard(loader(sampler()))
    head = epoch(sharded, 100)
    tail = epoch(resumed(loader(sampler()), sharded), 50)
    assert [head + tail] == on_ranks(lambda: loader(sampler()), 3, limit=50)


def test_an_endless_epoch_can_be_left():
    sharded = stoker.shard(loader(Endless()))
    first = epoch(sharded, 5)
    sharded.set_epoch(1)
    assert epoch(sharded, 5) != first


def test_a_batch_sampler_may_refill_its_list():
    [batches] = on_ranks(lambda: DataLoader(range(12), batch_sampler=Refilling()), 2)
    assert flat(batches) == list(range(12))


def test_indices_may_be_anything():
    table = {("a", 1): 0, "b": 1, 2.5: 2}
    assert_resumes_anywhere(lambda: DataLoader(table, sampler=list(table)), epochs=1)
    assert_resumes_anywhere(lambda: loader(torch.arange(6)), epochs=1)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_distributed_sampler_keeps_its_shuffle_and_loses_its_padding(drop_last):
    whole = DistributedSampler(range(13), num_replicas=1, rank=0, seed=4)
    share = DistributedSampler(range(13), num_replicas=3, rank=2, seed=4, drop_last=drop_last)
    for number, batches in enumerate(on_ranks(lambda: loader(share, 13), 3, epochs=2)):
        whole.set_epoch(number)
        assert flat(batches) == list(whole)
    assert flat(on_ranks(lambda: parts.Repeat(loader(share, 13)), 1, limit=5)[0]) == list(
        DistributedSampler(range(13), num_replicas=1, rank=0, seed=4)
    )


def test_a_custom_distributed_sampler_is_undone_or_refused():
    assert flat(on_ranks(lambda: loader(Strided(1, 2)), 2)[0]) == list(range(12))
    with pytest.raises(DataError, match=r"SlicedInConstructor divides.*presharded=True"):
        on_ranks(lambda: loader(SlicedInConstructor(1, 2)), 2)


def test_a_sampler_whose_length_is_undone_but_not_its_order_is_refused():
    from transformers.trainer_pt_utils import ShardSampler

    sampler = ShardSampler(range(12), batch_size=3, num_processes=2, process_index=1)
    with pytest.raises(DataError, match=r"ShardSampler divides.*gives 6 items"):
        on_ranks(lambda: loader(sampler), 2)


def test_the_user_may_change_a_sampler_between_epochs():
    sampler = WeightedRandomSampler([1.0, 0.0], num_samples=3)
    sharded = stoker.shard(loader(sampler))
    assert epoch(sharded) == [[0, 0, 0]]
    sampler.weights[:] = torch.tensor([0.0, 1.0])
    assert epoch(sharded) == [[1, 1, 1]]


def test_a_change_in_the_middle_of_an_epoch_is_warned_of():
    sampler = parts.CountingSampler(12)
    with pytest.warns(StokerWarning, match="CountingSampler was changed during an epoch"):
        for _ in stoker.shard(loader(sampler)):
            sampler.ids.pop()
