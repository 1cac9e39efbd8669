import itertools
import queue
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import stoker
from benchmarks.sharding import parts
from stoker.errors import CheckpointError, DataError, StokerWarning
from tests.data.loaders import assert_resumes_anywhere, epoch, ids, on_ranks, resumed
from tests.data.projects import WITH_WORKERS

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks workers")


class FromFunction(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


class Counting(IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(range(10 * self.epoch, 10 * self.epoch + 3))


class WithSetEpoch(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield self.epoch


class StartsAtLoadedState(IterableDataset):
    """Its state is used up by the next iteration, and isn't rewound at the end."""

    start = position = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.position in range(start + 1, 6):
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class ForgetsItsOrder(parts.SeekingStream):
    def __iter__(self):
        order = random.sample(range(self.size), self.size)
        return (order[int(row[0])] for row in super().__iter__())


class FromQueue(IterableDataset):
    """Live data: a sample can be read only once."""

    def __init__(self, samples):
        self.queue = queue.SimpleQueue()
        for sample in samples:
            self.queue.put(sample)

    def __iter__(self):
        while not self.queue.empty():
            yield self.queue.get()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class OwnShuffle(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        info = get_worker_info()
        return iter(self.rng.permutation(12)[info.id :: info.num_workers])


class Closing:
    def __init__(self):
        self.file = bytearray(b"abc")

    def __iter__(self):
        return iter(self.file)

    def __del__(self):
        self.file.clear()


def test_a_stream_that_counts_its_epochs_goes_on_counting():
    epochs = assert_resumes_anywhere(lambda: DataLoader(Counting(), batch_size=2))
    assert epochs[2] == [[30, 31], [32]]


@forks
@pytest.mark.parametrize("persist", [False, True])
def test_workers_keep_a_streams_count_as_torchs_would(persist):
    loader = DataLoader(Counting(), batch_size=3, num_workers=1, persistent_workers=persist)
    [first, second] = on_ranks(lambda: loader, 1, epochs=2)
    assert [first, second] == [epoch_of(loader), epoch_of(loader)]


def epoch_of(loader):
    return [batch.tolist() for batch in loader]


def test_nested_streams_get_set_epoch_calls():
    assert on_ranks(lambda: ChainDataset([WithSetEpoch(), WithSetEpoch()]), 1, epochs=2) == [
        [0, 0],
        [1, 1],
    ]


@pytest.mark.parametrize("stream", [lambda: parts.SeekingStream(5), StartsAtLoadedState])
@pytest.mark.parametrize("options", [{}, {"batch_size": 2}, {"batch_size": 2, "drop_last": True}])
def test_a_stream_with_a_state_resumes_anywhere(stream, options):
    epochs = assert_resumes_anywhere(lambda: DataLoader(stream(), **options), epochs=1)
    assert len(epochs[1]) == len(list(DataLoader(stream(), **options)))


def test_a_stream_whose_state_is_incomplete_is_replayed():
    with pytest.warns(StokerWarning, match="ForgetsItsOrder gives other batches after load_state"):
        epochs = assert_resumes_anywhere(lambda: DataLoader(ForgetsItsOrder(9), 2), epochs=1)
    assert sorted(itertools.chain(*epochs[0])) == list(range(9))


def test_hugging_faces_shuffle_buffer_is_known_to_be_left_out_of_its_state():
    stream = StartsAtLoadedState()
    stream.stage = type("BufferShuffledExamplesIterable", (), {"__iter__": None})()
    sharded = stoker.shard(stream)
    with pytest.warns(StokerWarning, match="replay the epoch instead"):
        epoch(sharded, 2)
    assert "bookmarks" not in sharded.state_dict()["mark"]


def test_a_stream_that_does_not_shuffle_loses_no_samples_to_a_trial_seek():
    stream = FromQueue(range(8))
    sharded = stoker.shard(stream)
    assert epoch(sharded, 8) == list(range(8))
    assert "bookmarks" in sharded.state_dict()["mark"]


def test_a_seek_reads_only_a_few_batches_again():
    collated = []

    def make():
        return DataLoader(parts.SeekingStream(40), collate_fn=lambda x: collated.extend(ids([x])))

    sharded = stoker.shard(make())
    epoch(sharded, 31)
    collated.clear()
    list(resumed(make(), sharded))
    assert collated == list(range(28, 40))


@forks
def test_each_worker_seeks_and_the_worker_order_is_kept():
    def make(workers=2):
        return DataLoader(parts.SeekingStream(13), batch_size=2, num_workers=workers)

    sharded, stops = stoker.shard(make()), {}
    batches = []
    for batch in sharded:
        batches.append(batch.tolist())
        if len(batches) in (1, 4, 6):
            stops[len(batches)] = resumed(make(), sharded)
            other = resumed(make(workers=1), sharded)
    assert ids(batches) == ids(make())
    assert all(epoch(fresh) == batches[taken:] for taken, fresh in stops.items())
    with pytest.raises(CheckpointError, match="num_workers=2"):
        epoch(other)


@forks
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "stream", [OwnShuffle, lambda: IterableWrapper(range(12)).shuffle().sharding_filter()]
)
def test_workers_agree_on_a_streams_own_shuffle(stream):
    first, second = on_ranks(lambda: DataLoader(stream(), batch_size=3, num_workers=2), 1, epochs=2)
    assert first != second
    assert sorted(np.ravel(first)) == list(range(12))


@forks
@pytest.mark.parametrize("name", WITH_WORKERS)
def test_workers_that_divide_a_stream_give_each_sample_once(name):
    [batches] = on_ranks(WITH_WORKERS[name], 1)
    assert sorted(ids(batches)) == list(range(22))
    sharded = stoker.shard(WITH_WORKERS[name](), rank=1, world_size=3)
    assert epoch(sharded, 1) == batches[1:2]
    assert epoch(resumed(WITH_WORKERS[name](), sharded)) == batches[3:]


@forks
def test_an_rng_that_worker_init_fn_seeds_is_left_to_it():
    def seed_worker(_worker):
        info = get_worker_info()
        info.dataset.rng.seed(info.seed)

    def make():
        stream = FromFunction(lambda: (stream.rng.random() for _ in range(3)))
        stream.rng = random.Random()
        return DataLoader(stream, None, num_workers=2, worker_init_fn=seed_worker)

    epochs = on_ranks(make, 1, epochs=2)
    assert len(np.unique(epochs)) == 12
    assert on_ranks(make, 1) == epochs[:1]


@forks
def test_a_wrapped_loader_keeps_its_order_whatever_the_workers_timing():
    def collate(samples):
        time.sleep(0.2 * (samples == [0]))
        return samples[0]

    inner = DataLoader(range(4), collate_fn=collate, num_workers=2, in_order=False)
    assert on_ranks(lambda: parts.Repeat(inner), 1, limit=4) == [[0, 1, 2, 3]]


@forks
@pytest.mark.parametrize(
    ("samples", "evidence"),
    [
        (lambda: random.sample(range(99), 99), "doesn't seem to call"),
        (lambda: get_worker_info() and range(4), "opened with the same batch"),
    ],
)
def test_a_stream_that_repeats_in_each_worker_is_warned_of(samples, evidence):
    with pytest.warns(StokerWarning, match=f"FromFunction would repeat.*{evidence}"):
        list(stoker.shard(DataLoader(FromFunction(samples), batch_size=50, num_workers=2)))


@pytest.mark.parametrize("kind", [parts.Stream, parts.Rows])
def test_a_dataset_that_seems_to_shard_itself_is_warned_of(kind):
    dataset = kind(4)
    dataset.rank, dataset.world_size = 0, 2
    with pytest.warns(StokerWarning, match=f"{kind.__name__} has a rank.*presharded=True"):
        on_ranks(lambda: DataLoader(dataset), 2)


def test_live_or_shortened_data_is_not_replayed():
    live = stoker.shard(FromFunction(lambda: [time.monotonic_ns(), 0]))
    epoch(live, 1)
    with pytest.raises(CheckpointError, match="FromFunction opens epoch 0 with another batch"):
        epoch(resumed(FromFunction(lambda: [time.monotonic_ns(), 0]), live))
    sharded = stoker.shard(iter(range(9)))
    epoch(sharded, 5)
    with pytest.raises(CheckpointError, match="ended after 3 batches"):
        epoch(resumed(iter(range(3)), sharded))


def test_an_endless_generator_resumes_by_replay():
    def noise():
        return (random.random() for _ in itertools.count())

    sharded = stoker.shard(noise())
    head = epoch(sharded, 4)
    assert [head + epoch(resumed(noise(), sharded), 2)] == on_ranks(noise, 2, limit=3)
    with pytest.raises(TypeError, match="no length"):
        len(sharded)


def test_a_reused_buffer_is_refused_where_it_would_be_overwritten():
    def refill():
        buffer = torch.zeros(1)
        return (buffer.add_(1) for _ in range(3))

    assert on_ranks(refill, 1) == [[[1], [2], [3]]]
    with pytest.raises(DataError, match="overwrites a batch"):
        on_ranks(refill, 2)


def test_a_working_copy_closes_nothing():
    stream = Closing()
    assert on_ranks(lambda: stream, 1, epochs=3) == [list(b"abc")] * 3
