import json
import math
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from stoker.errors import CheckpointError
from stoker.run.checkpoint.format import read_checkpoint, write_json_files
from stoker.run.checkpoint.serialize import Packer, same_state, unpack
from stoker.run.checkpoint.writer import TensorWriter

GRID = torch.arange(24.0).reshape(1, 2, 3, 4)
VALUES = [
    [None, True, 1 << 130, -0.0, 0.1, math.inf, -math.inf, math.nan, 1 - 2j, "é\ud800", b"\0\xff"],
    {1: "int", "1": "text", (1, 2): "tuple", None: "none", 0.5: "float"},
    {"$": "tensor", "name": "not a tag"},
    [(), (1, [2, (3,)]), {1}, frozenset("a"), deque([1, 2], maxlen=5), torch.Size([2, 3])],
    [
        Counter({30: 1, 80: 2}),
        OrderedDict(b=1, a=2),
        Path("a/b"),
        torch.bfloat16,
        torch.device("cpu"),
    ],
    [np.float64(0.1), np.int8(-3), np.bool_(True), np.str_("ab"), np.str_(""), np.array(5)],
    [np.arange(6, dtype=">u4").reshape(2, 3).T, np.empty((0, 3)), np.array(["2020"], "M8[D]")],
    [GRID, GRID, GRID[0, 1], GRID.mT, GRID[..., ::2], torch.ones(1).expand(4), torch.empty(0, 2)],
    [GRID.to(dtype) for dtype in (torch.bool, torch.uint8, torch.bfloat16, torch.complex128)],
    [torch.tensor(3), GRID.to_sparse(), GRID.to(torch.float8_e4m3fn), GRID.cfloat().conj()],
    {"a/b": GRID + 1, "a": {"b": GRID + 2}},
]


def through_a_file(value, folder):
    packer = Packer()
    state = json.dumps(packer.pack(value, "value"))
    (writer := TensorWriter(folder, 0, packer.tensors, {}, None)).finish()
    write_json_files(folder, state, writer.checksums, writer.weight_map)
    load_file(folder / "tensors.safetensors")  # the library accepts it
    checkpoint = read_checkpoint(folder)
    json.loads((checkpoint.path / "state.json").read_text(), parse_constant=pytest.fail)
    return unpack(checkpoint.state, checkpoint.tensors, torch.device("cpu"))


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_values_come_back_with_their_types(tmp_path, value):
    assert repr(through_a_file(value, tmp_path)) == repr(value)


def test_tied_tensors_are_stored_once_and_come_back_apart(tmp_path):
    packer = Packer()
    packer.pack({"embedding": GRID, "head": GRID.detach()}, "model")
    assert list(packer.tensors) == ["model/embedding"]
    first, second = through_a_file([GRID, GRID], tmp_path)
    assert first.data_ptr() != second.data_ptr()


def test_a_tensor_keeps_its_memory_format(tmp_path):
    weight = GRID.contiguous(memory_format=torch.channels_last)
    assert through_a_file(weight, tmp_path).stride() == weight.stride()


def test_only_tensors_from_a_device_go_to_the_runs_device():
    packer = Packer()
    tree = packer.pack([GRID, GRID], "value")
    tree[1]["on_cpu"] = False
    places = [each.device.type for each in unpack(tree, packer.tensors, torch.device("meta"))]
    assert places == ["cpu", "meta"]


@pytest.mark.parametrize(
    "value", [print, object(), np.array([print]), GRID.to("meta")], ids=range(4)
)
def test_what_would_need_pickle_is_refused_by_its_path(value):
    with pytest.raises(CheckpointError, match=r"thing/hooks/0: can't save"):
        Packer().pack({"hooks": [value]}, "thing")


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_a_state_is_the_same_after_a_save_and_a_load(tmp_path, value):
    assert same_state(through_a_file(value, tmp_path), value)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.tensor(0.0), torch.tensor(-0.0)),
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
        (torch.zeros(2), torch.zeros(1, 2)),
        (np.arange(3), np.arange(1, 4)),
        ({"a": 1}, {"a": 1.0}),
        ({"a": 1}, {"b": 1}),
        ([1], [1, 2]),
        ([1], (1,)),
        (print, print),
    ],
    ids=range(9),
)
def test_states_differ_by_any_bit_type_or_key(first, second):
    assert not same_state(first, second)
