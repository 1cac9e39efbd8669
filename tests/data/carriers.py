"""Datasets, samplers and streams that hold RNGs, or carry state from epoch to epoch."""

import random
from collections import deque

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset


class Pairs(Dataset):
    """Each sample is a draw from each of two RNGs."""

    def __init__(self, one, other):
        self.draws = [one, other]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([int(1e6 * draw()) for draw in self.draws])


class Example:
    def __init__(self, number):
        self.number = number


class ReshufflesAtItsEnd(IterableDataset):
    def __init__(self, make=list):
        self.items = make(range(8))

    def __iter__(self):
        yield from (getattr(item, "number", item) for item in self.items)
        order = random.Random(0).sample(range(8), 8)
        if isinstance(self.items, list):
            self.items[:] = [self.items[index] for index in order]
        else:
            self.items = self.items[order]


class ShufflesWithOneSeed(IterableDataset):
    def __init__(self):
        self.items = list(range(8))

    def __iter__(self):
        random.Random(0).shuffle(self.items)
        return iter(self.items)


class Packs(IterableDataset):
    """Keeps the tokens that were left over for the next epoch."""

    def __init__(self):
        self.buffer = deque()

    def __iter__(self):
        for token in range(11):
            self.buffer.append(np.int64(token))
            if len(self.buffer) == 3:
                yield sum(self.buffer.popleft() * 100**place for place in range(3))


class Stage:
    """Not iterable, so a copy of the stream shares it."""

    def __init__(self):
        self.epoch = 0

    def run(self, items):
        yield from random.Random(self.epoch).sample(items, len(items))
        self.epoch += 1


class Pipeline(IterableDataset):
    def __init__(self):
        self.stages = [Stage()]

    def __iter__(self):
        return self.stages[0].run(range(8))


class Slotted:
    __slots__ = ("items", "turns")

    def __init__(self):
        self.items, self.turns = list(range(6)), 0

    def __iter__(self):
        yield from (item + 10 * self.turns for item in self.items)
        self.items.reverse()
        self.turns += 1


class RotatingLoader(DataLoader):
    def __init__(self):
        super().__init__(range(6), 2)
        self.shifts = [0, 10, 20]

    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            yield batch + self.shifts[number]
        self.shifts.append(self.shifts.pop(0))


STORED = {
    "twins": lambda: DataLoader(Pairs(random.Random(1).random, random.Random(1).random), 2),
    "reshuffle": lambda: DataLoader(ReshufflesAtItsEnd(), 2),
    "leftovers": lambda: DataLoader(Packs()),
    "subclass": RotatingLoader,
}
