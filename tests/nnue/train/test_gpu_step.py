"""`stoker train` with the fused GPU step, which is interpreted where there is no GPU."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from stoker.cli import main
from stoker.config import load_config
from stoker.native import gpu
from stoker.nnue.kernels import fused_gpu
from stoker.nnue.train import gpu_step
from stoker.nnue.train.config import NnueConfig
from tests.native.kernels import device_for_triton
from tests.nnue.train.runs import DEMO_GAMES
from tests.run.processes import run_ranks

pytestmark = pytest.mark.triton
slow = pytest.mark.slow

TINY = ["model.hidden=8", "data.batch_size=2", "model.arithmetic=float32", "run.log_every=1"]
# With a large eps, rounding errors in tiny gradients don't grow into whole steps.
TINY += ["optim.eps=1e-3", "model.clip=0.05", "data.validation=0"]
CONSTANT = "optim.schedule=constant"
BUCKETS = ["model.mirror=true", f"model.king_buckets={[0, 1] * 16}", "model.output_buckets=2"]


def config_of(*settings):
    return load_config(DEMO_GAMES.with_name("nnue-demo.yaml"), *TINY, *settings, schema=NnueConfig)


@pytest.fixture
def train_on(train, triton_device, monkeypatch):
    """Trains with the fused step, unchecked, or else on the CPU."""

    def train_on(path, steps, *settings, name="run"):
        monkeypatch.setattr("stoker.nnue.train.recipe.takes_gpu_step", lambda *_: path == "gpu")
        device = f"run.device={triton_device if path == 'gpu' else 'cpu'}"
        return train(*TINY, device, *settings, name=name, length=f"train.steps={steps}")

    return train_on


def assert_same_run(found, expected):
    assert_close(found.weights, expected.weights, rtol=0, atol=1e-6)
    assert found.logged("loss") == pytest.approx(expected.logged("loss"), rel=1e-4)
    assert all(found.logged(name) == expected.logged(name) for name in ("lr", "samples"))
    assert "learning rate" not in found.result.stderr


def test_a_run_moves_from_the_cpu_to_the_gpu_and_back(train_on):
    for path, steps in (("cpu", 2), ("gpu", 3), ("cpu", 5)):
        moved = train_on(path, steps, CONSTANT, "run.threads=2")
    assert "Resuming from step 3" in moved.result.stderr
    assert_same_run(moved, train_on("cpu", 5, CONSTANT, name="whole"))


@slow
@pytest.mark.parametrize(
    "settings",
    [
        ["optim.schedule=linear", "export.round_early=0.5", "loss.final_wdl=1", *BUCKETS],
        ["optim.name=ranger", "train.average_from=1"],
    ],
)
def test_a_run_follows_the_cpu(train_on, settings):
    assert_same_run(*(train_on(path, 2, *settings, name=path) for path in ("gpu", "cpu")))


@slow
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(train_on):
    whole = train_on("gpu", 3, CONSTANT, name="whole")
    train_on("gpu", 2, CONSTANT)
    resumed = train_on("gpu", 3, CONSTANT)
    assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert "Warning" not in whole.result.stderr + resumed.result.stderr


def _train_interpreted(*arguments):
    with device_for_triton(), patch("stoker.nnue.train.recipe.takes_gpu_step", return_value=True):
        main(["train", *arguments], standalone_mode=False)


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks share the CPU's interpreter")
def test_two_ranks_with_unequal_shares_follow_one(train_on, games, tmp_path):
    one = train_on("cpu", 2, "data.batch_size=3")
    settings = [f"data.train={games}", *TINY, "data.batch_size=3", "train.steps=2"]
    arguments = str(tmp_path / "small.yaml"), f"run.dir={tmp_path / 'two'}", *settings
    run_ranks(_train_interpreted, *arguments, world_size=2).check()
    assert_same_run(replace(one, dir=tmp_path / "two"), one)


@pytest.mark.parametrize("settings", [[], pytest.param([*BUCKETS, "loss.power=2.5"], marks=slow)])
def test_self_check_passes_and_leaves_the_rng_alone(triton_device, settings):
    before = torch.get_rng_state()
    assert gpu_step.takes_gpu_step(config_of("data.batch_size=1", *settings), triton_device)
    assert torch.equal(torch.get_rng_state(), before)
    assert str(gpu.choices()[0]).startswith(f"The NNUE step on {triton_device}: Triton 3.")


@pytest.mark.parametrize(
    ("kernel", "result", "message"),
    [
        ("find_deltas", "deltas", "the gradient of input.weight is off"),
        pytest.param("find_losses", "losses", "the loss is off", marks=slow),
        pytest.param("update", "of_bias", "the updated input.bias is off", marks=slow),
    ],
)
def test_a_wrong_kernel_is_refused(triton_device, monkeypatch, kernel, result, message):
    launch = fused_gpu.Launch.__call__

    def slightly_wrong(self):
        launch(self)
        if self.kernel.__name__ == kernel:
            self.arguments[self.kernel.arg_names.index(result)][0].mul_(1.002)

    monkeypatch.setattr(fused_gpu.Launch, "__call__", slightly_wrong)
    with pytest.warns(match=f"The NNUE step uses separate layers .*{message}"):
        assert not gpu_step.takes_gpu_step(config_of("data.batch_size=1"), triton_device)


@pytest.mark.parametrize("setting", ["model.layers=[8]", "model.psqt=true", "model.threats=60144"])
def test_other_networks_take_separate_layers(triton_device, setting):
    config = config_of(setting, "export.layout=float")
    assert not gpu_step.takes_gpu_step(config, triton_device)
    assert not gpu.choices()
