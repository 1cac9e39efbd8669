"""Run on real gloo processes. Each script checks itself, on every rank."""

import copy
import os
import signal
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import stoker
from stoker.errors import StokerWarning
from tests.run import toy
from tests.run.processes import needs_fork, run_ranks

pytestmark = needs_fork
X = torch.randn(23, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Pair = namedtuple("Pair", "rows names")


def in_a_run(script, folder, settings):
    with stoker.Run(folder, **settings) as run:
        script(run)


def on_ranks(script, folder, world_size=3, **settings):
    return run_ranks(in_a_run, script, folder, settings, world_size=world_size)


def tracked(run, network):
    model = run.wrap(network)
    run.track(model=model, optimizer=torch.optim.SGD(model.parameters()))
    return model


def means_and_traffic(run):
    network, exchanges = nn.Linear(3, 1).double(), []
    twin, model = copy.deepcopy(network), tracked(run, network)
    model.register_comm_hook(
        None, lambda _, bucket: exchanges.append(1) or allreduce_hook(_, bucket)
    )
    for size in (1, 2, 3, 4, 7, 12):  # 12 batches: fewer than the ranks, uneven, and all at once
        wholes = iter(X.split(2 * size))
        for step in run.steps(run.shard(DataLoader(X, 2)), epochs=1, batches_per_step=size):
            for x in step:
                assert exchanges == []
                run.backward(model(x).square().mean(), count=len(x))
            assert exchanges == [1]
            (expected,) = torch.autograd.grad(twin(next(wholes)).square().mean(), twin.weight)
            assert_close(network.weight.grad, expected, rtol=0, atol=1e-14)
            model.zero_grad()
            exchanges.clear()


def test_a_gradient_is_the_mean_over_real_samples_and_is_exchanged_once(tmp_path):
    on_ranks(means_and_traffic, tmp_path).check()
    assert toy.rows(tmp_path)[-1]["samples"] == 6 * 23


def adversaries(run):
    """Two models and two passes a step, with a sparse gradient and an activation checkpoint."""
    networks = [nn.Embedding(23, 3, sparse=True), nn.Sequential(nn.Dropout(), nn.Linear(3, 1))]
    maker, judge = (run.wrap(network.double()) for network in networks)
    making, judging = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (maker, judge))
    run.track(maker=maker, judge=judge, making=making, judging=judging)
    for step in run.steps(run.shard(DataLoader(range(23), 5)), epochs=2, batches_per_step=4):
        judging.zero_grad()
        for index in step:
            loss = (judge(maker(index).detach()) - judge(X[index])).tanh().mean()
            run.backward(loss, count=len(index))
        judging.step()
        making.zero_grad()
        for index in step:
            made = checkpoint(torch.sin, maker(index), use_reentrant=False)
            run.backward(-judge(made).tanh().mean(), count=len(index))
        making.step()
    run.log(
        **{f"sum{n}": sum(map(torch.sum, each.parameters())) for n, each in enumerate(networks)}
    )


def test_two_models_in_two_passes_train_as_on_one_process(tmp_path):
    for world_size in (1, 3):
        outcome = on_ranks(adversaries, tmp_path / str(world_size), world_size).check()
        assert StokerWarning.__name__ not in outcome.outputs[0]
    assert toy.rows(tmp_path / "3")[-1] == pytest.approx(toy.rows(tmp_path / "1")[-1], rel=1e-12)


def gathers(run):
    found = [
        run.gather(
            {
                "pair": Pair(X[index], [str(i) for i in index.tolist()]),
                "at": index.numpy(),
                "n": len(index),
            }
        )
        for index in run.shard(DataLoader(range(23), 6))
    ]
    assert torch.equal(torch.cat([each["pair"].rows for each in found]), X)
    assert [name for each in found for name in each["pair"].names] == [str(i) for i in range(23)]
    assert np.concatenate([each["at"] for each in found]).tolist() == list(range(23))
    assert [each["n"] for each in found] == [[6, 6, 6], [5]]
    assert run.gather(run.rank) == [0, 1, 2]  # no filler outlasts its loader
    for outer in run.shard([[7]]):  # a filler on two ranks
        assert [run.gather(inner) for inner in run.shard([[0], [1], [2]])] == [[0, 1, 2]]
        assert run.gather(outer) == [7]


def test_gather_gives_each_result_once_and_in_order(tmp_path):
    on_ranks(gathers, tmp_path).check()


