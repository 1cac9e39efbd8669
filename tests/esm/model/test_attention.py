import pytest
import torch

from stoker.esm.model.attention import attend, attend_native, attend_reference, rotary_positions


def inputs(lengths, head_size, scale=1.0):
    generator = torch.Generator().manual_seed(0)
    tensors = torch.randn(3, sum(lengths), 3, head_size, generator=generator)
    positions = rotary_positions(lengths, torch.rand(head_size // 2, generator=generator))
    return tensors[0] * scale, tensors[1] * scale, tensors[2], positions


@pytest.mark.parametrize("head_size", [4, 16, 24, 64])
@pytest.mark.parametrize("scale", [1, 6])  # at 6, most weights underflow
def test_kernel_agrees_with_the_reference(isa, head_size, scale):
    *tensors, positions = inputs([1, 3, 3, 23, 64, 65, 150], head_size, scale)
    expected = attend_reference(*(tensor.double() for tensor in tensors), positions)
    found = attend_native(*tensors, positions)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=3e-6 * scale**2)


def test_threads_change_no_bit(monkeypatch):
    arguments = inputs([70, 9], 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = attend_native(*arguments)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(attend_native(*arguments), alone)


def test_nan_spreads_through_its_own_sequence_only(isa):
    query, key, value, positions = inputs([7, 5], 16)
    key[6] = torch.nan
    found = attend_native(query, key, value, positions)
    assert found[:7].isnan().all() and found[7:].isfinite().all()


def test_a_head_that_the_kernel_cannot_take_goes_to_torch():
    arguments = inputs([5, 9], 6)
    assert torch.equal(attend(*arguments), attend_reference(*arguments))


def test_gradients_flow():
    *tensors, positions = inputs([2, 3], 4)
    tensors = [tensor.requires_grad_() for tensor in tensors]
    assert attend(*tensors, positions).requires_grad
    doubles = [tensor.double() for tensor in tensors]
    assert torch.autograd.gradcheck(lambda *x: attend(*x, positions), doubles, fast_mode=True)
