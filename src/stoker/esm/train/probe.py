"""The linear probe: ridge or logistic regression on standardised, frozen embeddings."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from stoker.esm.data.labels import Task
from stoker.esm.model.predictor import regression_values
from stoker.esm.train.metrics import compute_loss

# Factors of the squared weights that are added to the mean loss, from 100 down to 1e-6.
PENALTIES = tuple(10 ** (exponent / 2) for exponent in range(4, -13, -1))
_PATIENCE = 2  # penalties tried after the best one
_MAX_ITERATIONS = 100
_MIN_DEVIATION = 1e-5  # a feature that varies less is constant but for rounding


class Rows(NamedTuple):
    embeddings: Tensor  # [rows, width], float32 on the CPU
    targets: Tensor


class Probe(NamedTuple):
    """Its outputs are `linear((embeddings - mean) / deviation, weight, bias)`."""

    mean: Tensor
    deviation: Tensor
    weight: Tensor
    bias: Tensor
    penalty: float

    def outputs(self, rows: Rows) -> Tensor:
        return linear((rows.embeddings - self.mean) / self.deviation, self.weight, self.bias)

    def loss(self, rows: Rows, task: Task) -> float:
        return compute_loss(self.outputs(rows), rows.targets, task).item()

    def errors(self, rows: Rows, task: Task) -> Tensor:
        """[rows], of a regression."""
        return regression_values(self.outputs(rows), task) - rows.targets


def constant_output(targets: Tensor, task: Task) -> Tensor:
    """[outputs]: the mean label, or the classes' frequencies with half a row added to each."""
    if task.multi_label:
        return ((targets.sum(dim=0) + 0.5) / (len(targets) + 1)).logit().float()
    if task.classes:
        return (targets.long().bincount(minlength=task.outputs) + 0.5).log().float()
    return torch.zeros(1)


def fit_probe(training: Rows, validation: Rows | None, task: Task) -> Probe:
    """The probe with the lowest validation loss, which is less noisy than a rank or a count.

    Of ridges that tie on it, the leave-one-out error of the training rows decides.
    With no validation rows, a fifth of the training rows choose the penalty, and all are fitted.
    """
    if validation is None:
        # Held out in blocks, as neighbouring residues of a protein are alike.
        blocks = torch.arange(len(training.targets)).split(1 + len(training.targets) // 100)
        is_held_out = torch.zeros(len(training.targets), dtype=torch.bool)
        is_held_out[torch.cat(blocks[::5])] = True
        rest, held_out = (
            Rows(*(x[rows] for x in training)) for rows in (~is_held_out, is_held_out)
        )
        chosen = PENALTIES.index(fit_probe(rest, held_out, task).penalty)
        return next(islice(_probes(training, task), chosen, None))
    probes, losses = [], []
    for probe in _probes(training, task):
        probes.append(probe)
        losses.append(probe.loss(validation, task))
        if len(losses) > _PATIENCE and min(losses[-_PATIENCE:]) > 1.01 * min(losses):
            break
    if task.classes or task.per_residue:  # a residue is not left out while its neighbours stay
        return probes[losses.index(min(losses))]
    return _best_by_leave_one_out(_tied(probes, validation, task), training, task)


def _tied(ridges: Sequence[Probe], validation: Rows, task: Task) -> list[Probe]:
    """Those within a standard error of the best. A few dozen rows can't tell them apart."""
    squares = torch.stack([ridge.errors(validation, task).square() for ridge in ridges])
    deviation, excess = torch.std_mean(squares - squares[squares.mean(1).argmin()], 1, correction=0)
    return list(compress(ridges, excess <= deviation / math.sqrt(len(validation.targets))))


def _best_by_leave_one_out(ridges: Sequence[Probe], training: Rows, task: Task) -> Probe:
    """Without a row, a ridge's error on it is its error with it, over 1 - the row's leverage."""
    features = (training.embeddings - ridges[0].mean).div_(ridges[0].deviation)
    variances, axes = _principal_axes(features)
    squares = (features @ axes.float()).square_()

    def left_out_loss(ridge: Probe) -> float:
        leverage = (1 + squares @ (1 / (variances + ridge.penalty)).float()) / len(squares)
        return float((ridge.errors(training, task) / (1 - leverage)).square().mean())

    return min(ridges, key=left_out_loss)


def _principal_axes(features: Tensor) -> tuple[Tensor, Tensor]:
    """The variance along each axis, and the axes as columns."""
    variances, axes = torch.linalg.eigh((features.T @ features).double() / len(features))
    return variances.clamp(min=0), axes


def _probes(rows: Rows, task: Task) -> Iterator[Probe]:
    """A probe for each penalty. Each fit starts from the one before."""
    deviation, mean = torch.std_mean(rows.embeddings, dim=0, correction=0)
    deviation = deviation.where(deviation > _MIN_DEVIATION, 1.0)
    features = (rows.embeddings - mean).div_(deviation)
    variances, axes = _principal_axes(features)
    weight, bias = torch.zeros(task.outputs, len(mean)), constant_output(rows.targets, task)
    # Roughly the loss's second derivative in an output. For regression it is exact.
    curvature = (0.1 if task.multi_label else 0.5) / task.outputs if task.classes else 2.0
    for penalty in PENALTIES:
        scales = (curvature * variances + 2 * penalty).rsqrt()
        preconditioner = (axes * scales).T.float(), 1 / math.sqrt(curvature)
        weight, bias = _fit(
            Rows(features, rows.targets), task, penalty, weight, bias, preconditioner
        )
        yield Probe(mean, deviation, weight, bias, penalty)


def _fit(
    rows: Rows,
    task: Task,
    penalty: float,
    weight: Tensor,
    bias: Tensor,
    preconditioner: tuple[Tensor, float],
) -> tuple[Tensor, Tensor]:
    """L-BFGS on a change to `weight` and `bias`, in units that make the curvature about 1."""
    changes = [torch.zeros_like(start, requires_grad=True) for start in (weight, bias)]
    optimizer = torch.optim.LBFGS(
        changes, max_iter=_MAX_ITERATIONS, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def changed() -> tuple[Tensor, Tensor]:
        return weight + changes[0] @ preconditioner[0], bias + changes[1] * preconditioner[1]

    def objective() -> float:
        optimizer.zero_grad()
        weight, bias = changed()
        loss = compute_loss(linear(rows.embeddings, weight, bias), rows.targets, task)
        total = loss + penalty * weight.square().sum()
        torch.autograd.backward(total)
        return total.item()

    optimizer.step(objective)
    with torch.no_grad():
        return changed()
