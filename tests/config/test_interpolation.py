from enum import Enum
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from stoker import StokerWarning, load_config
from stoker.config.yaml_io import to_yaml
from stoker.errors import ConfigError
from stoker.run.schema import InputPath, RecipeConfig, Section

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
examples = settings(
    max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)

VALUES = {
    "n": 7,
    "x": 0.001,
    "flag": True,
    "none": None,
    "word": "n",
    "index": 1,
    "marks": "a\\${n}\\",
    "items": [3, "four", {"deep": 1e20}],
    "ids": {0: "zero", "a-b": "${..n}", "c.d": 2},
    "alias": "${ids}",
}
PATHS = [
    *["n", "x", "flag", "none", "word", "marks", "items", "items.0", "items[1]", "items[2].deep"],
    *["[items][2][deep]", "items.-1.deep", "ids.0", "ids.a-b", "alias.a-b", r"ids.c\.d", " n "],
    *["${word}", "items.${index}", "items[${index}]", "..n", ".near", "..ids.0", "section.near"],
]
key_references = st.sampled_from(PATHS).map("${{{}}}".format)
plain = st.text("ab1 /\\$}:,'\"é", max_size=4)
backslashes = st.sampled_from(["", "", "", "\\", "\\\\", "\\\\\\"])


def joined(*parts, **sizes):
    return st.lists(st.one_of(*parts), **sizes).map("".join)


numbers = ["1", "007", "1_0", "-2", "1e-3", ".5", "5.", "inf", "NaN", "null", "TRUE", "no"]
words = st.sampled_from(
    [*numbers, "a", "/b", "x:y", "*", "\\,", "\\\\", "\\b", "\\}", "$", "${n}", "${none}"]
)
quoted = st.builds(
    "{0}{1}{0}".format,
    st.sampled_from("'\""),
    joined(st.sampled_from(["a", " ", ",", "}", "\\'\\\"", "\\\\", "\\${n}", "${n}"]), max_size=3),
)
unquoted = joined(words, st.just(" "), min_size=1, max_size=3).filter(str.strip)
variables = st.builds(
    "${{oc.env:{}{}}}".format,
    st.sampled_from(["STOKER_SET", "STOKER_UNSET", " STOKER_UNSET ", "'STOKER_SET'"]),
    st.just("") | st.builds(",{}".format, unquoted | quoted),
)
references = st.builds(str.__add__, backslashes, key_references | variables)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("STOKER_SET", "12${n}")
    monkeypatch.delenv("STOKER_UNSET", raising=False)


def assert_like_omegaconf(write, *layers):
    """Both give the same values of the same types, or else stoker too has something to say."""
    names = [write(yaml.safe_dump(layer), f"layer{n}.yaml") for n, layer in enumerate(layers)]
    main = write(f"defaults: [{', '.join(names)}]")
    try:
        expected = OmegaConf.to_container(OmegaConf.merge(*layers), resolve=True)
    except (OmegaConfBaseException, RecursionError):
        with pytest.raises((ConfigError, StokerWarning)):
            load_config(main)
        return
    found = yaml.safe_load(yaml.safe_dump(load_config(main, schema=Anything).model_dump()))
    assert yaml.safe_dump(found) == yaml.safe_dump(expected)


class Anything(BaseModel, extra="allow"):
    def model_dump(self):
        return as_plain(self.model_extra)


def as_plain(value):
    if isinstance(value, dict):
        return {key: as_plain(value[key]) for key in value}
    if isinstance(value, list):
        return list(map(as_plain, value))
    return "".join(value) if isinstance(value, str) else value


@examples
@given(joined(plain, references, references, min_size=1, max_size=4))
def test_text_is_resolved_as_omegaconf_does(write, text):
    assert_like_omegaconf(write, VALUES | {"section": {"near": "${n}", "text": text}})


@examples
@given(st.builds("${{oc.env:STOKER_UNSET,{}}}".format, unquoted | quoted))
def test_the_default_of_a_variable_is_read_as_omegaconf_does(write, text):
    assert_like_omegaconf(write, {"n": 7, "none": None, "text": text})


@pytest.mark.parametrize("path", PATHS)
def test_each_form_of_path_resolves(write, path):
    config = VALUES | {"section": {"near": "${n}", "it": f"${{{path}}}"}}
    expected = OmegaConf.to_container(OmegaConf.create(config), resolve=True)
    assert load_config(write(yaml.safe_dump(config))) == expected


