"""A short training script that tests run in their own process, and interrupt through a hook."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import stoker
from tests.run import toy
from tests.run.toy import Augmented, Model


class Crash(Exception):
    pass


class Script:
    """An open run of 45 samples in 12 batches."""

    def __init__(self, run, lr=1e-2, hidden=16, size=45):
        self.run, self.model = run, run.wrap(Model(hidden))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr)
        self.batches = run.shard(DataLoader(Augmented(size), batch_size=4, shuffle=True))
        self.seen = []
        run.track(model=self.model, optimizer=self.optimizer)

    def backward(self, batch):
        index, x, target = batch
        self.seen += index.tolist()
        self.run.backward((self.model(index, x) - target).square().mean(), count=len(index))

    def take(self, step):
        for batch in step:
            self.backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def loop(self, after=lambda script: None, **options):
        for step in self.run.steps(self.batches, **{"batches_per_step": 5} | options):
            self.take(step)
            after(self)
        return self


def train(folder, after=lambda script: None, steps=8, **settings):
    with stoker.Run(folder, device="cpu", **{"checkpoint_every": 3} | settings) as run:
        return Script(run).loop(after, steps=steps)


def crash_in(number):
    def after(script):
        if script.run.step + 1 == number:
            raise Crash

    return after


def train_until_crash(folder, number, **settings):
    with pytest.raises(Crash):
        train(folder, crash_in(number), **settings)


def assert_same_bits(model: nn.Module, other: nn.Module):
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def opened(folder, **settings):
    return stoker.Run(folder, device="cpu", **{"checkpoint_every": 1} | settings)


def assert_resumes_exactly(script, folder, crashes):
    """`script(run, after)` returns a model. Crash it in each of these steps, and then finish it."""
    with opened(folder / "whole") as run:
        expected = script(run, lambda _: None)
    for number in crashes:
        with pytest.raises(Crash), opened(folder / "broken") as run:
            script(run, crash_in(number))
    for _ in ("to finish", "when finished"):
        with opened(folder / "broken") as run:
            assert_same_bits(script(run, lambda _: None), expected)
    if run.rank == 0:
        assert toy.rows(folder / "broken") == toy.rows(folder / "whole")


def resumes_exactly(script, folder, crashes):
    """As above, for a `script(run)` that makes its steps with `take_steps`."""

    def with_hook(run, after):
        run.after_step = lambda: after(SimpleNamespace(run=run))
        return script(run)

    assert_resumes_exactly(with_hook, folder, crashes)


ROWS = torch.arange(44.0).reshape(11, 4).sin()


def take_steps(run, model, *updaters, steps=6, before=None, after=None, **options):
    """Fit `model` to ROWS. `before` and `after` get each step's number."""
    for step in run.steps(run.shard(DataLoader(ROWS, 2, shuffle=True)), steps=steps, **options):
        if before:
            before(step.number)
        for x in step:
            run.backward((model(x) - x[:, :1]).square().mean(), count=len(x))
        for updater in updaters:
            updater.step()
        for updater in updaters:
            if isinstance(updater, torch.optim.Optimizer):
                updater.zero_grad()
        if after:
            after(step.number)
        getattr(run, "after_step", lambda: None)()


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
