"""A small float64 recipe with everything that a resume can get wrong, and helpers to read runs."""

import json
import os
import random
import signal

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, Dataset

CONFIG = """
recipe: tests.run.toy:train
seed: 5
run: {dir: run, checkpoint_every: 3, log_every: 2, keep: 2}
data: {size: 45, batch_size: 4, workers: 0}
model: {hidden: 16, batch_norm: false}
lr: 1e-2
train: {steps: 14}
"""


class Augmented(Dataset):
    """Each sample is shaken by all three global generators."""

    def __init__(self, size):
        self.x = torch.randn(
            size, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1)
        )

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(6, dtype=torch.float64) + random.random() + np.random.rand()
        return index, self.x[index] + 0.1 * noise, self.x[index].sum()


class Model(nn.Module):
    def __init__(self, hidden=16, batch_norm=False):
        super().__init__()
        self.head = nn.Linear(hidden, 1)  # declared out of order, so DDP would lay it out anew
        self.rare = nn.Linear(hidden, hidden)
        norm = nn.BatchNorm1d(2) if batch_norm else nn.Identity()
        self.body = nn.Sequential(
            nn.Linear(6, hidden), nn.Unflatten(1, (2, -1)), norm, nn.Flatten(), nn.Dropout(0.2)
        )
        self.double()

    def forward(self, index, x):
        hidden = self.body(x).tanh()
        if (index % 15 == 0).any():  # some batches, and some whole steps, leave it unused
            hidden = hidden + self.rare(hidden)
        return self.head(hidden)[:, 0]


def train(run, config):
    network = Model(**config.model)
    model = run.wrap(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    data = config.data
    loader = DataLoader(
        Augmented(data.size), data.batch_size, shuffle=True, num_workers=data.workers
    )
    batches = run.shard(loader)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in run.steps(batches, steps=config.train.steps, batches_per_step=5):
        seen = []
        for index, x, target in step:
            run.backward((model(index, x) - target).square().mean(), count=len(target))
            seen += run.gather(index).tolist()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        run.log(norm=norm, seen=str(seen), chance=torch.rand(()))
        _have_accident(run, step.number)
    if run.rank == 0:
        save_file(network.state_dict(), run.dir / "model.safetensors")


def train_nothing(run, config):
    """For a new Python, which would spend seconds on the imports of an optimizer and of DDP."""
    for step in run.steps(steps=config.train.steps):
        _have_accident(run, step.number)


def _have_accident(run, number):
    """TOY_ACCIDENT is "RANK STEP WHAT". It happens once.

    WHAT is `raise`, a signal's name, or `wait`, which lasts until a signal comes from outside.
    """
    rank, step, what = os.environ.get("TOY_ACCIDENT", "0 0 none").split()
    mark = run.dir.with_name(f"accident-{step}")
    if (run.rank, number) == (int(rank), int(step)) and not mark.exists():
        mark.touch()
        if what == "raise":
            raise ZeroDivisionError("a planned accident")
        if what == "wait":
            _wait_for_signal()
        else:
            os.kill(os.getpid(), getattr(signal, what))


def _wait_for_signal():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    print("waiting", flush=True)
    os.read(reader, 1)


def write_config(folder):
    folder.mkdir(exist_ok=True)
    (folder / "toy.yaml").write_text(CONFIG)
    return folder / "toy.yaml"


def weights(folder):
    return load_file(folder / "model.safetensors")


def rows(folder):
    """metrics.jsonl, without the clock."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: row[key] for key in row if key != "seconds"} for row in lines]


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())