names = st.sampled_from("abc")
links = st.builds(
    "${{{}{}}}".format,
    st.sampled_from(["", "", "", ".", ".."]),
    st.lists(names, min_size=1, max_size=2).map(".".join),
)
leaves = st.integers(0, 9) | st.integers(0, 9) | links
sections = st.fixed_dictionaries({"a": leaves, "b": leaves, "c": leaves})
trees = st.fixed_dictionaries(dict.fromkeys("abc", sections | sections | leaves))


@examples
@given(trees, st.dictionaries(names, leaves | st.dictionaries(names, leaves), max_size=1))
@example({"a": {"a": 1, "b": "${.a}"}, "b": "${a}"}, {"b": {"a": 2}})
@example({"a": {"a": 1, "b": "${b.a}"}, "b": "${a}"}, {})
@example({"a": 1, "b": "${a}"}, {"a": 2})
@example({"a": {"a": 1}, "b": "${a}"}, {"a": {"a": 2}, "b": {"c": 3}})
@example({"a": {"a": 1}, "b": "${c}", "c": {"a": 2}}, {"b": {"b": 3}, "c": {"a": 4}})
@example({"a": "${c}", "b": {"a": 1}, "c": "${b}"}, {"a": {"c": 3}, "b": {"a": 2}, "c": {"c": 4}})
@example({"a": "${oc.env:STOKER_UNSET}"}, {"a": {"b": 1}})
def test_layers_and_cycles_are_resolved_as_omegaconf_does(write, first, second):
    assert_like_omegaconf(write, first, second)


@examples
@given(st.lists(st.text("\\${}a.", max_size=8) | references, max_size=3))
def test_what_is_written_reads_back_the_same(write, texts):
    config = {"a": 1, "texts": texts, "${a}": {"first": "".join(texts)}}
    assert load_config(write(to_yaml(config))) == config


def test_overrides_come_first_and_may_refer(write):
    name = write("a: {x: 1, y: 2}\nb: ${a}\nlist: [1, 2]\ncopy: ${list}\nname: x${a.x}\n")
    assert load_config(name, "a.x=5", "b.y=${a.x}", "copy.0=9", "more=['${name}']") == {
        "a": {"x": 5, "y": 2},
        "b": {"x": 5, "y": 5},
        "list": [1, 2],
        "copy": [9, 2],
        "name": "x5",
        "more": ["x5"],
    }


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("${model.hiden}", r"names no key \(did you mean hidden\?\)"),
        ("${STOKER_SET}", r"names no key \(the environment variable is \$\{oc.env:STOKER_SET\}"),
        ("${model.hidden.x}", "names no key"),
        ("${...model}", "names no key"),
        ("${x.${model.hidden}}", "names no key"),
        ("${now:%Y-%m-%d}", "has the form of a resolver of Hydra"),
        ("${eval:'${model.hidden}*2'}", "has the form of a resolver of Hydra"),
        ("${}", "is not of the form"),
        ("${a + b}", "is not of the form"),
        ("${model.hidden", "is not of the form"),
        ("${oc.env:A,'b}", "lacks a closing quote"),
    ],
)
def test_what_names_no_key_stays_text_with_a_warning(write, text, reason):
    name = write(f"model: {{hidden: 8}}\nnote: h${{model.hidden}} {text}\n")
    with pytest.warns(StokerWarning, match=f"^config.yaml, line 2: .* {reason}.* stays text"):
        assert load_config(name).note == f"h8 {text}"


def test_many_warnings_are_counted(write):
    with pytest.warns(StokerWarning) as said:
        load_config(write("".join(f"k{n}: ${{no}}\n" for n in range(100))))
    assert len(said) == 6
    assert "95 more" in str(said[-1].message)


def doubling(template, levels=40):
    return "k0: abc\n" + "".join(f"k{n + 1}: {template.format(n)}\n" for n in range(levels))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: ${oc.env:STOKER_UNSET}", "line 2: the environment variable STOKER_UNSET is not"),
        ("a: ${b}\nb: x${c}\nc: ${a}", r"line 1: \$\{...\} forms a cycle: a -> b -> c -> a"),
        ("a:\n  x: 1\n  b: ${a}", "line 3: .* forms a cycle"),
        ("a:\n  x: 1\n  b: x${a}", "line .: .* forms a cycle"),
        (doubling("${{k{0}}}${{k{0}}}"), "line 1.: .* at most 1,048,576 bytes"),
        (doubling("['${{k{0}}}', '${{k{0}}}']"), "line 1.: .* at most 100,000 keys and values"),
        (doubling("['${{k{0}}}']"), "line 33: a config may be nested at most 32 deep"),
        (f"a: {'x' * 100_000}\nb: [{', '.join([repr('${a}')] * 20)}]", "line 2: .* bytes in all"),
        ("".join(f"k{n}: ${{k{n + 1}}}\n" for n in range(2000)), "at most 100 levels"),
        ("a: " + "${" * 100_000, "line 1: .* at most 100 levels"),
        ("a: " + "${oc.env:A,'" * 10_000, "line 1: .* at most 100 levels"),
        ("a: " + "${oc.env:A," * 10_000, "line 1: .* at most 100 levels"),
    ],
    ids=lambda value: value[:16],
)
def test_errors_name_the_line(write, text, message):
    with pytest.raises(ConfigError, match=f"^config.yaml, .*{message}"):
        load_config(write(text))


