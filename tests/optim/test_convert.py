"""Optimizer state: round trips, and conversion from and to torch and bitsandbytes."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.optim import AdamW

from benchmarks.optimizer import import_bitsandbytes
from stoker import AdamW8bit, Run
from stoker.errors import CheckpointError
from stoker.optim import moments
from tests.optim.training import (
    DTYPES,
    assert_identical,
    drift,
    parameters,
    parameters_of,
    snapshot,
    train,
)

FIXTURES = Path(__file__).with_name("fixtures")
SHAPES = [(64, 128), (5001,), (3, 7)]
WRAPPER = "__bnb_optimizer_quant_state__"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(moments, "CHUNK", 3072)


@pytest.fixture(scope="module")
def bnb():
    try:
        return import_bitsandbytes()
    except ModuleNotFoundError:
        pytest.skip("needs bitsandbytes")


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def switched(optimizer, optimizer_class=AdamW8bit, state=None):
    """A new optimizer on a copy of the weights, with every setting taken from the state."""
    new = optimizer_class([each.detach().clone() for each in parameters_of(optimizer)])
    new.load_state_dict(state or through_a_file(optimizer.state_dict()))
    return new


def assert_moments_near(optimizer, index, m, v):
    """Within half a code, which at the top of a block is 1/127 of m and 2/255 of v."""
    state = optimizer.float32_state_dict()["state"][index]
    torch.testing.assert_close(state["exp_avg"], m, rtol=0, atol=m.abs().max() / 126)
    torch.testing.assert_close(state["exp_avg_sq"], v, rtol=0, atol=v.max() / 126)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("state_bits", [8, 32])
def test_a_resumed_run_is_the_unbroken_one(dtype, state_bits):
    unbroken = train(AdamW8bit(parameters(dtype=dtype), lr=0.02, state_bits=state_bits), 3)
    resumed = [switched(unbroken), switched(unbroken, state=unbroken.state_dict())]
    expected = snapshot(train(unbroken, range(3, 6)))  # first, to show that no tensor is shared
    for each in resumed:
        assert_identical(snapshot(train(each, range(3, 6))), expected)


def test_a_runs_checkpoint_keeps_every_bit(tmp_path):
    saved = train(AdamW8bit(parameters(dtype=torch.bfloat16), lr=0.02), 3)
    restored = AdamW8bit(copy.deepcopy(parameters_of(saved)), lr=0.02)
    with Run(tmp_path, device="cpu") as run:
        run.track(optimizer=saved)
        run.save()
    with Run(tmp_path, device="cpu") as run:
        run.track(optimizer=restored)
    assert_identical(snapshot(train(restored, [3])), snapshot(train(saved, [3])))


def test_an_unused_optimizer_round_trips():
    fresh = AdamW8bit(parameters(), lr=0.02)
    assert_identical(snapshot(train(switched(fresh), 1)), snapshot(train(fresh, 1)))


def test_state_lands_on_the_parameters_device():
    for source in (AdamW8bit, AdamW):
        optimizer = AdamW8bit(parameters(SHAPES, device="meta"))
        optimizer.load_state_dict(train(source(parameters(SHAPES)), 1).state_dict())
        values = [value for state in optimizer.state.values() for value in state.values()]
        assert [value.is_meta for value in filter(torch.is_tensor, values)] == [True] * 10


def test_load_hooks_see_the_state():
    optimizer, seen = AdamW8bit(parameters(SHAPES)), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    for _ in range(2):
        optimizer.load_state_dict({"inner": train(AdamW8bit(parameters(SHAPES)), 1).state_dict()})
    assert seen == [3, 3]


def test_version_1_still_means_the_same():
    saved = load_file(FIXTURES / "state-v1.safetensors")
    groups = json.loads((FIXTURES / "groups-v1.json").read_text())
    weights = torch.zeros(4100)
    optimizer = AdamW8bit([weights])
    optimizer.load_state_dict({"state": {0: saved}, "param_groups": groups})
    block = torch.arange(4100) // 256
    m = saved["m_codes"].sign() * (saved["m_codes"] / 127) ** 2 * saved["m_scales"][block]
    r = (saved["r_codes"] / 255) ** 2 * saved["r_scales"][block]
    state = optimizer.float32_state_dict()["state"][0]
    torch.testing.assert_close(
        [state["exp_avg"], state["exp_avg_sq"]], [m, r * r], rtol=1e-5, atol=0
    )
    assert train(optimizer, 1).state[weights]["step"] == 4


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_takes_over_from_adamw(options):
    exact = train(AdamW(parameters(SHAPES), lr=0.02, betas=(0.8, 0.99), **options), 10)
    ours, start = switched(exact), copy.deepcopy(parameters_of(exact))
    for index, state in exact.state_dict()["state"].items():
        assert_moments_near(ours, index, state["exp_avg"], state["exp_avg_sq"])
    assert "m_codes" in snapshot(ours)[0]
    assert drift(train(ours, range(10, 20)), train(exact, range(10, 20)), start) < 0.02


def test_hands_back_to_adamw():
    ours = train(AdamW8bit(parameters(SHAPES), lr=0.02, maximize=True), 10)
    exact = switched(ours, AdamW, through_a_file(ours.float32_state_dict()))
    assert exact.param_groups[0].keys() == AdamW(parameters()).param_groups[0].keys()
    start = copy.deepcopy(parameters_of(ours))
    assert drift(train(ours, [10]), train(exact, [10]), start) < 1e-5


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("block", [256, 2048])
def test_takes_over_from_bitsandbytes(bnb, wrapped, block):
    theirs = train(bnb.optim.AdamW8bit(parameters(SHAPES), lr=0.02), 10)
    saved, expected = through_a_file(theirs.state_dict()), []
    for entry in saved["state"].values():
        state = entry[WRAPPER]
        expected.append([as_bitsandbytes_reads(bnb, state, number, block) for number in (1, 2)])
        if not wrapped:
            entry.update(entry.pop(WRAPPER))
    ours, start = switched(theirs, state=saved), copy.deepcopy(parameters_of(theirs))
    for index, (m, v) in enumerate(expected):
        assert_moments_near(ours, index, m, v)
    assert drift(train(ours, range(10, 20)), train(theirs, range(10, 20)), start) < 0.05
    assert "alpha" not in ours.state_dict()["param_groups"][0]


def as_bitsandbytes_reads(bnb, state, number, block):
    """One moment, by bitsandbytes' own decoder, after recoding it in place for an older block."""
    codes, absmax, qmap = (f"{name}{number}" for name in ("state", "absmax", "qmap"))
    if qmap not in state:
        return state[codes]

    def decode(block):
        return bnb.functional.dequantize_blockwise(
            state[codes], absmax=state[absmax], code=state[qmap], blocksize=block
        )

    if block != 256:
        state[codes], recoded = bnb.functional.quantize_blockwise(
            decode(256), state[qmap], blocksize=block
        )
        state[absmax] = recoded.absmax
    return decode(block)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max1": torch.ones(1)}, "per-tensor"),
        ({"absmax2": torch.ones(7)}, r"absmax2 to be floats of shape \[32\], but found .*\[7\]"),
        ({"qmap2": None}, "qmap2 .* found nothing"),
    ],
)
def test_unusable_bitsandbytes_state_is_refused(bnb, change, message):
    theirs = train(bnb.optim.AdamW8bit(parameters(SHAPES)), 1)
    saved = theirs.state_dict()
    saved["state"][0][WRAPPER].update(change)
    with pytest.raises(CheckpointError, match=message):
        switched(theirs, state=saved)


