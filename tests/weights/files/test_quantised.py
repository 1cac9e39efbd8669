"""Weights with scales. test_libraries.py has the files of real quantisers."""

import itertools
import json

import numpy as np
import pytest
import torch
from torch import nn

from stoker.errors import WeightsError
from stoker.weights import VarBuilder, empty_weights, linear, load_weights, save_weights
from stoker.weights.files import quantised

pytestmark = pytest.mark.filterwarnings("error::stoker.errors.StokerWarning")

FLOAT8 = torch.float8_e4m3fn


def quantise(shape, block, dtype=FLOAT8):
    """The stored values, their scales, and the product, taken one block at a time."""
    values = torch.randint(-100, 100, shape).to(dtype)
    scales = torch.rand([-(-size // each) for size, each in zip(shape, block, strict=True)]) + 0.1
    true = values.float()
    for at in itertools.product(*map(range, scales.shape)):
        true[tuple(slice(n * b, (n + 1) * b) for n, b in zip(at, block, strict=True))] *= scales[at]
    return values, scales, true


def model(shape=(4, 8)):
    return nn.ModuleDict({"fc": nn.ParameterDict({"weight": torch.zeros(shape)})})


def loaded(source, shape=(4, 8), **options):
    module = model(shape)
    assert load_weights(module, source, **options).unused == []
    return module.fc.weight.detach()


@pytest.mark.parametrize("dtype", [FLOAT8, torch.float8_e5m2, torch.int8])
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((4, 8), (4, 8)),
        ((4, 8), (1, 8)),
        ((4, 8), (4, 1)),
        ((4, 12), (1, 3)),
        ((11, 8), (4, 4)),
        ((9, 19), (4, 4)),
        ((3, 4, 8), (1, 2, 4)),
    ],
)
def test_each_scale_covers_its_block_in_any_shard(monkeypatch, dtype, shape, block):
    monkeypatch.setattr(quantised, "PIECE_VALUES", 20)
    values, scales, true = quantise(shape, block, dtype)
    stored = {"fc.weight": values, "fc.weight_scale": scales}
    assert torch.equal(loaded(stored, shape), true)
    vb = VarBuilder.from_tensors(stored)
    for dim, rank in itertools.product((0, -1), range(3)):
        part = true.bfloat16().tensor_split(3, dim)[rank]
        found = vb.get("fc.weight", shape, dtype=torch.bfloat16, shard=(dim, rank, 3))
        assert torch.equal(found, part)
    assert vb.unused() == []


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv", "scale_weight", "scale"])
@pytest.mark.parametrize("block", [(4, 4), (1, 4)])
def test_the_usual_names_are_known_even_in_another_shard(tmp_path, name, block):
    values, scales, true = quantise((4, 4), block)
    stored = {"m.fc.weight": values, f"m.fc.{name}": scales.squeeze()}
    save_weights(stored | {"m.fc.input_scale": torch.ones(())}, tmp_path, max_shard_bytes=1)
    assert torch.equal(loaded(tmp_path, (4, 4), ignore="*.input_scale"), true)
    assert torch.equal(linear(VarBuilder.open(tmp_path) / "m.fc", 4, 4, bias=False).weight, true)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_scales_can_be_exponents(dtype):
    exponents = torch.tensor([[126, 130]], dtype=torch.uint8).view(dtype)
    stored = {"fc.weight": torch.ones(1, 4).to(FLOAT8), "fc.weight_scale": exponents}
    assert loaded(stored, (1, 4)).tolist() == [[0.5, 0.5, 8, 8]]


def test_where_two_block_sizes_fit_only_the_config_decides(tmp_path):
    for block in (3, 3), (4, 4):
        values, scales, true = quantise((6, 6), block)
        save_weights({"fc.weight": values, "fc.weight_scale_inv": scales}, tmp_path)
        config = {"quantization_config": {"weight_block_size": block}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert torch.equal(loaded(tmp_path, (6, 6)), true)
    (tmp_path / "config.json").unlink()
    with pytest.raises(WeightsError, match=r"blocks of \[3, 3\] or of \[4, 4\]"):
        loaded(tmp_path, (6, 6))


def test_a_block_that_is_cut_short_is_not_assumed_to_be_a_power_of_two():
    values, scales, _ = quantise((17, 12), (6, 6))
    with pytest.raises(WeightsError, match=r"blocks of \[6, 6\] or of \[8, 8\]"):
        loaded({"fc.weight": values, "fc.weight_scale": scales}, (17, 12))


def test_scales_that_contradict_the_config_are_refused(tmp_path):
    values, scales, _ = quantise((8, 16), (4, 4))
    save_weights({"fc.weight": values, "fc.weight_scale": scales.T}, tmp_path)
    (tmp_path / "config.json").write_text('{"quantization_config": {"weight_block_size": [4, 4]}}')
    with pytest.raises(WeightsError, match="fit no declared block"):
        loaded(tmp_path, (8, 16))


def test_a_scale_that_two_layers_share_is_applied_to_both(tmp_path):
    scale = 3 * ONE
    stored = {"a.weight": VALUES, "a.weight_scale": scale}
    save_weights(stored | {"b.weight": VALUES.clone(), "b.weight_scale": scale}, tmp_path)
    pair = nn.ModuleDict({"a": nn.Linear(8, 4, False), "b": nn.Linear(8, 4, False)})
    assert load_weights(pair, tmp_path).unused == []
    assert (pair.a.weight.max(), pair.b.weight.max()) == (3, 3)


@pytest.mark.parametrize("name", ["q", "output"])
def test_a_weight_that_is_named_like_an_activation_gets_its_scale(name):
    layer = nn.ParameterDict({name: VALUES.float()})
    load_weights(layer, {name: VALUES, f"{name}_scale": 3 * ONE})
    assert layer[name].max() == 3


@pytest.mark.parametrize("number", [float, np.float32])
@pytest.mark.parametrize("beside", [None, range(2)])
def test_a_scale_can_be_a_plain_number(tmp_path, number, beside):
    stored = {"fc.weight": VALUES, "fc.weight_scale": number(3), "loss_scale": 2.0, "x": beside}
    torch.save(stored, tmp_path / "w.pt")
    assert loaded(stored).max() == loaded(tmp_path).max() == 3


def test_a_builders_dtype_leaves_int8_for_the_caller_to_scale():
    stored = {"weight": VALUES.float().char(), "weight_scale": 3 * ONE}
    vb = VarBuilder.from_tensors(stored, dtype=torch.float16)
    assert vb.get("weight").dtype == torch.int8
    assert (vb.get("weight") * vb.get("weight_scale")).max() == 3


def test_bitsandbytes_8_bits_are_dequantised_and_its_4_bits_are_named():
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(8, 4, bias=False, has_fp16_weights=False).to("cpu")
    true = bnb.functional.int8_vectorwise_dequant(layer.weight, layer.weight.SCB)
    torch.testing.assert_close(loaded({"fc": layer.state_dict()}), true)
    for storage in torch.uint8, torch.bfloat16:
        layer = bnb.nn.Linear4bit(8, 4, bias=False, quant_storage=storage).to("cpu")
        with pytest.raises(WeightsError, match="packed by bitsandbytes' 4 bits"):
            loaded({"fc": layer.state_dict()})


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_torchs_own_quantised_tensors_are_dequantised():
    weight = torch.quantize_per_tensor(torch.full((4, 8), 1.5), 0.5, 3, torch.qint8)
    assert loaded({"fc.weight": weight}).unique().tolist() == [1.5]


ONE, VALUES = torch.ones(()), torch.ones(4, 8).to(FLOAT8)
BYTES = torch.ones(4, 4, dtype=torch.uint8)
REFUSED = {
    "GPTQ or AWQ": {"qweight": BYTES.int(), "scales": ONE},
    "NVFP4": {"weight": BYTES, "weight_scale": VALUES, "weight_scale_2": ONE},
    "MXFP4": {"weight_blocks": BYTES, "weight_scales": BYTES},
    "MLX": {"weight": BYTES.to(torch.uint32), "scales": ONE, "biases": ONE},
    "packed as uint8": {"weight": BYTES, "weight_scale": ONE},
    "pairs of FP4": {"weight": BYTES.char(), "weight_scale_inv": ONE},
    "beside 'w_scale'": {"weight": VALUES, "w_scale": ONE},
    "beside '_scale'": {"weight": VALUES, "weight_quantizer._scale": ONE},
    "beside 'weight_g_idx'": {"weight": VALUES, "weight_scale": ONE, "weight_g_idx": BYTES},
    "beside 'scale_weight'": {"weight": VALUES, "weight_scale": ONE, "scale_weight": ONE},
    "ComfyUI": {"weight": VALUES, "weight_scale": BYTES, "comfy_quant": BYTES},
    "tiled": {"weight": BYTES.char(), "SCB": torch.ones(4), "weight_format": ONE},
    r"scales of \[8\], which don't fit": {"weight": VALUES, "weight_scale": torch.ones(8)},
    r"scales of \[3, 1\]": {"weight": VALUES, "weight_scale": torch.ones(3, 1)},
    "expected finite scales": {"weight": VALUES, "weight_scale": ONE * torch.nan},
}


@pytest.mark.parametrize("message", REFUSED)
def test_other_formats_are_named_and_refused_even_with_a_fallback(message):
    stored = {f"fc.{name}": tensor for name, tensor in REFUSED[message].items()}
    vb = VarBuilder.from_tensors(stored).otherwise(VarBuilder.fresh())
    with pytest.raises(WeightsError, match=message):
        load_weights(model(), vb)
    with pytest.raises(WeightsError, match=message):
        linear(vb / "fc", 8, 4, bias=False)


def test_a_scale_that_is_kept_elsewhere_or_ignored_is_not_dropped():
    weights = VarBuilder.from_tensors({"fc.weight": VALUES})
    for source, options in (
        ({"fc.weight": VALUES, "scales.fc.weight": ONE}, {}),
        (weights.otherwise(VarBuilder.from_tensors({"fc.weight_scale": ONE})), {}),
        ({"fc.weight": VALUES, "fc.weight_scale": ONE}, {"ignore": "*_scale"}),
        ({"fc.weight": VALUES, "fc.weight_scale": ONE}, {"dtype": FLOAT8}),
    ):
        with pytest.raises(WeightsError, match=r"beside|scales in|mean nothing without"):
            load_weights(model(), source, **options)
    split = weights.otherwise(VarBuilder.from_tensors({"fc.weight_scale": ONE}))
    with pytest.raises(WeightsError, match="scales in"):
        linear(split / "fc", 8, 4, bias=False)


@pytest.mark.parametrize("dtype", [FLOAT8, torch.float32])
def test_a_module_that_holds_the_scale_gets_both_as_stored(dtype):
    with empty_weights():
        layer = nn.ParameterDict({"weight": VALUES.to(dtype), "weight_scale": ONE})
    load_weights(layer, {"weight": VALUES, "weight_scale": 3 * ONE})
    assert (layer.weight.float().unique().tolist(), layer.weight_scale.item()) == ([1], 3)


def test_a_modules_own_scale_does_not_hide_the_quantisers():
    layer = nn.ParameterDict({"weight": VALUES.float(), "scale": ONE.clone()})
    load_weights(layer, {"weight": VALUES, "weight_scale": 3 * ONE, "scale": 5 * ONE})
    assert (layer.weight.unique().tolist(), layer.scale.item()) == ([3], 5)


def test_ordinary_tensors_with_such_names_are_left_alone():
    names = "weight", "weight_scale", "W_q", "scales", "biases", "a.W_q"
    vb = VarBuilder.from_tensors(dict.fromkeys(names, 2 * ONE), dtype=torch.float16)
    assert [vb.get(name).item() for name in names] == [2] * len(names)
    with pytest.raises(WeightsError, match=r"no tensor a\.weight"):
        vb.get("a.weight")
    all_cast = {"weight": VALUES, "scale": (2 * ONE).to(FLOAT8)}
    assert VarBuilder.from_tensors(all_cast).get("weight", dtype=torch.float32).max() == 1


def test_get_gives_stored_values_without_a_dtype_and_refuses_to_scale_twice():
    stored = {"weight": VALUES, "weight_scale": 3 * ONE}
    vb = VarBuilder.from_tensors(stored)
    assert (vb.get("weight").float() * vb.get("weight_scale")).max() == 3
    assert vb.to(torch.float16).get("weight", dtype=FLOAT8).float().max() == 1
    for first, second in stored, reversed(stored):
        vb = VarBuilder.from_tensors(stored, dtype=torch.float16)
        assert vb.get(first).max() == vb.get(first).max() == 3
        with pytest.raises(WeightsError, match="weight_scale is read by name"):
            vb.get(second)


def test_a_scale_that_load_weights_applied_is_not_handed_out():
    vb = VarBuilder.from_tensors({"fc.weight": VALUES, "fc.weight_scale": 3 * ONE})
    assert loaded(vb).max() == vb.get("fc.weight", dtype=torch.float32).max() == 3
    with pytest.raises(WeightsError, match="applied twice"):
        vb.get("fc.weight_scale")


def test_a_shard_is_not_cast_without_the_shard_that_has_its_scale(tmp_path):
    stored = {"fc.weight": VALUES, "fc.weight_scale": 3 * ONE}
    save_weights(stored, tmp_path, max_shard_bytes=1)
    first = tmp_path / "model-00001-of-00002.safetensors"
    assert loaded(first).max() == 1  # with no config, it may be a model that was only cast
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(WeightsError, match="with no scale"):
        loaded(first)
    with pytest.raises(WeightsError, match="with no scale"):
        VarBuilder.open(first, dtype=torch.float32).get("fc.weight")
    assert VarBuilder.open(first).get("fc.weight").dtype == FLOAT8
    assert loaded(tmp_path).max() == 3


def test_tied_weights_are_compared_with_their_scales():
    pair = nn.ModuleDict({"a": nn.Linear(8, 4, False), "b": nn.Linear(8, 4, False)})
    pair.b.weight = pair.a.weight
    stored = {layer: {"weight": VALUES, "weight_scale": 2 * ONE} for layer in "ab"}
    load_weights(pair, stored)
    assert pair.b.weight.max() == 2
    stored["b"]["weight_scale"] = ONE
    with pytest.raises(WeightsError, match="hold different values"):
        load_weights(pair, stored)
