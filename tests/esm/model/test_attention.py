import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.esm.model.attention import (
    attend,
    attend_masked,
    attend_native,
    attend_reference,
    attend_varlen,
    rotary_positions,
)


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


def test_the_masked_call_agrees_with_the_reference_both_ways():
    *tensors, positions = inputs([40, 1, 3, 3, 23, 33, 16, 32], 8)
    tensors = [tensor.double().requires_grad_() for tensor in tensors]
    results = []
    for function in (attend_masked, attend_reference):
        output = function(*tensors, positions)
        results.append([output, *torch.autograd.grad(output.square().sum(), tensors)])
    torch.testing.assert_close(*results)


def test_short_sequences_beside_a_long_one_are_not_padded_to_its_length():
    positions = rotary_positions([1024, *[10] * 1000], torch.ones(2, device="meta"))
    assert positions.grid.tokens.shape == (11, 1024)


def test_flash_attention_is_given_each_sequence_rotated(monkeypatch):
    def as_documented(query, key, value, starts, key_starts, longest, longest_key):
        assert starts.dtype == torch.int32 and starts is key_starts and longest == longest_key == 9
        parts = (x.transpose(0, 1).split(starts.diff().tolist(), 1) for x in (query, key, value))
        mixed = map(torch.nn.functional.scaled_dot_product_attention, *parts)
        return torch.cat(list(mixed), 1).transpose(0, 1)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", as_documented)
    arguments = inputs([5, 9, 2], 8)
    torch.testing.assert_close(attend_varlen(*arguments), attend_reference(*arguments))


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("function", [attend, attend_varlen])
def test_a_layer_on_a_gpu_takes_as_many_launches_for_any_lengths(function):
    counts = []
    for lengths in ([9, 9, 4], range(3, 180)):
        heads = torch.empty(sum(lengths), 20, 16, device="meta", dtype=torch.bfloat16)
        positions = rotary_positions(lengths, torch.ones(8, device="meta"))
        function(heads, heads, heads, positions)  # the first layer also makes what all share
        with Launches() as launches:
            assert function(heads, heads, heads, positions).shape == heads.shape
        counts.append(launches.count)
    assert counts[0] == counts[1] < 50
