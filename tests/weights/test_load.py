import copy
import threading

import pytest
import torch
from safetensors.torch import save
from torch import nn

from stoker.errors import StokerWarning, WeightsError
from stoker.weights import VarBuilder, empty_weights, load_weights, save_weights


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.norm = nn.LayerNorm(4)
        self.register_buffer("count", torch.randint(1 << 40, ()))
        self.register_buffer("angles", torch.arange(4) / 7, persistent=False)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = Trunk()
        self.decoder = nn.Linear(4, 5, bias=False)
        self.decoder.weight = self.trunk.embed.weight
        self.head = nn.Linear(4, 2)


def empty(make=Model):
    with empty_weights():
        return make()


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


@pytest.fixture
def trained():
    model = Model()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


@pytest.fixture
def state(trained):
    return {name: t for name, t in trained.state_dict().items() if name != "decoder.weight"}


def old_spelling(name):
    return name.replace("norm.weight", "norm.gamma").replace("norm.bias", "norm.beta")


@pytest.mark.parametrize(
    ("stored_as", "decision"),
    [
        (lambda name: name, "tied to trunk.embed.weight"),
        (lambda name: name.replace("trunk.embed", "decoder"), "tied to decoder.weight"),
        (lambda name: name.removeprefix("trunk."), "lacks the prefix 'trunk.'"),
        (lambda name: f"state_dict.model.{name}", "extra prefix 'state_dict.model.'"),
        (lambda name: f"_orig_mod.module._orig_mod.{name}", "'module.' and '_orig_mod.'"),
        (lambda name: name.replace("trunk.", "trunk._orig_mod."), "'_orig_mod.'"),
        (old_spelling, "old name 'gamma'"),
        (lambda name: "module." + old_spelling(name).removeprefix("trunk."), "old name 'beta'"),
    ],
)
def test_common_differences_are_resolved_and_reported(trained, state, stored_as, decision):
    model = empty()
    stored = {stored_as(name): tensor for name, tensor in state.items()}
    report = load_weights(model, stored | {"stale": torch.ones(1)})
    assert values(model) == values(trained)
    assert model.decoder.weight is model.trunk.embed.weight
    assert torch.equal(model.trunk.angles, trained.trunk.angles)
    assert report.unused == ["stale"]
    assert report.loaded["head.bias"] == stored_as("head.bias")
    assert decision in str(report)


def test_a_wrapped_module_takes_plain_names(trained, state):
    model = empty()
    load_weights(nn.ModuleDict({"module": model}), save(state))
    assert values(model) == values(trained)


def test_the_report_folds_layers_and_spells_out_control_characters(state):
    stale = {f"h.{n}.mask": torch.ones(1) for n in (0, 1, 2, 10)} | {"\x1b[2J": torch.ones(1)}
    report = str(load_weights(empty(), state | stale))
    assert report.endswith("  unused (5)\n    h.{0-2,10}.mask\n    \\x1b[2J")


def test_a_modules_own_gamma_is_not_an_old_weight():
    module = nn.ParameterDict({"gamma": torch.zeros(1), "weight": torch.zeros(1)})
    load_weights(module, {"x.gamma": torch.ones(1), "x.weight": torch.full((1,), 2.0)})
    assert values(module) == {"gamma": [1], "weight": [2]}
    with pytest.raises(WeightsError, match="weight: missing"):
        load_weights(module, {"gamma": torch.ones(1)})


def test_torchs_own_older_checkpoints_load():
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(2, 1, False)), nn.BatchNorm1d(1)
    )
    stored = {f"1.{name}": t for name, t in model[1].state_dict().items() if t.dim()}
    load_weights(
        model,
        stored | {"0.weight_g": torch.tensor([[10.0]]), "0.weight_v": torch.tensor([[3.0, 4]])},
    )
    assert model[0].weight.tolist() == [[6, 8]]


@pytest.mark.parametrize("prefixes", [("model.", "ema."), ("module.", "_orig_mod.")])
def test_two_copies_in_the_checkpoint_are_refused_until_one_is_chosen(trained, state, prefixes):
    stored = {prefixes[0] + name: t for name, t in state.items()}
    stored |= {prefixes[1] + name: t * 0 for name, t in state.items()}
    with pytest.raises(WeightsError, match=r"head\.bias: ambiguous.*head\.bias or .*head\.bias"):
        load_weights(empty(), stored)
    for source, options in (
        (stored, {"ignore": prefixes[1]}),
        (stored, {"rename": {"": prefixes[0]}}),
        (VarBuilder.from_tensors(stored) / prefixes[0].rstrip("."), {}),
    ):
        load_weights(model := empty(), source, **options)
        assert values(model) == values(trained)


def test_a_second_copy_is_ambiguous_even_without_its_buffers(trained, state):
    stored = {f"model.{name}": tensor for name, tensor in state.items()}
    stored |= {f"ema.{name}": tensor for name, tensor in trained.named_parameters()}
    with pytest.raises(WeightsError, match=r"ambiguous.*model\.head\.bias or ema\.head\.bias"):
        load_weights(empty(), stored)


