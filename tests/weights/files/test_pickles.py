"""Training checkpoints: tensors beside objects that only their own classes could rebuild."""

import argparse
import collections
import copyreg
import dataclasses
import enum
import functools
import os
import pickle
import random
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from stoker import limits
from stoker.errors import WeightsError
from stoker.weights import VarBuilder, load_weights
from tests.weights.files.handmade import bits


class Settings(dict):
    pass


class Steps(list):
    pass


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 0.1


@dataclasses.dataclass
class State:
    model: dict


def extras():
    parent = argparse.Namespace(lr=0.1)
    parent.child = argparse.Namespace(parent=parent)
    return {
        "args": parent,
        "best": np.float64(0.9),
        "rng": np.random.get_state(),
        "generator": np.random.default_rng(0),
        "labels": np.array(["a"]),
        "data": Path("data"),
        "counts": collections.defaultdict(list, {Mode.FAST: Steps([1, 2])}),
        "others": [Slotted(), functools.partial(max, 1), range(3), {1}, collections.deque([1])],
    }


def tensors():
    base = torch.arange(24.0).view(4, 6)
    marked = torch.ones(2)
    marked.note = "kept by torch.save"
    kinds = torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.int64
    return {str(kind)[6:]: base.to(kind) for kind in kinds} | {
        "whole": base,
        "view": base[1:, ::2].T,
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 3),
        "parameter": nn.Parameter(torch.rand(2)),
        "marked": marked,
        "conjugate": torch.tensor([1 + 2j]).conj(),
    }


def stored(path, prefix=""):
    vb = VarBuilder.open(path) / prefix
    return {name: bits(vb.get(name)) for name in vb.names()}


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_tensors_beside_settings_are_those_that_were_saved(tmp_path, options):
    saved = tensors()
    torch.save({"model": saved, **extras()}, tmp_path / "last.ckpt", **options)
    expected = {f"model.{name}": bits(tensor) for name, tensor in saved.items()}
    assert stored(tmp_path) == expected


@pytest.mark.parametrize("beside", [dict, extras])
def test_a_checkpoint_that_was_zipped_again_opens(tmp_path, beside):
    saved = tensors() | {"last": torch.rand(999)}
    torch.save({"model": saved, **beside()}, tmp_path / "a.pt")
    for method in zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED:
        path = tmp_path / f"{method}.pt"
        with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(path, "w", method) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        assert stored(path, "model") == {name: bits(tensor) for name, tensor in saved.items()}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_are_tensors_too(tmp_path, protocol):
    arrays = {"c": np.arange(6.0).reshape(2, 3), "big": np.arange(3, dtype=">i4")}
    arrays["fortran"] = np.asfortranarray(arrays["c"])
    torch.save(arrays, tmp_path / "w.pt", pickle_protocol=protocol)
    vb = VarBuilder.open(tmp_path)
    assert {n: vb.get(n).tolist() for n in vb.names()} == {n: a.tolist() for n, a in arrays.items()}


def network():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    return model


