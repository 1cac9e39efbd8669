"""Layouts: their bytes, their arithmetic, and those that don't fit."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch

from stoker.errors import ConfigError, StokerWarning, WeightsError
from stoker.nnue.export.choice import Constants, choose_layout, stated_layout
from stoker.nnue.export.exporter import export
from stoker.nnue.export.file import Description, read_description, read_net, write_net
from stoker.nnue.export.layout import Layout
from stoker.nnue.export.net import quantise
from stoker.nnue.export.overflow import find_overflow, largest_safe_weights
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import features_of
from stoker.nnue.train.load import network_of
from stoker.nnue.train.summary import batch_of
from tests.nnue.export.nets import MODERN, random_fens, random_weights

DUAL = Architecture(
    16,
    "crelu",
    output_buckets=2,
    pairwise=True,
    layers=(3, 5),
    layer_activations=("crelu+csrelu", "crelu"),
)
OWN = """
arithmetic: float
tensors:
  - bytes: 4e 4e
  - text: né
  - {name: input.bias, type: i32, factor: 10^5, pad_to: 16}
  - {name: input.weight, type: i16, factor: 255, piece_order: pnbrqkPNBRQK}
  - {name: features.threats, type: i8, factor: 255, optional: true}
  - {name: layers.0.weight, type: i8, factor: 64, interleave: 4}
  - {name: layers.0.bias, type: f32}
  - each_bucket:
      - {name: layers.1.bias, type: f32}
      - {name: layers.1.weight, type: i8, factor: 128 / 2, transpose: true, pad_inputs: 8}
  - {name: layers.2.weight, type: f32}
  - {name: layers.2.bias, type: f32}
"""


def net_in(layout, architecture=DUAL):
    return quantise(random_weights(architecture), architecture, Constants(), layout)


def written(folder, text):
    (folder / "own.yaml").write_text(text, "utf-8")
    return str(folder / "own.yaml")


def test_each_option_gives_the_bytes_that_it_names(tmp_path):
    w, net = random_weights(DUAL), net_in(written(tmp_path, OWN))
    write_net(net, tmp_path / "net")

    def packed(code, values, factor=None):
        values = [round(float(value) * factor) if factor else value for value in values]
        return struct.pack(f"<{len(values)}{code}", *values)

    first, second = w["layers.0.weight"], w["layers.1.weight"]
    interleaved = [
        first[3 * bucket + output, 4 * group + member]
        for bucket in range(2)
        for group in range(4)
        for output in range(3)
        for member in range(4)
    ]
    expected = b"NN\3\0\0\0" + "né".encode() + packed("i", w["input.bias"], 100_000) + b"bulletb"
    expected += packed("h", [*w["input.weight"][384:].flat, *w["input.weight"][:384].flat], 255)
    expected += packed("b", interleaved, 64) + packed("f", w["layers.0.bias"])
    for rows in (slice(0, 5), slice(5, 10)):
        expected += packed("f", w["layers.1.bias"][rows])
        expected += b"".join(packed("b", row, 64) + bytes(2) for row in second[rows])
    expected += packed("f", [w["layers.2.weight"][b, i] for i in range(5) for b in range(2)])
    assert (tmp_path / "net").read_bytes() == expected + packed("f", w["layers.2.bias"])

    (tmp_path / "own.yaml").unlink()  # the JSON file is enough
    read = read_net(tmp_path / "net", read_description(tmp_path / "net"))
    np.testing.assert_equal(read.arrays, net.arrays)
    last = json.loads((tmp_path / "net.json").read_text())["arrays"][-2]
    assert (last["shape"], last["offset"]) == ([5, 2], len(expected) - 40)


def finer(architecture, arithmetic):
    """A layout of this family whose rounding is slight."""
    factors = {"psqt.weight": 2**20, "layers.0.weight": 2**12, "layers.0.bias": 2**12}
    for layer in (1, 2):
        factors |= {f"layers.{layer}.weight": 2**12, f"layers.{layer}.bias": 2**24}
    tensors = [
        {"name": name, "type": "i32", "factor": factors.get(name, 2**12)}
        for name in architecture.shapes
    ]
    shift = 12 * ((1 + architecture.pairwise) * (1 + architecture.form.squared) - 1)
    return Layout(arithmetic=arithmetic, shift=shift, tensors=tensors)


@pytest.mark.parametrize("family", ["bullet", "float", "float-tail", "integer-tail"])
@pytest.mark.parametrize("name", MODERN)
def test_each_family_evaluates_as_the_network_does(name, family):
    architecture, fens = Architecture(**MODERN[name]), random_fens()[::4]
    is_tail = family.endswith("tail") and architecture.layers
    layout = finer(architecture, family) if is_tail else family.removesuffix("-tail")
    layout = "float-transposed" if layout == "integer" else layout
    net = quantise(random_weights(architecture), architecture, Constants(1000, 30, 8192), layout)
    with torch.no_grad():
        expected = 400 * network_of(net)(batch_of(fens))
    found = [net.evaluator()(*features_of(fen)) for fen in fens]
    assert found == pytest.approx(expected.tolist(), abs=2.5)
    assert np.ptp(found) > 25


def engine(content, fen, is_float):
    """An engine's forward pass over the file of DUAL, with its shifts and constants written in."""
    tail, offset = "<f4" if is_float else "<i4", 0

    def take(dtype, *shape):
        nonlocal offset
        values = np.frombuffer(content, dtype, np.prod(shape), offset).reshape(shape)
        offset += values.nbytes
        return values.astype(float if dtype == "<f4" else int)

    rows, bias, w1, b1 = (
        take("<i2", 768, 16),
        take("<i2", 16),
        take("i1", 16, 2, 3),
        take(tail, 2, 3),
    )
    w2, b2, w3, b3 = take(tail, 6, 2, 5), take(tail, 2, 5), take(tail, 5, 2), take(tail, 2)
    sides = features_of(fen)
    head = (len(sides[0]) - 2) // 16
    clamped = [(rows[side].sum(0) + bias).clip(0, 255) for side in sides]
    sums = np.concatenate([each[:8] * each[8:] >> 9 for each in clamped]) @ w1[:, head]
    if is_float:
        z = sums * 512 / (255 * 255 * 64) + b1[head]
        hidden = np.concatenate([z.clip(0, 1), (z * z).clip(0, 1)]) @ w2[:, head] + b2[head]
        return int((hidden.clip(0, 1) @ w3[:, head] + b3[head]) * 400)
    z = (sums >> 8) + b1[head]
    hidden = np.concatenate([z.clip(0, 64) << 6, (z * z).clip(0, 4096)]) @ w2[:, head] + b2[head]
    return int((hidden.clip(0, 64**3) @ w3[:, head] + b3[head]) * 400 / 64**4)


