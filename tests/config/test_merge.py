import copy
import json
import pickle

import pytest

from stoker import StokerWarning, load_config
from stoker.errors import ConfigError


def test_defaults_nest_and_merge_deeply_in_order(write):
    write("optim: {lr: 1, betas: [1, 2], eps: 1}\nname: root\n", "shared/root.yaml")
    write("defaults: [../shared/root]\noptim: {lr: 2}\nmodel: {width: 2}\n", "conf/base.yaml")
    write("defaults: tiny.yml\nmodel: {width: 3, depth: 3}\n", "conf/model/v1.5.yaml")
    write("model: {act: relu, depth: 0}\n", "conf/model/tiny.yml")
    main = write(
        "optim: {betas: [4]}\nmodel:\n  # width: 9\n"
        "defaults:\n  - base.yaml\n  - model: v1.5\n  - logger: null\n",
        "conf/main.yaml",
    )
    assert load_config(main) == {
        "optim": {"lr": 2, "betas": [4], "eps": 1},
        "name": "root",
        "model": {"width": 3, "depth": 3, "act": "relu"},
    }


def test_a_file_may_be_reached_twice_but_not_from_itself(write):
    write("x: 1\n", "base.yaml")
    write("defaults: [base.yaml]\n", "a.yaml")
    assert load_config(write("defaults: [a.yaml, base.yaml]\n")) == {"x": 1}
    write("x: 1\ndefaults:\n  - config.yaml\n", "base.yaml")
    cycle = "config.yaml -> a.yaml -> base.yaml -> config.yaml"
    with pytest.raises(ConfigError, match=f"^base.yaml, line 3: defaults form a cycle: {cycle}"):
        load_config("config.yaml")


def test_defaults_that_multiply_are_refused(write):
    for level in range(40):
        write(f"defaults: [f{level + 1}, f{level + 1}]\n", f"f{level}.yaml")
    write("x: 1\n", "f40.yaml")
    with pytest.raises(ConfigError, match=r"line 1: defaults may bring in at most 256 files"):
        load_config("f0.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a: 1\ndefaults:\n  - model: big\n",
            r"line 3: defaults: there is no file model.big\.yaml",
        ),
        ("defaults:\n  - [a]\n", "line 2: defaults: expected a path or `group: name`"),
        (f"defaults: [{'x' * 5000}]", "line 1: defaults: there is no file"),
        (r'defaults: ["~\0"]', "line 1: defaults: there is no file"),
    ],
    ids=["missing", "list", "long", "zero"],
)
def test_bad_defaults(write, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write(text))


def test_a_missing_config_lists_the_bundled_ones(write):
    with pytest.raises(ConfigError, match=r"nnue-dmo: no such config file.*nnue-demo"):
        load_config("nnue-dmo")


def test_overrides(write):
    name = write("optim: &o {lr: 1, eps: 2}\nother: *o\nlayers: [1, {w: 2}]\nids: {0: a}\n")
    overrides = ["optim.lr=3e-4", "layers.1.w=5", "ids.0=b", "a.b.c=[1, x]", "optim={wd: 1}"]
    overrides += ["glob=*.bin", "note=a: b #c=d", "text='007'", "none=", "optim.lr=4e-4"]
    assert load_config(name, *overrides) == {
        "optim": {"lr": 4e-4, "eps": 2, "wd": 1},
        "other": {"lr": 1, "eps": 2},
        "layers": [1, {"w": 5}],
        "ids": {0: "b"},
        "a": {"b": {"c": [1, "x"]}},
        "glob": "*.bin",
        "note": "a: b #c=d",
        "text": "007",
        "none": None,
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr", "expected KEY=VALUE"),
        ("a..b=1", "expected KEY=VALUE"),
        ("lr.x=1", "lr is 1, which has no 'x'"),
        ("layers.2=1", "layers is a list of 2, which has no '2'"),
        ("layers=[1", "not valid YAML"),
        ("defaults=[a]", "only a file can have defaults"),
        ("a." * 2000 + "b=1", "at most 32 parts"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_overrides(write, override, message):
    with pytest.raises(ConfigError, match=f"^override .*{message}"):
        load_config(write("lr: 1\nlayers: [1, 2]\n"), override)


def test_a_mistyped_override_warns_where_no_schema_can_refuse_it(write):
    name = write("optim: {momentum: 1}\n")
    with pytest.warns(StokerWarning, match=r"optim\.momentun is a new key.*optim\.momentum\?"):
        load_config(name, "optim.momentun=2")
    with pytest.warns(StokerWarning, match=r"optin is a new key\. Did you mean optim\?"):
        load_config(name, "optin.momentum=2")
    with pytest.warns(StokerWarning, match=r"optim\.momentun is a new key.*optim\.momentum\?"):
        load_config(name, "optim={momentun: 2}")


def test_an_override_that_lacks_its_section_warns(write, recwarn):
    name = write("optim: {lr: 1}\ndata: {seed: 1, run: 1}\n")
    load_config(name, "+lr=2", "seed=2", "run.keep=2", "data.lr=2")
    assert not recwarn
    with pytest.warns(StokerWarning, match=r"lr is a new key\. Did you mean optim\.lr\?"):
        load_config(name, "lr=2")


def test_free_form_config_is_a_dict_with_attributes(write):
    config = load_config(write("model: {heads: [{size: 2}]}\ndata: {copy: false, items: 3}\n"))
    assert config.model.heads[0].size == config["model"]["heads"][0]["size"] == 2
    assert config.data.copy is False
    assert dict(**config.data) == {"copy": False, "items": 3}
    config.model.depth = 4
    assert json.loads(json.dumps(config.model)) == {"heads": [{"size": 2}], "depth": 4}
    for clone in (copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert clone == config
        assert clone.data.items == 3
    with pytest.raises(AttributeError, match="Did you mean 'model'"):
        _ = config.modle


@pytest.mark.parametrize(
    ("defaults", "expected"),
    [("_self_, a, b", "abb"), ("a, _self_, b", "0bb"), ("a, b, _self_", "00b"), ("a, b", "00b")],
)
def test_self_places_the_file_among_its_defaults(write, defaults, expected):
    write("x: a\nz: a\n", "a.yaml")
    write("defaults: [a2, _self_]\ny: b\nz: b\n", "b.yaml")
    write("y: a\n", "a2.yaml")
    config = load_config(write(f"defaults: [{defaults}]\nx: '0'\ny: '0'\n"))
    assert config == dict(zip("xyz", expected, strict=True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prefix", ["--", "+", "++"])
def test_an_override_may_have_the_prefix_of_argparse_or_hydra(write, prefix):
    name = write("lr: 1\noptim: {eps: 1}\n--raw: 1\n")
    overrides = [f"{prefix}lr=-2", f"{prefix}optim.eps=3", f"{prefix}new=4", "--raw=5"]
    assert load_config(name, *overrides) == {"lr": -2, "optim": {"eps": 3}, "new": 4, "--raw": 5}


@pytest.mark.filterwarnings("error")
def test_a_key_added_with_a_plus_is_no_typo(write):
    name = write("batch_size: 1\n")
    assert load_config(name, "+batch_size2=2").batch_size2 == 2
    with pytest.warns(StokerWarning, match="Did you mean batch_size"):
        load_config(name, "--batch-size=2")


def test_a_scripts_run_is_not_taken_for_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"a folder with no config\.yaml.*start that script"):
        load_config(tmp_path)
