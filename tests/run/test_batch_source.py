"""Loops with no loader, and resuming with another batch size."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset, random_split

from stoker.errors import CheckpointError, ConfigError, StokerWarning
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import opened

DATA = torch.arange(45 * 3, dtype=torch.float64).reshape(45, 3).sin()


def model_in(run):
    network = nn.Linear(3, 1, dtype=torch.float64)
    model, optimizer = run.wrap(network), torch.optim.Adam(network.parameters(), lr=0.1)
    run.track(model=model, optimizer=optimizer)
    return network, model, optimizer


def loss_of(model, x):
    return (model(x) - x.prod(1, keepdim=True)).square().mean()


def draws_its_own(folder, steps):
    with opened(folder) as run:
        network, model, optimizer = model_in(run)
        for step in run.steps(steps=steps, batches_per_step=3):
            numbers = []
            for number in step:
                run.backward(loss_of(model, DATA[torch.randint(45, [4])]))
                numbers += run.gather([number])
            assert numbers == [*range(3 * step.number - 3, 3 * step.number)]
            optimizer.step()
            optimizer.zero_grad()
        torch.save(network.state_dict(), folder / f"{run.rank}.pt")


@needs_fork
def test_a_loop_with_no_loader_draws_alike_after_a_resume_on_other_ranks(tmp_path):
    draws_its_own(tmp_path / "whole", 6)
    draws_its_own(tmp_path / "parts", 2)
    run_ranks(draws_its_own, tmp_path / "parts", 4, world_size=2).check()
    draws_its_own(tmp_path / "parts", 6)
    whole, parts = (torch.load(tmp_path / name / "0.pt") for name in ("whole", "parts"))
    assert_close(whole, parts, rtol=0, atol=1e-12)


def test_a_loop_with_no_loader_takes_another_number_of_batches(tmp_path, capsys):
    seen = []
    for steps, batches in [(1, 2), (2, 4), (3, None)]:
        with opened(tmp_path) as run:
            seen += [list(step) for step in run.steps(steps=steps, batches_per_step=batches)]
    assert seen == [[0, 1], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert capsys.readouterr().err.count("Changed batches_per_step: 2 -> 4") == 1


def test_a_loop_keeps_or_lacks_its_loader(tmp_path):
    with opened(tmp_path) as run:
        with pytest.raises(ConfigError, match="no epochs"):
            run.steps(epochs=1)
        list(run.steps(run.shard(range(5)), steps=1))
    with opened(tmp_path) as run, pytest.raises(CheckpointError, match="had a loader"):
        next(run.steps(steps=2))


class Rotating(Sampler):
    """Its order depends on how many epochs it has given."""

    def __init__(self):
        self.order = list(range(45))

    def __iter__(self):
        self.order = self.order[7:] + self.order[:7]
        return iter(self.order)

    def __len__(self):
        return 45


def subset():
    generator = torch.Generator().manual_seed(3)
    return random_split(TensorDataset(torch.arange(45)), [43, 2], generator)[0]


LOADERS = {
    "shuffled": lambda size: DataLoader(range(45), size, shuffle=True),
    "stateful sampler": lambda size: DataLoader(range(45), size, sampler=Rotating()),
    "subset": lambda size: DataLoader(subset(), size, shuffle=True, collate_fn=first_fields),
    "drop_last": lambda size: DataLoader(range(41), size, shuffle=True, drop_last=True),
}


def first_fields(samples):
    return torch.stack([sample[0] for sample in samples])


def fit(folder, loader, batches_per_step, until=None):
    """The samples of each step that was taken, and the weights."""
    seen = {}
    with opened(folder) as run:
        network, model, optimizer = model_in(run)
        for step in run.steps(run.shard(loader), epochs=3, batches_per_step=batches_per_step):
            if run.step == until:
                break
            seen[step.number] = []
            for index in step:
                run.backward(loss_of(model, DATA[index]), count=len(index))
                seen[step.number] += run.gather(index).tolist()
            optimizer.step()
            optimizer.zero_grad()
    return seen, network.state_dict()


@pytest.mark.parametrize("kind", LOADERS)
def test_steps_keep_their_samples_under_another_batch_size(tmp_path, kind):
    expected, weights = fit(tmp_path / "whole", LOADERS[kind](8), 2)
    seen = {}
    # An epoch has three steps: so within one, at its end, with no step taken, and in a later one.
    for size, until in [(8, 1), (4, 3), (16, 3), (2, 5), (8, 6), (4, None)]:
        size = 8 if (kind, size) == ("drop_last", 16) else size
        part, last = fit(tmp_path / "parts", LOADERS[kind](size), 16 // size, until)
        seen |= part
    assert seen == expected
    assert_close(last, weights, rtol=0, atol=1e-12)


def finish_with_half(folder, expected):
    seen, _ = fit(folder, LOADERS["shuffled"](4), 4)
    assert seen == {number: expected[number] for number in range(5, 10)}


@needs_fork
def test_the_batch_size_and_the_ranks_may_change_together(tmp_path):
    expected, _ = fit(tmp_path / "whole", LOADERS["shuffled"](8), 2)
    fit(tmp_path / "parts", LOADERS["shuffled"](8), 2, until=4)
    run_ranks(finish_with_half, tmp_path / "parts", expected, world_size=2).check()


def read_second_loader(folder, size, steps):
    with opened(folder) as run:
        batches, second = (run.shard(DataLoader(range(48), size, shuffle=True)) for _ in "ab")
        loop, second = run.steps(batches, steps=steps, batches_per_step=8 // size), iter(second)
        return [index for step in loop for _ in step for index in next(second).tolist()]


def test_a_second_loader_keeps_its_place_under_another_batch_size(tmp_path):
    expected = read_second_loader(tmp_path / "whole", 8, 4)
    first = read_second_loader(tmp_path / "parts", 8, 2)
    assert first + read_second_loader(tmp_path / "parts", 4, 4) == expected


def test_a_second_loader_that_loses_its_place_says_so(tmp_path):
    def read(size, steps):
        with opened(tmp_path) as run:
            second = run.shard(DataLoader(range(48), size))
            return [next(iter(second)).tolist() for _ in run.steps(steps=steps)]

    assert read(2, 1) == [[0, 1]]
    with pytest.warns(StokerWarning, match="starts again. batch_size was 2 and is now 3"):
        assert read(3, 2) == [[0, 1, 2]]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(45))


@pytest.mark.parametrize(
    ("old", "new", "batches", "message"),
    [
        ({}, {"batch_size": 4}, 2, "16: pass batches_per_step=4"),
        ({}, {"batch_size": 4}, None, "16: pass batches_per_step=4"),
        ({}, {"batch_size": 5}, 3, "a batch_size that divides it"),
        ({}, {"batch_size": 4, "shuffle": True}, 4, "build the sampler as that run did"),
        ({}, {"batch_size": 4, "dataset": range(44)}, 4, "samples was 45 and is now 44"),
        ({"drop_last": True}, {"batch_size": 4}, 4, "drop 1 samples of each epoch, not 5"),
        ({"dataset": Stream()}, {"batch_size": 4}, 4, "not for a stream"),
    ],
)
def test_a_change_that_would_give_a_step_other_samples_is_refused(
    tmp_path, old, new, batches, message
):
    old = {"dataset": range(45), "batch_size": 8} | old
    fit(tmp_path, DataLoader(**old), 2, until=1)
    with pytest.raises(CheckpointError, match=message):
        fit(tmp_path, DataLoader(**old | new), batches)
