"""A short training script that tests run in their own process, and interrupt through a hook."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import stoker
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
