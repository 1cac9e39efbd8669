"""More kinds of loader, in the shapes that training projects give them."""

import collections
import itertools
import math
import random

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

from benchmarks.sharding import parts
from benchmarks.sharding.loaders import Kind, kind, odd, sampled, shuffled
from benchmarks.sharding.parts import Rows, sample


def lengths(size):
    return [1 + 7 * index % 11 for index in range(size)]


def batched(sampler):
    return lambda size: DataLoader(Rows(size), batch_sampler=sampler(size))


class LengthBuckets(Sampler):
    """Shuffles its buckets in place, with an RNG of its own."""

    def __init__(self, size):
        self.rng, self.buckets = np.random.RandomState(5), collections.defaultdict(list)
        for index, length in enumerate(lengths(size)):
            self.buckets[length // 4].append(index)

    def __iter__(self):
        batches = []
        for bucket in self.buckets.values():
            self.rng.shuffle(bucket)
            batches += [bucket[start : start + 4] for start in range(0, len(bucket), 4)]
        self.rng.shuffle(batches)
        return iter(batches)


class TokenBudget:
    """Packs an epoch when asked for its length, and forgets it once it has been read."""

    def __init__(self, size):
        self.lengths, self.rng, self.packed = lengths(size), random.Random(), None

    def pack(self):
        self.packed = [[]]
        for index in self.rng.sample(range(len(self.lengths)), len(self.lengths)):
            last = self.packed[-1]
            if len(last) == 4 or sum(self.lengths[each] for each in [*last, index]) > 22:
                self.packed.append([])
            self.packed[-1].append(index)
        return self.packed

    def __len__(self):
        return len(self.packed or self.pack())

    def __iter__(self):
        yield from self.packed or self.pack()
        self.packed = None


class Rotating(Sampler):
    def __init__(self, size):
        self.queue = collections.deque(range(size))

    def __iter__(self):
        self.queue.rotate(5)
        return iter(list(self.queue))


class RankBatches(Sampler):
    """Assigns whole batches to the ranks, padded to an equal number."""

    def __init__(self, size, rank, num_replicas):
        self.size, self.rank, self.num_replicas, self.epoch = size, rank, num_replicas, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = torch.randperm(self.size, generator=torch.Generator().manual_seed(self.epoch))
        batches = [batch.tolist() for batch in order.split(4)]
        batches += batches[: -len(batches) % self.num_replicas]
        return iter(batches[self.rank :: self.num_replicas])


class Offset(Rows):
    def __init__(self, first, stop):
        super().__init__(stop - first)
        self.first = first

    def __getitem__(self, index):
        return sample(self.first + index)


class Noise(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = np.random.Generator(np.random.Philox())

    def forward(self, index):
        return sample(index, noise=self.rng.normal() + np.random.randn() + random.gauss(0, 1))


class Transformed(Rows):
    def __init__(self, size):
        super().__init__(size)
        self.transform, self.loads = torch.nn.Sequential(Noise()), 0

    def __getitem__(self, index):
        self.loads += 1
        return self.transform(index)


class ShardCache(Rows):
    """Keeps one file open, and seeds each sample from its index."""

    def __init__(self, size):
        super().__init__(size)
        self.shard, self.ids = -1, None

    def __getitem__(self, index):
        if index // 10 != self.shard:
            self.shard = index // 10
            self.ids = range(10 * self.shard, 10 * self.shard + 10)
        return sample(self.ids[index % 10], noise=np.random.default_rng(index).random())


class Masking:
    def __init__(self):
        self.generator = torch.Generator()

    def __call__(self, samples):
        batch = torch.stack(samples)
        batch[:, parts.NOISE] += torch.rand(len(batch), generator=self.generator)
        return batch


class Span(IterableDataset):
    def __init__(self, first, stop):
        self.ids = range(first, stop)

    def __iter__(self):
        return map(sample, self.ids)


class ShuffleBuffer(IterableDataset):
    def __init__(self, source):
        self.source, self.rng = source, random.Random(0)

    def __iter__(self):
        buffer = []
        for row in self.source:
            buffer.append(row)
            if len(buffer) > 8:
                yield buffer.pop(self.rng.randrange(8))
        yield from buffer


class Files(IterableDataset):
    """Every worker shuffles the files alike, from the seed that they share, and takes its own."""

    def __init__(self, size, worker_seed):
        self.files = [range(size)[start : start + 4] for start in range(0, size, 4)]
        self.worker_seed = worker_seed

    def __iter__(self):
        info = get_worker_info()
        files = random.Random(self.worker_seed() - info.id).sample(self.files, len(self.files))
        return map(sample, itertools.chain(*files[info.id :: info.num_workers]))


class Bounded(IterableDataset):
    def __init__(self, size):
        self.start, self.end = 0, size

    def __iter__(self):
        return map(sample, range(self.start, self.end))


def set_bounds(worker):
    info = get_worker_info()
    share = math.ceil(info.dataset.end / info.num_workers)
    info.dataset.start = worker * share
    info.dataset.end = min(info.dataset.start + share, info.dataset.end)


class RoundRobin:
    def __init__(self, one, other):
        self.loaders = {"one": one, "other": other}

    def __iter__(self):
        groups = itertools.zip_longest(*self.loaders.values())
        return (batch for group in groups for batch in group if batch is not None)


class Prefetcher:
    """Its own iterator, which `__iter__` rewinds."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        self.batches = iter(self.loader)
        self.ahead = next(self.batches, None)
        return self

    def __next__(self):
        if self.ahead is None:
            raise StopIteration
        batch, self.ahead = self.ahead, next(self.batches, None)
        return batch


def halves(part, size):
    return part(0, size // 2), part(size // 2, size)


def length_grouped(size):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    generator = torch.Generator().manual_seed(1)
    return sampled(size, LengthGroupedSampler(4, lengths=lengths(size), generator=generator))


def distributed_length_grouped(size, rank, world_size):
    from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

    options = {"num_replicas": world_size, "rank": rank, "lengths": lengths(size)}
    return sampled(size, DistributedLengthGroupedSampler(4, **options))


class Untyped:
    """A dataset that doesn't inherit from Dataset."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index)


class WholeBatches(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitems__(self, indices):
        return torch.stack([sample(index) for index in indices])


PROJECTS = {
    "length buckets": kind(batched(LengthBuckets)),
    "token budget": kind(batched(TokenBudget)),
    "sampler with a deque": kind(lambda n: sampled(n, Rotating(n))),
    "batch sampler with a rank": Kind(
        lambda n, *ranks: DataLoader(Rows(n), batch_sampler=RankBatches(n, *ranks))
    ),
    "transformers' LengthGroupedSampler": kind(length_grouped),
    "transformers' DistributedLengthGroupedSampler": Kind(distributed_length_grouped),
    "ConcatDataset": kind(lambda n: shuffled(data.ConcatDataset(halves(Offset, n)))),
    "sampler with generator=": kind(
        lambda n: sampled(2 * n, data.SubsetRandomSampler(np.array(odd(n)), torch.Generator())),
        ids=odd,
    ),
    "only __getitems__": kind(lambda n: shuffled(WholeBatches(n), collate_fn=lambda rows: rows)),
    "dataset of no base class": kind(lambda n: shuffled(Untyped(n))),
    "module as transform": kind(lambda n: shuffled(Transformed(n))),
    "dataset with a cache": kind(lambda n: shuffled(ShardCache(n))),
    "collator with an RNG": kind(lambda n: shuffled(Rows(n), collate_fn=Masking())),
    "ChainDataset": kind(
        lambda n: DataLoader(data.ChainDataset(halves(Span, n)), 4), shuffles=False
    ),
    "shuffle buffer": kind(lambda n: DataLoader(ShuffleBuffer(Span(0, n)), 4)),
    "prefetcher": kind(lambda n: Prefetcher(shuffled(Rows(n)))),
    "loaders in turn": kind(lambda n: RoundRobin(*map(shuffled, halves(Offset, n)))),
}

WITH_WORKERS = {
    "files shuffled from info.seed": lambda: DataLoader(
        Files(22, lambda: get_worker_info().seed), 4, num_workers=2
    ),
    "files shuffled from initial_seed": lambda: DataLoader(
        Files(22, torch.initial_seed), 4, num_workers=2
    ),
    "bounds set by worker_init_fn": lambda: DataLoader(
        Bounded(22), 4, num_workers=2, worker_init_fn=set_bounds, in_order=False
    ),
}