@pytest.mark.parametrize(
    "holder",
    [
        lambda model: model,
        lambda model: {"model": model, "epoch": np.int64(3)},
        lambda model: Settings(weights=Settings(model.state_dict())),
        lambda model: State(model.state_dict()),
        lambda model: {"state_dict": model.state_dict(), "hyper_parameters": {"net": network()}},
    ],
)
def test_tensors_inside_objects_load(tmp_path, holder):
    torch.save(holder(trained := network()), tmp_path / "w.pt")
    model = network()
    assert load_weights(model, tmp_path).unused == []
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_nothing_is_called_imported_or_allowed_for_later(tmp_path, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "my_settings.py").write_text("class Config: pass")
    monkeypatch.syspath_prepend(tmp_path)
    config = __import__("my_settings").Config()
    torch.save({"w": torch.ones(1), "x": MakesAFolder(), "config": config}, tmp_path / "w.pt")
    del sys.modules["my_settings"]
    allowed = set(torch.serialization.get_safe_globals())
    assert VarBuilder.open(tmp_path).names() == ["w"]
    assert not (tmp_path / "ran").exists()
    assert "my_settings" not in sys.modules
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_function_with_an_extension_code_is_not_called(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    copyreg.add_extension("os", "makedirs", 240)
    try:
        pickle.loads(pickle.dumps(os.makedirs))  # which puts it in pickle's cache
        torch.save({"w": torch.ones(1), "x": MakesAFolder()}, tmp_path / "w.pt")
        with pytest.raises(WeightsError, match="extension code"):
            VarBuilder.open(tmp_path)
    finally:
        copyreg.remove_extension("os", "makedirs", 240)
    assert not (tmp_path / "ran").exists()


def test_the_limits_hold_beside_objects(tmp_path, monkeypatch):
    deep = wide = {"w": torch.ones(1)}
    for _ in range(limits.PICKLE_DEPTH):
        deep = argparse.Namespace(inner=deep)
    for _ in range(20):
        wide = Settings(a=wide, b=wide)
    monkeypatch.setattr(limits, "PICKLE_ENTRIES", 1000)
    for name, content in ("deep.pt", deep), ("wide.pt", wide):
        torch.save(content, tmp_path / name)
        with pytest.raises(WeightsError, match="pass the limit"):
            VarBuilder.open(tmp_path / name)


def test_a_tensor_that_needs_its_class_stops_only_a_load_that_wants_it(tmp_path):
    content = {"weight": torch.ones(1, 1), "sparse": torch.eye(2).to_sparse(), **extras()}
    torch.save(content, tmp_path / "w.pt")
    assert load_weights(nn.Linear(1, 1, bias=False), tmp_path).unused == ["sparse"]
    with pytest.raises(WeightsError, match="sparse is a sparse tensor"):
        VarBuilder.open(tmp_path).get("sparse")


@pytest.mark.parametrize("beside", [dict, extras])
def test_a_flipped_bit_is_refused_when_its_tensor_is_read(tmp_path, beside):
    weight, path = torch.rand(64), tmp_path / "w.pt"
    torch.save({"weight": weight, "other": torch.ones(64)[3:5], **beside()}, path)
    content = bytearray(path.read_bytes())
    content[content.index(weight.numpy().tobytes()) + 9] ^= 1
    path.write_bytes(content)
    vb = VarBuilder.open(path)
    assert vb.get("other").tolist() == [1, 1]
    for _ in range(2):
        with pytest.raises(WeightsError, match=r"w\.pt: 'w/data/0' is damaged \(Bad CRC"):
            vb.get("weight")


def test_a_flipped_bit_in_the_pickle_is_refused_at_once(tmp_path):
    torch.save({"weight": torch.ones(1)}, path := tmp_path / "w.pt")
    path.write_bytes(path.read_bytes().replace(b"weight", b"veight"))
    with pytest.raises(WeightsError, match=r"'w/data\.pkl' is damaged"):
        VarBuilder.open(path)


def test_a_file_saved_without_crcs_opens(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(2), **extras()}, tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert VarBuilder.open(tmp_path).get("w").tolist() == [1, 1]


def test_random_damage_raises_nothing_but_a_weights_error(tmp_path):
    """The old format has no CRCs, so the damage reaches the pickle."""
    content = {"args": argparse.Namespace(lr=1), "w": torch.ones(2, 3), "a": np.ones(2)}
    torch.save(content, tmp_path / "w.pt", _use_new_zipfile_serialization=False)
    good, generator, refused = (tmp_path / "w.pt").read_bytes(), random.Random(0), 0
    for attempt in range(300):
        damaged = bytearray(good)
        damaged[generator.randrange(len(good))] = generator.randrange(256)
        (path := tmp_path / str(attempt)).write_bytes(damaged)
        try:
            stored(path)
        except WeightsError:
            refused += 1
    assert refused > 100
