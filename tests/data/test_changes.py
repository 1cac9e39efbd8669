"""State that is carried from epoch to epoch, and changes that no checkpoint would hold."""

import itertools
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import stoker
from benchmarks.sharding import parts
from stoker.errors import StokerWarning
from tests.data import carriers
from tests.data.loaders import assert_resumes_anywhere, epoch, on_ranks, plain, resumed

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class StagedSampler(Sampler):
    def __init__(self):
        self.stage = carriers.Stage()

    def __iter__(self):
        return self.stage.run(range(8))


CARRIERS = {
    "list": lambda: DataLoader(carriers.ReshufflesAtItsEnd(), 4),
    "objects": lambda: carriers.ReshufflesAtItsEnd(lambda ids: list(map(carriers.Example, ids))),
    "array": lambda: DataLoader(carriers.ReshufflesAtItsEnd(np.array), 4),
    "tensor": lambda: DataLoader(carriers.ReshufflesAtItsEnd(torch.tensor), 4),
    "one seed": lambda: DataLoader(carriers.ShufflesWithOneSeed(), 4),
    "leftovers": lambda: DataLoader(carriers.Packs(), 2),
    "stage": lambda: DataLoader(carriers.Pipeline(), 4),
    "stage of a sampler": lambda: DataLoader(range(8), 4, sampler=StagedSampler()),
    "slots": carriers.Slotted,
    "subclass": carriers.RotatingLoader,
}


def plain_epochs(loader, count):
    return [[plain(batch) for batch in loader] for _ in range(count)]


@pytest.mark.parametrize("name", CARRIERS)
def test_state_is_carried_as_in_plain_pytorch_and_resumed(name):
    expected = plain_epochs(CARRIERS[name](), 3)
    assert expected[0] != expected[1]
    assert assert_resumes_anywhere(CARRIERS[name], epochs=2) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="forks workers")
@pytest.mark.parametrize("persist", [False, True])
def test_only_workers_that_persist_carry_state(persist):
    def make():
        return DataLoader(carriers.Packs(), 2, num_workers=1, persistent_workers=persist)

    sharded = stoker.shard(make())
    assert [epoch(sharded), epoch(resumed(make(), sharded))] == plain_epochs(make(), 2)


def test_a_list_that_each_epoch_shuffles_at_random_is_not_stored():
    sharded = stoker.shard(DataLoader(parts.ShuffledStream(50), 25))
    epoch(sharded)
    assert sharded.state_dict()["carried"] == {"counters": [{}]}


def test_a_value_that_the_user_sets_between_epochs_replaces_the_carried_one():
    stream = carriers.ReshufflesAtItsEnd()
    sharded = stoker.shard(stream)
    epoch(sharded)
    stream.items = list(range(10, 18))
    assert epoch(sharded) == list(range(10, 18))


def test_what_the_loop_changes_in_a_helper_is_not_restored():
    def make():
        stream = carriers.Pipeline()
        stream.trainer = SimpleNamespace(step=0)
        return stream

    stream, fresh = make(), make()
    sharded = stoker.shard(stream)
    for _ in sharded:
        stream.trainer.step += 1
    assert epoch(resumed(fresh, sharded)) == plain_epochs(make(), 2)[1]
    assert fresh.trainer.step == 0


class KeepsAnIterator(IterableDataset):
    source = None

    def __iter__(self):
        self.source = self.source or itertools.count()
        return itertools.islice(self.source, 3)


class Caches(IterableDataset):
    rows = None

    def __iter__(self):
        self.rows = self.rows or [carriers.Example(number) for number in range(3)]
        return (row.number for row in self.rows)


def test_state_that_cannot_be_stored_is_warned_of_unless_it_is_a_cache():
    assert on_ranks(Caches, 1, epochs=2) == [[0, 1, 2]] * 2
    with pytest.warns(StokerWarning, match="can't be stored: KeepsAnIterator.source"):
        on_ranks(KeepsAnIterator, 1)


def test_an_endless_iterator_that_outlives_an_epoch_is_warned_of():
    stream = KeepsAnIterator()
    stream.source = itertools.count()
    sharded = stoker.shard(stream)
    assert epoch(sharded) == [0, 1, 2]
    with pytest.warns(StokerWarning, match="KeepsAnIterator.source is an itertools.count"):
        epoch(sharded)


class ShufflesItsArray:
    def __init__(self, size):
        self.indices = np.arange(size)

    def __iter__(self):
        np.random.shuffle(self.indices[:1000])
        return iter(self.indices[:8].tolist())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda sampler: DataLoader(range(1000), 4, sampler=sampler),
        pytest.param(lambda stream: stream, marks=pytest.mark.slow),
    ],
)
def test_an_index_array_over_64_mib_is_shuffled_in_a_copy(wrap):
    original = ShufflesItsArray(8_400_000)
    sharded = stoker.shard(wrap(original))
    head = epoch(sharded, 1)
    assert head + epoch(resumed(wrap(original), sharded)) == epoch(
        stoker.shard(wrap(ShufflesItsArray(1000)))
    )
    assert original.indices[:1000].tolist() == list(range(1000))


class Buckets(Dataset):
    def __init__(self):
        self.order = list(range(100))

    def shuffle(self, number):
        random.Random(number).shuffle(self.order)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.order[index]


@pytest.mark.parametrize("stop", [0, 5])
def test_a_dataset_that_is_shuffled_inside_a_loop_is_warned_of(tmp_path, stop):
    dataset = Buckets()
    with stoker.Run(tmp_path, threads=1) as run:
        data = run.shard(DataLoader(torch.utils.data.Subset(dataset, range(6))))
        with pytest.warns(StokerWarning, match="Subset.dataset.order was changed.*set_epoch"):
            for step in run.steps(data, epochs=1):
                list(step)
                if step.number == stop + 1:
                    dataset.shuffle(1)


def test_a_stream_that_is_changed_inside_a_loop_is_warned_of():
    stream = carriers.ShufflesWithOneSeed()
    with pytest.warns(StokerWarning, match="ShufflesWithOneSeed.items was changed"):
        for _ in stoker.shard(stream):
            stream.items.reverse()


def test_a_dataset_may_be_shuffled_between_epochs():
    dataset = Buckets()
    sharded = stoker.shard(DataLoader(dataset, None))
    for number in range(2):
        dataset.shuffle(number)
        assert epoch(sharded) == dataset.order[:6]
