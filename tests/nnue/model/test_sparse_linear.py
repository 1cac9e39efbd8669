import pytest
import torch

from stoker import StokerError
from stoker.nnue import SparseLinear

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.relu(),
    "sqrelu": lambda x: x.relu() ** 2,
    "crelu": lambda x: x.clamp(0, 1),
    "screlu": lambda x: x.clamp(0, 1) ** 2,
}


def make(inputs, outputs, shape, activation=None, bias=True):
    torch.manual_seed(0)
    layer = SparseLinear(inputs, outputs, bias, activation=activation)
    layer.weight.data = torch.randint(-300, 301, (inputs, outputs)) / 1024
    if bias:
        layer.bias.data.fill_(0.5 + 2**-11)  # keeps sums off the activations' corners
    indices = torch.randint(inputs, shape).masked_fill(torch.rand(shape) < 0.3, -1)
    return layer, indices, torch.randn(*shape[:-1], outputs)


def results(layer, indices, upstream):
    output = layer(indices)
    return output, *torch.autograd.grad(output, layer.parameters(), upstream)


def by_indexing(layer, indices, upstream):
    weight, *bias = leaves = [p.detach().double().requires_grad_() for p in layer.parameters()]
    sums = (weight[indices] * (indices >= 0)[..., None]).sum(-2) + sum(bias)
    output = ACTIVATIONS[layer.activation](sums)
    return output, *torch.autograd.grad(output, leaves, upstream.double())


def assert_right(layer, indices, upstream):
    expected = by_indexing(layer, indices.long(), upstream)
    for found, wanted in zip(results(layer, indices, upstream), expected, strict=True):
        assert found.shape == wanted.shape
        assert (found - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (40, 155), (45_056, 16)])
def test_output_and_gradients(isa, activation, inputs, outputs):
    assert_right(*make(inputs, outputs, (1001, 7), activation))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (5,), (4, 2, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_shape_on_both_paths(shape, dtype):
    layer, indices, upstream = make(30, 3, shape, bias=len(shape) > 1)
    assert_right(layer.to(dtype), indices.short(), upstream.to(dtype))


def test_a_sample_longer_than_a_chunk():
    assert_right(*make(3000, 3, (2, 70_000)))


def test_strided_indices_and_gradients():
    layer, indices, upstream = make(30, 8, (8, 8), "screlu")
    assert_right(layer, indices.T, upstream.T)


def test_threads_change_no_bit(isa):
    case, before = make(500, 200, (3000, 9), "screlu"), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = results(*case)
        torch.set_num_threads(3)
        assert all(map(torch.equal, alone, results(*case)))
    finally:
        torch.set_num_threads(before)


def test_any_negative_index_is_padding():
    layer = SparseLinear(4, 2)
    assert torch.equal(layer(torch.tensor([[1, 2 - 2**32]])), layer(torch.tensor([[1]])))


@pytest.mark.parametrize(
    ("indices", "message"),
    [([[4]], "4 features, but got the index 4"), ([[2**32]], "4294967296"), ([[1.0]], "float32")],
)
def test_bad_indices_are_refused(indices, message):
    with pytest.raises(StokerError, match=message):
        SparseLinear(4, 2)(torch.tensor(indices))
