import math
import tracemalloc

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker import limits, load_config
from stoker.config import FreeForm, yaml_io
from stoker.errors import ConfigError


@pytest.fixture(params=["libyaml", "python"])
def parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(yaml_io, "_Parser", yaml.SafeLoader)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E5", 100000.0),
        ("-.5", -0.5),
        ("010", 10),
        ("1_000_000", 1000000),
        ("0x1F", 31),
        ("-.inf", -math.inf),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("1.2.3", "1.2.3"),
        ("No", False),
        ("TRUE", True),
        ("~", None),
        ("'1e-3'", "1e-3"),
        ("!!str 5", "5"),
        ("!!float 5", 5.0),
        ("9" * 5000, "9" * 5000),
    ],
    ids=lambda value: str(value)[:12],
)
def test_scalars_read_as_people_mean_them(write, text, value):
    found = load_config(write(f"key: {text}\n")).key
    assert (found, type(found)) == (value, type(value))


def test_anchors_merges_and_blocks_read_as_in_pyyaml(write, parser):
    text = """\
---
small: &small {width: 8, depth: 2}
wide: &wide {width: 64, heads: [1, 2]}
model:
  depth: 3
  <<: [*wide, *small]
copy: *small
classes: {0: cat, 1: dog}
note: |
  two
  \tlines
"""
    assert load_config(write(text)) == yaml.safe_load(text)


@pytest.mark.parametrize(
    "content",
    [
        b"a:\r\n  b: caf\xc3\xa9\r\n",
        b"\xef\xbb\xbfa:\n  b: caf\xc3\xa9",
        "a:\n  b: café\n".encode("utf-16"),
        b"a:\n  b: caf\xe9\n",
        b"\n\t\na:\n\t# a note\n  b: caf\xc3\xa9  \n \t\n---\n",
    ],
    ids=["crlf", "bom", "utf-16", "windows-1252", "stray-tabs"],
)
def test_files_as_people_save_them(write, content):
    assert load_config(write(content)) == {"a": {"b": "café"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3\n", "line 3: duplicate key 'a'. The first is on line 1"),
        ("a:\n  b: {c: 1, c: 2}\n", "line 2: duplicate key 'c'"),
        ("a:\n\tb: 1\n", "line 2: found a tab"),
        ("a:\n  b: 1\n\tc: 1\n", "line 3: found a tab"),
        ("a:\n\u00a0\u00a0b: 1\n", r"line 2: expected a plain space, found U\+00A0"),
        ("a:\n  b:\u00a01\n", r"line 2: expected a plain space, found U\+00A0"),
        ("```yaml\na: 1\n```\n", "line 1: not valid YAML"),
        ("a: [1, 2\nb: 3\n", "line 2: not valid YAML.*from line 1"),
        ('a: 1\nb: "C:\\data\\x"\n', "line 2: .*single quotes"),
        ("a: !!python/object/apply:print [x]\n", "line 1: a config holds only plain data"),
        ("a: &loop [*loop]\n", r"line 1: \*loop names no value"),
        ("a: 1\n---\nb: 2\n", "line 3: a second document"),
        ("a: 1\nb: \x07\n", r"line 2: expected text, found the character '\\x07'"),
        ("a: 1\nb: \0\n", "line 2: expected text"),
        ("? [a]\n: 1\n", "line 1: expected a key"),
        ("<<: 3\n", "line 1: <<: expected a section"),
        ("- a\n- b\n", "expected `key: value` lines, found a list of 2"),
    ],
)
def test_mistakes_name_the_file_and_line(write, parser, text, message):
    with pytest.raises(ConfigError, match=f"^config.yaml.*{message}"):
        load_config(write(text))


def bomb(link):
    levels = [f"l{n}: &l{n} {link.replace('X', f'*l{n - 1}')}" for n in range(1, 40)]
    return "\n".join(["l0: &l0 {a: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (bomb("[X, X, X, X, X, X, X, X, X]"), "line 6: .*100,000 keys and values"),
        (bomb("{<<: [X, X], p: X, q: X}"), r"line \d+: .*100,000 keys and values"),
        (bomb("[X]"), r"line \d+: .*nested at most 32"),
        ("a: " + "[" * 100_000, "line 1: .*nest"),
        (("# " + "x" * 1000 + "\n") * 3000, r"line \d+: .*at most 1,048,576 bytes"),
        (f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 1000}]", "line 2: .*at most 1,048,576 bytes"),
    ],
    ids=["aliases", "merges", "deep-aliases", "deep", "long", "long-aliases"],
)
def test_input_past_the_limits_is_refused_in_little_memory(write, text, message):
    name = write(text)
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=message):
            load_config(name)
        assert tracemalloc.get_traced_memory()[1] < 10 * limits.CONFIG_BYTES
    finally:
        tracemalloc.stop()


TRICKY = st.sampled_from(["1e-3", "010", "no", "null", "", " a", "<<", "a: b", "*.bin", "0o7"])
TEXT = TRICKY | st.text(max_size=6)
KEYS = TEXT.filter(lambda key: key != "<<")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(VALUES)
@settings(deadline=None, max_examples=150, database=None)
def test_what_is_written_reads_back_the_same(value):
    text = yaml_io.to_yaml({"key": value})
    root = yaml_io.YamlReader().read_text(text, yaml_io.Origin("text", None))
    assert FreeForm.of(root) == {"key": value}
    assert "\x1b" not in text
