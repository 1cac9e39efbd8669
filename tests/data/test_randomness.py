import json
import random

import numpy as np
import torch

from stoker.data import rng as randomness


def draws():
    return random.gauss(), np.random.randn(), torch.randn(()).item()


def test_a_stored_state_repeats_the_draws():
    draws()  # leaves a spare normal value in Python and in NumPy
    state = randomness.get_random_state()
    stored = json.loads(json.dumps(state | {"torch": None})) | {"torch": state["torch"]}
    with randomness.kept_random_state():
        expected = draws()
    assert draws() == expected
    randomness.set_random_state(stored)
    assert draws() == expected


def test_seeds_depend_on_every_part_and_separate_the_libraries():
    seeds = {randomness.derive_seed(*parts) for parts in [(1, 23), (12, 3), (23, 1), (1, 23, "a")]}
    assert len(seeds) == 4
    randomness.seed_random(min(seeds))
    assert np.random.get_state()[1][0] != torch.initial_seed() % 2**32
