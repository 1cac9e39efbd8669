"""The arithmetic of the C kernel and of the reference, and their agreement."""

import copy

import pytest
import torch
from torch.optim import AdamW

from benchmarks.optimizer import temporary_bytes
from stoker import AdamW8bit, native
from stoker.optim import adamw, moments
from stoker.optim.step import flat_chunk, reference_step
from tests.optim.training import (
    DTYPES,
    assert_agree,
    assert_identical,
    parameters,
    parameters_of,
    set_gradients,
    snapshot,
    train,
)


@pytest.fixture(params=[*native.supported_isas(), "reference"])
def each_path(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(adamw, "cpu_step", reference_step)
    else:
        monkeypatch.setenv("STOKER_ISA", request.param)


def step_with(optimizer, gradient):
    (parameter,) = parameters_of(optimizer)
    parameter.grad = gradient.to(parameter.dtype)
    optimizer.step()
    return optimizer


def moment(optimizer, key):
    return optimizer.float32_state_dict()["state"][0][key]


@pytest.mark.parametrize("dtype", DTYPES)
def test_c_agrees_with_the_reference(isa, dtype):
    optimizer = AdamW8bit(parameters(dtype=dtype), lr=0.01, weight_decay=0.1)
    for step in range(4):
        expected = train(copy.deepcopy(optimizer), [step], reference_step)
        assert_agree(snapshot(train(optimizer, [step])), snapshot(expected))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_c_reads_and_writes_every_16bit_number(isa, dtype, monkeypatch):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    finite = numbers.where(numbers.isfinite(), 0)
    still = step_with(AdamW8bit([numbers.clone()], lr=0, state_bits=32), finite)
    torch.testing.assert_close(parameters_of(still)[0], numbers, rtol=0, atol=0, equal_nan=True)
    usable = numbers.float().where(numbers.float().abs() < 2.0**63, 0)
    assert torch.equal(moment(still, "exp_avg"), usable * 0.1)

    def scaled():  # by 1.7, which overflows some and lands between others
        optimizer = AdamW8bit([numbers.clone()], lr=1, state_bits=32)
        optimizer.param_groups[0]["weight_decay"] = -0.7
        return parameters_of(step_with(optimizer, torch.zeros(len(numbers))))[0]

    found = scaled()
    monkeypatch.setattr(adamw, "cpu_step", reference_step)
    torch.testing.assert_close(found, scaled(), rtol=0, atol=0, equal_nan=True)


def test_threads_change_nothing(isa, monkeypatch):
    monkeypatch.setattr("stoker.optim.step.MIN_BLOCKS_PER_THREAD", 1)
    results = []
    for threads in (1, 2, 7, 40):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(
            snapshot(train(AdamW8bit(parameters() + parameters(dtype=torch.bfloat16)), 2))
        )
    assert_identical(results[1:], results[:1] * 3)


def misaligned(tensor):
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


LAYOUTS = {
    "channels last": lambda like: torch.zeros_like(like, memory_format=torch.channels_last),
    "gaps": lambda like: like.new_zeros(*like.shape, 3)[..., 1],
    "offset": lambda like: like.new_zeros(like.numel() + 2)[1:-1].view(like.shape),
    "misaligned": misaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_layout_changes_nothing(each_path, layout, dtype, monkeypatch):
    shapes = [(3, 31, 7, 7), (2, 3, 4, 5)]
    expected = train(AdamW8bit(parameters(shapes, dtype)), 2)
    monkeypatch.setattr(moments, "CHUNK", 2048)
    weights = [LAYOUTS[layout](each).copy_(each.detach()) for each in parameters(shapes, dtype)]
    optimizer = AdamW8bit(weights)
    for step in range(2):
        set_gradients(optimizer, step)
        weights[0].grad = LAYOUTS[layout](weights[0]).copy_(weights[0].grad)
        optimizer.step()
    assert_identical(snapshot(optimizer), snapshot(expected))
    if layout in ("gaps", "offset"):  # nothing around the weights was written
        assert all(each._base.count_nonzero() == each.count_nonzero() for each in weights)


def test_any_chunk_of_a_strided_tensor():
    tensor = torch.arange(24).view(2, 3, 4).permute(2, 0, 1)
    for chunk in (slice(start, stop) for stop in range(25) for start in range(stop)):
        assert torch.equal(flat_chunk(tensor, chunk), tensor.flatten()[chunk])


@pytest.mark.parametrize("strided", [False, True])
def test_temporary_memory_does_not_grow_with_the_tensor(each_path, strided, monkeypatch):
    monkeypatch.setattr(moments, "CHUNK", 8192)

    def temporary(rows):
        weights = torch.zeros(1024, rows).t() if strided else torch.zeros(rows, 1024)
        return temporary_bytes(train(AdamW8bit([weights]), 1).step)

    assert temporary(160) == temporary(32) < 160 * 1024 * 4


@pytest.mark.parametrize("state_bits", [8, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_gradient_that_is_not_finite_spoils_its_own_weight_as_in_torch(
    each_path, state_bits, dtype
):
    def stepped(kind, values, **options):
        weights = torch.ones(5000, dtype=dtype, requires_grad=True)
        optimizer = kind([weights], lr=0.1, **options)
        weights.grad = torch.ones_like(weights)
        weights.grad[[0, 300, 4999]] = torch.tensor(values, dtype=dtype)
        optimizer.step()
        weights.grad = torch.ones_like(weights)
        optimizer.step()
        return weights.detach()

    bad = [torch.nan, torch.inf, -torch.inf]
    spoiled = stepped(torch.optim.AdamW, bad).isnan()
    assert spoiled.sum() == 3
    expected = stepped(AdamW8bit, [0, 0, 0], state_bits=state_bits).masked_fill(spoiled, torch.nan)
    found = stepped(AdamW8bit, bad, state_bits=state_bits)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("state_bits", [8, 32])
def test_a_gradient_too_large_to_square_counts_as_zero(each_path, state_bits):
    results = []
    for value in (3e38, 0.0):
        optimizer = train(AdamW8bit(parameters([(5000,)]), state_bits=state_bits), 2)
        gradient = torch.ones(5000).index_fill(0, torch.tensor([301]), value)
        results.append(snapshot(train(step_with(optimizer, gradient), range(2, 4))))
    assert_identical(*results)


def test_zero_stays_zero_and_nothing_else_has_a_zero_r(each_path):
    gradient = torch.tensor([1, 0, 1e-9, -1e-15]).repeat(1024)
    weights = torch.ones(4096)
    optimizer = step_with(AdamW8bit([weights], weight_decay=0), gradient)
    assert torch.equal(moment(optimizer, "exp_avg_sq") > 0, gradient != 0)
    assert (step_with(optimizer, gradient).state[weights]["m_codes"][1::4] == 0).all()
    assert (weights[1::4] == 1).all()


def test_a_dying_m_reaches_zero_without_denormals(each_path):
    weights = torch.ones(4096)
    optimizer = step_with(AdamW8bit([weights], betas=(0.1, 0.999)), torch.ones(4096))
    for _ in range(26):
        step_with(optimizer, torch.zeros(4096))
    assert not optimizer.state[weights]["m_scales"].any()
    assert not optimizer.state[weights]["m_codes"].any()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_updates_below_the_weights_precision_add_up(each_path, dtype):
    weights = torch.full((4096,), 1.5, dtype=dtype)
    lr = torch.finfo(dtype).eps / 10
    optimizer = AdamW8bit([weights], lr=lr, weight_decay=0)
    for _ in range(100):
        step_with(optimizer, torch.ones(4096))
    assert (1.5 - weights.double().mean()) / (100 * lr) == pytest.approx(1, abs=0.01)


def after_a_change(optimizer_class, factor, steps):
    """Every other gradient is multiplied by `factor` from step 200. The rest hold the scales."""
    gradients = torch.randn(97, 4096, generator=torch.Generator().manual_seed(0))
    weights = torch.zeros(4096)
    optimizer = optimizer_class([weights], weight_decay=0)
    for step in range(200 + steps):
        if step == 200:
            gradients[:, ::2] *= factor
        if step == 300:
            settled = weights.clone()
        step_with(optimizer, gradients[step % len(gradients)])
    return optimizer, (weights - settled)[::2]


def test_r_follows_gradients_that_fall_tenfold():
    (ours, _), (exact, _) = (after_a_change(each, 0.1, 3000) for each in (AdamW8bit, AdamW))
    ratio = (moment(ours, "exp_avg_sq") / exact.state_dict()["state"][0]["exp_avg_sq"]).sqrt()[::2]
    assert ratio.mean() == pytest.approx(1, abs=0.03)


def test_weights_stop_when_their_gradients_do():
    _, moved = after_a_change(AdamW8bit, 0, 2000)
    assert moved.abs().mean() < 1e-6  # undithered, it is over a thousand times this
