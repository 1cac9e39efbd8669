import math
import re

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from stoker.nnue import BatchLoader, Network
from stoker.weights import VarBuilder
from tests.nnue.data.encoders import encoded
from tests.nnue.data.test_plugin import EXAMPLE, compiled
from tests.nnue.train.runs import FLOAT32, demo_games, stoker_command

STEPS = 12
SCHEDULES = {
    "optim.schedule=constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0),
    "optim.schedule=step optim.step_size=5 optim.gamma=0.5": (
        lambda optimizer: lr_scheduler.StepLR(optimizer, 5, 0.5)
    ),
    "optim.schedule=linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS),
    "optim.schedule=cosine optim.final_lr=1e-3": (
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS, 1e-3)
    ),
    "optim.schedule=constant optim.warmup=4": (
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.25, 1.0, 3)
    ),
}


def predictions(weights, batch):
    views = [view.to_dense() for view in (batch.stm_sparse, batch.nstm_sparse)]
    hidden = torch.cat(
        [view @ weights["input.weight"] + weights["input.bias"] for view in views], 1
    )
    output = hidden.clamp(0, 1).square() @ weights["layers.0.weight"][0] + weights["layers.0.bias"]
    return output.sigmoid()


def plain_loop(games, schedule, wdls, scale=400, power=2, clip=1.98):
    """Each step's loss, from dense layers, torch's schedulers, and targets that are mixed here."""
    weights = dict(Network(16, weights=VarBuilder.fresh(0)).named_parameters())
    optimizer = torch.optim.AdamW(weights.values(), lr=1e-2)
    scheduler, losses = schedule(optimizer), []
    with BatchLoader(games, 512, scale, 0) as scores, BatchLoader(games, 512, scale, 1) as results:
        for wdl, batch, other in zip(wdls, scores, results, strict=False):
            target = torch.lerp(batch.target, other.target, float(wdl))
            loss = (predictions(weights, batch) - target).abs().pow(power).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            for weight in weights.values():
                weight.data.clamp_(-clip, clip)
            losses.append(loss.item())
    return pytest.approx(losses, rel=1e-3)


@pytest.mark.parametrize("settings", SCHEDULES)
def test_each_schedule_trains_as_a_plain_loop_does(train, games, settings):
    run = train(
        "data.validation=0",
        "export.round_early=0",
        FLOAT32,
        *settings.split(),
        length=f"train.steps={STEPS}",
    )
    expected = plain_loop(games, SCHEDULES[settings], [0.5] * STEPS)
    assert [*run.logged("loss").values()] == expected


def test_the_wdl_ramp_scale_power_and_clip_are_those_of_a_plain_loop(train, games):
    settings = "loss.wdl=0.1 loss.final_wdl=0.9 loss.scale=250 loss.power=2.6 model.clip=0.1"
    run = train("data.validation=0", "optim.schedule=constant", FLOAT32, *settings.split())
    constant = SCHEDULES["optim.schedule=constant"]
    expected = plain_loop(games, constant, np.linspace(0.1, 0.9, 10), 250, 2.6, 0.1)
    assert [*run.logged("loss").values()] == expected
    assert not run.logged("val_loss")
    assert "validation" not in run.result.stdout


