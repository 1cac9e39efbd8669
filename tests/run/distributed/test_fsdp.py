"""Sharded models train as one process does. The oracle is plain PyTorch, in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from stoker.errors import ConfigError, StokerError
from stoker.weights import empty_weights
from tests.run import toy
from tests.run.distributed import sharded
from tests.run.distributed.sharded import (
    Transformer,
    needs_fsdp,
    shard,
    train,
    train_plainly,
    whole,
)
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import opened, take_steps, two_layers

pytestmark = [needs_fork, needs_fsdp]


def mesh_of(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def matches_plain(folder, distribute=shard, make=Transformer, clip=0.3, after=lambda model: None):
    with opened(folder, checkpoint_every=None, log_every=1) as run:
        expected = make().double()
        model = run.wrap(distribute(copy.deepcopy(expected)))
        optimizer = torch.optim.SGD(model.parameters(), 0.3, weight_decay=0.1)
        run.track(model=model, optimizer=optimizer)
        train(run, model, optimizer, 4, clip, lambda _: after(model))
        optimizer = torch.optim.SGD(expected.parameters(), 0.3, weight_decay=0.1)
        norms = train_plainly(expected, optimizer, 4, clip)
        assert_close(whole(model.state_dict()), expected.state_dict(), rtol=0, atol=1e-12)
    if clip and run.rank == 0:
        assert [row["norm"] for row in toy.rows(folder)] == pytest.approx(list(map(float, norms)))


class Experts(Transformer):
    """Some batches use the one bias and some the other, which have one shape. None uses `spare`."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList(torch.randn(3, sharded.VOCABULARY).unbind())
        self.spare = nn.Parameter(torch.ones(5))

    def forward(self, tokens):
        biases = torch.stack([self.experts[first % 3] for first in tokens[:, 0].tolist()])
        return super().forward(tokens) + biases[:, None]


class Recomputed(Transformer):
    def forward(self, tokens):
        x = checkpoint(self.blocks[0], self.embedding(tokens), use_reentrant=True)
        return self.head(checkpoint(self.blocks[1], x, use_reentrant=False)).clone()


def partly_frozen():
    model = Transformer()
    model.embedding.requires_grad_(False)
    model.blocks[1].up.requires_grad_(False)
    return model


def with_other_settings(model):
    shard(model).set_requires_gradient_sync(False)
    model.set_reshard_after_backward(False)
    model.blocks[0].set_gradient_divide_factor(1.0)
    return model


def evaluate(model):
    with torch.no_grad():
        sharded.loss_of(model, *sharded.sequences())


def two_losses_in_bf16(folder):
    """Both run under one autocast. The gradient must be twice that of one, to the bit."""
    with opened(folder, bf16=True) as run:
        model, found = run.wrap(shard(Transformer())), []
        run.track(model=model)
        data = run.shard(DataLoader(list(zip(*sharded.sequences(), strict=True)), 6))
        for step in run.steps(data, steps=1):
            for losses in 1, 2:
                for batch in step:
                    for _ in range(losses):
                        run.backward(sharded.loss_of(model, *batch))
                found.append([each.grad.to_local() / losses for each in model.parameters()])
                model.zero_grad()
    assert_close(*found, rtol=0, atol=0)


def with_a_replicated_head(folder):
    """One loss passes through a model under DDP and a sharded one."""
    with opened(folder) as run:
        expected = nn.Sequential(Transformer(), nn.Linear(13, 13)).double()
        trunk, head = plain = copy.deepcopy(expected)
        model = nn.Sequential(run.wrap(shard(trunk)), run.wrap(head))
        run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
        train(run, model, optimizer, 3, clip=None)
        train_plainly(expected, torch.optim.SGD(expected.parameters(), 0.1), 3, clip=None)
        assert_close(whole(plain.state_dict()), expected.state_dict(), rtol=0, atol=1e-12)


def with_another_method(module):
    from torch.distributed.fsdp import register_fsdp_forward_method

    module.forward_pass = module.forward
    register_fsdp_forward_method(module, "forward_pass")
    return module.forward_pass


def through_another_method(folder):
    """No module's hooks run, and each has let go of its gathered copies by the backward pass."""
    with opened(folder) as run:
        model = copy.deepcopy(expected := Experts().double())
        run.wrap(shard(model, reshard_after_forward=True))
        first, second = map(with_another_method, model.blocks)
        model.blocks.forward = lambda x: second(first(x))
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model, optimizer=optimizer)
        train(run, with_another_method(model), optimizer, 3, clip=None)
        train_plainly(expected, torch.optim.AdamW(expected.parameters()), 3, clip=None)
        assert_close(whole(model.state_dict()), expected.state_dict(), rtol=0, atol=1e-12)


