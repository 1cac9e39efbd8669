import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

from stoker.errors import ConfigError, SetupError, StokerWarning, WeightsError
from stoker.weights import (
    Constant,
    Kaiming,
    Normal,
    Uniform,
    VarBuilder,
    embedding,
    layer_norm,
    linear,
)

STORED = {
    "layers.0.weight": torch.arange(6.0).view(2, 3),
    "layers.1.weight": torch.ones(2, 3),
    "layers.1.ids": torch.tensor([1 << 40]),
    "norm.gamma": torch.full((3,), 2.0),
}


@pytest.fixture
def vb():
    return VarBuilder.from_tensors(STORED)


def test_views_leave_their_parent_as_it_was(vb):
    layer = vb / "layers" / 0
    assert (vb.prefix, layer.prefix, layer.root().prefix) == ("", "layers.0", "")
    assert torch.equal(layer.get("weight", (2, 3)), STORED["layers.0.weight"])
    assert layer.set_prefix("layers.1").names() == ["weight", "ids"]
    assert layer.to(torch.float16).dtype == torch.float16
    assert layer.dtype is None
    assert copy.deepcopy(layer) is layer
    with pytest.raises(AttributeError):
        layer.dtype = torch.float16


def test_in_is_true_for_whole_names_only(vb):
    assert "layers.0.weight" in vb
    assert "0.weight" in vb.pp("layers")
    assert not any(name in vb for name in ("layers", "layers.0", "weight", "layers.0.w", ""))


def test_the_builders_dtype_casts_floats_and_a_calls_dtype_anything(vb):
    half = vb.to(dtype=torch.bfloat16) / "layers.1"
    assert half.get("weight").dtype == torch.bfloat16
    assert half.get("ids").tolist() == [1 << 40]
    assert half.get("weight", dtype=torch.float64).dtype == torch.float64
    assert half.get("ids", dtype=torch.float64).dtype == torch.float64


def test_every_source_gives_tensors_on_the_builders_device(vb):
    for source in vb, VarBuilder.zeros(), VarBuilder.fresh(), vb.pp("x").otherwise(vb):
        assert source.to("meta").get("norm.gamma", 3).is_meta


def test_torchs_default_device_is_not_the_builders(vb):
    with torch.device("meta"):
        for source in vb, VarBuilder.zeros(), VarBuilder.fresh():
            assert source.get("norm.gamma", 3, init=Normal()).is_cpu


def test_unused_counts_what_any_view_asked_for(vb):
    vb.pp("layers").to(torch.float16).get("0.weight")
    vb.rename({"weight": "gamma"}).get("norm.weight")
    assert "layers.1.ids" in vb
    assert vb.unused() == ["layers.1.ids", "layers.1.weight"]


def test_a_rename_takes_full_names_and_whole_parts(vb):
    renamed = vb.rename({"blocks": "layers", "w": "weight", "model.": ""}) / "model" / "blocks"
    assert renamed.get("1.w").shape == renamed.get("1.weight").shape == (2, 3)
    assert "NORM.G" in vb.rename(lambda name: name + "amma").rename(str.lower)


