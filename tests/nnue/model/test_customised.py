"""A Network with hooks or other layers computes what a plain PyTorch network with them does."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

from stoker import StokerError
from stoker.nnue import Network, SparseLinear
from tests.nnue.random_batches import KING_TABLE, random_batch, random_network

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")

NETWORKS = {
    "shallow": {"hidden": 16},
    "factorised": {"hidden": 16, "mirror": True, "king_buckets": KING_TABLE, "layers": (8,)},
}
BATCH = random_batch(40)


class PlainTransformer(nn.Module):
    def __init__(self, layer, factoriser):
        super().__init__()
        self.weight, self.bias, self.factoriser = layer.weight, layer.bias, [factoriser]
        self.activation = "screlu"

    def forward(self, rows):
        weight, [factoriser] = self.weight, self.factoriser
        if factoriser is not None:
            weight = weight + factoriser.repeat(len(weight) // 768, 1)
        clamped = ((weight[rows] * (rows >= 0)[..., None]).sum(-2) + self.bias).clamp(0, 1)
        return clamped.square() if self.activation == "screlu" else clamped


class PlainNetwork(nn.Module):
    """The oracle: a copy of a network's weights, in modules with none of stoker's arithmetic."""

    def __init__(self, network):
        super().__init__()
        network = copy.deepcopy(network)
        self.factoriser, self.rows = network.factoriser, network.architecture.features.rows
        self.input, self.layers = PlainTransformer(network.input, self.factoriser), network.layers

    def forward(self, batch):
        values = self.input(self.rows(torch.stack([batch.stm, batch.nstm], 1).long())).flatten(1)
        for depth, layer in enumerate(self.layers):
            values = layer(values.clamp(0, 1).square() if depth else values)
        return values[:, 0]

    def loss(self, batch):
        return (self(batch).sigmoid() - batch.target).square().mean()


class Wrapper(nn.Module):
    def __init__(self, base, call):
        super().__init__()
        self.base, self.call = base, call

    def forward(self, values):
        return self.call(self.base, values)


class LowRankUpdate(nn.Module):
    """LoRA, as a parametrisation of a weight."""

    def __init__(self, rows, columns):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(rows, 2)), nn.Parameter(torch.randn(2, columns))

    def forward(self, weight):
        return weight + 0.01 * self.a @ self.b


class LoraLinear(nn.Module):
    """LoRA, as a wrapper that shows its base's weight and bias."""

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.update = nn.Sequential(nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features))

    def forward(self, values):
        return self.base(values) + self.update(values)


def halve(tensors):
    return tuple(each if each is None else each / 2 for each in tensors)


def drop_a_feature(module, arguments):
    return arguments[0][..., 1:]


def subclass(module):
    class Halved(type(module)):
        def forward(self, values):
            return super().forward(values) / 2

    module.__class__ = Halved


def patch_forward(module):
    forward = module.forward
    module.forward = lambda values: forward(values) / 2


def add_low_rank_update(module):
    parametrize.register_parametrization(module, "weight", LowRankUpdate(*module.weight.shape))


def hook_every_module(kind, hook):
    register = getattr(every_module, f"register_module_{kind}_hook")
    return lambda net: register(lambda m, *rest: hook(*rest) if m is net.layers[0] else None)


OF_ANY_MODULE = {
    "forward hook": lambda m: m.register_forward_hook(lambda _, arguments, output: output / 2),
    "subclass": subclass,
    "patched forward": patch_forward,
}
OF_A_LAYER = OF_ANY_MODULE | {
    "parametrisation": add_low_rank_update,
    "pruning": lambda m: prune.random_unstructured(m, "weight", 0.5),
    "backward pre-hook": lambda m: m.register_full_backward_pre_hook(lambda _, out: halve(out)),
    "parameter hook": lambda m: m.weight.register_hook(lambda gradient: gradient / 2),
}
CHANGES = {
    **{f"input: {name}": lambda net, f=f: f(net.input) for name, f in OF_A_LAYER.items()},
    **{f"head: {name}": lambda net, f=f: f(net.layers[0]) for name, f in OF_A_LAYER.items()},
    "input: pre-hook": lambda net: net.input.register_forward_pre_hook(drop_a_feature),
    "input: activation": lambda net: setattr(net.input, "activation", "crelu"),
    "input: wrapper": lambda net: setattr(net, "input", Wrapper(net.input, lambda f, x: f(x) / 2)),
    "head: pre-hook": lambda net: net.layers[0].register_forward_pre_hook(lambda _, x: halve(x)),
    "head: backward hook": lambda net: net.layers[0].register_full_backward_hook(
        lambda _, of_input, of_output: halve(of_input)
    ),
    "head: LoRA": lambda net: net.layers.__setitem__(0, LoraLinear(net.layers[0])),
    "global: pre-hook": hook_every_module("forward_pre", halve),
    "global: forward hook": hook_every_module("forward", lambda arguments, output: output / 2),
    "global: backward pre-hook": hook_every_module("full_backward_pre", halve),
    "global: backward hook": hook_every_module("full_backward", lambda ins, outs: halve(ins)),
}