def all_cases(folder):
    through_another_method(folder / "method")
    with_a_replicated_head(folder / "head")
    two_losses_in_bf16(folder / "bf16")
    matches_plain(folder / "plain", after=evaluate)
    matches_plain(folder / "experts", make=Experts)
    matches_plain(folder / "recomputed", make=Recomputed)
    matches_plain(folder / "frozen", make=partly_frozen)
    matches_plain(folder / "settings", with_other_settings)
    # torch can't clip DTensors and plain tensors together.
    matches_plain(folder / "blocks", lambda model: shard(model, root=False), Experts, clip=None)


def test_gradients_are_true_means_with_fillers_unused_parameters_and_clipping(tmp_path):
    outcome = run_ranks(all_cases, tmp_path, world_size=3).check()
    assert "StokerWarning" not in outcome.outputs[0]


def in_replicas(model):
    """The second replica starts with other weights, and must be given the first one's."""
    mesh = mesh_of(replicate=2, shard=2)
    with torch.no_grad():
        model.head.weight.add_(mesh.get_local_rank("replicate"))
    return shard(model, mesh=mesh)


def on_a_2d_mesh(folder):
    matches_plain(folder / "hsdp", in_replicas, Experts)
    with pytest.raises(ConfigError, match="wrong for tensor"), opened(folder / "both") as run:
        from torch.distributed.fsdp import fully_shard

        mesh = mesh_of(data=2, tensor=2)
        run.wrap(fully_shard(tensor_parallel(mesh["tensor"]), mesh=mesh["data"]))


def test_hsdp_trains_as_one_process_and_a_mesh_with_tensor_parallelism_is_refused(tmp_path):
    run_ranks(on_a_2d_mesh, tmp_path, world_size=4).check()


def tensor_parallel(mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    return parallel.parallelize_module(two_layers(), mesh, plan)


def only_optimized(run):
    model = tensor_parallel(mesh_of(tensor=2))
    run.track(optimizer=torch.optim.SGD(model.parameters()))
    take_steps(run, model)


def pipeline(run):
    from torch.distributed.pipelining import PipelineStage

    stage = PipelineStage(nn.Linear(4, 4), run.rank, 2, run.device)
    take_steps(run, stage.submod)


def sharded_after_wrapping(run):
    wrapped = run.wrap(Transformer())
    shard(wrapped.module)
    train(run, wrapped, torch.optim.SGD(wrapped.parameters()), 1)


def still_empty(run):
    with empty_weights():
        model = Transformer()
    run.wrap(shard(model))


def other_layers(run, first_step=1, by_method=False):
    """The blocks have one size, so FSDP would gather half of each, and raise nothing."""

    class Dropping(Transformer):
        def forward(self, tokens):
            block = self.blocks[run.rank * (run.step + 1 >= first_step)]
            call = block.forward_pass if by_method else block
            return self.head(call(self.embedding(tokens))).clone()

    model = run.wrap(shard(Dropping()))
    for block in model.blocks:
        with_another_method(block)
    run.track(model=model)
    train(run, model, torch.optim.SGD(model.parameters()), 2)


def evaluating_alone(run):
    model = run.wrap(shard(Transformer()))
    optimizer = torch.optim.SGD(model.parameters())
    train(run, model, optimizer, 1, after=lambda _: run.rank or evaluate(model))


def backwards(run):
    from torch.distributed.device_mesh import DeviceMesh

    run.wrap(shard(Transformer(), mesh=DeviceMesh("cpu", [1, 0])))


def mistakes(folder):
    cases = [
        (lambda run: run.wrap(tensor_parallel(mesh_of(tensor=2))), "wrong for tensor"),
        (lambda run: run.track(model=tensor_parallel(mesh_of(tensor=2))), "wrong for tensor"),
        (only_optimized, "wrong for tensor"),
        (lambda run: take_steps(run, tensor_parallel(mesh_of(tensor=2))), "wrong for tensor"),
        (lambda run: run.wrap(shard(Transformer(), mesh=mesh_of(a=2, b=1)["b"])), "1 of 2 ranks"),
        (sharded_after_wrapping, "Apply fully_shard first"),
        (backwards, "not in rising order"),
        (still_empty, "still on the meta device"),
        (lambda run: run.wrap(shard(Transformer()), static_graph=True), "static_graph is for"),
        (other_layers, "ran different parts"),
        (lambda run: other_layers(run, first_step=2), "ran different parts"),
        (lambda run: other_layers(run, by_method=True), "ran different parts"),
        (evaluating_alone, "1 running a sharded model"),
        (pipeline, "holds a pipeline stage"),
    ]
    for index, (script, message) in enumerate(cases):
        with pytest.raises(StokerError, match=message), opened(folder / str(index)) as run:
            script(run)


def test_what_would_train_wrongly_or_hang_is_refused(tmp_path):
    run_ranks(mistakes, tmp_path, world_size=2).check()
