"""AdamW8bit as a drop-in, with torch.optim.AdamW as the oracle."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.optim import AdamW

from stoker import AdamW8bit
from stoker.errors import ConfigError
from tests.optim.training import (
    DTYPES,
    SHAPES,
    assert_identical,
    drift,
    flat,
    parameters,
    parameters_of,
    set_gradients,
    snapshot,
    train,
)

SETTINGS = [
    {},
    {"lr": 0.01, "betas": (0.8, 0.95), "eps": 0.1, "weight_decay": 0.3, "maximize": True},
    {"lr": torch.tensor(0.01), "betas": (0.0, 0.0), "weight_decay": 0},
]


def test_takes_adamws_arguments():
    def arguments(optimizer):
        return [
            (a.name, a.kind, a.default) for a in inspect.signature(optimizer).parameters.values()
        ]

    assert arguments(AdamW8bit)[:-1] == arguments(AdamW)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("state_bits", "max_drift"), [(32, 1e-5), (8, 0.02)])
def test_follows_adamw(settings, state_bits, max_drift):
    ours = train(AdamW8bit(parameters(), state_bits=state_bits, **settings), 30)
    assert drift(ours, train(AdamW(parameters(), **settings), 30), parameters()) < max_drift


def test_only_large_tensors_in_8bit_groups_get_8bit_state():
    large, small, exempt = parameters([(1024, 65), (4095,), (1024, 65)])
    state = train(
        AdamW8bit([{"params": [large, small]}, {"params": exempt, "state_bits": 32}]), 1
    ).state

    def bytes_each(parameter):
        tensors = filter(torch.is_tensor, state[parameter].values())
        return sum(tensor.nbytes for tensor in tensors) / parameter.numel()

    assert [bytes_each(each) for each in (large, small, exempt)] == [2 + 8 / 256, 8, 8]


def test_groups_schedulers_closures_and_missing_gradients():
    def run(optimizer_class):
        first, second, sometimes, never, late = parameters([(50,)] * 5)
        groups = [{"params": [first, sometimes, never]}, {"params": second, "weight_decay": 0.5}]
        optimizer = optimizer_class(groups)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=10)
        losses = []

        def closure():
            optimizer.zero_grad()
            used = [first, second, late] + [sometimes] * (len(losses) % 2)
            loss = sum((each - 1).square().sum() for each in used)
            loss.backward()
            return loss.item()

        for _ in range(9):
            with torch.no_grad():
                losses.append(optimizer.step(closure))
            scheduler.step()
        optimizer.add_param_group({"params": late, "lr": 0.3})
        optimizer.step(closure)
        assert never not in optimizer.state
        return losses, parameters_of(optimizer)

    torch.testing.assert_close(run(AdamW8bit), run(AdamW), rtol=1e-5, atol=1e-6)


def test_grad_scaler_unscales_and_skips_overflows():
    scaled, plain = (AdamW8bit(parameters([(5000,)])) for _ in range(2))
    (ours,), (theirs,) = parameters_of(scaled), parameters_of(plain)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf, 1):
        scaler.scale(ours.square().sum() * factor).backward()
        scaler.step(scaled)
        scaler.update()
        scaled.zero_grad()
    for _ in range(2):
        theirs.grad = 2 * theirs.detach()
        plain.step()
    assert_identical(snapshot(scaled), snapshot(plain))


def test_autograd_notices_a_step_between_forward_and_backward():
    optimizer = AdamW8bit(parameters([(5000,)]))
    loss = parameters_of(optimizer)[0].square().sum()
    train(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_of_zeros_may_have_no_memory():
    optimizers = [each(parameters([(5000,)])) for each in (AdamW8bit, AdamW)]
    for optimizer in optimizers:
        parameters_of(optimizer)[0].sgn().sum().backward()
        optimizer.step()
    torch.testing.assert_close(*map(parameters_of, optimizers))


def test_steps_inside_a_compiled_function():
    optimizer = AdamW8bit(parameters())
    set_gradients(optimizer, 0)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert_identical(snapshot(optimizer), snapshot(train(AdamW8bit(parameters()), 1)))


def test_a_parameter_listed_twice_steps_once():
    (twice,) = parameters([(5000,)])
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = AdamW8bit([twice, twice])
    set_gradients(AdamW8bit([twice]), 0)
    optimizer.step()
    assert_identical(snapshot(optimizer)[:1], snapshot(train(AdamW8bit(parameters([(5000,)])), 1)))


def test_a_deep_copy_trains_on_by_itself():
    original = train(AdamW8bit(parameters()), 2)
    copied = train(copy.deepcopy(original), range(2, 4))
    assert_identical(snapshot(copied), snapshot(train(original, range(2, 4))))


def test_state_bits_can_change_in_mid_run():
    optimizer = train(AdamW8bit(parameters()), 5)
    for bits, key, steps in [(32, "exp_avg", range(5, 10)), (8, "m_codes", range(10, 15))]:
        optimizer.param_groups[0]["state_bits"] = bits
        assert key in snapshot(train(optimizer, steps))[0]
    assert drift(optimizer, train(AdamW(parameters()), 15), parameters()) < 0.02


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("device", ["meta", "fake"])
def test_other_devices_keep_their_state_and_never_read_a_value(device, dtype):
    """Both kinds of tensor refuse to give a value, or to mix with real tensors."""
    with FakeTensorMode() if device == "fake" else torch.device("cpu"):
        device = torch.device("meta" if device == "meta" else "cpu")
        weights = [
            torch.empty(shape, dtype=dtype, device=device) for shape in SHAPES[:2] + SHAPES[4:]
        ]
        weights[0] = weights[0].t()
        optimizer = AdamW8bit(weights)
        for each in weights:
            each.grad = torch.empty_like(each)
        optimizer.step()
    assert len(optimizer.state) == len(weights)
    for parameter, state in optimizer.state.items():
        assert state.pop("step") == 1
        assert {(type(each), each.device) for each in state.values()} == {(type(parameter), device)}


@pytest.mark.parametrize(
    "setting",
    [
        {"amsgrad": True},
        {"capturable": True},
        {"differentiable": True},
        {"lr": -1},
        {"lr": float("nan")},
        {"lr": "1e-3"},
        {"lr": torch.ones(2)},
        {"eps": float("inf")},
        {"weight_decay": None},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"state_bits": 4},
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(setting):
    (name,) = setting
    with pytest.raises(ConfigError, match=name):
        AdamW8bit(parameters([(3,)]), **setting)
    with pytest.raises(ConfigError, match=name):
        AdamW8bit([{"params": parameters([(3,)]), **setting}])


@pytest.mark.parametrize("problem", ["sparse", "float64", "complex64", "resizing"])
def test_bad_tensors_are_refused_before_anything_moves(problem):
    good, bad = parameters([(5000,), (4, 4)])
    optimizer = AdamW8bit([("good", good), ("bad", bad)])
    set_gradients(optimizer, 0)
    if problem == "sparse":
        bad.grad = bad.grad.to_sparse()
    else:
        bad.data = (
            torch.zeros(5, 4) if problem == "resizing" else bad.data.to(getattr(torch, problem))
        )
    with pytest.raises(ConfigError, match=problem) as refusal:
        optimizer.step()
    assert "parameter 'bad'" in str(refusal.value)
    assert torch.equal(good, flat(parameters([(5000,)])))
    assert optimizer.state[good]["step"] == 0


def test_importing_leaves_triton_alone():
    code = "import sys, stoker.optim; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_step_is_not_captured_in_a_cuda_graph(monkeypatch):
    weights = torch.ones(8, requires_grad=True)
    weights.grad = torch.ones(8)
    optimizer = AdamW8bit([weights])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ConfigError, match="can't be captured in a CUDA graph"):
        optimizer.step()
    assert (weights.tolist(), optimizer.state) == ([1] * 8, {})
