"""Seed, save and restore RNGs, cheaply enough to do it for every batch.

The global RNGs are Python's, NumPy's, torch's on the CPU and, once CUDA is used, the current GPU's.
"""

import hashlib
import os
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, cast

import numpy as np
import torch
from numpy.random import mtrand

from stoker.data.checksums import checksum
from stoker.data.introspection import RNG_TYPES, reachable
from stoker.errors import ConfigError
from stoker.messages import warn

# The global functions are bound methods of these, so a transform that names one holds its RNG.
_PYTHON_RNG, _NUMPY_RNG = (cast(Any, draw).__self__ for draw in (random.random, np.random.rand))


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
    """A 63-bit seed that depends on every part and their order, the same on every machine.

    Data order depends on this function, and on the exact parts that each caller passes.
    """
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_random(seed: int) -> None:
    """Seed the global RNGs. `seed` must use all 63 bits, as one from `derive_seed` does."""
    random.seed(seed)
    # NumPy and torch run one algorithm from 32 bits: given the same bits they would draw alike.
    np.random.seed(seed >> 31)
    for rng in _torch_rngs():  # torch.manual_seed visits every backend, slowly
        rng.manual_seed(seed)


def get_rng_state() -> dict[str, Any]:
    """The state of the global RNGs, as plain containers, numbers, strings and CPU tensors."""
    numpy: dict[str, Any] = dict(np.random.get_state(legacy=False))
    # NumPy restores a list many times faster than the array that it returns.
    numpy["state"] = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in numpy["state"].items()
    }
    return {
        "python": random.getstate(),
        "numpy": numpy,
        "torch": [rng.get_state() for rng in _torch_rngs()],
    }


def set_rng_state(state: dict[str, Any]) -> None:
    """Restore a state, even if its tuples were stored as lists, or it includes an unused GPU's."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(state["numpy"])
    for rng, saved in zip(_torch_rngs(), state["torch"], strict=False):
        rng.set_state(saved)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the global RNGs after the block, so that later draws are as if it had not run."""
    state = get_rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def _torch_rngs() -> list[torch.Generator]:
    if torch.cuda.is_initialized():  # never so in a forked worker
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


@dataclass
class RngLabels:
    """Which RNGs of one part of a loader, such as its samplers, draw alike: those with one label.

    An RNG's label is `salt` and its path. RNGs that were in one state when they were first seen
    are twins, and all take the label of the first.
    """

    as_version_1: bool = False  # no twins, and a shallower search
    salt: str = ""  # tells the loaders of one run apart
    borrowed: dict[str, str] = field(default_factory=dict)  # by path, from twins in other loaders
    _first_states: dict[Any, tuple[str, int]] = field(default_factory=dict)

    def find(self, *owners: object, skip: Iterable[object] = ()) -> dict[str, Any]:
        """The RNGs that the owners hold or their code names, by path."""
        found = reachable(*owners, skip=skip, as_version_1=self.as_version_1)
        return {path: obj for path, obj in found if issubclass(type(obj), RNG_TYPES)}

    def first_state(self, rng: Any) -> object:
        """Equal for twins. A global RNG has none, though the user may have seeded it alike."""
        is_global = rng in (_PYTHON_RNG, _NUMPY_RNG, torch.default_generator)
        if self.as_version_1 or is_global or isinstance(rng, random.SystemRandom):
            return rng
        if rng not in self._first_states:
            state = _get_state(rng)
            kind = next(cls.__module__ for cls in RNG_TYPES if isinstance(rng, cls))
            self._first_states[rng] = kind, checksum(state)
        return self._first_states[rng]

    def label(self, rngs: dict[str, Any]) -> list[str]:
        first_paths: dict[object, str] = {}
        paths = [first_paths.setdefault(self.first_state(rng), path) for path, rng in rngs.items()]
        return [self.borrowed.get(path, self.salt + path) for path in paths]

    def global_seed(self, seed: int) -> int:
        salt = self.borrowed.get("", self.salt)
        return derive_seed(seed, salt) if salt else seed


class RngSet:
    """The global RNGs, and the RNGs that the `owners` (a dataset, say) hold or their code names.

    `len`, `get_state` and `set_state` cover only the owners' RNGs.
    """

    def __init__(
        self, *owners: object, skip: Iterable[object] = (), labels: RngLabels | None = None
    ) -> None:
        self._labels = labels or RngLabels()
        self._scratch = np.random.MT19937(0)
        self._owned = self._labels.find(*owners, skip=skip)
        for path in [p for p, rng in self._owned.items() if isinstance(rng, random.SystemRandom)]:
            del self._owned[path]
            warn(
                f"{type(owners[0]).__name__} uses a SystemRandom, which can't be seeded, so "
                "its draws won't repeat after a resume. Use random.Random."
            )
        self._labelled = list(
            zip(self._labels.label(self._owned), self._owned.values(), strict=True)
        )

    def __len__(self) -> int:
        return len(self._owned)

    def seed(self, seed: int) -> None:
        for name, rng in self._labelled:
            _seed(rng, derive_seed(seed, name))
        seed_random(self._labels.global_seed(seed))

    def get_state(self) -> list[Any]:
        return [_get_state(rng) for rng in self._owned.values()]

    def set_state(self, states: list[Any]) -> None:
        for rng, state in zip(self._owned.values(), states, strict=True):
            _set_state(rng, state)

    @contextmanager
    def preserve(self) -> Iterator[None]:
        """Restore every RNG after the block, which must seed them before it draws.

        Reading NumPy's global state costs more than all the rest, so its bit generator is swapped
        out instead. That drops the spare value which it keeps after an odd count of normal draws.
        """
        owned, python = self.get_state(), random.getstate()
        torch_states = [(rng, rng.get_state()) for rng in _torch_rngs()]
        numpy = mtrand.get_bit_generator()
        mtrand.set_bit_generator(self._scratch)
        try:
            yield
        finally:
            mtrand.set_bit_generator(numpy)
            self.set_state(owned)
            random.setstate(python)
            for rng, state in torch_states:
                rng.set_state(state)


def _seed(rng: Any, seed: int) -> None:
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = type(rng.bit_generator)(seed).state
    elif isinstance(rng, torch.Generator):
        rng.manual_seed(seed)
    else:
        rng.seed(seed >> 31)  # RandomState takes 32 bits


def _get_state(rng: Any) -> Any:
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    return rng.getstate() if isinstance(rng, random.Random) else rng.get_state()


def _set_state(rng: Any, state: Any) -> None:
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif isinstance(rng, random.Random):
        rng.setstate(state)
    else:
        rng.set_state(state)
