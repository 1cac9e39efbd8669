"""Datasets, samplers and DataLoader subclasses of the kinds that people write.

A sample is a row [id, noise, epoch, tag]: `noise` stands for augmentation, `epoch` is the last one
that the dataset was told of, and `tag` shows that a loader's own code ran.
"""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    default_collate,
    get_worker_info,
)

ID, NOISE, EPOCH, TAG = range(4)


def sample(index, epoch=0, tag=0, noise=0.0):
    noise += random.random() + np.random.rand() + torch.rand(()).item()
    return torch.tensor([int(index), noise, epoch, tag], dtype=torch.float64)


def tagged(batch, tag):
    batch[..., TAG] = tag
    return batch


def collate_tagged(samples):
    return tagged(default_collate(samples), 7)


def tag_worker(_worker):
    dataset = get_worker_info().dataset
    if isinstance(dataset, Rows):
        dataset.tag = 7


class Rows(Dataset):
    def __init__(self, size):
        self.size, self.epoch, self.tag = size, 0, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if isinstance(index, list):
            return torch.stack([self[each] for each in index])
        return sample(index, self.epoch, self.tag)


class EpochRows(Rows):
    def set_epoch(self, epoch):
        self.epoch = epoch


class OwnGeneratorRows(Rows):
    def __init__(self, size):
        super().__init__(size)
        self.rng = np.random.default_rng(3)

    def __getitem__(self, index):
        return sample(index, noise=self.rng.random())


class BatchedRows(Rows):
    def __getitems__(self, indices):
        return [sample(index, tag=7) for index in indices]


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        info = get_worker_info()
        first, stride = (info.id, info.num_workers) if info else (0, 1)
        return map(sample, range(first, self.size, stride))


class SizedStream(Stream):
    def __len__(self):
        return self.size


class ShuffledStream(Stream):
    def __init__(self, size):
        self.ids = list(range(size))

    def __iter__(self):
        random.shuffle(self.ids)
        return map(sample, self.ids)


class SeekingStream(Stream):
    position = 0

    def __iter__(self):
        info = get_worker_info()
        ids = range(info.id, self.size, info.num_workers) if info else range(self.size)
        while self.position < len(ids):
            self.position += 1
            yield sample(ids[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class CountingSampler(Sampler):
    """Counts its own epochs, and shuffles in place."""

    def __init__(self, size):
        self.ids, self.epoch = list(range(size)), 0

    def __len__(self):
        return len(self.ids)

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.ids)
        return iter(self.ids)


class Buckets:
    """Batches of 2, 4 and 6, with neither a `sampler` nor a length."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        batch, sizes = [], itertools.cycle([2, 4, 6])
        size = next(sizes)
        for index in np.random.permutation(self.size):
            batch.append(index)
            if len(batch) == size:
                yield batch
                batch, size = [], next(sizes)
        if batch:
            yield batch


class EpochBatches(Sampler):
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return -(-self.size // 4)

    def __iter__(self):
        ids = random.Random(self.epoch).sample(range(self.size), self.size)
        return (ids[start : start + 4] for start in range(0, self.size, 4))


class SortedBatches(BatchSampler):
    def __iter__(self):
        return map(sorted, super().__iter__())


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class OwnArguments(DataLoader):
    def __init__(self, size, tag):
        super().__init__(Rows(size), batch_size=4, shuffle=True, collate_fn=self.collate)
        self.tag = tag

    def collate(self, samples):
        return tagged(default_collate(samples), self.tag)


class Keywords(DataLoader):
    def __init__(self, *args, tag=0, **kwargs):
        super().__init__(*args, **kwargs)
        self.tag = tag

    def __iter__(self):
        for batch in super().__iter__():
            yield tagged(batch, getattr(self, "tag", 7))


class Mixup(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            batch[:, NOISE] += np.random.beta(0.4, 0.4) * batch[torch.randperm(len(batch)), NOISE]
            yield tagged(batch, 7)


class AutoEpoch(DataLoader):
    epoch = 0

    def __iter__(self):
        self.batch_sampler.set_epoch(100 + self.epoch)
        self.epoch += 1
        return super().__iter__()


class Dropping(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            if batch[0, ID] >= 8:
                yield batch


class Echoing(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch
            yield batch + torch.tensor([0, random.random(), 0, 0])


class LookingAhead(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        current = next(batches)
        for following in batches:
            current[:, NOISE] += following[0, NOISE]
            yield tagged(current, 7)
            current = following
        yield tagged(current, 7)


class MultiEpochs(DataLoader):
    """Keeps its workers by never ending its iterator, as timm's and YOLO's loaders do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


class Wrapper:
    """Not a DataLoader, but holds one, as device and prefetch wrappers do."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return (tagged(batch, 7) for batch in self.loader)
