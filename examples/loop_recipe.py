"""loop_stoker.py as a recipe, with a config, a schedule, validation and early stopping.

stoker train loop_recipe.yaml model.hidden=128 --nproc 2
"""

from collections.abc import Iterable
from typing import Any

import torch
from spirals import Spirals, make_model
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import stoker


def train(run: stoker.Run, config: Any) -> None:
    network = make_model(config.model.hidden)
    model = run.wrap(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.995)
    training = run.shard(DataLoader(Spirals(1000, jitter=0.02), batch_size=32, shuffle=True))
    validation = run.shard(DataLoader(Spirals(301), batch_size=64))
    progress = {"val_loss": float("inf")}
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, progress=progress)

    for step in run.steps(training, epochs=config.epochs, batches_per_step=2):
        if progress["val_loss"] < config.good_enough:  # tested first, so a rerun stops here too
            break
        for points, labels in step:
            loss = cross_entropy(model(points.to(run.device)), labels.to(run.device))
            run.backward(loss, count=len(labels))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step.number % 20 == 0:
            progress["val_loss"] = mean_loss(run, model, validation)
            run.log(val_loss=progress["val_loss"])

    run.save()
    run.print(f"val_loss {progress['val_loss']:.3f} at step {run.step}")
    if run.rank == 0:
        stoker.save_weights(network, run.dir / "model.safetensors")


@torch.no_grad()
def mean_loss(run: stoker.Run, model: nn.Module, batches: Iterable[Any]) -> float:
    model.eval()
    losses = [
        run.gather(cross_entropy(model(x.to(run.device)), y.to(run.device), reduction="none"))
        for x, y in batches
    ]
    model.train()
    return torch.cat(losses).mean().item()
