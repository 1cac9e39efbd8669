"""Each activation is a clamp from zero up to a ceiling, and then perhaps a square."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from stoker.nnue.architecture import Activation


class Form(NamedTuple):
    ceiling: float
    squared: bool


FORMS: dict[Activation, Form] = {
    "screlu": Form(1.0, squared=True),
    "crelu": Form(1.0, squared=False),
    "relu": Form(math.inf, squared=False),
    "sqrelu": Form(math.inf, squared=True),
}


def activate(values: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return values
    ceiling, squared = FORMS[activation]
    # Unlike clamp, hardtanh has no slope at its two corners, and nor have the kernels.
    clamped = functional.hardtanh(values, 0.0, ceiling)
    return clamped * clamped if squared else clamped
