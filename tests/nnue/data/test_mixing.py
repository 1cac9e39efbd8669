"""Batches mixed by weights, and sliced among ranks."""

from collections import Counter

import numpy as np
import pytest

from stoker.nnue import BatchLoader
from tests.nnue.data.reading import (
    numbers_in,
    numbers_of,
)

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize("weights", [None, [1, 3]])
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("world_size", "size"), [(2, 100), (3, 100), (7, 100), (3, 2), (2, 700)])
def test_the_ranks_slices_make_up_each_batch(numbered, world_size, size, shuffle, weights):
    files = numbered(500, 503)
    options = {"weights": weights, "shuffle": shuffle, "shuffle_buffer": 300}
    ranks = [
        BatchLoader(files, size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for whole, *slices in zip(BatchLoader(files, size, **options), *ranks, strict=True):
        assert numbers_in(slices) == numbers_of(whole)
        assert max(map(len, slices)) - min(map(len, slices)) <= 1


def test_weights_set_each_entrys_share_of_every_batch(numbered):
    loader = BatchLoader(numbered(3000, 200, 50), 100, weights=[1, 2, 0], shuffle_buffer=500)
    batches = list(loader)
    assert {sum(n < 3000 for n in numbers_of(batch)) for batch in batches[:-1]} == {33, 34}
    assert abs(len(batches) - loader.count_batches()) <= 1
    counts = Counter(numbers_in(batches))
    assert {counts[number] for number in range(3000)} == {1}
    repeats = [counts[number] for number in range(3000, 3200)]
    assert 29 <= min(repeats) <= max(repeats) <= min(repeats) + 1
    assert max(counts) < 3200
    first_halves = [number for batch in batches for number in numbers_of(batch)[:50]]
    assert np.mean(np.array(first_halves) < 3000) == pytest.approx(1 / 3, abs=0.03)
