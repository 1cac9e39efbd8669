"""What `Run.steps` adds to a step of a plain PyTorch loop. The goal is at most 0.4 ms.

    python -m benchmarks.steps

Both loops train the same small model on the same DataLoader, in turns. The run has its default
settings, so the figure includes sharding, seeding, the checks and a row of metrics every ten steps.
It leaves out checkpoints, and a run's first steps with their one-time checks. Times are CPU times.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import closing
from itertools import count, islice

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stoker

GOAL_MS, SAMPLES, BATCH_SIZE, WIDTH = 0.4, 32_000, 32, 64
WARM_UP_STEPS = 20


def make() -> tuple[nn.Module, torch.optim.Optimizer, torch.Tensor]:
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
    return model, torch.optim.AdamW(model.parameters()), torch.randn(SAMPLES, WIDTH)


def loader_of(data: torch.Tensor) -> DataLoader[tuple[torch.Tensor, ...]]:
    return DataLoader(TensorDataset(data), BATCH_SIZE, shuffle=True)


def draw(data: torch.Tensor) -> tuple[torch.Tensor]:
    return (data[torch.randint(SAMPLES, [BATCH_SIZE])],)


def plain_steps(has_loader: bool) -> Generator[None, None, None]:
    model, optimizer, data = make()
    while True:
        for (x,) in loader_of(data) if has_loader else (draw(data) for _ in count()):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            yield


def stoker_steps(has_loader: bool) -> Generator[None, None, None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        stoker.Run(folder, device="cpu", checkpoint_every=None) as run,
    ):
        model, optimizer, data = make()
        run.track(model=run.wrap(model), optimizer=optimizer)
        for step in run.steps(run.shard(loader_of(data))) if has_loader else run.steps():
            for batch in step:
                (x,) = batch if has_loader else draw(data)
                run.backward(model(x).square().mean(), count=len(x))
            optimizer.step()
            optimizer.zero_grad()
            yield


def milliseconds_a_step(loop: Generator[None, None, None], steps: int) -> float:
    with closing(loop):
        list(islice(loop, WARM_UP_STEPS))
        started = time.process_time()
        list(islice(loop, steps))
        return 1e3 * (time.process_time() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--steps", type=int, default=200, help="in a turn")
    options, worst = parser.parse_args(), 0.0
    torch.set_num_threads(1)
    for name, has_loader in [("a shuffled DataLoader", True), ("no loader", False)]:
        loops = plain_steps, stoker_steps
        _, *turns = (
            [milliseconds_a_step(loop(has_loader), options.steps) for loop in loops]
            for _ in range(options.turns + 1)
        )
        plain = statistics.median(plain for plain, _ in turns)
        added = statistics.median(ours - plain for plain, ours in turns)
        print(f"{name:22} plain {plain:.2f} ms, added {added:.2f} ms ({added / plain:.0%})")
        worst = max(worst, added)
    sys.exit(f"Over the goal of {GOAL_MS} ms." if worst > GOAL_MS else 0)


if __name__ == "__main__":
    main()
