import os
import random

import numpy as np
import pytest
import torch

from stoker import seed_everything
from stoker.errors import ConfigError


def draws(seed):
    seed_everything(seed)
    return random.random(), np.random.random(), torch.rand(1).item()


def test_each_generator_repeats_as_if_seeded_by_hand():
    assert draws(np.int64(7)) == (
        random.Random(7).random(),
        np.random.RandomState(7).random(),
        torch.rand(1, generator=torch.Generator().manual_seed(7)).item(),
    )
    assert draws(2**40 + 7)[1] != draws(7)[1]


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "7", None])
def test_bad_seeds(seed):
    with pytest.raises(ConfigError, match="seed: expected a whole number"):
        seed_everything(seed)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("detect_anomaly", [False, True])
def test_each_slow_mode_is_only_on_request(monkeypatch, deterministic, detect_anomaly):
    monkeypatch.setattr(os, "environ", {})
    try:
        seed_everything(0, deterministic=deterministic, detect_anomaly=detect_anomaly)
        assert torch.are_deterministic_algorithms_enabled() == deterministic
        assert ("CUBLAS_WORKSPACE_CONFIG" in os.environ) == deterministic
        assert torch.is_anomaly_enabled() == detect_anomaly
    finally:
        if deterministic:
            torch.use_deterministic_algorithms(False)
        torch.autograd.set_detect_anomaly(False)
