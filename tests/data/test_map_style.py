"""Augmentation, workers and epochs of map-style datasets."""

import gc
import multiprocessing
import os
import random
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, get_worker_info

import stoker
from benchmarks.sharding import parts
from benchmarks.sharding.loaders import is_tagged, knows_epoch, shuffled
from stoker.errors import StokerWarning
from tests.data.loaders import assert_resumes_anywhere, epoch, on_ranks

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks workers")

MODULE_RNG = np.random.default_rng()


class Mapped(Dataset):
    def __init__(self, transform):
        self.transforms = [transform]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.transforms[0]()


class Jitter:
    def __init__(self, draw, rng):
        self.draw, self.rng = draw, rng

    def __call__(self):
        return self.draw(self.rng)


class MadeOnFirstUse:
    rng = None

    def __call__(self):
        self.rng = self.rng or np.random.default_rng()
        return self.rng.random()


class ShufflesItself(parts.Rows):
    def __init__(self):
        self.ids, self.size = list(range(6)), 6

    def set_epoch(self, epoch):
        random.shuffle(self.ids)

    def __getitem__(self, index):
        return self.ids[index]


class MultiScale:
    def __init__(self):
        self.batches, self.scale = 0, 1

    def __call__(self, samples):
        self.batches += 1
        if self.batches % 10 == 0:
            self.scale = random.choice([1, 2])
        return torch.tensor(samples) * self.scale


class AddsPrevious:
    """Mixes each batch with the one before, so an extra call would change the next batch."""

    def __init__(self):
        self.seen = [0]

    def __call__(self, samples):
        self.seen.append(samples[0] + self.seen[-1])
        return self.seen[-1]


def in_closure():
    rng = random.Random()
    return lambda: rng.random()


@pytest.mark.parametrize(
    "transform",
    [
        lambda: Jitter(random.Random.random, random.Random()),
        lambda: Jitter(np.random.RandomState.rand, np.random.RandomState()),
        lambda: Jitter(lambda generator: torch.rand((), generator=generator), torch.Generator()),
        lambda: lambda: MODULE_RNG.random(),
        lambda: random.Random().random,
        lambda: np.random.default_rng().random,
        in_closure,
        MadeOnFirstUse,
    ],
)
def test_rngs_are_seeded_wherever_they_are_kept(transform):
    def make():
        return DataLoader(ConcatDataset([Mapped(transform())]), batch_size=2)

    epochs = on_ranks(make, 1, epochs=2)
    assert on_ranks(make, 2, epochs=2) == epochs
    assert len(np.unique(epochs)) == 12


def test_an_rng_that_cannot_be_seeded_is_warned_of():
    with pytest.warns(StokerWarning, match="Mapped uses a SystemRandom"):
        list(stoker.shard(DataLoader(Mapped(random.SystemRandom().random))))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=forks)])
def test_an_rng_made_without_a_seed_for_each_sample_is_warned_of(workers):
    dataset = Mapped(lambda: np.random.default_rng().random())
    with pytest.warns(StokerWarning, match="Mapped, or its collate_fn, gave two different"):
        assert len(list(stoker.shard(DataLoader(dataset, num_workers=workers)))) == 6


def test_a_dataset_that_ignores_the_index_for_an_iterator_is_warned_of():
    dataset = Mapped(lambda: next(dataset.source))
    dataset.source = iter(range(6))
    with pytest.warns(StokerWarning, match="Mapped takes samples from an iterator"):
        assert epoch(stoker.shard(DataLoader(dataset, None))) == list(range(6))


def test_a_count_of_batches_that_decides_their_content_is_warned_of():
    with pytest.warns(StokerWarning, match=r"MultiScale.batches counts what has been loaded"):
        list(stoker.shard(DataLoader(range(4), collate_fn=MultiScale())))


def test_a_buffer_is_warned_of_and_its_trial_changes_no_batch():
    loader = DataLoader(range(1, 5), collate_fn=AddsPrevious())
    with pytest.warns(StokerWarning, match="keeps state from one batch to the next"):
        assert list(stoker.shard(loader)) == [1, 3, 6, 10]


@forks
def test_a_dataset_may_shuffle_itself_in_set_epoch():
    epochs = assert_resumes_anywhere(lambda: DataLoader(ShufflesItself(), batch_size=3))
    for keep in (False, True):
        loader = DataLoader(ShufflesItself(), 3, num_workers=1, persistent_workers=keep)
        sharded = stoker.shard(loader)
        assert [epoch(sharded), epoch(sharded)] == epochs[:2]


@pytest.mark.parametrize("look", [len, epoch])
@pytest.mark.parametrize("presharded", [False, True])
def test_a_use_before_a_resume_does_not_shuffle_it_twice(look, presharded):
    def make():
        return stoker.shard(DataLoader(ShufflesItself(), batch_size=3), presharded=presharded)

    unbroken, resumed = make(), make()
    epoch(unbroken)
    next(iter(unbroken))
    look(resumed)
    resumed.load_state_dict(unbroken.state_dict())
    assert [epoch(resumed), epoch(resumed)] == [epoch(unbroken), epoch(unbroken)]


@forks
def test_augmentation_is_the_same_with_any_workers():
    def reseed(worker):
        get_worker_info().dataset.rng = np.random.default_rng(os.getpid())
        random.seed(worker)

    def make(**options):
        return on_ranks(lambda: shuffled(parts.OwnGeneratorRows(20), **options), 1)

    assert make(num_workers=2, worker_init_fn=reseed, in_order=False) == make()


def test_spawned_workers_see_the_users_dataset_and_the_epoch():
    options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": parts.tag_worker}
    spawned = shuffled(parts.EpochRows(9), multiprocessing_context="spawn", **options)
    alone = parts.EpochRows(9)
    alone.tag = 7
    epochs = on_ranks(lambda: spawned, 1, epochs=2)
    assert epochs == on_ranks(lambda: shuffled(alone), 1, epochs=2)
    assert is_tagged(epochs[1][0], 1) and knows_epoch(epochs[1][0], 1)


@forks
@pytest.mark.parametrize("kind", [DataLoader, parts.Keywords])
def test_workers_persist_in_groups_of_their_own_and_end_with_the_loader(kind):
    def identify(_samples):
        return torch.tensor([os.getpid(), os.getpgrp(), 0, 0])

    sharded = stoker.shard(
        kind(range(4), collate_fn=identify, num_workers=1, persistent_workers=True)
    )
    batches = epoch(sharded) + epoch(sharded, 1)
    [(pid, group)] = {tuple(batch[:2]) for batch in batches}
    assert group == pid
    gc.disable()
    try:
        del sharded
        assert pid not in [child.pid for child in multiprocessing.active_children()]
    finally:
        gc.enable()
