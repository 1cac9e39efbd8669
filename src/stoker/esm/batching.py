"""Training batches: each step is a random draw, which is then bucketed by length."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch.utils.data import Sampler


class LengthBuckets(Sampler[list[int]]):
    """Cuts each step's `batch_size` sequences into batches of like length and equal work.

    Bucketing across steps would save nothing, since nothing is padded, and would bias each step.
    """

    def __init__(self, lengths: Sequence[int], batch_size: int, batches_per_step: int) -> None:
        self.lengths, self.batch_size = lengths, batch_size
        self.batches_per_step = min(batches_per_step, batch_size)

    def __len__(self) -> int:
        whole_steps, rest = divmod(len(self.lengths), self.batch_size)
        return whole_steps * self.batches_per_step + min(rest, self.batches_per_step)

    def __iter__(self) -> Iterator[list[int]]:
        for step in torch.randperm(len(self.lengths)).split(self.batch_size):
            yield from self._cut(sorted(step.tolist(), key=self.lengths.__getitem__))

    def _cut(self, indices: list[int]) -> list[list[int]]:
        count = min(self.batches_per_step, len(indices))
        middles = [
            end - self.lengths[index] / 2
            for index, end in zip(
                indices, accumulate(self.lengths[i] for i in indices), strict=True
            )
        ]
        total = sum(self.lengths[index] for index in indices)
        borders = [0]
        for batch in range(1, count):
            even = bisect_left(middles, total * batch / count)
            borders.append(min(max(even, borders[-1] + 1), len(indices) - count + batch))
        return [indices[start:end] for start, end in pairwise([*borders, len(indices)])]