def test_a_training_checkpoint_loads_from_memory_as_from_its_file(trained, state):
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    for stored in state, arrays:
        assert load_weights(model := empty(), {"model": stored, "epoch": 3}).unused == []
        assert values(model) == values(trained)


def test_ignored_attention_is_initialised():
    load_weights(attention := empty(lambda: nn.MultiheadAttention(4, 2)), {}, ignore="*")
    assert 0 < attention.in_proj_weight.abs().max() < 1
    assert not attention.in_proj_bias.any()


def test_two_places_in_the_module_are_refused():
    pair = nn.ModuleDict({"student": Trunk(), "teacher": Trunk()})
    with pytest.raises(WeightsError, match="ambiguous"):
        load_weights(pair, Trunk().state_dict())


def test_a_missing_tensor_is_not_taken_from_elsewhere(state):
    state["auxiliary.head.bias"] = state.pop("head.bias")
    with pytest.raises(WeightsError, match=r"head.bias: missing. Nearest: auxiliary.head.bias"):
        load_weights(empty(), state)


def test_tied_names_that_differ_are_refused_unless_the_checkpoint_says_why(tmp_path, state):
    save_weights(state | {"decoder.weight": torch.zeros(5, 4)}, tmp_path)
    with pytest.raises(WeightsError, match="hold different values"):
        load_weights(empty(), tmp_path)
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": false}')
    for model in empty(), Model():
        assert "untied from" in str(load_weights(model, tmp_path))
        assert not model.decoder.weight.any()
        assert torch.equal(model.trunk.embed.weight, state["trunk.embed.weight"])


def test_one_layer_under_two_names_is_never_untied(tmp_path):
    layer = nn.Linear(1, 1, bias=False)
    save_weights({"0.weight": torch.zeros(1, 1), "1.weight": torch.ones(1, 1)}, tmp_path)
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": false}')
    with pytest.raises(WeightsError, match="hold different values"):
        load_weights(nn.Sequential(layer, layer), tmp_path)


def test_every_problem_is_listed_and_the_module_is_left_alone(state):
    del state["trunk.norm.bias"], state["trunk.count"]
    state |= {"head.weight": torch.ones(4, 2), "head.bias": torch.ones(2, dtype=torch.int8)}
    model = Model()
    before = values(model)
    with pytest.raises(WeightsError) as error:
        load_weights(model, state)
    assert values(model) == before
    assert str(error.value).splitlines()[1:-1] == [
        "  trunk.count: missing.",
        "  trunk.norm.bias: missing.",
        "  head.weight: expected the shape [2, 4], found [4, 2], which is its transpose",
        "  head.bias: expected torch.float32, found int8, which a cast would not preserve",
    ]


def test_a_failure_while_reading_leaves_the_module_alone(state):
    class Failing(dict):
        """Gives every shape, and all but one tensor."""

        chances = 1

        def __getitem__(self, name):
            if name == "head.weight":
                if not self.chances:
                    raise ConnectionError
                self.chances -= 1
            return super().__getitem__(name)

    model = Model()
    before = values(model)
    with pytest.raises(ConnectionError):
        load_weights(model, VarBuilder.from_backend(Failing(state)))
    assert values(model) == before


def test_a_module_with_values_keeps_its_parameters_for_the_optimizer(trained, state):
    model = Model()
    model.head.bias.requires_grad_(False)
    parameters = list(model.parameters())
    for dtype in None, torch.float64:
        load_weights(model, state, dtype=dtype)
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert values(model) == values(trained)
    assert (model.head.bias.dtype, model.head.bias.requires_grad) == (torch.float64, False)


def test_a_cast_leaves_integers_and_unsaved_buffers_alone(trained, state):
    model = empty()
    report = load_weights(model, state, dtype=torch.bfloat16)
    assert values(model) == values(copy.deepcopy(trained).bfloat16())
    assert model.trunk.angles.dtype == torch.float32
    assert "head.bias" in report.decisions["cast from float32 to bfloat16"]


def test_every_tensor_goes_to_the_device(state):
    model = Model()
    load_weights(model, state, ignore="head", device="meta")
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert model.decoder.weight is model.trunk.embed.weight


def test_a_new_head_keeps_its_values_or_is_initialised(state):
    state["head.weight"] = torch.ones(1000, 4)
    model = Model()
    before = values(model.head)
    assert load_weights(model, state, ignore=["head.*"]).unused == []
    assert values(model.head) == before

    del state["head.weight"], state["head.bias"]
    with_fresh = VarBuilder.from_tensors(state).otherwise(VarBuilder.fresh())
    for source, ignore in (state, "head"), (with_fresh, ()):
        report = load_weights(model := empty(), source, ignore=ignore)
        assert 0 < model.head.weight.abs().max() <= 0.5
        assert "initialised by the module" in str(report)


def test_nothing_is_left_on_the_meta_device_in_silence(state):
    with torch.device("meta"):
        model = Model()
    with pytest.raises(WeightsError, match=r"trunk\.angles: not persistent, yet without values"):
        load_weights(model, state)


