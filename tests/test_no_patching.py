"""No class, builtin or other package is patched, even while stoker is at work."""

import sys
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType

import torch
from torch import nn
from torch.utils.data import DataLoader

import stoker

PACKAGES = {"builtins", "logging", "numpy", "os", "random", "safetensors", "torch", "warnings"}
HOME = str(Path(stoker.__file__).parent)


class Doubling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield 2 * batch


def is_ours(thing):
    kind = type(thing)
    if kind in (MethodType, staticmethod, classmethod):
        return is_ours(thing.__func__)
    if kind in (partial, property):
        return is_ours(thing.func if kind is partial else thing.fget)
    if kind is FunctionType:  # its name and module may be borrowed by functools.wraps
        return thing.__code__.co_filename.startswith(HOME)
    return str((thing if issubclass(kind, type) else kind).__module__).startswith("stoker.")


def patches():
    """The names in other packages' modules and classes that hold something of stoker's."""
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] in PACKAGES]
    members = (thing for module in modules for thing in vars(module).values())
    classes = {id(thing): thing for thing in members if issubclass(type(thing), type)}
    owners = [*modules, *classes.values(), Doubling]
    return [name for owner in owners for name, thing in vars(owner).items() if is_ours(thing)]


def test_a_patch_would_be_seen(monkeypatch):
    monkeypatch.setattr(DataLoader, "__iter__", stoker.shard)
    assert patches() == ["__iter__"]


def test_nothing_is_patched_while_building_or_training(tmp_path):
    with stoker.Run(tmp_path, device="cpu", bf16=True) as run, stoker.empty_weights():
        model = nn.Linear(2, 1)
        stoker.load_weights(model, {"weight": torch.ones(1, 2), "bias": torch.ones(1)})
        optimizer = stoker.AdamW8bit(model.parameters())
        run.track(model=run.wrap(model), optimizer=optimizer)
        for step in run.steps(run.shard(Doubling(torch.ones(3, 2), shuffle=True)), steps=1):
            for batch in step:
                run.backward(model(batch).sum())
                assert patches() == []
            optimizer.step()
