"""A BatchLoader's state."""

import gzip
import json
import os
from pathlib import Path

import pytest

from stoker.errors import CheckpointError, DataError
from stoker.nnue import BatchLoader
from stoker.nnue.data.blocks import BlockReader
from tests.nnue.data.reading import fingerprints, numbered_records, numbers_of, written

FIXTURES = sorted(Path(__file__).with_name("fixtures").glob("state_version*.json"))
STORED = [saved for path in FIXTURES for saved in json.loads(path.read_text())]


def take(loader, count):
    batches = [loader.next_batch() for _ in range(count)]
    return [(new_epoch, fingerprints([batch])) for new_epoch, batch in batches]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"shuffle_buffer": 1 << 21},
        {"filter": {"skip_randomly": 0.5}, "holdout": 0.2},
        {"weights": [3, 1]},
    ],
    ids=lambda options: next(iter(options), "default"),
)
def test_resuming_anywhere_gives_the_rest(options, every_format, small_blocks):
    files = [every_format / "[bfm]*", every_format / "[ptv]*"]
    options = {"shuffle_buffer": 3000, "wdl": lambda batches: batches / 100, **options}
    unbroken = BatchLoader(files, 3001, **options)
    states, batches = [], []
    while unbroken.epoch < 2:
        states.append(json.dumps(unbroken.state_dict()))
        batches += take(unbroken, 1)
    resumed = BatchLoader(files, 3001, threads=2, **options)
    for index in reversed(range(len(states) - 1)):
        resumed.load_state_dict(json.loads(states[index]))
        assert take(resumed, 2) == batches[index : index + 2]


def test_the_end_of_an_epoch_is_neither_lost_nor_repeated(tmp_path):
    path = written(tmp_path / "data", numbered_records(0, 16))
    loader, resumed = BatchLoader(path, 8), BatchLoader(path, 8)
    batches = iter(loader)
    next(batches), next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert (list(resumed), list(batches)) == ([], [])
    resumed.load_state_dict(loader.state_dict())
    assert fingerprints(resumed) == fingerprints(loader) != []
    assert resumed.epoch == loader.epoch == 2


def test_resuming_reads_two_buffers_at_most(tmp_path, small_blocks, monkeypatch):
    path = written(tmp_path / "data", numbered_records(0, 128 * 100))
    with BatchLoader(path, 100, shuffle_buffer=128 * 5) as loader:
        take(loader, 97)
        state, following = loader.state_dict(), take(loader, 1)
    reads, read = [], BlockReader.read
    monkeypatch.setattr(BlockReader, "read", lambda *given: reads.append(given) or read(*given))
    with BatchLoader(path, 100, shuffle_buffer=128 * 5) as resumed:
        resumed.load_state_dict(state)
        assert take(resumed, 1) == following
    assert 5 <= len(reads) <= 10


def test_a_state_fits_moved_files_and_other_ranks(tmp_path):
    path = written(tmp_path / "data", numbered_records(0, 100))
    loader = BatchLoader(path, 10)
    take(loader, 3)
    resumed = BatchLoader(path.rename(tmp_path / "moved"), 10, rank=1, world_size=2)
    resumed.load_state_dict(loader.state_dict())
    assert numbers_of(resumed.next_batch()[1]) == numbers_of(loader.next_batch()[1])[5:]


@pytest.mark.parametrize(
    ("first", "changes", "message"),
    [
        (1, {}, "checksum of the files was"),
        (0, {"seed": 1}, "seed was 0 and is now 1"),
        (0, {"batch_size": 9}, "batch_size was 10 and is now 9"),
        (0, {"filter": {"min_pieces": 3}}, "filter.min_pieces was None and is now 3"),
    ],
)
def test_a_state_of_other_data_is_refused(first, changes, message, tmp_path):
    state = BatchLoader(written(tmp_path / "old", numbered_records(0, 100)), 10).state_dict()
    path = written(tmp_path / "new", numbered_records(first, 100))
    with pytest.raises(CheckpointError, match=message):
        BatchLoader(path, **{"batch_size": 10, **changes}).load_state_dict(state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 4}, "version 4, but this stoker reads up to 3"),
        ({"epoch": -1}, "damaged"),
        ({"place": "start"}, "damaged"),
        ({"place": []}, "damaged"),
        ({"place": [[0, 0]]}, "damaged"),
        ({"place": [[0, 9, 0, 0]]}, "there is no shuffle buffer 9"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, message, tmp_path):
    loader = BatchLoader(written(tmp_path / "data", numbered_records(0, 100)), 10)
    start = loader.state_dict()
    take(loader, 3)
    before = loader.state_dict()
    with pytest.raises(CheckpointError, match=message):
        loader.load_state_dict(start | damage)
    assert loader.state_dict() == before


