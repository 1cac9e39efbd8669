import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, random_split

import stoker
from benchmarks.sharding import parts
from benchmarks.sharding.checks import seed_globals
from benchmarks.sharding.loaders import shuffled
from stoker.errors import CheckpointError, ConfigError, StokerWarning
from tests.data.loaders import epoch, ids, resumed

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
@pytest.mark.parametrize("per_step", [1, 2, 4, 6])
def test_a_step_is_consecutive_batches_on_any_number_of_ranks(world_size, per_step):
    views = []
    for rank in range(world_size):
        sharded = stoker.shard(DataLoader(range(11)), rank=rank, world_size=world_size)
        sharded.batches_per_step = per_step
        length, steps, step = len(sharded), [], []
        for batch in sharded:
            assert sharded.batch_index == batch.item()
            step.append(None if sharded.is_filler else batch.item())
            if sharded.ends_step:
                steps.append((step, sharded.state_dict()))
                step = []
        assert sum(len(step) for step, _ in steps) == length
        assert not sharded.is_filler
        views.append(steps)

    for first, shares in zip(range(0, 11, per_step), zip(*views, strict=True), strict=True):
        real = sorted(batch for step, _ in shares for batch in step if batch is not None)
        assert real == list(range(11)[first : first + per_step])
        assert all(
            (len(step), state) == (len(shares[0][0]), shares[0][1]) for step, state in shares
        )


def test_without_fillers_ranks_get_only_their_own():
    ranks = [stoker.shard(range(7), rank=rank, world_size=3, fill=False) for rank in range(3)]
    assert [len(rank) for rank in ranks] == [3, 2, 2]
    assert [list(rank) for rank in ranks] == [[0, 3, 6], [1, 4], [2, 5]]


def test_iteration_goes_on_after_a_break_until_the_epoch_is_set():
    sharded = stoker.shard(range(5))
    assert epoch(sharded, 2) == [0, 1]
    sharded.set_epoch(0)
    assert epoch(sharded, 2) == [2, 3]
    sharded.set_epoch(4)
    assert (list(sharded), sharded.epoch) == ([0, 1, 2, 3, 4], 5)


def test_the_seed_picks_the_order_and_a_state_brings_its_own():
    one, other = (stoker.shard(shuffled(parts.Rows(20)), seed=seed) for seed in (1, 2))
    assert ids(epoch(one, 2)) != ids(epoch(other, 2))
    assert epoch(resumed(shuffled(parts.Rows(20)), one, seed=2)) == epoch(one)


def test_a_failed_batch_is_tried_again():
    failures = [OSError("disk")]

    def collate(samples):
        if samples == [2] and failures:
            raise failures.pop()
        return samples[0]

    sharded = stoker.shard(DataLoader(range(4), collate_fn=collate))
    with pytest.raises(OSError, match="disk"):
        list(sharded)
    assert list(sharded) == [2, 3]


@pytest.mark.parametrize("dataset", [parts.OwnGeneratorRows, parts.ShuffledStream])
def test_the_loop_draws_as_if_nothing_were_loaded(dataset):
    def draws(batches):
        seed_globals(5)
        return [(random.random(), np.random.rand(), torch.rand(()).item()) for _ in batches]

    assert draws(stoker.shard(parts.Mixup(dataset(20), batch_size=4))) == draws(range(5))


def test_the_users_loader_is_left_as_it_was():
    dataset, generator = parts.OwnGeneratorRows(21), torch.Generator().manual_seed(1)
    sampler = DistributedSampler(dataset, num_replicas=2, rank=1)
    loader = parts.Mixup(dataset, batch_size=4, sampler=sampler, generator=generator)

    def snapshot():
        objects = (loader, sampler, loader.batch_sampler, dataset, DataLoader, parts.Mixup)
        states = dataset.rng.bit_generator.state, generator.get_state().tolist()
        return [(type(thing), dict(vars(thing))) for thing in objects], states

    before = snapshot()
    sharded = stoker.shard(loader, rank=1, world_size=2)
    assert len(list(sharded) + list(sharded)) == 6
    assert snapshot() == before
    assert ids(loader) == list(sampler)
    assert (sharded.dataset, sharded.batch_size) == (dataset, 4)


