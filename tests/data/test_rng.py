import json
import random
from types import SimpleNamespace

import numpy as np
import torch

from stoker.data import rng


def draws():
    return random.gauss(), np.random.randn(), torch.randn(()).item()


def test_a_stored_state_repeats_the_draws():
    draws()  # leaves a spare normal value in Python and in NumPy
    state = rng.get_rng_state()
    stored = json.loads(json.dumps(state | {"torch": None})) | {"torch": state["torch"]}
    with rng.preserve_rng_state():
        expected = draws()
    assert draws() == expected
    rng.set_rng_state(stored)
    assert draws() == expected


def test_seeds_and_the_paths_that_they_derive_from_are_as_released():
    owner = SimpleNamespace(transforms=[SimpleNamespace(rng=random.Random())])
    rng.RngSet(owner).seed(7)
    seed = rng.derive_seed(7, "0.transforms.0.rng")
    assert seed == 1952757364318371321
    assert owner.transforms[0].rng.random() == random.Random(seed >> 31).random()


def test_seeds_depend_on_every_part_and_separate_the_libraries():
    seeds = {rng.derive_seed(*parts) for parts in [(1, 23), (12, 3), (23, 1), (1, 23, "a")]}
    assert len(seeds) == 4
    rng.seed_random(min(seeds))
    assert np.random.get_state()[1][0] != torch.initial_seed() % 2**32