@pytest.mark.parametrize("saved", STORED, ids=["v1-default", "v1-mixed", "v2", "v3"])
def test_a_stored_state_goes_on_with_the_same_positions(saved, isa, tmp_path):
    """If this fails, the order of the stream has changed, and saved runs can't resume exactly."""
    files = [written(tmp_path / str(n), numbered_records(50_000 * n, 50_000)) for n in (0, 1)]
    loader = BatchLoader(files, **saved["arguments"])
    loader.load_state_dict(saved["state"])
    assert [numbers_of(loader.next_batch()[1])[:4] for _ in saved["next"]] == saved["next"]


def test_a_released_state_goes_on_with_the_files_and_columns_that_it_had(tmp_path):
    """The release read `a.bf` twice, passed over `desktop.bf`, and took the ply for the score."""
    saved = json.loads((Path(__file__).with_name("fixtures") / "legacy_reading.json").read_text())
    written(tmp_path / "a.bf", numbered_records(0, 40))
    written(tmp_path / "desktop.bf", numbered_records(40, 40))
    written(tmp_path / "table.csv", saved["table"])
    state = saved["state"]
    for expected in saved["next"]:  # each time from the state that the resumed loader gives
        loader = BatchLoader([tmp_path, tmp_path / "a.bf"], 25)
        loader.load_state_dict(state)
        _, batch = loader.next_batch()
        assert batch.stm.sum(1).tolist() == expected["features"]
        assert batch.target.tolist() == pytest.approx(expected["targets"], abs=1e-6)
        state = loader.state_dict()
    start = BatchLoader([tmp_path, tmp_path / "a.bf"], 25)
    loader.load_state_dict(start.state_dict())
    assert fingerprints(loader) == fingerprints(start)


def with_another_end(count, changed):
    return numbered_records(0, count - changed) + numbered_records(count, changed)


@pytest.mark.parametrize(("pack", "changed"), [(bytes, 2000), (gzip.compress, 1)])
def test_a_file_that_has_changed_past_its_start_is_refused_on_a_resume(tmp_path, pack, changed):
    file = written(tmp_path / "data", pack(numbered_records(0, 50_000)))
    state = BatchLoader(file, 100).state_dict()
    written(file, pack(with_another_end(50_000, changed)))
    with pytest.raises(CheckpointError, match="checksum of samples"):
        BatchLoader(file, 100).load_state_dict(state)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_that_changes_during_an_epoch_is_refused(tmp_path, pack, in_place):
    file = written(tmp_path / "data", pack(numbered_records(0, 100_000)))
    loader = BatchLoader(file, 1000, shuffle=pack is bytes, shuffle_buffer=10_000)
    loader.next_batch()
    written(file if in_place else tmp_path / "new", pack(with_another_end(100_000, 50_000)))
    if not in_place:
        (tmp_path / "new").replace(file)
    with pytest.raises(DataError, match=r"has changed|has since been cut|damaged"):
        list(loader)


def test_a_file_may_be_touched_and_appended_to_during_an_epoch(tmp_path):
    file = written(tmp_path / "data", numbered_records(0, 100_000))
    loader = BatchLoader(file, 1000, shuffle_buffer=10_000)
    loader.next_batch()
    os.utime(file, (1, 1))
    with file.open("ab") as end:
        end.write(numbered_records(100_000, 500))
    assert sum(map(len, loader)) == 99_000
