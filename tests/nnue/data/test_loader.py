"""BatchLoader's batches, epochs and holdout, and its threads and open files."""

import gc
import subprocess
import sys
import threading
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from stoker.errors import ConfigError
from stoker.nnue import BatchLoader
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
    rows, features = batch.stm_sparse.indices()
    assert torch.equal(features[rows == 69_999], batch.stm[-1][batch.stm[-1] >= 0].long().sort()[0])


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


@pytest.mark.parametrize("name", ENCODERS)
def test_the_holdout_is_the_rest_regardless_of_the_seed(name, tmp_path):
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