DAMAGE = {
    "version 3.*Upgrade": lambda saved: saved["param_groups"][0].update(state_version=3),
    "amsgrad": lambda saved: saved["param_groups"][0].update(amsgrad=True),
    "betas": lambda saved: saved["param_groups"][0].update(betas=(0.9, 0.99, 0.999)),
    r"hold \[3\].*hold \[2\]": lambda saved: saved["param_groups"][0]["params"].pop(),
    "'param_groups'": lambda saved: saved.pop("param_groups"),
    "entry '1'": lambda saved: saved["state"].update({"1": saved["state"].pop(1)}),
    "found list": lambda saved: saved["state"].update({1: [0]}),
    "found momentum_buffer": lambda saved: saved["state"].update({1: {"momentum_buffer": 0}}),
    r"parameter 1 .*\[5001\].*found.*\[64, 128\]": lambda saved: saved["state"].update(
        {1: saved["state"][0]}
    ),
    "m_codes to be torch.int8": lambda saved: saved["state"][1].update(m_codes=torch.ones(5001)),
    "NaN": lambda saved: saved["state"][1]["r_scales"][-1:].fill_(torch.nan),
    "negative": lambda saved: saved["state"][2]["exp_avg_sq"].neg_(),
    "step.*-1": lambda saved: saved["state"][2].update(step=-1),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_state_is_refused_and_changes_nothing(message):
    saved = train(AdamW8bit(parameters(SHAPES), lr=0.5), 2).state_dict()
    DAMAGE[message](saved)
    optimizer = train(AdamW8bit(parameters(SHAPES)), 1)
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(
        snapshot(train(optimizer, [1])), snapshot(train(AdamW8bit(parameters(SHAPES)), 2))
    )


def test_state_that_no_longer_fits_never_reaches_the_kernel():
    optimizer = train(AdamW8bit(parameters([(5000,)])), 1)
    parameters_of(optimizer)[0].data = torch.zeros(50_000)
    with pytest.raises(CheckpointError, match=r"\[50000\], but found .*\[5000\]"):
        train(optimizer, 1)
