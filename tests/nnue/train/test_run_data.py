"""What a run reads: its validation sample, and how often it reads a compressed file."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from stoker.nnue import BatchLoader
from stoker.nnue.data import content
from stoker.nnue.data.blocks import BlockReader
from stoker.nnue.data.catalog import Catalog
from stoker.nnue.train import recipe
from stoker.nnue.train.config import NnueConfig
from stoker.nnue.train.validation import read_validation
from stoker.reading import zstd
from tests.nnue.data.encoders import ENCODERS, encoded
from tests.nnue.data.reading import epoch, fingerprints, numbered_records, numbers_of, written


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("stoker.nnue.data.files.BLOCK_BYTES", 4096)


def validation(**data):
    config = {"recipe": "nnue", "data": {"train": "unused"} | data, "train": {"steps": 1}}
    return read_validation(NnueConfig.model_validate(config))


def tenths(batch, total):
    return np.bincount(np.array(numbers_of(batch)) * 10 // total, minlength=10) / batch.size


@pytest.mark.parametrize("round_bytes", [1 << 30, 1 << 18])
@pytest.mark.parametrize("holdout", [False, True])
def test_every_part_of_stored_and_compressed_files_has_its_share(
    holdout, round_bytes, small_blocks, tmp_path, monkeypatch
):
    monkeypatch.setattr("stoker.nnue.data.sampling.ROUND_BYTES", round_bytes)
    files = [
        written(tmp_path / "a", numbered_records(0, 10_000)),
        written(tmp_path / "b", zstd.compress(numbered_records(10_000, 40_000))),
        written(tmp_path / "c", numbered_records(50_000, 50_000)),
    ]
    data = {"train": files, "validation": 0.2} if holdout else {"validation": files}
    sample = validation(**data, validation_positions=5000)
    assert len(set(numbers_of(sample))) == sample.size == 5000
    assert tenths(sample, 100_000) == pytest.approx([0.1] * 10, abs=0.02)


def test_a_sample_that_takes_part_of_a_later_round_is_fair(small_blocks, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.nnue.data.sampling.ROUND_BYTES", 32 * 5000)  # so there are two
    stored = written(tmp_path / "a", numbered_records(0, 10_000))
    packed = written(tmp_path / "b", zstd.compress(numbered_records(10_000, 10_000)))
    sample = validation(validation=[stored, packed], validation_positions=12_000)
    assert tenths(sample, 20_000) == pytest.approx([0.1] * 10, abs=0.01)


def test_large_files_are_not_read_whole(small_blocks, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.nnue.data.sampling.ROUND_BYTES", 4096 * 50)
    reads, read = [], BlockReader.read
    monkeypatch.setattr(BlockReader, "read", lambda *given: reads.append(given) or read(*given))
    path = written(tmp_path / "a", numbered_records(0, 128 * 500))
    assert validation(validation=[path], validation_positions=1000).size == 1000
    assert len(reads) == 50


def test_formats_count_by_their_positions_and_not_their_bytes(tmp_path):
    games = written(tmp_path / "games", encoded("binpack") * 20)
    count = len(epoch(games))
    records = written(tmp_path / "records", numbered_records(0, count))
    sample = fingerprints([validation(validation=[games, records], validation_positions=2000)])
    assert np.isin(sample, epoch(records)).mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("name", ENCODERS)
def test_a_small_holdout_is_taken_whole_whether_compressed_or_not(name, small_blocks, tmp_path):
    path = written(tmp_path / "plain", encoded(name))
    packed = written(tmp_path / "packed", zstd.compress(encoded(name)))
    expected = sorted(epoch(path, holdout=0.3, part="holdout"))
    for each in (path, packed):
        assert sorted(fingerprints([validation(train=each, validation=0.3)])) == expected


def test_a_holdout_has_the_mix_that_is_trained_on(tmp_path):
    sizes = {0: 60_000, 60_000: 1000, 61_000: 30_000}
    files = [written(tmp_path / str(at), numbered_records(at, size)) for at, size in sizes.items()]
    sample = validation(train=files, weights=[0, 1, 3], validation=0.1, validation_positions=2000)
    entries = Counter(np.searchsorted(list(sizes), numbers_of(sample), side="right").tolist())
    assert entries == {2: 500, 3: 1500}


def test_a_validation_file_cut_from_the_training_data_is_pointed_out(train, tmp_path):
    whole = written(tmp_path / "all.zst", zstd.compress(numbered_records(0, 9000)))
    head = written(tmp_path / "head.bf", numbered_records(0, 3000))
    run = train(f"data.train={whole}", f"data.validation={head}", length="train.steps=1")
    assert f"Warning: {head} is in data.train too" in run.result.stderr


@pytest.mark.filterwarnings("ignore:.*one stretch")
@pytest.mark.parametrize("length", ["train.steps=1", "train.epochs=1"])
def test_a_compressed_file_is_read_once_before_training(train, length, tmp_path, monkeypatch):
    path = written(tmp_path / "data.zst", zstd.compress(numbered_records(0, 60_000)))
    read, pieces = [], content._pieces
    monkeypatch.setattr(content, "_pieces", lambda *a: (read.append(e) or e for e in pieces(*a)))
    before_training = []

    def stop(run, config, network, schedule, validation):
        before_training.extend([sum(len(each.data) for each in read), schedule.total_steps])

    monkeypatch.setattr(recipe, "_training_loop", stop)
    train(f"data.train={path}", "data.shuffle_buffer=10000", length=length)
    steps = BatchLoader(path, 512, holdout=0.1).count_batches() if "epochs" in length else 1
    assert before_training == [32 * 60_000, steps]


def test_an_earlier_run_keeps_its_files_its_length_and_its_validation_set(
    train, games, tmp_path, monkeypatch
):
    (folder := tmp_path / "data").mkdir()
    shutil.copy(games, folder / "laptop.vf")
    written(folder / "desktop.vf", numbered_records(0, 9000))
    written(folder / "README", "Games")
    settings = f"data.train={folder}", "data.validation_positions=500", "optim.schedule=constant"
    settings += "data.batch_size=4096", "train.validate_every=2"
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "make_catalog", lambda *_: Catalog(legacy=True))
        whole = train(*settings, name="whole", length="train.epochs=3")
        train(*settings, length="train.epochs=1")
    train(*settings, length="train.epochs=2")
    resumed = train(*settings, length="train.epochs=3")
    assert all(torch.equal(tensor, resumed.weights[name]) for name, tensor in whole.weights.items())
    assert whole.logged("val_loss").items() <= resumed.logged("val_loss").items()

    new = train(*settings, name="new", length="train.epochs=3")
    assert max(new.logged("loss")) > max(whole.logged("loss"))
    assert f"hidden files: {folder / 'README'}\n" in (new.dir / "log.txt").read_text()


@pytest.mark.parametrize("damage", ["nan", "inf", "crc"])
def test_damaged_starting_weights_are_refused(train, damage, tmp_path):
    weights, path = train(name="first", length="train.steps=1").weights, tmp_path / "net.pt"
    weights["input.weight"][700] = 0.125 if damage == "crc" else float(damage)
    torch.save(weights, path)
    if damage == "crc":
        row = weights["input.weight"][700].numpy().tobytes()
        path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    expected = "damaged" if damage == "crc" else f"found {damage} at input.weight[700, 0], and 15"
    assert expected in train.error(f"model.init={path}")


@pytest.mark.parametrize(
    "key", ["model.clip", "loss.win_rate_model.in_scaling", "train.steps", "run.log_every"]
)
def test_a_number_too_large_to_compute_with_is_refused(train, key):
    assert f"{key}: expected" in train.error(f"{key}={10**39}")
