"""Sharded batches of samples: shuffled for training, and each sample once for evaluation."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from stoker.data import ShardedLoader
from stoker.esm.data.dataset import Sample
from stoker.esm.model.packing import Packed, batches_by_length, default_batch_tokens
from stoker.esm.model.predictor import Predictor
from stoker.run.run import Run
from stoker.terminal import Progress

Batch = tuple[Packed | Tensor, Tensor]  # the predictor's input, and the targets


class LengthBuckets(Sampler[list[int]]):
    """Draws each step's sequences at random, and cuts them by length into batches of equal work.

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
        edges = [0, *accumulate(self.lengths[index] for index in indices)]
        middles = [(start + end) / 2 for start, end in pairwise(edges)]
        borders = [0]
        for batch in range(1, count):
            even = bisect_left(middles, edges[-1] * batch / count)
            borders.append(min(max(even, borders[-1] + 1), len(indices) - count + batch))
        return [indices[start:end] for start, end in pairwise([*borders, len(indices)])]


class SplitData:
    """The samples of one split. If the whole trunk is frozen, each is embedded only once."""

    def __init__(
        self, run: Run, name: str, samples: Sequence[Sample], predictor: Predictor, bf16: bool
    ) -> None:
        self.name, self.sequences = name, [sample.sequence for sample in samples]
        self.targets = torch.tensor([sample.target for sample in samples], dtype=torch.float64)
        self._run, self._predictor, self._bf16 = run, predictor, bf16
        self._is_frozen = not any(weight.requires_grad for weight in predictor.esm.parameters())

    def batches(self, buckets: LengthBuckets) -> ShardedLoader[Batch]:
        means = self._frozen_means if self._is_frozen else None

        def collate(indices: list[int]) -> Batch:
            return self._pack(indices) if means is None else means[indices], self.targets[indices]

        # Anything with a length and items is a dataset, despite torch's annotation.
        dataset = cast(Dataset[int], range(len(self.sequences)))
        return self._run.shard(DataLoader(dataset, batch_sampler=buckets, collate_fn=collate))

    @torch.no_grad()
    def outputs(self) -> Tensor:
        """The predictor's output for each sample, in order and on the CPU."""
        means = self._frozen_means if self._is_frozen else self._embed()
        outputs: Tensor = self._predictor(means)
        return outputs.cpu()

    @cached_property
    def _frozen_means(self) -> Tensor:
        return self._embed()

    @torch.no_grad()
    def _embed(self) -> Tensor:
        """The batches don't depend on the number of ranks, so neither does the rounding."""
        run = self._run
        means = torch.empty(len(self.sequences), self._predictor.head.in_features)
        plan = list(batches_by_length(self.sequences, default_batch_tokens(run.device)))
        residues = sum(map(len, self.sequences))
        title = f"Embedding the {self.name} rows"
        with Progress(title, residues, "residues", show=run.rank == 0) as progress:
            for own in run.shard(plan):
                with torch.autocast(run.device.type, torch.bfloat16, enabled=self._bf16):
                    found = self._predictor.embed(self._pack(own))
                indices, rows = run.gather((own, found.float().cpu()))
                means[indices] = rows
                progress.advance(sum(len(self.sequences[index]) for index in indices))
        return means

    def _pack(self, indices: list[int]) -> Packed:
        sequences = [self.sequences[index] for index in indices]
        return Packed.of(sequences, self._predictor.config.max_residues)
