"""A training script with places at which a test puts lines of its own."""

import os
import runpy
import sys
from pathlib import Path
from textwrap import indent

# 22 samples in 6 batches, so 3 steps an epoch and 12 in all.
_SCRIPT = """\
import copy, os, random, sys, time
from pathlib import Path
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader
import stoker

class Data:
    reads = 0
    def __len__(self):
        return 22
    def __getitem__(self, index):
        x = torch.arange(4.0).add(index).sin() + 0.1 * torch.randn(4)
{sample}
        return dict(x=x, y=x.sum(0, keepdim=True))

{top}
with stoker.Run({folder}, device="cpu", log_every=2) as run:
    network = {network}
    model = {wrap}
    optimizer = torch.optim.AdamW(network.parameters(), lr={lr})
    data = Data()
    batches = run.shard(DataLoader(data, batch_size={batch_size}, shuffle=True))
    run.track({track})
{setup}
    for step in {steps}:
{begin}
        for batch in step:
            x, y = batch["x"], batch["y"]
            loss = (model(x) - y).square().mean()
{batch}
            run.backward(loss, count=len(y))
        optimizer.step()
        optimizer.zero_grad()
{end}
{after}
"""
_DEFAULTS = {
    "folder": '"runs/mine"',
    "network": "nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))",
    "wrap": "run.wrap(network)",
    "lr": "0.01",
    "batch_size": "4",
    "track": "model=model, optimizer=optimizer",
    "steps": "run.steps(batches, epochs=4, batches_per_step=2)",
}
_DEPTHS = {"top": 0, "sample": 2, "setup": 1, "begin": 2, "batch": 3, "end": 2, "after": 1}


def write_script(path="train.py", **parts):
    lines = {name: indent(parts.pop(name, ""), "    " * depth) for name, depth in _DEPTHS.items()}
    assert parts.keys() <= _DEFAULTS.keys()
    Path(path).write_text(_SCRIPT.format(**_DEFAULTS | parts | lines))
    return path


def as_python(arguments, folder):
    """What `python ARGUMENTS` does in `folder`."""
    os.chdir(folder)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = list(arguments)
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")
