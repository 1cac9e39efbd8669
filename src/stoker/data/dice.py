"""All the randomness that a dataset, a sampler or a loader can draw on."""

import random
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random import mtrand

from stoker.data.introspection import reachable
from stoker.data.rng import derive_seed, seed_random, torch_generators
from stoker.errors import StokerWarning

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class Dice:
    """The global generators, and those that some objects own or that their code names.

    `get_state` and `set_state` cover the owned ones only.
    """

    def __init__(self, *owners: object, skip: Iterable[object] = ()) -> None:
        self._owned: dict[str, Any] = {}
        self._scratch = np.random.MT19937(0)
        for path, thing in reachable(*owners, skip=skip):
            if issubclass(type(thing), random.SystemRandom):
                warnings.warn(
                    f"{type(owners[0]).__name__} uses a SystemRandom, which can't be seeded, so "
                    "its draws won't repeat after a resume. Use random.Random.",
                    StokerWarning,
                    stacklevel=2,
                )
            elif issubclass(type(thing), _GENERATORS):
                self._owned[path] = thing

    def __len__(self) -> int:
        return len(self._owned)

    def seed(self, seed: int) -> None:
        for path, generator in self._owned.items():
            _seed(generator, derive_seed(seed, path))
        seed_random(seed)

    def get_state(self) -> list[Any]:
        return [_get_state(generator) for generator in self._owned.values()]

    def set_state(self, states: list[Any]) -> None:
        for generator, state in zip(self._owned.values(), states, strict=True):
            _set_state(generator, state)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put every generator back after the block, which should begin by seeding them.

        Reading NumPy's global state costs more than all the rest, so its bit generator is swapped
        out instead. That drops the spare value which it keeps after an odd count of normal draws.
        """
        owned, python = self.get_state(), random.getstate()
        torches = [(generator, generator.get_state()) for generator in torch_generators()]
        numpy = mtrand.get_bit_generator()
        mtrand.set_bit_generator(self._scratch)
        try:
            yield
        finally:
            mtrand.set_bit_generator(numpy)
            self.set_state(owned)
            random.setstate(python)
            for generator, state in torches:
                generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed >> 31)  # RandomState takes 32 bits


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
