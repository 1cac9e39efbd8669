"""`stoker train` with the fused GPU step, which is interpreted where there is no GPU."""

import copy
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from stoker.cli import main
from stoker.config import load_config
from stoker.native import gpu
from stoker.nnue.data.batch import PackedBatch
from stoker.nnue.kernels.fused_cpu import LossSettings
from stoker.nnue.kernels.launch import Launch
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
LAYERS = ["model.layers=[4, 4]", "model.psqt=true", "export.layout=float"]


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
        [*LAYERS, "model.skip=concat", "model.layer_clips=[0.3, 0.2, 0.1]"],
    ],
)
def test_a_run_follows_the_cpu(train_on, settings):
    assert_same_run(*(train_on(path, 2, *settings, name=path) for path in ("gpu", "cpu")))


@slow
@pytest.mark.parametrize("settings", [[], LAYERS])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(train_on, settings):
    whole = train_on("gpu", 3, CONSTANT, *settings, name="whole")
    train_on("gpu", 2, CONSTANT, *settings)
    resumed = train_on("gpu", 3, CONSTANT, *settings)
    assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert "Warning" not in whole.result.stderr + resumed.result.stderr


def _train_interpreted(*arguments):
    with device_for_triton(), patch("stoker.nnue.train.recipe.takes_gpu_step", return_value=True):
        main(["train", *arguments], standalone_mode=False)


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks share the CPU's interpreter")
@pytest.mark.parametrize("head", [[], LAYERS])
def test_two_ranks_with_unequal_shares_follow_one_and_resume_on_one(
    train_on, games, tmp_path, head
):
    settings = [CONSTANT, "data.batch_size=3", *head]
    arguments = str(tmp_path / "small.yaml"), f"run.dir={tmp_path / 'two'}", f"data.train={games}"
    one = train_on("cpu", 2, *settings)
    run_ranks(
        _train_interpreted, *arguments, *TINY, *settings, "train.steps=2", world_size=2
    ).check()
    assert_same_run(replace(one, dir=tmp_path / "two"), one)
    assert_same_run(train_on("gpu", 3, *settings, name="two"), train_on("cpu", 3, *settings))


@pytest.mark.parametrize(
    "settings",
    [[], pytest.param([*BUCKETS, "loss.power=2.5"], marks=slow), pytest.param(LAYERS, marks=slow)],
)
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
        pytest.param("update", "of_table", "the updated input.weight is off", marks=slow),
    ],
)
def test_a_wrong_kernel_is_refused(triton_device, monkeypatch, kernel, result, message):
    launch = Launch.__call__

    def slightly_wrong(self):
        launch(self)
        if self.kernel.__name__ == kernel:
            self.arguments[self.kernel.arg_names.index(result)][0].mul_(1.002)

    monkeypatch.setattr(Launch, "__call__", slightly_wrong)
    with pytest.warns(match=f"The NNUE step uses separate layers .*{message}"):
        assert not gpu_step.takes_gpu_step(config_of("data.batch_size=1"), triton_device)


class ModulesAsKernel:
    """float32 in another order than the reference's. It reads position `misread` from the next."""

    def __init__(self, network, misread=None):
        self.network, self.misread = copy.deepcopy(network), misread
        self.network.input.register_forward_hook(lambda *_: None)  # which turns the C kernel off

    def backward(self, batch):
        samples = batch.samples.clone()
        if self.misread is not None:
            samples[self.misread] = samples[self.misread + 1]
        self.loss = self.network.loss(PackedBatch(samples).expanded())
        names, parameters = zip(*self.network.named_parameters(), strict=True)
        self.gradients = dict(zip(names, torch.autograd.grad(self.loss, parameters), strict=True))


@pytest.mark.parametrize("settings", [[], [*BUCKETS, *LAYERS]])
def test_the_tolerance_admits_rounding_but_not_one_wrong_position_of_a_full_batch(settings):
    random = np.random.default_rng(0)
    network = gpu_step._random_network(config_of("model.hidden=32", *settings), random)
    batch = gpu_step._off_corners(gpu_step._random_batch(16384, random), network)
    gpu_step._check_gradients(ModulesAsKernel(network), network, batch, LossSettings())
    with pytest.raises(ArithmeticError, match="is off by"):
        gpu_step._check_gradients(ModulesAsKernel(network, 77), network, batch, LossSettings())


@pytest.mark.parametrize("corner", [-1, 0, 1])
def test_the_self_check_leaves_out_positions_at_a_corner_of_an_activation(corner):
    random = np.random.default_rng(0)
    network = gpu_step._random_network(config_of(*LAYERS), random)
    batch, outputs = gpu_step._random_batch(4, random), []
    with network.layers[1].register_forward_hook(lambda *call: outputs.append(call[-1])):
        network(batch.expanded())
    network.layers[1].bias.detach()[3] += corner - outputs[0][2, 3].item()
    assert gpu_step._off_corners(batch, network).samples.equal(batch.samples[[0, 1, 3, 0]])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nnue-demo", "nnue-layers", "nnue-stockfish15"])
def test_bundled_configs_pass_the_self_check_on_a_card(triton_device, name):
    config = load_config(DEMO_GAMES.with_name(f"{name}.yaml"), schema=NnueConfig)
    assert gpu_step.takes_gpu_step(config, triton_device)


@pytest.mark.parametrize("setting", ["model.pawn_pairs=true", "model.threats=60144"])
def test_other_networks_take_separate_layers(triton_device, setting):
    config = config_of(setting, "export.layout=float")
    assert not gpu_step.takes_gpu_step(config, triton_device)
    assert not gpu.choices()
