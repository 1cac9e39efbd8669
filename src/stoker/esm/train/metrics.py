"""The loss and the scores of each task, and the rank correlation that `score` reports too.

A row is a sequence, or else a residue. Targets are float64 on the CPU, so that a large mean costs
them no precision: a class's index or a value for each row, or a 0 or 1 for each class.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from stoker.esm.data.labels import Task
from stoker.esm.model.predictor import regression_values
from stoker.native.transfer import send

Scores = dict[str, float]


def compute_loss(outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
    """The mean over the rows."""
    if task.multi_label:
        present = send(targets.to(outputs.dtype), outputs.device)
        return binary_cross_entropy_with_logits(outputs, present)
    if task.classes:
        return cross_entropy(outputs, send(targets.long(), outputs.device))
    scaled = ((targets - task.mean) / task.deviation).to(outputs.dtype)
    return mse_loss(outputs[:, 0], send(scaled, outputs.device))


def compute_metrics(outputs: Tensor, targets: Tensor, task: Task) -> Scores:
    """A correlation with a constant counts as 0."""
    loss = compute_loss(outputs, targets, task).item()
    if task.multi_label:
        return {"loss": loss} | _multi_label_metrics(outputs, targets.bool())
    if task.classes:
        predicted = outputs.argmax(dim=1)
        accuracy = (predicted == targets).double().mean().item()
        return {"loss": loss, "accuracy": accuracy, "mcc": _mcc(predicted, targets.long(), task)}
    predicted = regression_values(outputs, task)
    rmse = mse_loss(predicted, targets).sqrt().item()
    return {"loss": loss, "spearman": spearman(predicted, targets), "rmse": rmse}


def _multi_label_metrics(logits: Tensor, true: Tensor) -> Scores:
    """The macro average leaves out classes that are neither present nor predicted."""
    predicted = logits > 0
    hits, sizes = (predicted & true).sum(0).double(), predicted.sum(0) + true.sum(0)
    return {
        "accuracy": (predicted == true).all(dim=1).double().mean().item(),
        "micro_f1": float(2 * hits.sum() / sizes.sum().clamp(min=1)),
        "macro_f1": float((2 * hits / sizes).nanmean().nan_to_num()),
        "auprc": _average_precision(logits.flatten(), true.flatten()),
    }


def _average_precision(scores: Tensor, true: Tensor) -> float:
    """The precision at each distinct score, weighted by the recall that it adds."""
    _, groups, sizes = torch.unique(-scores, return_inverse=True, return_counts=True)
    hits = groups.bincount(weights=true.double())
    return float(hits @ (hits.cumsum(0) / sizes.cumsum(0)) / hits.sum().clamp(min=1))


def _mcc(predicted: Tensor, true: Tensor, task: Task) -> float:
    """Gorodkin's (2004) coefficient, which for two classes is Matthews's."""
    count, correct = len(true), (predicted == true).sum()
    guessed, actual = (x.bincount(minlength=len(task.classes)).double() for x in (predicted, true))
    norm = ((count**2 - guessed @ guessed) * (count**2 - actual @ actual)).sqrt()
    return float((correct * count - guessed @ actual) / norm) if norm else 0.0


def spearman(predicted: Tensor, true: Tensor) -> float:
    first, second = _centred_ranks(predicted), _centred_ranks(true)
    norm = first.norm() * second.norm()
    return float(first @ second / norm) if norm else 0.0


def _centred_ranks(values: Tensor) -> Tensor:
    """Ties share the mean of their ranks."""
    _, groups, sizes = torch.unique(values, return_inverse=True, return_counts=True)
    ranks: Tensor = (sizes.cumsum(0) - sizes.double() / 2)[groups]
    return ranks - len(values) / 2
