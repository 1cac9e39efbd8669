import warnings

import pytest
import torch

from stoker import AdamW8bit, StokerWarning, native
from stoker.native.gpu import choices
from stoker.optim import adamw, gpu, moments
from stoker.optim.step import Coefficients, cpu_step, reference_step
from tests.native.kernels import TARGETS, compile_for, never_waiting, spoil
from tests.optim.training import (
    DTYPES,
    assert_agree,
    assert_identical,
    drift,
    parameters,
    parameters_of,
    set_gradients,
    snapshot,
    train,
)


@pytest.fixture
def device(triton_device):
    return triton_device


def moved(optimizer, device):
    weights = [each.detach().to(device, copy=True) for each in parameters_of(optimizer)]
    copy = AdamW8bit(weights)
    copy.load_state_dict(optimizer.state_dict())
    return copy


@pytest.mark.triton
@pytest.mark.parametrize("dtype", DTYPES)
def test_kernel_matches_the_reference(device, dtype):
    start = train(AdamW8bit(parameters(dtype=dtype), lr=0.01, maximize=True), 3)
    found = train(moved(start, device), range(3, 4), gpu.step)
    assert_agree(snapshot(found), snapshot(train(start, range(3, 4), reference_step)))


@pytest.mark.triton
def test_kernel_matches_the_reference_on_awkward_tensors(device, monkeypatch):
    monkeypatch.setattr(moments, "CHUNK", 2048)  # so that strided chunks start in mid-tensor
    found = []
    for path in (gpu.step, reference_step):
        strided, offset, mixed = parameters([(90, 50), (4609,), (4608,)], torch.bfloat16, device)
        mixed.grad_dtype = None
        optimizer = AdamW8bit([strided.detach().t(), offset.detach()[1:], mixed], lr=0.01)
        set_gradients(optimizer, 0)
        mixed.grad = mixed.grad.float()
        mixed.grad[:256] = 0
        mixed.grad[256:512] *= 1e-30
        mixed.grad[600:603] = torch.tensor([torch.nan, -torch.inf, 1e30])
        mixed.grad[700] = 1e-12
        mixed.data[800] = torch.nan
        monkeypatch.setattr(adamw, "_path_for", lambda device, path=path: path)
        optimizer.step()
        found.append(snapshot(optimizer))
    assert_agree(*found)


@pytest.mark.triton
def test_state_moves_between_the_three_paths(device):
    optimizer = train(AdamW8bit(parameters()), 3, cpu_step)
    optimizer = train(moved(optimizer, device), range(3, 5), gpu.step)
    optimizer = train(optimizer, range(5, 7), reference_step)
    optimizer = train(moved(optimizer, "cpu"), range(7, 9), cpu_step)
    assert drift(optimizer, train(AdamW8bit(parameters()), 9), parameters()) < 1e-3


@pytest.mark.triton
def test_many_small_tensors_take_one_launch(device, monkeypatch):
    from stoker.optim.triton_kernel import adamw_step

    launches, run = [], adamw_step.run
    monkeypatch.setitem(vars(adamw_step), "run", lambda *a, **k: launches.append((run(*a, **k), k)))
    shapes = [(16 * size,) for size in range(1, 12)]
    groups = [
        {"params": [each], "lr": 1e-3 * len(each)} for each in parameters(shapes, device=device)
    ]
    found = snapshot(train(AdamW8bit(groups), 1, gpu.step))
    ((_, options),) = launches
    assert options["enable_fp_fusion"] is True  # Triton's default differs between its releases
    groups = [{"params": [each], "lr": 1e-3 * len(each)} for each in parameters(shapes)]
    assert_agree(found, snapshot(train(AdamW8bit(groups), 1, reference_step)))


@pytest.mark.triton
def test_self_check_passes_and_leaves_the_rng_alone(device):
    before = torch.get_rng_state()
    with warnings.catch_warnings(action="error", category=StokerWarning):
        assert gpu.KERNEL.runs_on(device)
    assert torch.equal(torch.get_rng_state(), before)
    assert str(choices()[0]).startswith(f"AdamW8bit on {device}: Triton 3.")


@pytest.mark.triton
@pytest.mark.parametrize(
    ("constant", "wrong", "reason"),
    [
        ("CODE_STRIDE", 0x9E3779B9 ^ 1 << 30, "m_codes differ"),
        ("WEIGHT_STRIDE", 0x6A09E667 ^ 1 << 29, "weights differ"),
        ("MAX_R_CODE", 254.0, "weights differ"),
        ("BLOCK", 100, "power of 2"),
    ],
)
def test_a_wrong_kernel_trips_the_self_check(device, monkeypatch, constant, wrong, reason):
    spoil(monkeypatch, "stoker.optim.triton_kernel", **{constant: wrong})
    with pytest.warns(StokerWarning, match=reason):
        assert not gpu.KERNEL.runs_on(device)


@pytest.mark.triton
def test_the_kernels_offsets_are_those_of_the_header():
    kernel = pytest.importorskip("stoker.optim.triton_kernel")
    record = native.load().dtype("StokerAdamwUpdate")
    assert record["coefficients"].names == Coefficients._fields
    assert record.itemsize == 8 * kernel.RECORD_WORDS.value
    for struct, word_bytes in (record, 8), (record["coefficients"], 4):
        for name, (_, offset) in struct.fields.items():
            if not name.endswith("_type"):  # Triton takes those as compile-time arguments
                assert offset == word_bytes * getattr(kernel, name.upper()).value, name


@pytest.mark.triton
@pytest.mark.slow
def test_kernel_compiles(tmp_path):
    variants = [
        {"records": "*i64", "count": "i32", "WEIGHT_TYPE": dtype, "GRADIENT_TYPE": dtype}
        | {"IS_8BIT": is_8bit, "ALIGNMENT": alignment, "TILE": gpu.TILE}
        for dtype, is_8bit, alignment in [
            ("bf16", True, 16),
            ("fp32", True, 1),
            ("fp16", False, 16),
        ]
    ]
    variants = [("adamw_step", arguments) for arguments in variants]
    compiled = compile_for("stoker.optim.triton_kernel", variants, tmp_path)
    for target, wide_load in TARGETS.items():
        aligned, unaligned, _ = compiled[target]
        assert aligned.count(wide_load) > unaligned.count(wide_load)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gpu_follows_the_cpu_without_waiting(dtype):
    start = train(AdamW8bit(parameters(dtype=dtype)), 3)
    on_gpu = train(moved(start, "cuda"), range(3, 4))  # the self-check does wait
    assert_agree(snapshot(on_gpu), snapshot(train(start, range(3, 4))))
    with never_waiting():
        on_gpu.step()


@pytest.mark.gpu
def test_a_gpu_resumes_exactly():
    unbroken = train(AdamW8bit(parameters(device="cuda")), 5)
    resumed = moved(moved(unbroken, "cpu"), "cuda")
    assert_identical(*(snapshot(train(each, range(5, 10))) for each in (resumed, unbroken)))


@pytest.mark.gpu
def test_a_failed_self_check_gives_a_gpu_the_reference(monkeypatch):
    monkeypatch.setattr("stoker.native.gpu._choices", {})
    monkeypatch.setattr(gpu, "step", lambda updates: None)
    with pytest.warns(StokerWarning, match="uses plain PyTorch") as caught:
        found = train(AdamW8bit(parameters(device="cuda")), 3)
    assert len(caught) == 1
    expected = train(AdamW8bit(parameters(device="cuda")), 3, reference_step)
    assert_identical(snapshot(found), snapshot(expected))