def test_a_rank_loads_only_its_share_and_a_resume_nothing_twice():
    loaded = []

    def make():
        return parts.Keywords(range(12), collate_fn=lambda x: loaded.extend(x) or torch.zeros(4))

    sharded = stoker.shard(make(), rank=1, world_size=3)
    epoch(sharded, 2)
    epoch(resumed(make(), sharded, rank=1, world_size=2))
    assert loaded == [1, 4, 7, 9, 11]


def test_batches_come_out_unchanged():
    batches = [{"text": ("a", "b"), "on_device": torch.empty(2, device="meta")}, None, np.ones(2)]
    for loader in (batches, DataLoader(batches, collate_fn=lambda samples: samples[0])):
        assert list(map(id, stoker.shard(loader))) == list(map(id, batches))


def test_ranks_come_from_torchruns_variables(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(stoker.shard(range(4))) == [1, 3]
    assert list(stoker.shard(range(2), world_size=1)) == [0, 1]


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        ([1], {"rank": 2, "world_size": 2}, "less than world_size"),
        ([1], {"rank": -1}, "at least 0"),
        ([1], {"world_size": 0}, "at least 1"),
        ([1], {"world_size": 2}, "Pass rank"),
        ([1], {"seed": 0.5}, "whole number"),
        (parts.Rows(3), {}, "got a Rows"),
        ("train.txt", {}, "got a str"),
        (stoker.shard([1]), {}, "sharded already"),
    ],
)
def test_bad_arguments_are_refused(loader, options, message):
    with pytest.raises(ConfigError, match=message):
        stoker.shard(loader, **options)


def test_an_empty_loader_is_warned_of():
    with pytest.warns(StokerWarning, match="DataLoader is empty.*drop_last"):
        assert list(stoker.shard(shuffled(parts.Rows(3), drop_last=True))) == []
    once = stoker.shard(iter([1, 2]))
    assert list(once) == [1, 2]
    with pytest.warns(StokerWarning, match="only once"):
        assert list(once) == []


def test_a_state_of_other_data_is_refused_with_the_difference():
    sharded = stoker.shard(shuffled(parts.Rows(20)))
    with pytest.raises(CheckpointError, match=r"batch_size was 4 and is now 5.*20 and is now 21"):
        resumed(DataLoader(parts.Rows(21), batch_size=5), sharded)


def test_another_order_or_split_is_refused():
    def split(seed):
        return random_split(parts.Rows(40), [20, 20], torch.Generator().manual_seed(seed))[0]

    sharded = stoker.shard(shuffled(split(1)))
    epoch(sharded, 2)
    for other in (shuffled(split(2)), DataLoader(split(1), batch_size=4)):
        with pytest.raises(CheckpointError, match="first 2 batches of epoch 0"):
            epoch(resumed(other, sharded))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"seeding": {"order": 2}}, "its seeding is"),
        ({"override": "SOME"}, "its override is"),
        ({"version": None}, "Expected the state_dict"),
        ({"cursor": -1}, "cursor is -1"),
        ({"epoch": "1"}, "epoch is '1'"),
        ({"carried": {}}, "damaged"),
    ],
)
def test_a_damaged_or_newer_state_is_refused_and_changes_nothing(change, message):
    sharded = stoker.shard(DataLoader(range(3)))
    state = sharded.state_dict()
    epoch(sharded, 1)
    with pytest.raises(CheckpointError, match=message):
        sharded.load_state_dict(state | change)
    assert epoch(sharded) == [[1], [2]]


FROZEN = {
    "indexed": lambda: DataLoader(parts.Rows(10), batch_sampler=parts.EpochBatches(10)),
    "subclass": lambda: parts.AutoEpoch(parts.Rows(10), batch_sampler=parts.EpochBatches(10)),
    "seeking stream": lambda: DataLoader(parts.SeekingStream(10), batch_size=4),
    "replayed stream": lambda: DataLoader(parts.ShuffledStream(10), collate_fn=first_id),
}


def first_id(samples):
    return [[int(samples[0][0])]]


@pytest.mark.parametrize("name", FROZEN)
def test_version_1_states_still_resume(name):
    frozen = json.loads((Path(__file__).parent / "fixtures" / "states-v1.json").read_text())[name]
    sharded = stoker.shard(FROZEN[name]())
    sharded.load_state_dict(frozen["state"])
    assert ids(epoch(sharded)) == frozen["rest"]
