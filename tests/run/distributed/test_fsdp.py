"""Sharded models train as one process does. The oracle is plain PyTorch, in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.run import toy
from tests.run.distributed import sharded
from tests.run.distributed.sharded import Transformer, shard, train, train_plainly, whole
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import opened

pytestmark = needs_fork


def mesh_of(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def matches_plain(folder, distribute=shard, make=Transformer, clip=0.3, after=lambda model: None):
    with opened(folder, checkpoint_every=None, log_every=1) as run:
        expected = make().double()
        model = run.wrap(distribute(copy.deepcopy(expected)))
        optimizer = torch.optim.SGD(model.parameters(), 0.3, weight_decay=0.1)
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
    model.blocks[0].set_gradient_divide_factor(1.0)
    return model


def evaluate(model):
    with torch.no_grad():
        sharded.loss_of(model, *sharded.sequences())


def all_cases(folder):
    matches_plain(folder / "plain", after=evaluate)
    matches_plain(folder / "experts", make=Experts)
    matches_plain(folder / "recomputed", make=Recomputed)
    matches_plain(folder / "frozen", make=partly_frozen)
    matches_plain(folder / "settings", with_other_settings)
    # torch can't clip DTensors and plain tensors together.
    matches_plain(folder / "blocks", lambda model: shard(model, root=False), Experts, clip=None)


def test_gradients_are_true_means_with_fillers_unused_parameters_and_clipping(tmp_path):
    run_ranks(all_cases, tmp_path, world_size=3).check()
