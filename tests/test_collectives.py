import os
import time
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from stoker.collectives import RankSums, from_each_rank
from tests.run.processes import run_ranks


def terms_of(rank, size):
    random = np.random.default_rng([rank, size])
    return [
        random.integers(-(2**29), 2**29, size, np.int32),
        random.integers(-(2**60), 2**60, size % 7, np.int64),
        random.integers(-1000, 1000, 3).astype(np.float32),
    ]


def add_and_compare(all_reduce_is_used):
    rank, sums = dist.get_rank(), RankSums()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        for size in (0, 5, 5, 100_000, 14, 100_001, 300_000):
            sums.add(*(arrays := terms_of(rank, size)))
            expected = map(sum, zip(*(terms_of(each, size) for each in range(3)), strict=True))
            assert all(map(np.array_equal, arrays, expected))
    assert all_reduce.called == all_reduce_is_used


def exchange_in_each_way():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    assert from_each_rank(np.array([rank, 7.5])).tolist() == [[0, 7.5], [1, 7.5], [2, 7.5]]
    add_and_compare(all_reduce_is_used=False)

    def add_late(*arguments, add=np.add, **options):  # while the others begin their next sum
        time.sleep(0.01 * (rank == 1))
        return add(*arguments, **options)

    with mock.patch.object(np, "add", add_late):
        add_and_compare(all_reduce_is_used=False)

    # One rank finds other files at the paths, as on another machine; then one can make no memory.
    with mock.patch.object(os, "readlink", (lambda _: "/dev/null") if rank == 2 else os.readlink):
        add_and_compare(all_reduce_is_used=True)
    if rank == 1:
        del os.memfd_create
    add_and_compare(all_reduce_is_used=True)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_three_ranks_get_their_sums_with_and_without_shared_memory():
    run_ranks(exchange_in_each_way, world_size=3).check()
