"""What the checks that are always on add to a step of 50 ms. The goal is under 2%.

    python -m benchmarks.checks
    torchrun --standalone --nproc-per-node 2 -m benchmarks.checks

A step's time varies by more than 2% from one run to the next, so each check is timed inside the
run whose steps it is compared with. Those of the first step and of a save are spread over 1,000
steps, the default between checkpoints. The run is a resume that repeats logged steps.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

import stoker
from benchmarks.timing import median_seconds
from stoker.run.checkpoint.checkpointer import Checkpointer
from stoker.run.checkpoint.ranks import RankComparison
from stoker.run.checks.loop_checks import LoopChecks
from stoker.run.checks.repeated_steps import RepeatedSteps
from stoker.run.checks.untracked import UntrackedCheck
from stoker.run.distributed.strategy import DDP
from stoker.run.logs import MetricsLog

STEP_SECONDS, STEPS_BETWEEN_SAVES, WIDTH = 0.05, 1000, 64
CHECKS = {
    Checkpointer: ["try_save"],
    RankComparison: ["__init__", "require_equal_replicas", "join"],
    DDP: ["_average_others"],
    MetricsLog: ["end_step"],
    LoopChecks: ["before_loop", "before_backward", "after_whole_gradient", "after_first_step"],
    RepeatedSteps: ["begin_loop", "compare"],
    UntrackedCheck: ["_on_step", "add_parameters_of", "after_step"],
}


class Stop(Exception):
    pass


class Stopwatch:
    """Seconds spent in the checks, by the step in which they ran."""

    def __init__(self) -> None:
        self.seconds: Counter[int] = Counter()
        self.step, self._depth = 0, 0

    def timed(self, check: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started, self._depth = time.perf_counter(), self._depth + 1
            result = check(*args, **kwargs)
            self._depth -= 1
            if not self._depth:
                self.seconds[self.step] += time.perf_counter() - started  # type: ignore[assignment]
            return result

        return call


def make_model() -> nn.Module:
    """Many small tensors for its step time, as the checks cost by the tensor."""
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    return nn.TransformerEncoder(layer, 8)


def tokens_for_one_step() -> int:
    """The length of sequence at which a plain step takes about 50 ms."""
    model, tokens = make_model(), 64
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(torch.ones(4, tokens, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        tokens = max(4, round(tokens * STEP_SECONDS / median_seconds({"": step}, 3)[""]))
    return tokens


def train(run: stoker.Run, tokens: int, steps: int, watch: Stopwatch, stop: int = 0) -> list[float]:
    model = run.wrap(make_model())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    starts = []
    for step in run.steps(run.shard(range(1000)), steps=steps):
        starts.append(time.perf_counter())
        watch.step = step.number
        for _ in step:
            run.backward(model(torch.randn(4, tokens, WIDTH)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step.number == 1:
            run.save()
        if step.number == stop:
            raise Stop
    return [after - before for before, after in pairwise(starts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    steps, watch = parser.parse_args().steps, Stopwatch()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        options: dict[str, Any] = {"device": "cpu", "threads": 1, "log_every": 1}
        with suppress(Stop), stoker.Run(folder, **options) as run:
            tokens = run.gather(tokens_for_one_step())[0]
            train(run, tokens, steps, Stopwatch(), stop=steps)
        for owner, names in CHECKS.items():
            for name in names:
                patches.enter_context(patch.object(owner, name, watch.timed(vars(owner)[name])))
        with stoker.Run(folder, **options) as run:
            step = statistics.median(train(run, tokens, steps, watch))
    each = statistics.mean(watch.seconds[number] for number in range(4, steps))
    start, save = sum(watch.seconds[number] for number in range(4)), watch.seconds[steps]
    added = each + (start + save) / STEPS_BETWEEN_SAVES
    if run.rank == 0:
        print(f"{run.world_size} processes, median step {1e3 * step:.1f} ms")
        print(f"checks in each step     {1e3 * each:8.3f} ms")
        print(f"in the first two steps  {1e3 * start:8.3f} ms")
        print(f"in a step that saves    {1e3 * save:8.3f} ms")
        print(
            f"added: {added / (step - each):.2%} of this step, {added / STEP_SECONDS:.2%} of 50 ms"
        )


if __name__ == "__main__":
    main()
