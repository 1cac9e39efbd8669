import numpy as np
import pytest

from stoker.nnue.export.overflow import find_overflow
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import features_of
from tests.nnue.export.nets import ARCHITECTURES, random_fens, random_net

START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w"


def zero_net(architecture):
    net = random_net(architecture)
    for values in net.arrays.values():
        values[:] = 0
    return net


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_net_with_the_default_clip_is_refused(name, sign):
    net = zero_net(ARCHITECTURES[name])
    for tensor in net.layout.tensors:
        net.arrays[tensor.name][:] = round(sign * 1.98 * tensor.factor)
    assert find_overflow(net) is None


@pytest.mark.parametrize(("weight", "last_bias"), [(1000, 767), (-1000, -768)])
def test_the_bound_is_exact_where_a_position_reaches_it(weight, last_bias):
    net = zero_net(ARCHITECTURES["buckets"])
    net.arrays["input.weight"][2 * 768 + np.array(features_of(START)[0]), 5] = weight
    net.arrays["input.bias"][5] = last_bias
    assert find_overflow(net) is None
    net.arrays["input.bias"][5] += np.sign(weight)
    assert "input.weight[:, 5] may reach" in find_overflow(net)


def test_no_position_passes_the_bound():
    net = random_net(Architecture(8))
    net.arrays["input.weight"][:] = np.random.default_rng(0).integers(900, 1000, (768, 8))
    rows = net.arrays["input.weight"][:, 0].astype(int)
    net.arrays["input.bias"][0] = 32768 - max(rows[features_of(f)[0]].sum() for f in random_fens())
    assert "input.weight[:, 0]" in find_overflow(net)


def test_features_that_cannot_be_active_together_are_not_summed():
    net = zero_net(Architecture(8))
    pieces = net.arrays["input.weight"].reshape(2, 6, 64, 8)
    pieces[0, 0, :8, 0] = pieces[1, 0, 56:, 0] = 30_000  # pawns on the back ranks
    pieces[0, 5, :, 1] = 30_000  # 64 kings
    pieces[0, :5, 27, 2] = 30_000  # five pieces on one square
    assert find_overflow(net) is None


@pytest.mark.parametrize(
    ("name", "is_checked"),
    [("screlu", True), ("crelu", True), ("pairwise", True), ("relu", False), ("layers", False)],
)
def test_products_of_clipped_activations_must_fit(name, is_checked):
    net = zero_net(ARCHITECTURES[name])
    net.arrays["layers.0.weight"][0, 3] = -128
    assert find_overflow(net) is None
    net.arrays["layers.0.weight"][0, 3] = -129
    assert ("layers.0.weight[0, 3] is -129" in (find_overflow(net) or "")) == is_checked
