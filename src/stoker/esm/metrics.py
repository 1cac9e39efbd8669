"""Scores of predictions. A correlation with something constant counts as 0."""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


def classification_scores(predicted: Numbers, true: Numbers) -> dict[str, float]:
    """The MCC is Gorodkin's (2004), which is Matthews's for two classes."""
    count, correct = len(true), float((predicted == true).sum())
    classes = int(max(predicted.max(), true.max())) + 1
    said, were = (np.bincount(x.astype(int), minlength=classes) * 1.0 for x in (predicted, true))
    spread = np.sqrt((count**2 - said @ said) * (count**2 - were @ were))
    mcc = (correct * count - said @ were) / spread if spread else 0.0
    return {"accuracy": correct / count, "mcc": float(mcc)}


def regression_scores(predicted: Numbers, true: Numbers) -> dict[str, float]:
    first, second = _centred_ranks(predicted), _centred_ranks(true)
    spread = np.sqrt((first @ first) * (second @ second))
    return {
        "spearman": float(first @ second / spread) if spread else 0.0,
        "rmse": float(np.sqrt(np.mean((predicted - true) ** 2))),
    }


def _centred_ranks(values: Numbers) -> Numbers:
    """Ties share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Numbers = (sizes.cumsum() - sizes / 2)[groups]
    return ranks - len(values) / 2
