"""What a BatchLoader gives: each position once, shuffled, split, mixed and sliced."""

import gc
import gzip
import subprocess
import sys
import threading
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from stoker.errors import ConfigError
from stoker.nnue import BatchLoader
from stoker.reading import zstd
from tests.nnue.data.encoders import ENCODERS, encoded
from tests.nnue.data.games import random_games
from tests.nnue.data.reading import (
    epoch,
    fingerprints,
    numbered_records,
    numbers_in,
    numbers_of,
    written,
)

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def numbered(tmp_path):
    """Files of these sizes, whose positions are numbered from 0 through them all."""

    def write(*sizes):
        firsts = np.cumsum([0, *sizes]).tolist()
        return [
            written(tmp_path / f"{index}.bf", numbered_records(firsts[index], size))
            for index, size in enumerate(sizes)
        ]

    return write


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


def test_any_mix_of_formats_gives_each_once_whatever_the_threads(every_format):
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


@pytest.mark.parametrize(
    ("sizes", "flags"),
    [((2, 3), [0, 1, 1, 1]), ((2, 14), [0, 0, 1, 0, 1]), ((1, 8, 8), [0, 0, 0, 1, 0, 0, 1])],
)
def test_new_epoch_marks_the_first_batch_after_the_data_starts_again(numbered, sizes, flags):
    loader = BatchLoader(numbered(*sizes), 8)
    assert [loader.next_batch("cpu")[0] for _ in flags] == flags


def test_a_batch_can_hold_more_positions_than_16_bits_count(numbered):
    _, batch = BatchLoader(numbered(70_001), 70_000).next_batch()
    assert len(set(numbers_of(batch))) == batch.size == 70_000
    rows, inputs = batch.stm_sparse.indices()
    assert torch.equal(inputs[rows == 69_999], batch.stm[-1][batch.stm[-1] >= 0].long().sort()[0])


def test_no_part_of_a_batch_is_ever_overwritten(numbered):
    with BatchLoader(numbered(3000), 100, shuffle_buffer=300) as loader:
        parts = [(batch.stm[5:], batch.nstm.numpy().T, batch.target) for batch in islice(loader, 9)]
        copies = [[np.array(part.tolist()) for part in batch] for batch in parts]
        assert len(numbers_in(loader) + numbers_in(loader)) == 5100
    for batch, copy in zip(parts, copies, strict=True):
        assert all(map(np.array_equal, batch, copy))


def test_wdl_can_follow_the_batches(tmp_path):
    path = written(tmp_path / "data", encoded("bullet"))
    schedule = [0, 0.25, 1]
    for number, batch in enumerate(islice(BatchLoader(path, 50, wdl=schedule.__getitem__), 3)):
        fixed = list(BatchLoader(path, 50, wdl=schedule[number]))[number]
        assert torch.equal(batch.target, fixed.target)


@pytest.mark.parametrize("weights", [None, [1, 3]])
@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_the_ranks_slices_make_up_each_batch(numbered, world_size, weights):
    files, options = numbered(500, 503), {"weights": weights, "shuffle_buffer": 300}
    ranks = [
        BatchLoader(files, 100, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for whole, *slices in zip(BatchLoader(files, 100, **options), *ranks, strict=True):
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


def test_random_skipping_takes_its_share_afresh_each_epoch(numbered):
    files, options = numbered(4000), {"filter": {"skip_randomly": 0.75}}
    loader = BatchLoader(files, 100, **options)
    first, second = numbers_in(loader), numbers_in(loader)
    assert len(set(first)) == len(first) == pytest.approx(1000, abs=100)
    assert len(set(first) & set(second)) == pytest.approx(250, abs=60)
    assert numbers_in(BatchLoader(files, 100, threads=3, **options)) == first


@pytest.mark.parametrize("name", ENCODERS)
def test_the_holdout_is_the_rest_whatever_the_seed(name, tmp_path):
    path = written(tmp_path / "data", encoded(name))
    train = epoch(path, holdout=0.4, seed=1, shuffle_buffer=500)
    held = epoch(path, holdout=0.4, part="holdout", seed=2)
    assert sorted(train + held) == sorted(epoch(path))
    assert 0.1 < len(held) / len(train + held) < 0.7  # of a few games, of very different lengths


@pytest.mark.parametrize("name", ["viri", "binpack", "plain"])
def test_the_holdout_takes_whole_games(name, tmp_path):
    path, options = written(tmp_path / "data", encoded(name)), {"filter": False, "shuffle": False}
    every, held = epoch(path, **options), epoch(path, holdout=0.5, part="holdout", **options)
    games_held = 0
    for start, stop in pairwise(np.cumsum([0, *map(len, random_games())])):
        if held[: stop - start] == every[start:stop]:
            held, games_held = held[stop - start :], games_held + 1
    assert not held
    assert 8 <= games_held <= 23


def test_files_come_from_folders_and_globs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("more/deep").mkdir(parents=True)
    for number, name in enumerate(["odd [1].bf", "more/a.bf", "more/b.bin", "more/deep/é.bf"]):
        written(Path(name), numbered_records(number, 1))
    for note in ("README.txt", "config.yaml", ".DS_Store"):
        written(Path("more", note), "not data")

    def numbers(files):
        return numbers_in(BatchLoader(files, 8, shuffle=False))

    assert numbers(["more", "odd [1].bf"]) == [1, 2, 3, 0]
    assert numbers("**/*.bf") == [1, 3, 0]
    assert numbers(["more/b.bin", "more", "more/*.bf"]) == [2, 1, 3]


def open_under(folder):
    links = [link.resolve() for link in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.is_relative_to(folder)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("end", ["close", "drop"])
def test_closing_or_dropping_frees_the_threads_and_files(every_format, end):
    before = set(threading.enumerate())
    loader = BatchLoader(every_format, 10, shuffle_buffer=900, threads=3)
    batches = iter(loader)
    first = next(batches)
    started = set(threading.enumerate()) - before
    assert started and open_under(every_format)
    if end == "close":
        loader.close()
        with pytest.raises(ConfigError, match="closed"):
            next(batches)
    else:
        gc.disable()  # so that a reference cycle would show
        del loader, batches
        gc.enable()
    assert not any(thread.is_alive() for thread in started)
    assert not open_under(every_format)
    assert len(fingerprints([first])) == 10


def test_a_forked_process_is_refused_rather_than_left_waiting(numbered, monkeypatch):
    loader = BatchLoader(numbered(100), 10)
    loader.next_batch()
    with monkeypatch.context() as in_the_child, pytest.raises(ConfigError, match="forked"):
        in_the_child.setattr("os.getpid", lambda: -1)
        loader.next_batch()


def test_the_readers_need_no_torch():
    code = "import sys, stoker.nnue.data.blocks; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weighted_entries_do_not_each_hold_a_file_open(numbered, tmp_path):
    with BatchLoader(numbered(*[1000] * 30), 300, weights=[1] * 30, shuffle_buffer=1) as loader:
        loader.next_batch()
        assert len(open_under(tmp_path)) <= 3  # a thread may be opening and closing some meanwhile
