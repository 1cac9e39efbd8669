"""One seed for every random generator."""

import os
import random
from numbers import Integral

import numpy as np
import torch

from stoker.errors import ConfigError


def seed_everything(
    seed: int, *, deterministic: bool = False, detect_anomaly: bool = False
) -> None:
    """Seed Python, NumPy and torch, on every device.

    `deterministic` makes torch choose repeatable algorithms, and raise where it has none.
    `detect_anomaly` makes a backward pass that gives NaN raise, and name the forward operation.
    Both slow training down, and neither is switched off again by a call without it.
    """
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 1 << 64:
        raise ConfigError(f"seed: expected a whole number from 0 to 2**64 - 1, found {seed!r}.")
    seed = int(seed)
    high, low = divmod(seed, 1 << 32)
    random.seed(seed)
    np.random.seed([low, high] if high else low)  # NumPy takes 32 bits at a time
    torch.manual_seed(seed)
    if deterministic:
        # Without a fixed workspace, cuBLAS is not repeatable across streams.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    if detect_anomaly:
        torch.autograd.set_detect_anomaly(True)
