import numpy as np
import pytest

from stoker.errors import ConfigError, WeightsError
from stoker.nnue.export.choice import Constants
from stoker.nnue.export.net import quantise
from stoker.nnue.model.architecture import Architecture
from tests.nnue.export.nets import ARCHITECTURES, random_net, random_weights

PLAIN = Architecture(8)


def test_halves_round_away_from_zero():
    weights = random_weights(PLAIN)
    weights["layers.0.weight"][0, :6] = np.array([0.5, 1.5, 2.5, -0.5, -2.5, 0.49]) / 64
    net = quantise(weights, PLAIN, Constants())
    assert net.arrays["layers.0.weight"][0, :6].tolist() == [1, 2, 3, -1, -3, 0]


@pytest.mark.parametrize("name", ["buckets", "everything"])
def test_floats_of_a_net_round_to_the_same_net(name):
    net = random_net(ARCHITECTURES[name], Constants(qa=181, qb=100, qc=3000))
    again = quantise(net.float_weights(), net.architecture, net.constants)
    assert all(np.array_equal(again.arrays[name], net.arrays[name]) for name in net.arrays)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("input.weight", (700, 3), 129.0, r"input\.weight\[700, 3\] is 129, .*±128\.5"),
        ("input.bias", (2,), -200.0, r"input\.bias\[2\] is -200"),
        ("layers.0.bias", (0,), 2.01, r"layers\.0\.bias\[0\] is 2\.01, .*±2\.008"),
        ("layers.0.weight", (0, 9), np.nan, r"layers\.0\.weight\[0, 9\] is nan"),
        ("layers.0.weight", (0, 9), -np.inf, r"layers\.0\.weight\[0, 9\] is -inf"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(name, index, value, message):
    weights = random_weights(PLAIN)
    weights[name][index] = value
    with pytest.raises(WeightsError, match=message):
        quantise(weights, PLAIN, Constants())


def test_the_whole_16_bit_range_is_used():
    weights = random_weights(PLAIN)
    weights["layers.0.weight"][0, :2] = 32767 / 64, -32768 / 64
    stored = quantise(weights, PLAIN, Constants()).arrays["layers.0.weight"]
    assert stored[0, :2].tolist() == [32767, -32768]


def test_constants_are_positive():
    with pytest.raises(ConfigError, match="qb must be from 1 to 32767, not 0"):
        Constants(qb=0)