def test_copies_that_overrides_make_are_within_the_limits(write):
    name = write("k0: {v: 0}\n" + doubling("{{a: '${{k{0}}}', b: '${{k{0}}}'}}").partition("\n")[2])
    with pytest.raises(ConfigError, match="at most 100,000 keys and values"):
        load_config(name, *(f"k{n}.{side}.v=1" for n in range(1, 41) for side in "ab"))


def test_copies_that_layers_make_are_within_the_limits(write):
    write(
        f"a: {{text: {'x' * 100_000}}}\n" + "".join(f"b{n}: ${{a}}\n" for n in range(20)), "a.yaml"
    )
    name = write("defaults: [a]\n" + "".join(f"b{n}: {{more: 1}}\n" for n in range(20)))
    with pytest.raises(ConfigError, match=r"^a.yaml, line 12: .* bytes in all"):
        load_config(name)


class Size(Enum):
    SMALL = "small"


class Shape(Section):
    size: Size = Size.SMALL
    widths: tuple[int, ...] = (4, 8)


class Job(RecipeConfig):
    shape: Shape = Shape(widths=(16, 32))
    name: str = ""
    count: int = 0
    root: str = ""
    files: tuple[InputPath, ...] = ()


JOB = "recipe: x\ntrain: {steps: 5}\n"


def test_a_schema_checks_the_result_where_the_reference_is(write):
    with pytest.raises(ConfigError, match="line 4: count: expected a whole number, found 'a'"):
        load_config(write(JOB + "name: a\ncount: ${name}\n"), schema=Job)
    name = write(JOB + "name: ${train.steps}\ncount: ${oc.env:STOKER_UNSET,3}\n")
    job = load_config(name, schema=Job)
    assert (job.name, job.count) == ("5", 3)


def test_a_reference_may_name_a_default_of_the_schema(write):
    name = write(JOB + "name: ${seed} ${optim.lr} ${optim.eps} ${shape.size} ${shape.widths[1]}")
    assert load_config(name, "optim.lr=2", schema=Job).name == "0 2 1e-08 small 32"


def test_a_reference_never_gives_a_default_that_the_config_replaced(write):
    name = write(JOB + "name: ${shape.widths[1]}")
    job = load_config(name, "shape.size=small", schema=Job)
    assert job.name == str(job.shape.widths[1]) == "8"
    with pytest.warns(StokerWarning, match="names no key"):
        assert load_config(name, "shape.widths=[2]", schema=Job).name == "${shape.widths[1]}"


@pytest.mark.parametrize(
    ("root", "path", "expected"),
    [
        ("data/", "${root}x", "base/data/x"),
        ("data/games", "${root}.bf", "base/data/games.bf"),
        ("data", "${oc.env:STOKER_UNSET,${root}}/x", "base/data/x"),
        ("data", "${oc.env:STOKER_UNSET,${root}/x}", "base/data/x"),
        ("data", "${oc.env:STOKER_UNSET,'${root}/x'}", "base/data/x"),
        ("data", "${oc.env:STOKER_UNSET,x/${root}}", "conf/x/data"),
    ],
)
def test_a_folder_of_another_file_starts_there_in_any_spelling(write, root, path, expected):
    write(JOB + f"root: {root}\n", "base/base.yaml")
    name = write(f"defaults: [../base/base]\nfiles:\n- {path}", "conf/job.yaml")
    assert load_config(name, schema=Job).files == (Path(expected).absolute(),)


def test_a_path_starts_where_its_first_folder_was_written(write):
    write(JOB + "root: data\nname: a\n", "base/base.yaml")
    files = "files: ['${root}', '${root}/x', 'x/${name}', '${name}.bf', '${seed}/x']"
    name = write(f"defaults: [../base/base]\n{files}", "conf/job.yaml")
    expected = ["base/data", "base/data/x", "conf/x/a", "conf/a.bf", "conf/0/x"]
    assert load_config(name, schema=Job).files == tuple(Path(each).absolute() for each in expected)
    assert load_config(name, "root=mine", schema=Job).files[1] == Path("mine/x").absolute()
