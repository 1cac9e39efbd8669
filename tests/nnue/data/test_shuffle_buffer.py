"""Shuffling in bounded memory: each position once in a pass, in a well-mixed order."""

import gzip
from collections import Counter

import numpy as np
import pytest

from stoker.nnue import BatchLoader
from stoker.reading import zstd
from tests.nnue.data.reading import (
    epoch,
    numbered_records,
    numbers_in,
    numbers_of,
    written,
)

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize("shuffle_buffer", [1, 700, 1 << 21])
@pytest.mark.parametrize("batch_size", [7, 1000, 5000])
def test_each_position_comes_once_an_epoch(numbered, batch_size, shuffle_buffer):
    loader = BatchLoader(numbered(1, 1400, 3, 596), batch_size, shuffle_buffer=shuffle_buffer)
    epochs = [list(loader), list(loader)]
    for batches in epochs:
        assert sorted(numbers_in(batches)) == list(range(2000))
        assert {batch.size for batch in batches[:-1]} <= {batch_size}
        assert len(batches) == loader.count_batches() == -(-2000 // batch_size)
    assert numbers_in(epochs[0]) != numbers_in(epochs[1])
    assert loader.epoch == 2


def test_any_mix_of_formats_gives_each_once_regardless_of_the_threads(every_format):
    alone = [
        number for path in sorted(every_format.iterdir()) for number in epoch(path, shuffle=False)
    ]
    assert epoch(every_format, shuffle=False, shuffle_buffer=900) == alone
    orders = [epoch(every_format, shuffle_buffer=900, threads=threads) for threads in (1, 2, 5)]
    assert orders[0] == orders[1] == orders[2] != epoch(every_format, shuffle_buffer=900, seed=1)
    assert sorted(orders[0]) == sorted(alone)
    assert BatchLoader(every_format, 1, shuffle_buffer=900, threads=3).count_batches() == len(alone)


def test_more_compressed_files_than_are_open_at_once(tmp_path):
    for index in range(40):
        compress = gzip.compress if index % 2 else zstd.compress
        written(tmp_path / str(index), compress(numbered_records(300 * index, 300)))
    loader = BatchLoader(tmp_path, 999, shuffle_buffer=1000)
    assert [sorted(numbers_in(loader)) for _ in range(2)] == [list(range(12000))] * 2


def test_the_shuffle_reaches_across_files_far_larger_than_its_buffer(numbered):
    loader = BatchLoader(numbered(*[12800] * 8), 1024, shuffle_buffer=12800)
    batches = [np.array(numbers_of(batch)) for batch in loader]
    assert all(len(set(batch // 12800)) >= 7 for batch in batches)
    order = np.concatenate(batches)
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.15
    assert np.mean(np.abs(np.diff(order)) < 100) < 0.03


def test_every_order_of_a_few_positions_is_about_as_likely(numbered):
    loader = BatchLoader(numbered(4), 4)
    counts = np.array(list(Counter(tuple(numbers_in(loader)) for _ in range(1200)).values()))
    assert len(counts) == 24
    assert ((counts - 50) ** 2 / 50).sum() < 50  # chi-squared with 23 degrees: p = 0.001


def test_random_skipping_takes_its_share_afresh_each_epoch(numbered):
    files, options = numbered(4000), {"filter": {"skip_randomly": 0.75}}
    loader = BatchLoader(files, 100, **options)
    first, second = numbers_in(loader), numbers_in(loader)
    assert len(set(first)) == len(first) == pytest.approx(1000, abs=100)
    assert len(set(first) & set(second)) == pytest.approx(250, abs=60)
    assert numbers_in(BatchLoader(files, 100, threads=3, **options)) == first
