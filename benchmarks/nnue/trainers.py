"""Trainers that take turns: each call trains on a known number of positions."""

import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks.nnue.baselines import Baseline
from benchmarks.timing import median_seconds
from stoker.nnue import BatchLoader, Network
from stoker.nnue.data.settings import SHUFFLE_BUFFER

BATCH_SIZE = 16384
CLIP = 1.98

_CORES = sorted(os.sched_getaffinity(0))


class Trainer:
    def __init__(self, model: Network | Baseline, path: Path, steps: int, threads: int = 1) -> None:
        self.model, self.steps, self.threads = model, steps, threads
        self.loader = BatchLoader(path, BATCH_SIZE)
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def __call__(self) -> None:
        _use_cores(self.threads)
        for _ in range(self.steps):
            self.step()

    def step(self) -> None:
        self.model.find_gradients(self.loader.next_batch()[1])
        self.optimizer.step()
        self.optimizer.zero_grad()


class Stoker(Trainer):
    """A turn is a whole shuffle buffer, so that it pays for reading one."""

    def __init__(self, network: Network, path: Path, threads: int = 1) -> None:
        super().__init__(network, path, SHUFFLE_BUFFER // BATCH_SIZE, threads)
        self.seconds: Counter[str] = Counter()

    def step(self) -> None:
        _, batch = self._timed("loader", self.loader.next_batch)
        loss = self._timed("fused kernel", self.model.loss, batch)
        self._timed("autograd", loss.backward)
        self._timed("AdamW", self.optimizer.step)
        self.optimizer.zero_grad()
        self._timed("clipping", self.model.clip_weights, CLIP)

    def _timed(self, part: str, function: Callable[..., Any], *arguments: object) -> Any:
        """By this thread's CPU time; what the loader's thread takes meanwhile is the loader's."""
        own, everyones = time.thread_time(), time.process_time()
        result = function(*arguments)
        own, everyones = time.thread_time() - own, time.process_time() - everyones
        self.seconds["loader"] += everyones - own
        self.seconds[part] += own
        return result


def positions_a_second(trainers: Mapping[str, Trainer], rounds: int) -> dict[str, float]:
    seconds = median_seconds(trainers, rounds)
    return {name: trainer.steps * BATCH_SIZE / seconds[name] for name, trainer in trainers.items()}


def _use_cores(count: int) -> None:
    """Hold every thread to that many cores, so that the loader's thread does not work for free."""
    torch.set_num_threads(count)
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), _CORES[:count])