def test_epochs_give_each_position_once(train, games):
    run = train("data.validation=0", "data.filter=false", length="train.epochs=2")
    positions = sum((len(game) - 36) // 4 for game in demo_games()[:300])
    assert run.last("samples") == 2 * positions
    assert max(run.logged("loss")) == 2 * math.ceil(positions / 512)


def mean_loss(weights, files, wdl=0.5, **options):
    """With the feature transformer that an engine gets."""
    weights = weights | {n: (255 * w).round() / 255 for n, w in weights.items() if "input" in n}
    with BatchLoader(files, 1 << 16, wdl=wdl, **options) as loader:
        (batch,) = loader
    return pytest.approx((predictions(weights, batch) - batch.target).square().mean().item(), 1e-4)


def test_validation_files_are_judged_by_the_last_wdl(train, tmp_path):
    other = tmp_path / "other.vf"
    other.write_bytes(b"".join(demo_games()[-50:]))
    run = train(f"data.validation={other}", "loss.final_wdl=0.9", "train.validate_every=4")
    assert list(run.logged("val_loss")) == [4, 8, 10]
    assert run.last("val_loss") == mean_loss(run.weights, other, wdl=0.9)
    assert "Warning" not in run.result.stderr


@pytest.mark.parametrize("seed", [0, 5])
def test_a_held_out_share_is_the_same_for_any_seed_and_is_not_trained_on(train, games, seed):
    run = train(f"seed={seed}", length="train.epochs=1")
    assert run.last("val_loss") == mean_loss(run.weights, games, holdout=0.1, part="holdout")
    with BatchLoader(games, 512) as whole, BatchLoader(games, 512, holdout=0.1) as rest:
        assert run.last("samples") == sum(map(len, rest)) < 0.95 * sum(map(len, whole))


def test_a_validation_file_among_the_training_data_is_pointed_out(train, games):
    run = train(f"data.train={games.parent}", f"data.validation={games}")
    assert f"Warning: {games} is in data.train too" in run.result.stderr


def test_formats_are_mixed_by_weight_and_validated_without_it(train, games, tmp_path):
    for name in ("binpack", "text"):
        (tmp_path / name).write_bytes(encoded(name))
    files = [str(games), str(tmp_path / "binpack")]
    run = train(f"data.train={files}", "data.weights=[1, 0]", f"data.validation={tmp_path}/text")
    assert run.logged("loss") == train("data.validation=0", name="alone").logged("loss")
    assert run.last("val_loss") == mean_loss(run.weights, tmp_path / "text")


def test_a_users_library_feeds_training_and_validation(train, tmp_path):
    compiled(EXAMPLE, tmp_path / "loader.so")
    for name in ("train", "other"):
        (tmp_path / name).write_bytes(encoded("bullet")[: 32 * 1024])
    config = tmp_path / "mine.yaml"
    config.write_text("recipe: nnue\ndata: {train: train, library: loader.so, batch_size: 256}")
    assert not train(config=config, name="unvalidated").logged("val_loss")
    run = train(f"data.validation={tmp_path / 'other'}", config=config)
    assert run.last("val_loss") == mean_loss(run.weights, tmp_path / "other", filter=False)


def test_a_finished_run_is_summarised_again_and_can_be_made_longer(train):
    first = train()
    net = (first.dir / "quantised.bin").read_bytes()
    assert train().result.stdout == first.result.stdout
    assert (first.dir / "quantised.bin").read_bytes() == net
    assert train(length="train.steps=15").last("samples") == 15 * 512
    assert (first.dir / "quantised.bin").read_bytes() != net


def test_a_constant_learning_rate_gives_the_same_weights_in_two_runs_as_in_one(train):
    train("optim.schedule=constant")
    resumed = train("optim.schedule=constant", length="train.steps=20")
    unbroken = train("optim.schedule=constant", name="unbroken", length="train.steps=20")
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


def test_the_8_bit_optimizer_learns_as_much(train):
    exact = train(length="train.steps=30")
    small = train("optim.name=adamw8bit", name="small", length="train.steps=30")
    assert small.last("val_loss") != exact.last("val_loss")
    assert small.last("val_loss") == pytest.approx(exact.last("val_loss"), rel=0.05)


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(train, tmp_path):
    good = train("model.activation=sqrelu", "model.clip=null")
    net = (good.dir / "quantised.bin").read_bytes()
    wild = ["model.activation=sqrelu", "model.clip=null", "optim.lr=1e30"]
    message = train.error(*wild, length="train.steps=20")
    assert re.search(r"not finite.*last good checkpoint is .*step-00000010", message)
    assert (good.dir / "quantised.bin").read_bytes() == net
    stoker_command("nnue", "export", good.dir, "-o", tmp_path / "again.bin")
    assert (tmp_path / "again.bin").read_bytes() == net
    assert math.isfinite(train(*wild[:2], length="train.steps=20").last("val_loss"))