def test_a_backend_is_asked_once_and_only_for_what_is_wanted():
    class Counting:
        def __init__(self):
            self.reads = []

        def keys(self):
            return iter(["a", "b"])

        def __getitem__(self, name):
            self.reads.append(name)
            return np.ones(2, ">f4")

    backend = Counting()
    vb = VarBuilder.from_backend(backend)
    assert "a" in vb
    assert vb.get("b", 2).tolist() == [1, 1]
    assert (backend.reads, vb.unused()) == (["b"], ["a"])


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (
            lambda vb: vb.pp("layers.1").get("wieght"),
            r"layers.1.wieght .* Nearest: layers.1.weight",
        ),
        (lambda vb: vb.rename({"a": "b"}).get("a"), r"no tensor b \(renamed from a\)"),
        (lambda vb: vb.get("layers.0.weight", (3, 2)), r"\[3, 2\], found \[2, 3\], .* transpose"),
        (
            lambda vb: vb.get("norm.gamma", 4),
            r"norm.gamma: expected the shape \[4\], found \[3\]\.",
        ),
        (lambda vb: vb.get("norm.gamma", ()), r"expected the shape \[\]"),
        (lambda vb: vb.get("norm.gamma", 1, shard=(0, 0, 3)), r"expected the shape \[1\]"),
        (lambda vb: vb.get("norm.gamma", shard=(1, 0, 2)), r"found \(1, 0, 2\)"),
        (lambda vb: vb.get("norm.gamma", shard=(0, 2, 2)), r"found \(0, 2, 2\)"),
        (lambda vb: vb.otherwise(VarBuilder.fresh()).get("norm.gamma", 4), "expected the shape"),
        (lambda vb: VarBuilder.zeros().pp("a").get("b"), "a.b .* needs a shape"),
        (lambda vb: VarBuilder.fresh().get("b"), "needs a shape"),
        (lambda vb: VarBuilder.from_tensors({"a": 3}).get("a"), "is a int, not a tensor"),
    ],
)
def test_mistakes_are_explained(vb, ask, message):
    with pytest.raises(WeightsError, match=message):
        ask(vb)


def test_bad_arguments_are_refused_at_once(vb):
    for options in {"init": "kaiming"}, {"dtype": "bfloat16"}:
        with pytest.raises(ConfigError, match=r"a\.b: expected a"):
            vb.pp("a").get("b", **options)
    with pytest.raises(SetupError, match="'gpu'"):
        vb.to("gpu")
    for bad in (
        lambda: vb.to(torch.int8),
        lambda: Uniform(1, 0),
        lambda: Normal(0, -1),
        lambda: Kaiming(mode="in"),
    ):
        with pytest.raises(ConfigError):
            bad()


def test_zeros_ignores_the_initializer():
    part = VarBuilder.zeros(dtype=torch.float16).get("w", (5, 2), init=1.0, shard=(0, 0, 2))
    assert (part.tolist(), part.dtype) == ([[0, 0]] * 3, torch.float16)


def test_fresh_values_depend_on_the_seed_and_name_alone():
    def make(seed, names):
        fresh = VarBuilder.fresh(seed)
        return {name: fresh.get(name, 8, init=Normal()).tolist() for name in names}

    state = torch.get_rng_state()
    made = make(1, "ab")
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert made == make(1, "ba")
    assert made["a"] != made["b"]
    assert made["a"] != make(2, "a")["a"]


def test_fresh_gives_the_same_tensor_again():
    fresh = VarBuilder.fresh(1)
    assert "a.w" not in fresh
    first = fresh.pp("a").get("w", (3, 2), init=Normal())
    assert "a.w" in fresh
    assert fresh.get("a.w") is first
    assert torch.equal(fresh.get("a.w", (3, 2), shard=(0, 1, 2)), first[2:])
    with pytest.raises(WeightsError, match=r"a\.w was made before"):
        fresh.get("a.w", (4, 2))


@pytest.mark.parametrize(
    ("init", "oracle"),
    [
        (None, nn.init.zeros_),
        (3, lambda t: t.fill_(3)),
        (Uniform(1, 3), lambda t: nn.init.uniform_(t, 1, 3)),
        (Normal(2, 0.5), lambda t: nn.init.normal_(t, 2, 0.5)),
        (Kaiming(), nn.init.kaiming_normal_),
        (Kaiming("uniform"), nn.init.kaiming_uniform_),
        (
            Kaiming(mode="fan_out", gain=5 / 3),
            lambda t: nn.init.kaiming_normal_(t, 0, "fan_out", "tanh"),
        ),
    ],
)
def test_initializers_have_torchs_distributions(init, oracle):
    torch.manual_seed(0)
    shape, levels = (200, 50, 5), torch.tensor([0.01, 0.2, 0.5, 0.8, 0.99])
    expected = oracle(torch.empty(shape))
    made = VarBuilder.fresh().get("w", shape, init=init)
    tolerance = 0.06 * expected.std().item()
    torch.testing.assert_close(
        made.quantile(levels), expected.quantile(levels), rtol=0, atol=tolerance
    )