def results(network, change=lambda network: None):
    torch.manual_seed(1)
    handle = change(network)
    try:
        loss = network.loss(BATCH)
        loss.backward()
        with torch.no_grad():
            found = {"loss": loss, "output": network(BATCH), "validation": network.loss(BATCH)}
    finally:
        getattr(handle, "remove", lambda: None)()
    return found | {name: parameter.grad for name, parameter in network.named_parameters()}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("settings", NETWORKS)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_has_the_effect_that_it_has_in_plain_pytorch(name, settings):
    network = random_network(**NETWORKS[settings])
    expected, unchanged = (
        results(PlainNetwork(network), CHANGES[name]),
        results(PlainNetwork(network)),
    )
    assert_close(results(network, CHANGES[name]), expected)
    with pytest.raises(AssertionError):
        assert_close(unchanged, expected)


def is_fused(network):
    return "KnownGradients" in type(network.loss(BATCH).grad_fn).__name__


def test_the_kernel_is_used_again_once_a_hook_is_removed():
    network, calls = random_network(**NETWORKS["factorised"]), []
    with network.input.register_forward_hook(lambda *arguments: calls.append(arguments[0])):
        assert not is_fused(network)
    assert is_fused(network)
    assert calls == [network.input]


def test_a_parametrised_layer_is_not_fused():
    network = random_network(hidden=8)
    add_low_rank_update(network.layers[0])
    assert not is_fused(network)


def test_hooks_on_parameters_and_subclasses_that_keep_forward_stay_fused():
    network, seen = type("Named", (Network,), {})(8), []
    network.input.bias.register_hook(lambda gradient: gradient / 2)
    network.input.bias.register_post_accumulate_grad_hook(seen.append)
    network.loss(BATCH).backward()
    assert is_fused(network)
    assert len(seen) == 1


def test_a_new_sparse_layer_gets_the_factoriser_but_only_inside_the_network():
    network = random_network(**NETWORKS["factorised"])
    layer = network.input = SparseLinear(4 * 768, 16, activation="screlu")
    alone, expected = layer(BATCH.stm), results(PlainNetwork(network))
    assert_close(
        results(network, lambda net: layer.register_forward_hook(lambda *_: None)), expected
    )
    assert torch.equal(layer(BATCH.stm), alone)


def test_an_overridden_input_weight_is_used_on_both_paths():
    network = random_network(hidden=8)
    network.input_weight = lambda: network.input.weight / 2
    halved = random_network(hidden=8)
    halved.input.weight.data /= 2
    assert_close(network.loss(BATCH), halved.loss(BATCH))
    assert_close(network(BATCH), halved(BATCH))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda layer, rows: layer.weight[rows].sum(-2), StokerError),
        (lambda layer, rows: checkpoint(layer, rows, use_reentrant=False), RuntimeError),
    ],
)
def test_an_input_that_would_lose_the_factoriser_is_refused(call, error):
    network = random_network(**NETWORKS["factorised"])
    network.input = Wrapper(network.input, call)
    with pytest.raises(error, match="factoriser=False"):
        network.loss(BATCH)


def test_a_forward_that_returns_the_loss_stays_fused():
    class Objective(Network):
        def forward(self, batch):
            return self.loss(batch, 3.0)

    network, plain = Objective(8), Network(8)
    plain.load_state_dict(network.state_dict())
    assert torch.equal(network(BATCH), plain.loss(BATCH, 3.0))
    assert torch.equal(network.loss(BATCH), plain.loss(BATCH))
    assert is_fused(network)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "by layer"])
@pytest.mark.parametrize("name", OF_ANY_MODULE)
def test_the_loss_ignores_the_networks_own_forward_and_hooks(name, dtype):
    network = random_network(hidden=8).to(dtype)
    expected = results(copy.deepcopy(network))
    expected["output"] /= 2
    torch.testing.assert_close(results(network, OF_ANY_MODULE[name]), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["input: subclass", "head: forward hook"])
def test_compiling_keeps_the_change_and_the_factoriser(name):
    network = random_network(**NETWORKS["factorised"])
    expected = results(PlainNetwork(network), CHANGES[name])
    torch.compiler.reset()  # code that was compiled without hooks ignores later ones
    network.loss = torch.compile(network.loss, backend="aot_eager")
    assert_close(results(network, CHANGES[name]), expected)
