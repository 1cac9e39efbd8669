"""The loss and the scores of a task. A correlation with something constant counts as 0."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from stoker.esm.data.labels import Task
from stoker.native.transfer import send


def loss_of(outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
    """`targets` are float64 on the CPU, so that a large mean costs the labels no precision."""
    if task.classes:
        return cross_entropy(outputs, send(targets.long(), outputs.device))
    scaled = ((targets - task.mean) / task.deviation).to(outputs.dtype)
    return mse_loss(outputs[:, 0], send(scaled, outputs.device))


def values_of(outputs: Tensor, task: Task) -> Tensor:
    """A regression's predictions, in the labels' own unit."""
    return outputs[:, 0].double() * task.deviation + task.mean


def scores_of(outputs: Tensor, targets: Tensor, task: Task) -> dict[str, float]:
    loss = loss_of(outputs, targets, task).item()
    if task.classes:
        predicted = outputs.argmax(dim=1)
        accuracy = (predicted == targets).double().mean().item()
        return {"loss": loss, "accuracy": accuracy, "mcc": _mcc(predicted, targets.long(), task)}
    predicted = values_of(outputs, task)
    rmse = mse_loss(predicted, targets).sqrt().item()
    return {"loss": loss, "spearman": _spearman(predicted, targets), "rmse": rmse}


def _mcc(predicted: Tensor, true: Tensor, task: Task) -> float:
    """Gorodkin's (2004) coefficient, which for two classes is Matthews's."""
    count, correct = len(true), (predicted == true).sum()
    said, were = (x.bincount(minlength=len(task.classes)).double() for x in (predicted, true))
    spread = ((count**2 - said @ said) * (count**2 - were @ were)).sqrt()
    return float((correct * count - said @ were) / spread) if spread else 0.0


def _spearman(predicted: Tensor, true: Tensor) -> float:
    first, second = _centred_ranks(predicted), _centred_ranks(true)
    spread = first.norm() * second.norm()
    return float(first @ second / spread) if spread else 0.0


def _centred_ranks(values: Tensor) -> Tensor:
    """Ties share the mean of their ranks."""
    _, groups, sizes = torch.unique(values, return_inverse=True, return_counts=True)
    ranks: Tensor = (sizes.cumsum(0) - sizes.double() / 2)[groups]
    return ranks - len(values) / 2
