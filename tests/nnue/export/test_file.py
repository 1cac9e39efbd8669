import json
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from stoker.errors import WeightsError
from stoker.nnue.export.choice import Constants
from stoker.nnue.export.file import Description, read_description, read_net, write_net
from stoker.nnue.export.net import quantise
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import features_of
from tests.nnue.export.nets import ARCHITECTURES, random_net, random_weights

FIXTURES = Path(__file__).parent / "fixtures"
DEFAULT = Description(Architecture(), Constants())


@pytest.fixture
def path(tmp_path):
    write_net(random_net(Architecture(32)), tmp_path / "net.bin")
    return tmp_path / "net.bin"


def test_bytes_are_in_the_bullet_layout(tmp_path):
    weights = random_weights(Architecture(32))
    write_net(quantise(weights, Architecture(32), Constants()), tmp_path / "net.bin")
    factors = {
        "input.weight": 255,
        "input.bias": 255,
        "layers.0.weight": 64,
        "layers.0.bias": 16320,
    }
    values = [round(float(w) * factor) for n, factor in factors.items() for w in weights[n].flat]
    content = (tmp_path / "net.bin").read_bytes()
    assert len(content) == 49_408
    assert content == struct.pack(f"<{len(values)}h", *values) + (b"bullet" * 11)[:62]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_net_is_read_back_by_stoker_and_from_its_json_alone(name, tmp_path):
    net, path = random_net(ARCHITECTURES[name], Constants(181, 100, 512, 300)), tmp_path / "a.nnue"
    write_net(net, path)
    read = read_net(path, read_description(path))
    assert (read.architecture, read.constants) == (net.architecture, net.constants)
    described = json.loads((tmp_path / "a.nnue.json").read_text())
    assert described["bytes"] == path.stat().st_size
    assert [array["name"] for array in described["arrays"]] == list(net.arrays)
    for array in described["arrays"]:
        found = np.fromfile(path, "<i2", np.prod(array["shape"]), offset=array["offset"])
        assert np.array_equal(found.reshape(array["shape"]), net.arrays[array["name"]])
        assert np.array_equal(read.arrays[array["name"]], net.arrays[array["name"]])


@pytest.mark.parametrize("hidden", [8, 24, 1024, 4096])
@pytest.mark.parametrize("form", ["padded", "bare", "with a header"])
def test_hidden_size_follows_from_the_length(hidden, form, tmp_path):
    content = struct.pack("<h", 7) * (771 * hidden + 1)
    content += b"" if form == "bare" else bytes(-len(content) % 64)
    header = b"CBNF".ljust(64, b"\0") if form == "with a header" else b""
    (tmp_path / "net").write_bytes(header + content)
    net = read_net(tmp_path / "net", DEFAULT)
    assert net.architecture.hidden == hidden
    assert all((values == 7).all() for values in net.arrays.values())


@pytest.mark.parametrize("size", [0, 1, 49_345, 49_400, 49_409, 30_000])
def test_a_cut_net_is_refused(size, tmp_path):
    (tmp_path / "net").write_bytes(bytes(size))
    with pytest.raises(WeightsError, match=f"no hidden size gives {size:,} bytes"):
        read_net(tmp_path / "net", DEFAULT)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "games").open("wb") as file:
        file.truncate(1 << 32)
    with pytest.raises(WeightsError, match="found 4,294,967,296"):
        read_net(tmp_path / "games", DEFAULT)


def test_forgotten_buckets_are_suggested(tmp_path):
    write_net(random_net(replace(ARCHITECTURES["buckets"], hidden=64)), tmp_path / "net")
    with pytest.raises(WeightsError, match="hidden 64 with 4 king buckets and 8 output buckets"):
        read_net(tmp_path / "net", DEFAULT)


def test_the_json_of_another_net_is_noticed(path):
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(WeightsError, match="checksum"):
        read_net(path, read_description(path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "format version 3.*Upgrade"),
        ('"version": 1,', "", "expected a version"),
        ('"screlu"', '"tanh"', r"architecture\.activation"),
        ('"hidden": 32', '"hidden": 33', "multiple of 8"),
        ('"qa": 255', '"qa": 0', "qa must be"),
        ('"version"', "version", "expected JSON.*line 2"),
        ("{", "[" * 10_000, "expected JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_json_file_gets_one_message(path, old, new, message):
    described = path.with_name("net.bin.json")
    described.write_text(described.read_text().replace(old, new))
    with pytest.raises(WeightsError, match=rf"net\.bin\.json.*{message}"):
        read_description(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_by_a_windows_editor_reads_the_same(path, encoding):
    expected, described = read_description(path), path.with_name("net.bin.json")
    described.write_text(described.read_text(), encoding, newline="\r\n")
    assert read_description(path) == expected


def test_a_version_1_net_evaluates_as_it_always_did():
    path = FIXTURES / "version1.bin"
    net = read_net(path, read_description(path))
    assert net.architecture == Architecture(8, "screlu", True, None, 2, True, (4, 4))
    for line in (FIXTURES / "version1.evals").read_text().splitlines():
        assert net.evaluator()(*features_of(line)) == int(line.split("|")[1])


def test_a_version_2_net_evaluates_as_it_always_did():
    path = FIXTURES / "version2.bin"
    net = read_net(path, read_description(path))
    assert (net.layout.arithmetic, net.architecture.skip) == ("integer-tail", "neuron")
    for line in (FIXTURES / "version2.evals").read_text().splitlines():
        assert net.evaluator()(*features_of(line)) == int(line.split("|")[1])
