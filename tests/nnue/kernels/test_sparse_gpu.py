"""SparseLinear's Triton kernels: on a GPU if there is one, and otherwise in the interpreter."""

import copy
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from stoker import StokerWarning
from stoker.native.gpu import choices
from stoker.nnue import SparseLinear
from stoker.nnue.kernels import sparse_gpu
from tests.native.kernels import TARGETS, compile_for, never_waiting, spoil
from tests.nnue.random_batches import KING_TABLE, random_batch, random_network

ACTIVATIONS = [None, "relu", "sqrelu", "crelu", "screlu"]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.fixture
def device(triton_device, monkeypatch):
    """Where SparseLinear takes the kernels, with no self-check to fall back on."""
    monkeypatch.setattr("stoker.nnue.model.sparse_linear.is_native", lambda *tensors: False)
    monkeypatch.setattr(sparse_gpu, "KERNEL", sparse_gpu.Kernel("Unchecked", lambda device: None))
    return triton_device


def make(inputs, outputs, activation="screlu"):
    """Its sums are exact in float32, and stay off the activations' corners even in bfloat16."""
    torch.manual_seed(0)
    layer = SparseLinear(inputs, outputs, activation=activation)
    layer.weight.data = torch.randint(-4, 5, (inputs, outputs)) / 16
    layer.bias.data = (torch.randint(12, (outputs,)) + 0.5) / 16
    return layer


def random_indices(inputs, *shape):
    return torch.randint(inputs, shape).masked_fill(torch.rand(shape) < 0.3, -1)


def results(layer, indices, upstream):
    output = layer(indices.to(layer.weight.device))
    return output, *torch.autograd.grad(output, list(layer.parameters()), upstream.to(output))


def assert_matches_reference(layer, indices, device, dtype=torch.float32):
    upstream = torch.randn(*indices.shape[:-1], layer.out_features).to(dtype)
    expected = results(copy.deepcopy(layer).double(), indices, upstream)
    for found, wanted in zip(
        results(layer.to(device, dtype), indices, upstream), expected, strict=True
    ):
        assert (found.shape, found.dtype) == (wanted.shape, dtype)
        assert (found.cpu() - wanted).norm() <= TOLERANCES[dtype] * wanted.norm()
    assert [choice.triton_version is not None for choice in choices()] == [True]


@pytest.mark.triton
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_activation(device, activation, dtype):
    assert_matches_reference(make(3, 19, activation), random_indices(3, 11, 3), device, dtype)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("outputs", "shape", "dtype"),
    [
        (1, (1, 1), torch.float32),
        (131, (3, 3, 2), torch.float16),
        (128, (5,), torch.float32),
        (8, (0, 4), torch.float32),
        (8, (3, 0), torch.float32),
    ],
)
def test_odd_sizes(device, outputs, shape, dtype):
    assert_matches_reference(make(2, outputs), random_indices(2, *shape).short(), device, dtype)


@pytest.mark.triton
@pytest.mark.parametrize(
    "counts",  # of padding, and then of each feature, in spans of 4
    [
        [0, 4, 0, 8, 0],  # whole spans only, and empty features
        [3, 1, 2, 1, 1],  # features inside a span
        [1, 4, 9, 2],  # across an edge, and with a head, a span and a tail
        [9, 0, 46, 1],  # spans of padding, and more spans than are summed at a time
        [8, 0, 0],
    ],
)
def test_features_of_any_length(device, monkeypatch, counts):
    spoil(monkeypatch, "stoker.nnue.kernels.triton_kernels", SPAN=4)
    layer = make(len(counts) - 1, 8, None)
    listed = torch.arange(-1, len(counts) - 1).repeat_interleave(torch.tensor(counts))
    assert_matches_reference(layer, listed[torch.randperm(len(listed))].view(-1, 2), device)


@pytest.mark.triton
def test_strided_tensors_and_a_frozen_weight(device):
    layer, indices = make(4, 6), random_indices(4, 3, 5).T
    layer.weight.data = layer.weight.data.T.contiguous().T
    assert_matches_reference(layer, indices, device)
    (expected,) = torch.autograd.grad(layer(indices.to(device)).sum(), layer.bias)
    layer.weight.requires_grad_(False)
    layer(indices.to(device)).sum().backward()
    assert torch.equal(layer.bias.grad, expected)


@pytest.mark.triton
def test_an_index_past_the_end_gives_nan_for_its_sample_only(device):
    indices = torch.tensor([[1, -1], [1, 2 - 2**32], [4, 1], [1, 2**32]], device=device)
    output = make(4, 3).to(device)(indices)
    assert torch.equal(output[0], output[1])
    assert output[2:].isnan().all()


