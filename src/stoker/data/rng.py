"""Seed, save and restore the global random state, cheaply enough to do it for every batch.

That state is Python's, NumPy's, torch's on the CPU and, once CUDA is in use, the current GPU's.
"""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypedDict

import numpy as np
import torch

from stoker.errors import ConfigError


class RandomState(TypedDict):
    """Made of tuples, lists, dicts, numbers, strings and CPU tensors."""

    python: tuple[Any, ...]
    numpy: dict[str, Any]
    torch: list[torch.Tensor]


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


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part and their order, the same on every machine."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_random(seed: int) -> None:
    """Seed every global generator from the result of `derive_seed`."""
    random.seed(seed)
    # NumPy and torch run one algorithm from 32 bits: given the same bits they would draw alike.
    np.random.seed(seed >> 31)
    for generator in torch_generators():  # torch.manual_seed visits every backend, slowly
        generator.manual_seed(seed)


def get_random_state() -> RandomState:
    numpy: dict[str, Any] = dict(np.random.get_state(legacy=False))
    # NumPy restores a list many times faster than the array that it hands out.
    numpy["state"] = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in numpy["state"].items()
    }
    return {
        "python": random.getstate(),
        "numpy": numpy,
        "torch": [generator.get_state() for generator in torch_generators()],
    }


def set_random_state(state: RandomState) -> None:
    """Restore a state, even if its tuples were stored as lists, or it was saved beside a GPU."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(state["numpy"])
    for generator, saved in zip(torch_generators(), state["torch"], strict=False):
        generator.set_state(saved)


@contextmanager
def kept_random_state() -> Iterator[None]:
    """Whatever the block seeds or draws, the code around it draws as if it had not run."""
    state = get_random_state()
    try:
        yield
    finally:
        set_random_state(state)


def torch_generators() -> list[torch.Generator]:
    if torch.cuda.is_initialized():  # never so in a forked worker
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]
