"""Sharded batches of samples: shuffled for training, and each sample once for evaluation."""

import math
import shutil
import tempfile
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from stoker.data import ShardedLoader
from stoker.errors import SetupError
from stoker.esm.data.dataset import Sample
from stoker.esm.data.labels import Task
from stoker.esm.model.packing import Packed, batches_by_length, default_batch_tokens
from stoker.esm.model.predictor import Predictor
from stoker.esm.train.metrics import Scores, compute_metrics
from stoker.esm.train.probe import Rows
from stoker.run.run import Run
from stoker.terminal import Progress, format_bytes

_MAX_PROBE_NUMBERS = 1 << 28  # 1 GiB, of which the probe makes one copy


class Batch(NamedTuple):
    inputs: Packed | Tensor  # of the predictor
    labelled: Tensor  # the indices of its outputs that are not masked
    targets: Tensor  # of those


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
    """The samples of one split. If the whole trunk is frozen, each is embedded only once.

    A sample has one row of embeddings and of targets, or else one for each residue.
    """

    def __init__(
        self, run: Run, name: str, samples: Sequence[Sample], predictor: Predictor, bf16: bool
    ) -> None:
        self.name, self.sequences = name, [sample.sequence for sample in samples]
        self._run, self._predictor, self._bf16 = run, predictor, bf16
        self._task = task = predictor.config.task
        self._targets = _targets(samples, task)
        sizes = (len(sequence) if task.per_residue else 1 for sequence in self.sequences)
        self._starts = [0, *accumulate(sizes)]
        self._is_frozen = not any(weight.requires_grad for weight in predictor.esm.parameters())

    def batches(self, buckets: LengthBuckets) -> ShardedLoader[Batch]:
        embeddings = self._frozen_embeddings if self._is_frozen else None

        def collate(indices: list[int]) -> Batch:
            rows = self._rows(indices)
            inputs = self._pack(indices) if embeddings is None else embeddings[rows]
            labelled = _labelled(targets := self._targets[rows])
            return Batch(inputs, labelled, targets[labelled])

        # Anything with a length and items is a dataset, despite torch's annotation.
        dataset = cast(Dataset[int], range(len(self.sequences)))
        return self._run.shard(DataLoader(dataset, batch_sampler=buckets, collate_fn=collate))

    def embeddings(self) -> Tensor:
        """[rows, width] on the CPU, from the trunk as it is now."""
        return self._frozen_embeddings if self._is_frozen else self._embed()

    def probe_rows(self, embeddings: Tensor) -> Rows:
        """The labelled rows, or as many as fit in memory, evenly spaced."""
        labelled = _labelled(self._targets)
        rows = labelled[:: math.ceil(len(labelled) * embeddings.shape[1] / _MAX_PROBE_NUMBERS)]
        return Rows(embeddings[rows], self._targets[rows])

    @torch.no_grad()
    def score(self, embeddings: Tensor) -> Scores:
        parts = embeddings.split(_MAX_PROBE_NUMBERS // embeddings.shape[1])
        return self.score_outputs(torch.cat([self._predictor(part).cpu() for part in parts]))

    def score_outputs(self, outputs: Tensor) -> Scores:
        """`outputs` has a row for each of the split's, or one for all."""
        labelled = _labelled(self._targets)
        outputs = outputs.expand(len(self._targets), -1)
        return compute_metrics(outputs[labelled], self._targets[labelled], self._task)

    @cached_property
    def _frozen_embeddings(self) -> Tensor:
        return self._embed()

    @torch.no_grad()
    def _embed(self) -> Tensor:
        """The batches don't depend on the number of ranks, so neither does the rounding."""
        run = self._run
        shape = len(self._targets), self._predictor.head.in_features
        embeddings = _on_disk(shape, run.dir) if self._task.per_residue else torch.empty(shape)
        plan = list(batches_by_length(self.sequences, default_batch_tokens(run.device)))
        residues = sum(map(len, self.sequences))
        title = f"Embedding the {self.name} rows"
        with Progress(title, residues, "residues", show=run.rank == 0) as progress:
            for own in run.shard(plan):
                with torch.autocast(run.device.type, torch.bfloat16, enabled=self._bf16):
                    found = self._predictor.embed(self._pack(own))
                indices, rows = run.gather((own, found.float().cpu()))
                embeddings[self._rows(indices)] = rows
                progress.advance(sum(len(self.sequences[index]) for index in indices))
        return embeddings

    def _rows(self, indices: list[int]) -> Tensor:
        return torch.cat([torch.arange(*self._starts[index : index + 2]) for index in indices])

    def _pack(self, indices: list[int]) -> Packed:
        sequences = [self.sequences[index] for index in indices]
        return Packed.of(sequences, self._predictor.config.max_residues)


def _targets(samples: Sequence[Sample], task: Task) -> Tensor:
    targets = [np.atleast_1d(sample.target) for sample in samples]
    if not task.multi_label:
        return torch.from_numpy(np.concatenate([np.empty(0), *targets]))
    present = np.zeros((len(samples), task.outputs))
    for row, classes in zip(present, targets, strict=True):
        row[classes.astype(int)] = 1
    return torch.from_numpy(present)


def _on_disk(shape: tuple[int, int], folder: Path) -> Tensor:
    """A tensor in a temporary file, as the residues of a large table would not fit in memory."""
    size = 4 * math.prod(shape)
    if size > (free := shutil.disk_usage(folder).free):  # a full disk would be a bus error
        raise SetupError(
            f"The residues' embeddings need {format_bytes(size)} in {folder}, which has "
            f"{format_bytes(free)} free. Make room, or set run.dir to another disk."
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))


def _labelled(targets: Tensor) -> Tensor:
    return targets.reshape(len(targets), -1)[:, 0].isfinite().nonzero()[:, 0]
