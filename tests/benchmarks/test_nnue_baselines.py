"""The benchmark is fair only if its baselines do the same work."""

import pytest
import torch

from benchmarks.nnue.baselines import Bag, Dense, Tuned
from tests.nnue.random_batches import random_batch, random_network


@pytest.mark.parametrize("kind", [Dense, Bag, Tuned])
def test_each_baseline_finds_the_same_gradients(kind):
    network, baseline, batch = random_network(hidden=16), kind(16), random_batch(1024)
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(network.parameters()).detach(), baseline.parameters()
    )
    network.loss(batch).backward()
    with torch.compiler.set_stance("force_eager"):
        baseline.find_gradients(batch)
    for ours, theirs in zip(network.parameters(), baseline.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-7)