def evaluates_with_batch_norm(run):
    model = tracked(run, nn.BatchNorm1d(3).double())
    for step in run.steps(run.shard(DataLoader(X, 5)), epochs=1):
        for x in step:
            run.backward(model.train()(x).square().mean(), count=len(x))
        model.zero_grad()
        first, *others = run.gather([model.eval()(X).detach()])
        assert_close(others, [first] * len(others), rtol=0, atol=0)
        if run.rank == 0:
            model(X)  # alone, which must not wait for the others


def test_an_evaluation_in_the_loop_finds_the_same_statistics_on_every_rank(tmp_path):
    on_ranks(evaluates_with_batch_norm, tmp_path).check()


def prints(run):
    run.print("to all")
    run.print("my own", force=True)
    run.log(rank=run.rank)


def test_only_rank_0_prints_unless_forced(tmp_path):
    assert on_ranks(prints, tmp_path, 2).check().outputs == [
        "to all\n[rank 0] my own\n",
        "[rank 1] my own\n",
    ]
    log = (tmp_path / "log.txt").read_text()
    assert [log.count(text) for text in ("to all", "[rank 0] my", "[rank 1] my")] == [1, 1, 1]
    assert toy.rows(tmp_path) == [{"step": 0, "samples": 0, "rank": 0}]


def forgets_to_wrap(run):
    model = nn.Linear(3, 1).double()
    run.track(model=model)
    for step in run.steps(run.shard(DataLoader(X, 5)), steps=1):
        for x in step:
            run.backward(model(x).square().mean(), count=len(x))


def test_a_model_that_was_not_wrapped_is_warned_of(tmp_path):
    output = on_ranks(forgets_to_wrap, tmp_path, 2).check().outputs[0]
    assert f"{StokerWarning.__name__}: The gradients of 2 parameters differ" in output


def saves_on_rank_0_alone(run):
    for _ in run.steps(run.shard(range(9)), steps=2):
        if run.rank == 0:
            run.save()


def breaks_on_rank_1_alone(run):
    for _ in run.steps(run.shard(range(9)), steps=2):
        if run.rank == 1:
            break


def dies_on_rank_1(run):
    for _ in run.steps(run.shard(range(9)), steps=2):
        if run.rank == 1:
            signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (saves_on_rank_0_alone, "out of step: 2 at the end of a step and 1 in run.save"),
        (breaks_on_rank_1_alone, "rank 1 has left the run. Every rank must take the same steps"),
        (dies_on_rank_1, "another rank died"),
    ],
)
def test_ranks_that_part_ways_end_the_others_long_before_the_timeout(tmp_path, script, message):
    outcome = on_ranks(script, tmp_path, timeout=1e5)
    for rank in (0, 2):
        assert outcome.codes[rank] == 1
        assert message in outcome.outputs[rank]
    log = (tmp_path / "log.txt").read_text()
    assert message in log
    assert "Traceback" not in log


def starts_on_rank_0_alone(folder):
    if os.environ["RANK"] == "0":
        stoker.Run(folder, timeout=0.5)


def test_the_timeout_is_a_setting(tmp_path):
    outcome = run_ranks(starts_on_rank_0_alone, tmp_path, world_size=2)
    assert "Waited 0.5 s for the other ranks" in outcome.outputs[0]


def adds_its_rank_to_the_seed(folder):
    stoker.Run(folder, seed=7 + int(os.environ["RANK"]))


def test_a_seed_for_each_rank_is_refused(tmp_path):
    outcome = run_ranks(adds_its_rank_to_the_seed, tmp_path, world_size=2)
    assert all("same on every rank, found [7, 8]" in output for output in outcome.outputs)


def brings_a_process_group(folder):
    dist.init_process_group("gloo")
    for _ in range(2):
        in_a_run(prints, folder, {})
    dist.barrier()


def test_a_process_group_of_ones_own_is_used_and_left_standing(tmp_path):
    outcome = run_ranks(brings_a_process_group, tmp_path, world_size=2).check()
    assert outcome.outputs[1] == "[rank 1] my own\n" * 2


def resumes_from_a_folder_each(folder):
    for steps, restored in [(2, 0), (4, 2)]:
        with stoker.Run(folder / os.environ["RANK"]) as run:
            run.track(count=(count := torch.zeros(())))
            assert count == run.step == restored
            for _ in run.steps(run.shard(range(9)), steps=steps):
                count += 1


def test_only_rank_0_needs_to_see_the_folder(tmp_path):
    run_ranks(resumes_from_a_folder_each, tmp_path, world_size=2).check()
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