@pytest.mark.parametrize("layout", ["float-tail", "integer-tail"])
def test_the_bundled_tails_give_an_engines_integers(layout, tmp_path):
    weights = {name: each.clip(-0.9, 0.9) for name, each in random_weights(DUAL).items()}
    weights["input.bias"] += 0.5
    write_net(quantise(weights, DUAL, Constants(), layout), tmp_path / "net")
    bare = Description(replace(DUAL, hidden=256), Constants(), layout=layout)
    evaluate, content = (
        read_net(tmp_path / "net", bare).evaluator(),
        (tmp_path / "net").read_bytes(),
    )
    expected = [engine(content, fen, layout == "float-tail") for fen in random_fens()]
    assert [evaluate(*features_of(fen)) for fen in random_fens()] == expected
    assert len(set(expected)) > 30


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("stockfish15", {}, r"needs model\.hidden: 1024, not 16"),
        ("float-tail", {"psqt": True}, r"must list psqt\.weight once, and does so 0 times"),
        ("integer-tail", {"layers": (3,), "layer_activations": None}, r"lists layers\.2\.weight"),
        ("integer-tail", {"pairwise": False}, "a shift that brings the activations of 255"),
        ("float-tail", {"activation": "screlu"}, "a shift that brings"),
        ("float-tail", {"activation": "relu"}, "crelu or screlu"),
        ("stockfish", {}, "no such layout.*stockfish15"),
    ],
)
def test_a_layout_that_does_not_fit_says_why(layout, changes, message):
    with pytest.raises(ConfigError, match=message):
        choose_layout(layout, replace(DUAL, **changes), Constants())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("input.bias", {"factor": 254.0}, "the same factor for input.weight, input.bias"),
        ("layers.0.weight", {"factor": 128.0}, r"power of two.*A factor of 129\.00589 for layers"),
        ("layers.1.bias", {"factor": 64.0 * 3000}, "power of two.*layers.1"),
        ("layers.2.weight", {"type": "f32"}, "integer types for layers.2"),
        ("layers.1.weight", {"interleave": 4}, "6 inputs"),
        ("input.weight", {"piece_order": "PpNnBbRrQqK"}, "each of PNBRQKpnbrqk once"),
    ],
)
def test_factors_that_no_engine_could_use_are_refused(name, change, message):
    layout = stated_layout("integer-tail")
    tensors = [t.model_copy(update=change) if t.name == name else t for t in layout.tensors]
    with pytest.raises(ConfigError, match=message):
        choose_layout(layout.model_copy(update={"tensors": tensors}), DUAL, Constants())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("type: i32", "type: u32", r"line 6.*i8, i16, i32, f32"),
        ("10^5", "10**5", r"line 6.*numbers with \*, / and \^"),
        ("128 / 2", "1 / 0", "line 13.*factor"),
        ("interleave", "interlace", "Did you mean .*interleave"),
        ("4e 4e", "4e 4", "line 4.*pairs of hex digits"),
        ("{name: layers.0.bias, type: f32}", "{name: layers.0.bias}", "needs a type"),
        ("arithmetic: float", "arithmetic: float\nmodel: {hiden: 8}", "unknown key hiden"),
        ("arithmetic: float", "arithmetic: float\nmodel: {hidden: 9}", "model: hidden must be"),
    ],
)
def test_a_mistake_in_a_layouts_file_is_located(old, new, message, tmp_path):
    with pytest.raises(ConfigError, match=f"own.yaml.*{message}"):
        net_in(written(tmp_path, OWN.replace(old, new)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"NO" + content[2:], "expected 4e 4e at byte 0, found 4e 4f"),
        (lambda content: content[:-9], r"ends within layers\.2\.weight"),
        (lambda content: content + b"\0", r"expected [\d,]+ bytes"),
        (lambda content: content[:-4] + b"\xff" * 4, r"finite numbers in layers\.2\.bias"),
        (lambda content: b"BINP" + content, "found a binpack"),
        (lambda content: b"l0w\n" + bytes(8), "found bullet's float checkpoint"),
    ],
)
def test_other_bytes_are_refused(damage, message, tmp_path):
    layout, path = written(tmp_path, OWN), tmp_path / "net"
    write_net(net_in(layout), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(WeightsError, match=message):
        read_net(path, Description(DUAL, Constants(), layout=layout))


def zero_net(architecture, layout="integer-tail"):
    zeros = {name: np.zeros(shape) for name, shape in architecture.shapes.items()}
    return quantise(zeros, architecture, Constants(), layout)


def test_the_accumulators_bound_counts_every_feature_set():
    net = zero_net(replace(DUAL, pawn_pairs=True))
    net.arrays["features.pawn_pairs"][:200, 3] = -128
    net.arrays["input.bias"][3] = -32768 + 96 * 128
    assert find_overflow(net) is None
    net.arrays["input.bias"][3] -= 1
    assert "may reach -32,769" in find_overflow(net)


def test_an_integer_tails_sums_must_fit_32_bits():
    net = zero_net(DUAL)
    net.arrays["layers.2.weight"][1, :3] = 4096, -4096, 4095
    net.arrays["layers.2.bias"][1] = 64**3 - 1
    assert find_overflow(net) is None
    net.arrays["layers.2.bias"][1] += 1
    assert "layers.2.weight[1] may reach 2,147,483,648" in find_overflow(net)


def test_an_added_skip_doubles_the_output_layers_inputs():
    net = zero_net(replace(DUAL, layers=(3, 6), skip="add"))
    net.arrays["layers.2.weight"][0, 0] = 4095
    assert find_overflow(net) is None
    net.arrays["layers.2.weight"][0, 0] += 1
    assert "layers.2.weight[0] may reach 2,147,483,648" in find_overflow(net)


def float_tail(shift, **first_layer):
    layout = stated_layout("float-tail")
    tensors = [
        each.model_copy(update=first_layer) if each.name == "layers.0.weight" else each
        for each in layout.tensors
    ]
    return layout.model_copy(update={"shift": shift, "tensors": tensors})


def test_two_adjacent_products_of_bytes_must_fit_16_bits():
    net = zero_net(DUAL, float_tail(8))  # whose activations reach 254
    net.arrays["layers.0.weight"][4, 1:6] = 127, 64, 65, 127, -128
    assert find_overflow(net) is None
    net.arrays["layers.0.weight"][4, 2] += 1
    assert "layers.0.weight[4, 2] and the weight after it" in find_overflow(net)
    assert largest_safe_weights(DUAL, net.layout)["layers.0.weight"] == 1


def test_the_first_layers_sum_must_fit_32_bits():
    net = zero_net(DUAL, float_tail(1, type="i16"))  # whose activations reach 32,512
    net.arrays["layers.0.weight"][2, :4] = 32767, 32767, -9, 518
    assert find_overflow(net) is None
    net.arrays["layers.0.weight"][2, 3] += 1
    assert "layers.0.weight[2] may reach 2,147,515,136" in find_overflow(net)


def test_rows_of_bytes_that_no_game_has_together_bring_only_a_warning(tmp_path):
    network = network_of(zero_net(replace(DUAL, threats=59808, pawn_pairs=True)))
    arguments = network, Constants(), "integer-tail", tmp_path / "net"
    weights = network.state_dict()
    weights["input.weight"][:, 0] = 0.6  # 32 rows of 153, beside 128 + 96 rows of 127
    weights["features.threats"][:128, 0] = weights["features.pawn_pairs"][:96, 0] = 127 / 255
    with pytest.warns(StokerWarning, match=r"may reach 33,344.*no accumulator passes 5,"):
        export(*arguments, allow_overflow=False)
    weights["features.threats"][:, 0] = 127 / 255
    with pytest.raises(WeightsError, match="may reach 33,344"):
        export(*arguments, allow_overflow=False)


def test_a_layouts_choices_are_read_in_any_letter_case(tmp_path):
    model = "model: {activation: CReLU, layers: [3, 5], layer_activations: [CReLU + CSReLU, CRELU]}"
    text = model + OWN.replace("input.bias", "Input.Bias")
    assert net_in(written(tmp_path, text)).layout.model["activation"] == "crelu"


def test_wide_padding_does_not_change_the_hidden_size(tmp_path):
    layout = written(tmp_path, OWN.replace("  - text: né\n", "")[:-2] + ", pad_to: 65536}")
    write_net(net_in(layout), tmp_path / "net")
    assert read_net(tmp_path / "net", read_description(tmp_path / "net")).architecture == DUAL
