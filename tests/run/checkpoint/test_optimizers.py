"""State that `Optimizer.load_state_dict` alters. The oracle is the unbroken run."""

import shutil
from collections import deque
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.run.scripts import opened, resumes_exactly, take_steps, two_layers

FIXTURE = Path(__file__).with_name("fixtures") / "version-2-dtypes"


class Custom(torch.optim.Optimizer):
    """`update(parameter, state)` steps one parameter."""

    def __init__(self, parameters, update):
        super().__init__(parameters, {})
        self.update = update

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.update(parameter, self.state[parameter])


def master_weights(parameter, state):
    master = state.setdefault("master", parameter.float())
    parameter.copy_(master.sub_(parameter.grad, alpha=0.01))


def narrow_momentum(parameter, state):
    [momentum] = state.setdefault("sums", [torch.zeros_like(parameter, dtype=torch.bfloat16)])
    parameter.sub_(momentum.add_(parameter.grad), alpha=0.01)


def small_counter(parameter, state):
    count = state.setdefault("count", torch.tensor(254, dtype=torch.uint8)).add_(1)  # it wraps
    parameter.sub_(parameter.grad * count, alpha=0.001)


def named_rule(parameter, state):
    is_sign = state.setdefault("rule", "sign") == "sign"
    parameter.sub_(parameter.grad.sign() if is_sign else parameter.grad, alpha=0.01)


def last_gradients(parameter, state):
    state.setdefault("last", deque(maxlen=2)).append(parameter.grad.clone())
    parameter.sub_(sum(state["last"]), alpha=0.01)


def train(run, make_optimizer, dtype, steps=5):
    model = two_layers().to(dtype)
    optimizer = make_optimizer(model.parameters())
    run.track(model=model, optimizer=optimizer)
    take_steps(run, lambda x: model(x.to(dtype)), optimizer, steps=steps)
    return model, optimizer


@pytest.mark.parametrize(
    ("update", "dtype"),
    [
        (master_weights, torch.bfloat16),
        (narrow_momentum, torch.float32),
        (small_counter, torch.float32),
        (named_rule, torch.float32),
        (last_gradients, torch.float32),
    ],
)
def test_state_comes_back_as_it_was_saved(tmp_path, update, dtype):
    def script(run):
        return train(run, lambda parameters: Custom(parameters, update), dtype)[0]

    resumes_exactly(script, tmp_path, [2])


def test_a_state_dict_that_relies_on_the_cast_still_gets_it(tmp_path):
    class Widening(torch.optim.NAdam):
        def state_dict(self):
            own = super().state_dict()
            wide = {i: s | {"exp_avg": s["exp_avg"].float()} for i, s in own["state"].items()}
            return own | {"state": wide}

    for steps in (1, 2):
        with opened(tmp_path) as run:
            model, optimizer = train(run, Widening, torch.bfloat16, steps)
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == torch.bfloat16


def test_nadams_float32_scalar_is_not_cast(tmp_path):
    resumes_exactly(lambda run: train(run, torch.optim.NAdam, torch.float64)[0], tmp_path, [2])


@pytest.mark.filterwarnings("ignore:.*and now cast to")
def test_state_follows_a_model_whose_dtype_has_changed(tmp_path):
    for steps, dtype in [(1, torch.float64), (2, torch.bfloat16)]:
        with opened(tmp_path) as run:
            model, optimizer = train(run, torch.optim.NAdam, dtype, steps)
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == torch.bfloat16


def test_a_model_may_be_cast_after_it_is_tracked(tmp_path):
    def script(run, lr=0.01):
        model = two_layers()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        run.track(model=model, optimizer=optimizer)
        model.double()
        optimizer.param_groups[0]["lr"] = lr
        take_steps(run, lambda x: model(x.double()), optimizer)
        assert optimizer.param_groups[0]["lr"] == lr
        return model

    resumes_exactly(script, tmp_path, [3])
    with opened(tmp_path / "broken") as run:
        script(run, lr=0.5)


def test_the_frozen_checkpoint_keeps_its_master_weights(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "checkpoints")
    weight = torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)
    optimizer = Custom([weight], master_weights)
    with opened(tmp_path) as run:
        run.track(weight=weight, optimizer=optimizer)
    assert_close(optimizer.state[weight]["master"], torch.tensor([0.99]), rtol=0, atol=0)
