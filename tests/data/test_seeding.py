"""RNGs that are equal in plain PyTorch stay equal, and others stay independent."""

import json
import random
from collections import deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import stoker
from tests.data.carriers import STORED, Pairs
from tests.data.loaders import assert_resumes_anywhere, epoch, on_ranks, resumed

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def torch_draw(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda: torch.rand((), generator=generator)


DRAWS = [
    lambda seed: random.Random(seed).random,
    lambda seed: np.random.default_rng(seed).random,
    lambda seed: np.random.RandomState(seed).rand,
    torch_draw,
]


class PairStream(IterableDataset):
    def __init__(self, *draws):
        self.pairs = Pairs(*draws)

    def __iter__(self):
        return map(self.pairs.__getitem__, range(6))


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("kind", [Pairs, PairStream])
@pytest.mark.parametrize("seeds", [(7, 7), (7, 8)])
def test_two_rngs_draw_alike_only_if_they_start_alike(draw, kind, seeds):
    epochs = assert_resumes_anywhere(lambda: DataLoader(kind(*map(draw, seeds)), 3), epochs=1)
    left, right = np.reshape(epochs, (12, 2)).T
    assert (left == right).sum() == (12 if seeds[0] == seeds[1] else 0)
    assert len(set(left)) == 12


@dataclass(slots=True, frozen=True)
class SlottedDraw:
    rng: random.Random

    def __call__(self):
        return self.rng.random()


def last_of(container):
    return lambda: container[-1].random()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: SlottedDraw(random.Random()),
        lambda: last_of(deque([random.Random()])),
        lambda: last_of([*range(100), random.Random()]),
        lambda: last_of(namedtuple("Held", "rng")(random.Random())),
    ],
)
def test_rngs_in_slots_and_other_sequences_are_seeded(draw):
    epochs = assert_resumes_anywhere(lambda: DataLoader(Pairs(draw(), draw()), 3), epochs=1)
    assert len(np.unique(epochs)) == 24


def shuffled(seed=None, size=32):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return DataLoader(range(size), 8, shuffle=True, generator=generator)


@pytest.fixture
def run(tmp_path):
    with stoker.Run(tmp_path, seed=0, threads=1) as run:
        yield run


def train(run, data):
    return [batch.tolist() for step in run.steps(data, epochs=1) for batch in step]


@pytest.mark.parametrize("seeds", [(None, None), (1, 2), (1, 1)])
def test_a_runs_loaders_shuffle_alike_only_if_they_would_without_it(run, seeds):
    left, right = (list(map(torch.Tensor.tolist, shuffled(seed))) for seed in seeds)
    one, other = (run.shard(shuffled(seed)) for seed in seeds)
    assert (epoch(one) == epoch(other)) == (left == right)
    assert (train(run, other) == epoch(one)) == (left == right)
    assert epoch(resumed(shuffled(seeds[1]), other)) == epoch(other)


def test_a_runs_loaders_augment_independently_unless_given_one_seed(run):
    def epochs(**options):
        dataset = Pairs(random.random, np.random.default_rng().random)
        return [epoch(run.shard(DataLoader(dataset), **options)) for _ in range(2)]

    assert len(np.unique(epochs())) == 24
    assert len(np.unique(epochs(seed=4))) == 12


def test_the_order_of_training_does_not_depend_on_other_loaders(run):
    validation, training, later = (run.shard(shuffled(size=size)) for size in (32, 32, 40))
    epoch(validation)
    assert [train(run, training)] == on_ranks(shuffled, 1)
    assert epoch(validation) != epoch(training)
    assert [train(run, later)] == on_ranks(lambda: shuffled(size=40), 1)
    assert [train(run, run.shard(shuffled()))] != on_ranks(shuffled, 1)


def test_loaders_made_in_steps_differ_and_are_the_same_after_a_resume(tmp_path):
    def orders(name, steps):
        with stoker.Run(tmp_path / name, threads=1) as run:
            data = run.shard(shuffled())
            found = []
            for step in run.steps(data, steps=steps):
                list(step)
                found.append(str(epoch(run.shard(shuffled()))))
        return found

    unbroken = orders("unbroken", 3)
    assert orders("stopped", 1) + orders("stopped", 3) == unbroken
    assert len(set(unbroken)) == 3


def frozen(file):
    return json.loads((Path(__file__).parent / "fixtures" / file).read_text())


@pytest.mark.parametrize("file", ["orders-v1.json", "states-v2.json"])
@pytest.mark.parametrize("name", STORED)
def test_a_stored_run_keeps_its_order_over_later_epochs_and_resumes(file, name):
    stored = frozen(file)[name]
    sharded = stoker.shard(STORED[name]())
    sharded.load_state_dict(stored["state"])
    for expected in stored["epochs"]:
        head = epoch(sharded, 1)
        sharded = resumed(STORED[name](), sharded)
        assert head + epoch(sharded) == expected


def test_a_version_1_state_keeps_the_old_order_for_the_runs_other_loaders(run):
    first, second = run.shard(STORED["twins"]()), run.shard(shuffled())
    first.load_state_dict(frozen("orders-v1.json")["twins"]["state"])
    assert [epoch(second), epoch(run.shard(shuffled()))] == on_ranks(shuffled, 1) * 2
