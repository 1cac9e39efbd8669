"""Every kind of loader through the six checks, with the ranks taking turns in this process."""

import pytest

from benchmarks.sharding.checks import CHECKS, Stoker, real_batches, record, score
from benchmarks.sharding.loaders import KINDS, UNEVEN
from benchmarks.sharding.parts import NOISE
from tests.data.projects import PROJECTS

pytestmark = [
    pytest.mark.filterwarnings("error::stoker.StokerWarning"),
    pytest.mark.filterwarnings("ignore:.*every rank loads the whole epoch"),
]


def ranks(kind, world_size):
    return (Stoker(kind, UNEVEN, rank, world_size) for rank in range(world_size))


@pytest.mark.parametrize("name", KINDS | PROJECTS)
def test_six_checks_hold_on_one_two_and_three_ranks(name):
    kind = (KINDS | PROJECTS)[name]
    records = {size: [record(rank, size) for rank in ranks(kind, size)] for size in (1, 2, 3)}
    alone = records[1][0]
    states = [record.state for recorded in records.values() for record in recorded]
    assert states == [alone.state] * 6  # so one resume serves as every size's, and as its resize
    resumed = {
        size: [alone.state and rank.resumed(alone.state) for rank in ranks(kind, size)]
        for size in records
    }

    for size, recorded in records.items():
        outcome = score(kind, UNEVEN, recorded, resumed[size], resumed[size % 3 + 1])
        assert outcome == dict.fromkeys(CHECKS, True), size
        for epoch in (0, 1):
            assert real_batches(record.epochs[epoch] for record in recorded) == alone.epochs[epoch]
    if name != "list of batches":
        noise = [row[NOISE] for epoch in alone.epochs for batch in epoch for row in batch]
        assert len(set(noise)) == len(noise)


@pytest.mark.parametrize(
    ("check", "spoil"),
    [
        ("sampling", lambda records: [r.epochs.__setitem__(0, r.epochs[1]) for r in records]),
        ("once", lambda records: records[0].epochs[0][0].append(records[1].epochs[0][0][0])),
        ("once", lambda records: records[0].epochs[0][0].pop()),
        ("equal steps", lambda records: records[0].epochs[0].append(None)),
        ("resume", lambda records: records[0].epochs[1][-1][0].__setitem__(NOISE, 0.5)),
        ("resize", lambda records: records[0].head.__setitem__(0, None)),
    ],
)
def test_each_check_can_fail(check, spoil):
    kind = KINDS["shuffled"]
    records = [record(rank, 2) for rank in ranks(kind, 2)]
    resumed = [rank.resumed(records[0].state) for rank in ranks(kind, 2)]
    spoil(records)
    assert not score(kind, UNEVEN, records, resumed, resumed)[check]