@pytest.mark.triton
def test_under_torch_compile(device):
    layer, indices = make(3, 8).to(device), random_indices(3, 4, 2).to(device)
    found = torch.compile(layer, backend="aot_eager")(indices)
    assert torch.equal(found, layer(indices))
    assert "Triton" in type(found.grad_fn.next_functions[0][0]).__name__


@pytest.mark.triton
def test_self_check_passes_in_the_midst_of_a_users_pass(triton_device):
    layer = make(3, 8).to(triton_device, torch.bfloat16)
    indices, before = random_indices(3, 4, 2).to(triton_device), torch.get_rng_state()
    with warnings.catch_warnings(action="error", category=StokerWarning):
        checkpoint(layer, indices, use_reentrant=False).sum().backward()
    assert torch.equal(torch.get_rng_state(), before)
    assert str(choices()[0]).startswith(f"SparseLinear on {triton_device}: Triton 3.")


@pytest.mark.triton
@pytest.mark.parametrize("fault", ["forward", "find_deltas", "sum_spans", "compiling"])
def test_a_wrong_kernel_gives_way_to_the_reference(triton_device, monkeypatch, fault):
    from stoker.nnue.kernels import triton_kernels

    launch = sparse_gpu._launch

    def slightly_wrong(kernel, programs, like, *arguments, **form):
        launch(kernel, programs, like, *arguments, **form)
        if kernel is getattr(triton_kernels, fault, None):
            [each for each in arguments if torch.is_tensor(each)][-1][:, -2:].add_(0.01)

    monkeypatch.setattr(sparse_gpu, "_launch", slightly_wrong)
    if fault == "compiling":
        spoil(monkeypatch, "stoker.nnue.kernels.triton_kernels", ROWS=7)
    layer, indices = make(3, 8, "crelu"), random_indices(3, 4, 2)
    expected = layer(indices).bfloat16()
    layer.to(triton_device, torch.bfloat16)
    with pytest.warns(
        StokerWarning, match="power of 2" if fault == "compiling" else "differ"
    ) as caught:
        found = [layer(indices.to(triton_device)).cpu() for _ in range(2)]
    assert sum(each.category is StokerWarning for each in caught) == 1
    assert torch.equal(found[1], expected)


@pytest.mark.triton
def test_kernels_compile_with_wide_loads_and_no_atomics(tmp_path):
    types = dict.fromkeys(["size", "slots", "features", "squared"], "i32")
    types |= {"floor": "fp32", "ceiling": "fp32", "indices": "*i32", "sorted_indices": "*i32"}
    types |= {"samples": "*i64", "starts": "*i64", "deltas": "*fp32", "span_sums": "*fp32"}
    floats = ["weight", "bias", "output", "gradient", "of_weight"]
    kernels = ["forward", "find_deltas", "sum_spans", "sum_features"]
    variants = [
        (kernel, types | dict.fromkeys(floats, dtype) | {"width": width})
        for dtype, width in [("*fp32", "i32:16"), ("*bf16", "i32")]
        for kernel in kernels
    ]
    compiled = compile_for("stoker.nnue.kernels.triton_kernels", variants, tmp_path, warps=1)
    for target, wide_load in TARGETS.items():
        assert all(wide_load in assembly for assembly in compiled[target][: len(kernels)])
        assert not any("atom" in assembly for assembly in compiled[target])


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), [(768, 256), (45_056, 136)])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_whole_batch_on_a_card_is_right_and_repeats(device, inputs, outputs, dtype):
    layer, indices = make(inputs, outputs), random_indices(inputs, 16384, 32)
    indices[:, 0] = 5  # one feature that is always active
    assert_matches_reference(layer, indices, device, dtype)
    case = layer, indices.to(device), torch.randn(16384, outputs, device=device)
    with never_waiting():
        first, second = results(*case), results(*case)
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [{}, {"mirror": True, "king_buckets": KING_TABLE, "output_buckets": 8, "layers": [16]}],
)
def test_a_network_on_a_card_follows_the_cpu(settings):
    network, batch = random_network(hidden=64, **settings), random_batch(1000)
    expected = torch.autograd.grad(network.loss(batch), list(network.parameters()))
    network.cuda().loss(batch.to("cuda")).backward()
    for parameter, wanted in zip(network.parameters(), expected, strict=True):
        assert (parameter.grad.cpu() - wanted).norm() <= 1e-4 * wanted.norm()
