import json
import struct
from dataclasses import replace

import numpy as np
import pytest

from stoker.errors import ConfigError, WeightsError
from stoker.nnue.export.file import read_description, read_net, write_net
from stoker.nnue.export.layout import Constants, default_layout, quantise
from stoker.nnue.export.overflow import largest_safe_weight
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


class OtherLayout(Constants):
    """The output bias comes first, as padded int32, and the weight last, as transposed int8."""

    def layout(self, architecture):
        *transformer, weight, bias = default_layout(architecture, self)
        return [
            replace(bias, dtype=np.dtype(np.int32), scale=100_000, pad_to=16),
            *transformer,
            replace(weight, dtype=np.dtype(np.int8), transpose=True),
        ]


def test_another_layout_is_written_described_and_read_back(tmp_path):
    architecture, path = Architecture(16, output_buckets=2), tmp_path / "net.bin"
    weights = random_weights(architecture)
    net = quantise(weights, architecture, OtherLayout())
    write_net(net, path)

    def packed(code, values, scale):
        return struct.pack(f"<{values.size}{code}", *(round(float(w) * scale) for w in values.flat))

    assert path.read_bytes() == b"".join(
        [
            packed("i", weights["layers.0.bias"], 100_000) + b"bulletbu",
            packed("h", weights["input.weight"], 255) + packed("h", weights["input.bias"], 255),
            packed("b", weights["layers.0.weight"].T, 64),
        ]
    )
    described = json.loads(path.with_name("net.bin.json").read_text())
    last = described["arrays"][-1]
    assert described["dtype"].startswith("int32")
    assert (last["shape"], last["dtype"], last["transposed"]) == ([32, 2], "int8", True)
    assert last["offset"] == path.stat().st_size - 64

    description = replace(read_description(path), architecture=replace(architecture, hidden=8))
    read = read_net(path, replace(description, constants=OtherLayout()))
    assert read.architecture == architecture
    np.testing.assert_equal(read.arrays, net.arrays)
    with pytest.raises(WeightsError, match="no hidden size gives"):
        read_net(path, description)


def test_a_value_must_fit_its_own_tensors_type():
    weights = random_weights(PLAIN)
    weights["layers.0.weight"][0, 1] = 2
    with pytest.raises(WeightsError, match=r"\[0, 1\] is 2, .* 8 bits: the limit is ±1\.984"):
        quantise(weights, PLAIN, OtherLayout())
    assert largest_safe_weight(PLAIN, OtherLayout()) == 127 / 64
