"""State that differs between ranks, on real gloo processes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from stoker.errors import CheckpointError, StokerError
from tests.run import toy
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import opened, resumes_exactly, take_steps, two_layers

pytestmark = needs_fork


class RoundRobin(torch.optim.Optimizer):
    """Like the distributed Muon: rank r keeps the momentum of `params[r::world]`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for index, weight in enumerate(self.param_groups[0]["params"]):
            if (owner := index % dist.get_world_size()) == dist.get_rank():
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight -= 0.1 * momentum.mul_(0.9).add_(weight.grad)
            dist.broadcast(weight, owner)


def with_own_state(run):
    model = run.wrap(network := two_layers())
    optimizer, noise = RoundRobin(model.parameters()), torch.Generator().manual_seed(run.rank)
    run.track(model=model, optimizer=optimizer, noise=noise, names={"seen": set("abcdef")})
    take_steps(run, lambda x: model(x + torch.rand(4, generator=noise)), optimizer, steps=4)
    return network


def with_zero(run, steps=4):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = run.wrap(network := two_layers())
    if run.world_size > 1:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    take_steps(run, model, optimizer, scheduler, steps=steps, batches_per_step=2)
    return network


def resume_in_each_rank(script, folder):
    resumes_exactly(script, folder, [3])


def test_each_rank_gets_its_own_state_back_and_another_world_size_is_refused(tmp_path):
    output = run_ranks(resume_in_each_rank, with_own_state, tmp_path, world_size=2).check().outputs
    assert "optimizer differs between the ranks" in output[0]
    assert "Warning" not in output[0].replace("Warning: find_unused", "")
    stored = load_file(tmp_path / "whole/checkpoints/step-00000004/tensors-rank1.safetensors")
    of_rank_1 = {name.removeprefix("rank 1/") for name in stored}
    assert of_rank_1 == {"noise", "optimizer/state/1/momentum", "optimizer/state/3/momentum"}
    with pytest.raises(CheckpointError, match="optimizer differed between its 2 ranks"):
        in_a_run(with_own_state, tmp_path / "whole")


def in_a_run(script, folder, *args):
    with opened(folder) as run:
        script(run, *args)


@pytest.mark.slow
def test_a_zero_redundancy_optimizer_resumes_on_any_world_size(tmp_path):
    output = run_ranks(resume_in_each_rank, with_zero, tmp_path, world_size=2).check().outputs[0]
    assert "StokerWarning" not in output
    run_ranks(in_a_run, with_zero, tmp_path / "broken", 6, world_size=3).check()
    found = []
    for name in ("broken", "one process"):
        with opened(tmp_path / name) as run:
            found.append(with_zero(run, 8).state_dict())
    assert_close(*found)


def drift(folder):
    with (
        pytest.raises(StokerError, match=r"After step 3.*rank 1 differ in 1\.bias\. This"),
        opened(folder) as run,
    ):
        model = run.wrap(network := two_layers())
        run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
        bias = network[1].bias.data
        take_steps(run, model, optimizer, after=lambda n: bias.add_(1e-6 * run.rank * (n == 3)))


def test_replicas_that_have_drifted_are_an_error_and_are_not_saved(tmp_path):
    run_ranks(drift, tmp_path, world_size=2).check()
    assert toy.checkpoints(tmp_path) == ["step-00000001", "step-00000002"]


def with_own_ddp(run, steps):
    model = nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1))
    model = nn.parallel.DistributedDataParallel(model) if run.world_size > 1 else model
    run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    take_steps(run, model, optimizer, steps=steps, batches_per_step=2)


def test_batch_norm_statistics_of_each_rank_do_not_tie_a_run_to_its_world_size(tmp_path):
    run_ranks(in_a_run, with_own_ddp, tmp_path, 1, world_size=2).check()
    state = json.loads((tmp_path / "checkpoints/step-00000001/state.json").read_text())
    assert len(state["tracked"]["model"]["other_ranks"]) == 1
    in_a_run(with_own_ddp, tmp_path, 2)
    assert toy.checkpoints(tmp_path)[-1] == "step-00000002"


def of_version_2(run):
    """The script that made the fixture, which holds its first step."""
    model, own = nn.Linear(2, 1), {"gone": 0, "total": torch.zeros(())}
    optimizer, total = torch.optim.SGD([model.weight], lr=0.5), own["total"]
    run.track(model=model, optimizer=optimizer, own=own)
    for step in run.steps(run.shard(range(8)), steps=run.step + 1):
        total += sum(step) + 10
        if step.number == 1:
            del own["gone"]
            optimizer.add_param_group({"params": [model.bias], "lr": 0.25})
            model.weight.requires_grad_(False)
    return model, optimizer, own, total


def check_version_2(run):
    model, optimizer, own, total = of_version_2(run)
    assert (list(own), total) == (["total"], 22 + 2 * run.rank)
    assert optimizer.param_groups[1]["params"][0] is model.bias
    assert (optimizer.param_groups[1]["lr"], model.weight.requires_grad) == (0.25, False)


def test_a_version_2_checkpoint_resumes(tmp_path):
    shutil.copytree(Path(__file__).with_name("fixtures") / "version-2", tmp_path / "checkpoints")
    run_ranks(in_a_run, check_version_2, tmp_path, world_size=2).check()


def with_rank_zero_state(run, steps):
    model, average = run.wrap(two_layers()), run.wrap(two_layers().requires_grad_(False))
    optimizer, best, own = torch.optim.SGD(model.parameters()), {"step": 0}, []
    run.track(model=model, optimizer=optimizer, average=average, best=best)
    if run.rank == 0:
        run.track(own=own)

    def after(number):
        if run.rank == 0:
            average[1].bias.fill_(number)
            best["step"] += 1
            own.append(number)

    take_steps(run, model, optimizer, steps=steps, after=after, batches_per_step=2)
    assert run.rank or (best, own) == ({"step": steps}, list(range(1, steps + 1)))


def with_unused_generator(run):
    run.track(noise=torch.Generator().manual_seed(run.rank))
    if run.rank == 1:
        run.track(extra={})
    for _ in run.steps(run.shard([0, 1]), steps=1):
        pass


def rank_zero_state_twice(folder):
    for steps in (2, 3):
        in_a_run(with_rank_zero_state, folder / "kept", steps)
    in_a_run(with_unused_generator, folder / "seeded")


def test_what_only_rank_zero_keeps_resumes_on_any_world_size(tmp_path):
    output = run_ranks(rank_zero_state_twice, tmp_path, world_size=2).check().outputs[0]
    assert "Only some ranks track extra, and" in output
    in_a_run(with_rank_zero_state, tmp_path / "kept", 4)
    with pytest.raises(CheckpointError, match="noise differed"):
        in_a_run(with_unused_generator, tmp_path / "seeded")
