"""A sharded run resumes: on other numbers of processes up to rounding, and after kills exactly."""

import random
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import stoker
from tests.run import toy
from tests.run.distributed.sharded import Transformer, needs_fsdp, shard, train, train_plainly
from tests.run.processes import Fault, needs_fork, run_ranks
from tests.run.scripts import opened

pytestmark = [needs_fork, needs_fsdp]


def train_until(folder, steps, kind, width=10, is_sharded=True):
    with opened(folder, log_every=1) as run:
        model = Transformer(width).to(torch.float32 if kind is stoker.AdamW8bit else torch.float64)
        is_sharded &= run.world_size > 1
        wrapped = run.wrap(shard(model) if is_sharded else model)
        optimizer = kind(model.parameters(), lr=0.01)
        run.track(model=wrapped, optimizer=optimizer)
        train(run, wrapped, optimizer, steps)
        stoker.save_weights(model, folder / "final.safetensors")


def final(folder):
    return load_file(folder / "final.safetensors")


def ddp_then_fsdp(folder):
    train_until(folder, 9, torch.optim.AdamW, is_sharded=False)
    train_until(folder, 10, torch.optim.AdamW)
    train_until(folder, 11, torch.optim.AdamW, is_sharded=False)


def test_from_2_to_3_to_1_processes_and_through_ddp_matches_plain_pytorch(tmp_path):
    for world_size, steps in (2, 2), (3, 4), (1, 7):
        outcome = run_ranks(train_until, tmp_path, steps, torch.optim.AdamW, world_size=world_size)
        assert "StokerWarning" not in outcome.check().outputs[0]
    run_ranks(ddp_then_fsdp, tmp_path, world_size=2).check()

    torch.manual_seed(0)
    expected = Transformer().double()
    norms = train_plainly(expected, torch.optim.AdamW(expected.parameters(), lr=0.01), 11)
    assert_close(final(tmp_path), dict(expected.named_parameters()), rtol=0, atol=1e-10)
    logged = [row["norm"] for row in toy.rows(tmp_path)]
    assert logged == pytest.approx(list(map(float, norms)), abs=1e-10)
    assert (tmp_path / "log.txt").read_text().count("Resuming from") == 5


@pytest.mark.parametrize(
    ("kind", "kills"),
    [
        (stoker.AdamW8bit, 2),
        pytest.param(stoker.AdamW8bit, 20, marks=pytest.mark.slow),
        pytest.param(torch.optim.AdamW, 20, marks=pytest.mark.slow),
    ],
)
def test_kills_in_steps_and_in_background_saves_change_no_bit(tmp_path, kind, kills):
    """At this width the largest weights have 8-bit state, and are cut inside a block."""
    steps, chance = 2 * kills + 3, random.Random(kills)
    run_ranks(train_until, tmp_path / "whole", steps, kind, 66, world_size=2).check()
    arguments = train_until, tmp_path / "killed", steps, kind, 66
    for life in range(kills):
        in_save = life % 2 == 1
        fault = Fault(chance.randrange(2), in_save, share=chance.random(), writing=in_save)
        outcome = run_ranks(*arguments, world_size=2, fault=fault)
        assert outcome.codes[fault.rank] == -signal.SIGKILL, (fault, outcome)
    assert "Resuming from" in run_ranks(*arguments, world_size=2).check().outputs[0]
    assert_close(final(tmp_path / "killed"), final(tmp_path / "whole"), rtol=0, atol=0)
    assert toy.rows(tmp_path / "killed") == toy.rows(tmp_path / "whole")
