"""BatchLoader(library=...), with the example loader and with faulty ones."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import stoker.nnue.data
from stoker.errors import ConfigError, DataError, SetupError
from stoker.nnue import BatchLoader
from tests.nnue.data.encoders import encoded
from tests.nnue.data.reading import numbered_records, numbers_in, numbers_of, written

EXAMPLE = Path(__file__).parents[3] / "examples" / "custom_loader.c"


def compiled(source, output, *flags):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folders = [f"-I{folder}" for folder in (EXAMPLE.parent, *stoker.nnue.data.__path__)]
    options = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *folders, *flags]
    subprocess.run(["cc", *options, source, "-o", output, "-lm"], check=True)
    return output


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    source = Path(__file__).with_name("faulty_loader.c")
    return compiled(source, tmp_path_factory.mktemp("library") / "faulty.so")


@pytest.fixture
def files(tmp_path):
    """Of 3, 50 and 25 positions."""
    spans = [(0, 3), (3, 50), (53, 25)]
    return [
        written(tmp_path / f"{first}.bf", numbered_records(first, size)) for first, size in spans
    ]


def live_handles(path):
    library = ctypes.CDLL(path)
    return [ctypes.c_int.in_dll(library, name) for name in ("live_batches", "live_readers")]


def test_the_example_gives_what_the_native_loader_does(tmp_path):
    path = written(tmp_path / "data", encoded("bullet"))
    library = compiled(EXAMPLE, tmp_path / "example.so", "-fvisibility=hidden")
    arguments = path, 300, 250, lambda batches: batches / 20
    theirs = list(BatchLoader(*arguments, library=library))  # all loaded before any is looked at
    for found, wanted in zip(theirs, BatchLoader(*arguments, shuffle=False), strict=True):
        assert torch.equal(found.stm, wanted.stm)
        assert torch.equal(found.nstm, wanted.nstm)
        torch.testing.assert_close(found.target, wanted.target, rtol=0, atol=1e-6)


def test_new_epoch_holds_when_the_first_file_gives_no_batch(faulty, files, monkeypatch):
    monkeypatch.setenv("FAULT", "whole batches only")
    loader = BatchLoader(files, 20, library=faulty)
    batches = [loader.next_batch() for _ in range(5)]
    starts = [(new_epoch, numbers_of(batch)[0]) for new_epoch, batch in batches]
    assert starts == [(False, 3), (False, 23), (False, 53), (True, 3), (False, 23)]
    assert loader.count_batches() == 3
    assert numbers_of(loader.next_batch()[1])[0] == 53


def test_files_that_give_no_batch_raise_rather_than_loop(faulty, files, monkeypatch):
    monkeypatch.setenv("FAULT", "whole batches only")
    loader = BatchLoader(files, 64, library=faulty)
    for call in (loader.next_batch, loader.count_batches, loader.next_batch):
        with pytest.raises(DataError, match=r"0.bf and 2 more: .* gave no batch of 64"):
            call()


def test_resuming_and_ranks(faulty, files):
    loader = BatchLoader(files, 20, library=faulty)
    for _ in range(9):
        ranks = [BatchLoader(files, 20, library=faulty, rank=r, world_size=2) for r in (0, 1)]
        for rank in ranks:
            rank.load_state_dict(loader.state_dict())
        slices = [rank.next_batch()[1] for rank in ranks]
        assert numbers_in(slices) == numbers_of(loader.next_batch()[1])


def test_each_handle_is_freed_once(faulty, files, tmp_path):
    library = shutil.copy(faulty, tmp_path / "own_counters.so")
    handles = live_handles(library)
    loader = BatchLoader(files, 20, wdl=lambda batches: batches / 20, library=library)
    for _ in range(9):
        loader.next_batch()
        assert [count.value for count in handles] == [1, 1]
    loader.close()
    loader.close()
    BatchLoader(files, 20, library=library).next_batch()  # and dropped
    del loader
    assert [count.value for count in handles] == [0, 0]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("no batch", SetupError, "batch_new gave NULL"),
        ("no reader", DataError, "file_reader_new gave NULL"),
        ("long", DataError, "batch 1: expected 1 to 20 from batch_get_len, found 21"),
        ("empty", DataError, "from batch_get_len, found 0"),
        ("many pieces", DataError, "expected 1 to 640 from batch_get_total_features"),
        ("row", DataError, "expected 0 to 19 from get_row_features, found 20"),
        ("order", DataError, "expected get_row_features to be in order"),
        ("crowded", DataError, "at most 32 pieces in a position"),
        ("stm", DataError, "expected 0 to 767 from get_stm_features, found 768"),
        ("nstm", DataError, "from get_nstm_features, found -1"),
        ("target", DataError, "from get_targets, found nan"),
    ],
)
def test_what_a_library_returns_is_checked(fault, error, message, faulty, files, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    with pytest.raises(error, match=message):
        BatchLoader(files[1], 20, library=faulty).next_batch()


def test_a_library_that_cannot_be_used_is_named(files, tmp_path):
    lacking = compiled(EXAMPLE, tmp_path / "lacking.so", "-Dget_targets=a", "-Dclose_file=b")
    for library, message in [
        (lacking, "lacks get_targets, close_file. It must export the 11 functions"),
        (tmp_path / "absent.so", "absent.so: no such file"),
        (EXAMPLE, "Could not load .* as a shared library"),
    ]:
        with pytest.raises(SetupError, match=message):
            BatchLoader(files, 20, library=library)


def test_missing_and_empty_files_never_reach_the_library(faulty, tmp_path):
    with pytest.raises(DataError, match="no such file"):
        BatchLoader(tmp_path / "data", 20, library=faulty)
    with pytest.raises(DataError, match="an empty file"):
        BatchLoader(written(tmp_path / "data", b""), 20, library=faulty)


@pytest.mark.parametrize(
    "option",
    [{"batch_size": 32769}, {"holdout": 0.1}, {"weights": [1, 1, 1]}, {"filter": {"min_ply": 3}}],
    ids=lambda option: next(iter(option)),
)
def test_what_a_library_cannot_do_is_refused(option, faulty, files):
    with pytest.raises(ConfigError, match=f"{next(iter(option))} .*a loader library"):
        BatchLoader(files, **{"batch_size": 20, **option}, library=faulty)
