"""Gradients are averaged for whatever is trainable. The oracle is one process, without DDP."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stoker.errors import StokerError
from tests.run import toy
from tests.run.processes import needs_fork, run_ranks
from tests.run.scripts import opened, resumes_exactly, take_steps, two_layers

pytestmark = needs_fork


def unfreezing(run):
    """Layers join in step 2 and the first leaves in step 4. Some steps have fillers."""
    body, table = two_layers(), nn.Embedding(3, 1, sparse=True).requires_grad_(False)
    body[0].requires_grad_(False)
    unused = nn.Parameter(torch.ones(1), requires_grad=False)
    body[1].register_parameter("unused", unused)
    wrapped, lookup = run.wrap(body), run.wrap(table)
    body.append(nn.Linear(1, 1))  # after DDP was made
    whole = nn.ModuleList([body, table])
    decaying = torch.optim.SGD(body.parameters(), lr=0.1, weight_decay=0.1)
    plain = torch.optim.SGD(table.parameters(), lr=0.1)
    run.track(model=whole, decaying=decaying, plain=plain)

    def model(x):
        return wrapped(x) + lookup((x[:, 0] + 1.5).long())

    def change(number):
        if number == 2:
            whole.requires_grad_(True)
        if number == 4:
            body[1].requires_grad_(False)

    take_steps(run, model, decaying, plain, before=change, batches_per_step=4)
    assert unused == 1
    run.log(**{name: each.sum() for name, each in whole.named_parameters()})
    return whole


def resume_in_each_rank(folder):
    resumes_exactly(unfreezing, folder, [3, 5])


def test_unfrozen_and_added_layers_train_as_on_one_process_and_resume_exactly(tmp_path):
    output = run_ranks(resume_in_each_rank, tmp_path, world_size=3).check().outputs[0]
    assert "StokerWarning" not in output
    with opened(tmp_path / "one") as run:
        unfreezing(run)
    expected = pytest.approx(toy.rows(tmp_path / "one")[-1], abs=1e-5)
    assert toy.rows(tmp_path / "whole")[-1] == expected


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=True)


def reentrant(folder):
    with pytest.raises(StokerError, match="use_reentrant=False"), opened(folder) as run:
        take_steps(run, run.wrap(Checkpointed(*two_layers())))


def test_reentrant_gradient_checkpointing_names_the_setting(tmp_path):
    run_ranks(reentrant, tmp_path, world_size=2).check()