def test_renames_and_fallbacks_of_a_builder_apply(trained, state):
    head = {f"out.{name}": state.pop(f"head.{name}") for name in ("weight", "bias")}
    heads = VarBuilder.from_tensors(head).rename({"classifier": "out"})
    vb = VarBuilder.from_tensors(state).otherwise(heads)
    report = load_weights(model := empty(), vb, rename={"head": "classifier"})
    assert values(model) == values(trained)
    assert report.decisions["renamed"] == ["head.weight", "head.bias"]
    assert vb.unused() == []


def test_recurrent_and_lazy_layers_load():
    lstm, inputs = nn.LSTM(3, 2), torch.randn(4, 3)
    load_weights(loaded := empty(lambda: nn.LSTM(3, 2)), lstm.state_dict())
    assert torch.equal(loaded(inputs)[0], lstm(inputs)[0])
    layer = nn.Linear(3, 2)
    load_weights(loaded := empty(lambda: nn.LazyLinear(2)), layer.state_dict())
    assert torch.equal(loaded(inputs), layer(inputs))


def test_loading_works_inside_empty_weights(trained, state):
    with empty_weights():
        load_weights(model := Model(), state)
    assert values(model) == values(trained)


def test_empty_weights_keeps_a_shared_parameter_one_with_its_class_and_marks():
    class Marked(nn.Parameter):
        pass

    parameter = Marked(torch.ones(2), requires_grad=False)
    parameter.no_decay = True
    module = empty(lambda: nn.ParameterDict({"a": parameter, "b": parameter}))
    assert module["a"] is module["b"]
    assert (module["a"].is_meta, parameter.is_meta) == (True, False)
    load_weights(module, {"b": torch.zeros(2)})
    assert (type(module["a"]), module["a"].no_decay, module["a"].requires_grad) == (
        Marked,
        True,
        False,
    )


def test_empty_weights_patches_nothing_and_leaves_other_threads_alone():
    methods, built = dict(vars(nn.Module)), []
    hooks = dict(nn.modules.module._global_parameter_registration_hooks)

    def build():
        built.extend([nn.Linear(1, 1), empty(lambda: nn.Linear(1, 1)), nn.Linear(1, 1)])

    with pytest.raises(KeyError), empty_weights():
        thread = threading.Thread(target=build)
        thread.start()
        thread.join()
        built += [empty(lambda: nn.Linear(1, 1)), nn.Linear(1, 1)]
        assert dict(vars(nn.Module)) == methods
        raise KeyError
    built.append(nn.Linear(1, 1))
    assert [layer.weight.is_meta for layer in built] == [False, True, False, True, True, False]
    assert dict(nn.modules.module._global_parameter_registration_hooks) == hooks


def test_a_layer_that_needs_values_while_it_is_built_is_explained():
    with pytest.raises(WeightsError, match=r"Build that layer.* outside empty_weights"):
        empty(lambda: nn.utils.parametrizations.orthogonal(nn.Linear(3, 3)))
    with pytest.raises(RuntimeError, match="negative dimension"):
        empty(lambda: nn.Linear(-1, 1))


@pytest.mark.parametrize("fallback", [VarBuilder.fresh, VarBuilder.zeros])
def test_a_source_that_gives_nothing_is_refused_despite_a_fallback(state, fallback):
    other = VarBuilder.from_tensors({name.upper(): tensor for name, tensor in state.items()})
    before = values(model := Model())
    for source in other, VarBuilder.from_tensors(state) / "typo":
        with pytest.raises(WeightsError, match="gave none of its 12 tensors"):
            load_weights(model, source.otherwise(fallback()))
    assert values(model) == before


def test_a_source_that_gives_little_gets_a_warning(state):
    whole, fresh = VarBuilder.from_tensors(state), VarBuilder.fresh()
    for old, new, fallback, given in (
        ("trunk", "body", fresh, 2),
        ("trunk", "body", whole, 2),
        (".", "_", whole, "none"),
        ("weight", "kernel", fresh, 6),
    ):
        stored = VarBuilder.from_tensors({n.replace(old, new): t for n, t in state.items()})
        with pytest.warns(StokerWarning, match=f"gave {given} of its 12 tensors"):
            load_weights(Model(), stored.otherwise(fallback))
    with pytest.warns(StokerWarning, match="gave none of its 12 tensors"):
        load_weights(Model(), state, ignore="*")


@pytest.mark.filterwarnings("error")
def test_a_new_head_a_part_or_an_overlay_gets_no_warning(state):
    whole, fresh = VarBuilder.from_tensors(state), VarBuilder.fresh()
    head = VarBuilder.from_tensors({n: t for n, t in state.items() if n.startswith("head")})
    larger = nn.ModuleDict({"trunk": Trunk(), "new": nn.Linear(4, 1000)})
    assert len(load_weights(larger, whole.otherwise(fresh)).unused) == 2
    assert len(load_weights(nn.ModuleDict({"head": nn.Linear(4, 2)}), whole).unused) == 10
    for source in head.otherwise(fresh), head.otherwise(whole), whole.otherwise(head):
        assert "head.bias" in load_weights(Model(), source).loaded
