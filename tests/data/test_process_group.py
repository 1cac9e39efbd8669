"""On real gloo processes. One launch for each world size does everything."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

import stoker
from benchmarks.sharding import parts
from benchmarks.sharding.checks import CHECKS, Stoker, real_batches, record, score
from benchmarks.sharding.loaders import KINDS, UNEVEN, shuffled
from benchmarks.sharding.parts import NOISE
from benchmarks.sharding.ranks import on_ranks
from stoker.errors import CheckpointError, ConfigError, DataError, StokerWarning
from tests.data.loaders import epoch, ids
from tests.run.processes import PRELOADED

NAMES = [
    "shuffled",
    "smaller than the world",
    "DistributedSampler",
    "sampler that counts epochs",
    "batches of varying size",
    "mixup in __iter__",
    "subclass that drops batches",
    "persistent workers",
    "stream that shuffles in place",
    "stream with a state_dict",
]
SHARES = [5, 2, 0]  # batches on each rank
PRESHARDED = {
    "indexed": lambda rank: DataLoader(parts.Rows(SHARES[rank])),
    "replayed": lambda rank: DataLoader(parts.Stream(SHARES[rank])),
    "seeking": lambda rank: DataLoader(parts.SeekingStream(SHARES[rank])),
}


def disagreements(rank, world_size):
    split = random_split(parts.Rows(20), [10, 10], torch.Generator().manual_seed(rank))[0]
    sampler = DistributedSampler(split.dataset, seed=rank)
    for sharded in (
        stoker.shard(shuffled(parts.Rows(20)), seed=rank),
        stoker.shard(shuffled(split)),
        stoker.shard(DataLoader(split.dataset, sampler=sampler)),
        stoker.shard(range(rank, 20, world_size)),
    ):
        with pytest.raises(DataError) as raised:
            list(sharded)
        yield str(raised.value)


def sliced_by_rank(rank, world_size):
    """The warnings for a dataset that holds a part of its own, and for one that only seems to."""
    named = parts.Rows(4)
    named.log_name = f"rank {rank}"
    for dataset in (TensorDataset(torch.arange(12)[rank::world_size]), named):
        with warnings.catch_warnings(record=True, action="always") as said:
            list(stoker.shard(DataLoader(dataset)))
        yield [str(warning.message) for warning in said]


def presharded(make, rank):
    sharded = stoker.shard(make(rank), presharded=True)
    sharded.batches_per_step = 6
    batches, ends, states = [], [], []
    for batch in sharded:
        batches.append(None if sharded.is_filler else batch.tolist())
        ends.append(sharded.ends_step)
        states.append(sharded.state_dict())
    states.append(sharded.state_dict())
    fresh = stoker.shard(make(rank), presharded=True)
    fresh.load_state_dict(states[1])
    return {"batches": batches, "ends": ends, "states": states, "resumed": epoch(fresh)}


def work(rank, world_size, states):
    warnings.simplefilter("ignore")
    found = {"disagreements": list(disagreements(rank, world_size))}
    found["sliced"] = list(sliced_by_rank(rank, world_size))
    for name in NAMES:
        recorded = record(Stoker(KINDS[name], UNEVEN, rank, world_size), world_size)
        state = states.get(name, recorded.state)
        found[name] = (
            recorded,
            state and Stoker(KINDS[name], UNEVEN, rank, world_size).resumed(state),
        )
    return found | {name: presharded(make, rank) for name, make in PRESHARDED.items()}


@pytest.fixture(scope="module")
def worlds():
    two = on_ranks(2, work, {}, preload=[__name__, *PRELOADED])
    return {2: two, 3: on_ranks(3, work, {name: two[0][name][0].state for name in NAMES})}


def test_ranks_in_a_process_group(worlds, subtests):
    """One test, so that a parallel test run launches the ranks once."""
    for name in NAMES:
        with subtests.test(name):
            check_six(name, worlds)
    for name in PRESHARDED:
        with subtests.test(f"presharded, {name}"):
            check_presharded([rank[name] for rank in worlds[3]], PRESHARDED[name])
    for rank in worlds[3]:
        [warning], none = rank["sliced"]
        assert "other samples for the same indices" in warning and not none
        causes = ["seed is 0 on rank 0 and 1 on rank 1", "subset's", "order's", "presharded=True"]
        for cause, message in zip(causes, rank["disagreements"], strict=True):
            assert cause in message


def check_six(name, worlds):
    alone = record(Stoker(KINDS[name], UNEVEN, 0, 1), 1)
    records = {size: [rank[name][0] for rank in ranks] for size, ranks in worlds.items()}
    resumed = {size: [rank[name][1] for rank in ranks] for size, ranks in worlds.items()}
    for size, other in ((2, 3), (3, 2)):
        outcome = score(KINDS[name], UNEVEN, records[size], resumed[size], resumed[other])
        assert outcome == dict.fromkeys(CHECKS, True)
        assert real_batches(rank.epochs[1] for rank in records[size]) == alone.epochs[1]


def check_presharded(ranks, make):
    for share, rank in zip(SHARES, ranks, strict=True):
        assert ids(rank["batches"][:share]) == list(range(share))
        assert rank["batches"][share:] == [None] * (5 - share)
        assert rank["ends"] == [False, True, False, True, True]
        assert rank["states"] == ranks[0]["states"]
        assert rank["resumed"] == rank["batches"][2:]
    assert ranks[0]["batches"][0][0][NOISE] != ranks[1]["batches"][0][0][NOISE]
    smaller = stoker.shard(make(1), rank=1, world_size=2, presharded=True, fill=False)
    with pytest.raises(CheckpointError, match="mid-epoch on 3 ranks"):
        smaller.load_state_dict(ranks[0]["states"][1])
    smaller.load_state_dict(ranks[0]["states"][-1])
    assert (smaller.epoch, ids(epoch(smaller))) == (1, [0, 1])


def test_presharded_needs_equal_shares_of_a_step_and_a_group_to_fill():
    sharded = stoker.shard([1, 2], rank=1, world_size=2, presharded=True)
    with pytest.warns(StokerWarning, match="no process group"):
        assert list(sharded) == [1, 2]
    sharded.batches_per_step = 3
    with pytest.raises(ConfigError, match="multiple of the 2 ranks"):
        list(sharded)