def test_a_constant_is_exact_in_any_dtype():
    assert VarBuilder.fresh().get("w", (), init=Constant(0.1), dtype=torch.float64).item() == 0.1


@pytest.mark.parametrize(
    "init",
    [
        lambda tensor, generator: torch.randn(tensor.shape, generator=generator),
        lambda tensor, generator: tensor.normal_(generator=generator) * 0.02,
    ],
)
def test_an_initializer_that_returns_its_values_gets_a_warning(init):
    with pytest.warns(StokerWarning, match="head.w: .* returned a new tensor"):
        VarBuilder.fresh().pp("head").get("w", (2, 2), init=init)


def test_integers_that_float32_may_have_rounded_get_a_warning():
    with pytest.warns(StokerWarning, match="primes: .* float32"):
        VarBuilder.fresh().get(
            "primes", 2, init=lambda tensor, _: tensor.fill_(2**24 + 1), dtype=torch.int64
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(2, 2), (0, 2)])
@pytest.mark.parametrize(
    "init",
    [
        lambda tensor, _: tensor.T.fill_(7),
        lambda tensor, _: tensor.fill_(7).sum(),
        Constant(2**24 + 1),
    ],
)
def test_an_initializer_that_fills_in_place_gets_no_warning(init, shape):
    assert VarBuilder.fresh().get("w", shape, init=init, dtype=torch.int64).all()


def test_one_constructor_loads_a_trunk_and_initialises_a_head():
    trunk = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 9, bias=False))
    nn.init.normal_(trunk[1].bias)
    stored = VarBuilder.from_tensors(trunk.state_dict())
    vb = stored.otherwise(VarBuilder.fresh(3))
    built = nn.Sequential(
        embedding(vb / 0, 5, 4), layer_norm(vb / 1, 4), linear(vb / 2, 4, 9, bias=False)
    )
    head, norm = linear(vb / "head", 9, 200), layer_norm(vb / "norm", 2)

    assert torch.equal(built(torch.arange(5)), trunk(torch.arange(5)))
    assert stored.unused() == []
    assert torch.equal(head.weight, linear(VarBuilder.fresh(3) / "head", 9, 200).weight)
    assert math.isclose(head.weight.abs().max().item(), 1 / 3, rel_tol=0.02)
    assert (norm.weight.tolist(), norm.bias.tolist()) == ([1, 1], [0, 0])
    assert all(parameter.requires_grad for parameter in built.parameters())


def test_each_side_of_otherwise_keeps_its_own_prefix(vb):
    both = vb.pp("layers.0").otherwise(vb.pp("layers.1"))
    assert both.get("weight")[0, 0] == 0
    assert both.get("ids").item() == 1 << 40


def test_layers_that_fall_back_on_one_fresh_builder_do_not_share_weights(vb):
    fresh = VarBuilder.fresh()
    one, other = (linear(vb.pp(name).otherwise(fresh), 2, 2) for name in "ab")
    assert not torch.equal(one.weight, other.weight)


def test_a_constructor_that_takes_nothing_from_its_source_gets_one_warning():
    for stored in {"model.0.weight": torch.ones(1)}, {f"h{n}": torch.ones(1) for n in range(8)}:
        vb = VarBuilder.from_tensors(stored).otherwise(VarBuilder.fresh())
        with pytest.warns(StokerWarning, match="has given none of its") as warnings:
            for layer in range(4):
                linear(vb / layer, 2, 2)
        assert len(warnings) == 1


@pytest.mark.filterwarnings("error")
def test_a_new_layer_before_the_stored_ones_gets_no_warning():
    stored = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))).state_dict()
    vb = VarBuilder.from_tensors(stored).otherwise(VarBuilder.fresh())
    for layer in "stem", 0, 1, 2, 3, *"abcdefgh":
        linear(vb / layer, 2, 2)
    assert vb.unused() == []
