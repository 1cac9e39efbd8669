"""The loaders, each with what an epoch of it should hold, stated without running it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from benchmarks.sharding import parts
from benchmarks.sharding.parts import EPOCH, ID, TAG, Rows

EVEN, UNEVEN = 48, 53  # samples: the first divides into batches of 4 on 2 ranks and on 3


@dataclass(frozen=True)
class Kind:
    make: Callable[[int, int, int], Iterable]  # of the number of samples, the rank, the world size
    shuffles: bool = True
    ids: Callable[[int], Sequence[int]] = range  # what an epoch holds, repeats included
    draws: Callable[[int], int] | None = None  # if an epoch is only so many draws from `ids`
    drops_last: bool = False
    holds: Callable[[list, int], bool] = lambda rows, epoch: len(rows) <= 4  # of every batch


def kind(make, **facts):
    return Kind(lambda size, rank, world_size: make(size), **facts)


def shuffled(dataset, loader=DataLoader, **options):
    return loader(dataset, batch_size=4, shuffle=True, **options)


def sampled(size, sampler):
    return DataLoader(Rows(size), batch_size=4, sampler=sampler)


def is_tagged(rows, epoch):
    return all(row[TAG] == 7 for row in rows)


def knows_epoch(rows, epoch):
    return all(row[EPOCH] == epoch for row in rows)


def odd(size):
    return range(1, 2 * size, 2)


def with_later_attribute(size):
    loader = shuffled(Rows(size), parts.Keywords, tag=1)
    loader.tag = 7
    return loader


def with_deleted_attribute(size):
    loader = shuffled(Rows(size), parts.Keywords, tag=1)
    del loader.tag
    return loader


def with_later_collate(size):
    loader = shuffled(Rows(size))
    loader.collate_fn = parts.collate_tagged
    return loader


def distributed(size, rank, world_size):
    return sampled(size, data.DistributedSampler(Rows(size), world_size, rank))


def batch_sampler(size, sampler=data.BatchSampler):
    return sampler(data.RandomSampler(range(size)), batch_size=4, drop_last=False)


KINDS = {
    "sequential": kind(lambda n: DataLoader(Rows(n), batch_size=4), shuffles=False),
    "shuffled": kind(lambda n: shuffled(Rows(n))),
    "own generator": kind(lambda n: shuffled(Rows(n), generator=torch.Generator().manual_seed(1))),
    "drop_last": kind(
        lambda n: shuffled(Rows(n), drop_last=True),
        drops_last=True,
        holds=lambda rows, epoch: len(rows) == 4,
    ),
    "smaller than the world": kind(lambda n: shuffled(Rows(1)), shuffles=False, ids=lambda n: [0]),
    "batch_size=None": kind(
        lambda n: DataLoader(Rows(n), batch_size=None, shuffle=True),
        holds=lambda rows, epoch: len(rows) == 1,
    ),
    "sampler of batches": kind(
        lambda n: DataLoader(Rows(n), batch_size=None, sampler=batch_sampler(n))
    ),
    "collate_fn set later": kind(with_later_collate, holds=is_tagged),
    "__getitems__": kind(lambda n: shuffled(parts.BatchedRows(n)), holds=is_tagged),
    "dataset with a generator": kind(lambda n: shuffled(parts.OwnGeneratorRows(n))),
    "subset with set_epoch inside": kind(
        lambda n: shuffled(data.Subset(parts.EpochRows(2 * n), odd(n))), ids=odd, holds=knows_epoch
    ),
    "weighted sampler": kind(
        lambda n: sampled(2 * n, data.WeightedRandomSampler([0, 1] * n, n)),
        ids=lambda n: [*odd(n)] * n,
        draws=lambda n: n,
    ),
    "subset sampler": kind(lambda n: sampled(2 * n, data.SubsetRandomSampler(odd(n))), ids=odd),
    "list sampler": kind(lambda n: sampled(2 * n, [*odd(n)]), shuffles=False, ids=odd),
    "num_samples": kind(
        lambda n: sampled(4 * n, data.RandomSampler(range(4 * n), num_samples=n)),
        ids=lambda n: range(4 * n),
        draws=lambda n: n,
    ),
    "DistributedSampler": Kind(distributed),
    "sampler that counts epochs": kind(lambda n: sampled(n, parts.CountingSampler(n))),
    "batches of varying size": kind(
        lambda n: DataLoader(Rows(n), batch_sampler=parts.Buckets(n)),
        holds=lambda rows, epoch: len(rows) <= 6,
    ),
    "batch sampler with set_epoch": kind(
        lambda n: DataLoader(Rows(n), batch_sampler=parts.EpochBatches(n))
    ),
    "BatchSampler subclass": kind(
        lambda n: DataLoader(Rows(n), batch_sampler=batch_sampler(n, parts.SortedBatches)),
        holds=lambda rows, epoch: rows == sorted(rows, key=lambda row: row[ID]),
    ),
    "subclass with own arguments": kind(lambda n: parts.OwnArguments(n, 7), holds=is_tagged),
    "subclass with **kwargs": kind(
        lambda n: shuffled(Rows(n), parts.Keywords, tag=7), holds=is_tagged
    ),
    "attribute set later": kind(with_later_attribute, holds=is_tagged),
    "attribute deleted": kind(with_deleted_attribute, holds=is_tagged),
    "mixup in __iter__": kind(lambda n: shuffled(Rows(n), parts.Mixup), holds=is_tagged),
    "subclass that counts epochs": kind(
        lambda n: parts.AutoEpoch(Rows(n), batch_sampler=parts.EpochBatches(n))
    ),
    "subclass that drops batches": kind(
        lambda n: parts.Dropping(Rows(n + 8), batch_size=4),
        shuffles=False,
        ids=lambda n: range(8, n + 8),
    ),
    "subclass that repeats batches": kind(
        lambda n: shuffled(Rows(n), parts.Echoing), ids=lambda n: [*range(n)] * 2
    ),
    "subclass that looks ahead": kind(
        lambda n: shuffled(Rows(n), parts.LookingAhead), holds=is_tagged
    ),
    "MultiEpochsDataLoader": kind(lambda n: shuffled(Rows(n), parts.MultiEpochs)),
    "worker_init_fn": kind(
        lambda n: shuffled(Rows(n), num_workers=1, worker_init_fn=parts.tag_worker), holds=is_tagged
    ),
    "persistent workers": kind(
        lambda n: shuffled(parts.EpochRows(n), num_workers=2, persistent_workers=True),
        holds=knows_epoch,
    ),
    "stream": kind(lambda n: DataLoader(parts.Stream(n), batch_size=4), shuffles=False),
    "stream with a length": kind(
        lambda n: DataLoader(parts.SizedStream(n), batch_size=4), shuffles=False
    ),
    "stream that shuffles in place": kind(
        lambda n: DataLoader(parts.ShuffledStream(n), batch_size=4)
    ),
    "stream with a state_dict": kind(
        lambda n: DataLoader(parts.SeekingStream(n), batch_size=4), shuffles=False
    ),
    "stream split among workers": kind(
        lambda n: DataLoader(parts.Stream(n), batch_size=4, num_workers=2), shuffles=False
    ),
    "wrapper around a loader": kind(lambda n: parts.Wrapper(shuffled(Rows(n))), holds=is_tagged),
    "list of batches": kind(
        lambda n: list(torch.arange(n).outer(torch.ones(4)).split(4)), shuffles=False
    ),
}
