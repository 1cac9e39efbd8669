"""Every kind of source, and every kind of damage to one."""

import io
import json
import os
import pickle
import random
import shutil
import zipfile

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save, save_file

from stoker import limits
from stoker.errors import WeightsError
from stoker.weights import VarBuilder
from tests.weights.files.handmade import entry, raw_file

TENSORS = {"a.weight": torch.arange(6.0).view(2, 3), "b": torch.tensor([1, 2])}
GOOD = save(TENSORS)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def contents(vb):
    return {name: vb.get(name).tolist() for name in vb.names()}


EXPECTED = {name: tensor.tolist() for name, tensor in TENSORS.items()}


def saved_by(write, *args, **kwargs):
    buffer = io.BytesIO()
    write(buffer, *args, **kwargs)
    return buffer.getvalue()


def pickled(content, **kwargs):
    return saved_by(lambda buffer: torch.save(content, buffer, **kwargs))


def write_shards(folder, stem="model", suffix=".safetensors", write=save_file):
    weight_map = {name: f"{stem}-0000{n}-of-00002{suffix}" for n, name in enumerate(TENSORS, 1)}
    for name, shard in weight_map.items():
        write({name: TENSORS[name]}, folder / shard)
    index = folder / f"{stem}{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    return index, [folder / shard for shard in weight_map.values()]


FILES = {
    "model.safetensors": GOOD,
    "W.PT": pickled(TENSORS),
    "old.bin": pickled(TENSORS, _use_new_zipfile_serialization=False),
    "nested.pth": pickled({"a": {"weight": TENSORS["a.weight"]}, "b": TENSORS["b"], "epoch": 3}),
    "w.npz": saved_by(np.savez_compressed, ids=np.array(["x"]), **TENSORS),
    "misnamed.bin": GOOD,
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_opens_by_itself_or_by_its_folder(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    (tmp_path / f"._{name}").write_bytes(b"what macOS leaves beside a file")
    assert contents(VarBuilder.open(str(tmp_path / name))) == EXPECTED
    assert contents(VarBuilder.open(tmp_path)) == EXPECTED


@pytest.mark.parametrize("kind", [(), ("pytorch_model", ".bin", torch.save)])
def test_shards_open_by_index_folder_or_list(tmp_path, kind):
    index, shards = write_shards(tmp_path, *kind)
    index.write_bytes(b"\xef\xbb\xbf" + b"\r\n" * 20 + index.read_bytes())
    torch.save({"unrelated": torch.ones(1)}, tmp_path / "training_args.bin")
    for location in index, tmp_path, shards, tmp_path.glob("*-of-*"):
        assert contents(VarBuilder.open(location)) == EXPECTED


def test_the_index_decides_between_two_shards_and_nothing_else_does(tmp_path):
    index, shards = write_shards(tmp_path)
    save_file(TENSORS | {"a.weight": torch.zeros(2, 3)}, shards[1])
    assert contents(VarBuilder.open(tmp_path)) == EXPECTED
    index.unlink()
    with pytest.raises(WeightsError, match=r"'a.weight' is in both .*00001.* and .*00002"):
        VarBuilder.open(tmp_path)


def test_a_missing_shard_is_named_with_or_without_an_index(tmp_path):
    index, shards = write_shards(tmp_path)
    for gone in shards[1], index:
        gone.unlink()
        with pytest.raises(WeightsError, match=f"missing shard {shards[1].name}"):
            VarBuilder.open(tmp_path)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        *(
            ({"weight_map": {"b": shard}}, "points outside its folder")
            for shard in ("../w.safetensors", "a/../../w", "/w", "C:w", "..\\w", "w\0")
        ),
        ({"weight_map": {"c": "w.safetensors"}}, "puts 'c' in .* which doesn't hold it"),
        ({"weight_map": {"b": 3}}, "should map strings to strings"),
        ({"hidden_size": 3}, "expected an index with a weight_map"),
        ([], "expected a JSON object"),
        (POINTER, "Git LFS pointer"),
    ],
)
def test_a_bad_index_is_explained(tmp_path, index, message):
    (tmp_path / "w.safetensors").write_bytes(GOOD)
    path = tmp_path / "model.safetensors.index.json"
    path.write_bytes(index if isinstance(index, bytes) else json.dumps(index).encode())
    with pytest.raises(WeightsError, match=message) as error:
        VarBuilder.open(tmp_path)
    assert str(path) in str(error.value)


def holding_itself():
    content = {"w": torch.ones(1)}
    content["a"] = content["b"] = content
    return content


DAMAGED = {
    "Git LFS pointer": POINTER,
    "an HTML page": b"\n <!DOCTYPE html><html></html>",
    "is empty": b"",
    "GGUF": b"GGUF\x03\0\0\0" + bytes(20),
    "starts with b'Entry not found'": b"Entry not found",
    "expected at least 8 bytes, found 5": GOOD[:5],
    "for the header alone, found 20": GOOD[:20],
    f"cut short: expected {len(GOOD)} bytes, found {len(GOOD) - 1}": GOOD[:-1],
    f"after its last tensor: expected {len(GOOD)} bytes": GOOD + b"\n",
    "past the limit of 100,000,000": (limits.HEADER_BYTES + 1).to_bytes(8, "little") + b"{}",
    "not valid JSON": raw_file('{"a":' + "[" * 200_000),
    "lists 'a' twice": raw_file('{"a": 1, "a": 2}'),
    "should have dtype, shape": raw_file({"a": {"dtype": "F32"}}),
    "dtype 'F6_E2M3'": raw_file({"a": entry([4], 0, 3, "F6_E2M3")}, bytes(3)),
    "impossible shape": raw_file({"a": entry([0, 1 << 70], 0, 0)}),
    "even last size": raw_file({"a": entry([2, 3], 0, 3, "F4")}, bytes(3)),
    "'a' and 'b' overlap": raw_file({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}, bytes(12)),
    "out of range: float32": raw_file({"a": entry([2], 0, 800)}, bytes(8)),
    "out of range: expected it at": raw_file({"a": entry([2], 800, 808)}, bytes(8)),
    "format 2, .* Upgrade": raw_file({"__metadata__": {"stoker.ties": '{"version": 2}'}}),
    "expected a zip directory": FILES["W.PT"][:-40],
    "cut short, damaged": FILES["old.bin"][:-9],
    "found a list": pickled([torch.ones(1)]),
    "pass the limit of 32 levels": pickled(holding_itself()),
    "'a' is a pickle": saved_by(np.savez, a=np.array([{}])),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_gets_its_own_message_with_the_path(tmp_path, monkeypatch, message):
    monkeypatch.setattr(limits, "PICKLE_ENTRIES", 1000)
    path = tmp_path / "model.safetensors"
    path.write_bytes(DAMAGED[message])
    with pytest.raises(WeightsError, match=message) as error:
        VarBuilder.open(path)
    assert str(path) in str(error.value)


@pytest.mark.parametrize("name", ["model.safetensors", "w.npz", "W.PT"])
def test_random_damage_raises_nothing_but_a_weights_error(tmp_path, name):
    generator, refused = random.Random(0), 0
    for attempt in range(120):
        content = bytearray(FILES[name])
        content[generator.randrange(len(content))] = generator.choice(b'\0\xff-19"[e.')
        path = tmp_path / str(attempt)
        path.write_bytes(content)
        try:
            contents(VarBuilder.open(path))
        except WeightsError:
            refused += 1
    assert refused > 10


def test_an_archive_in_a_buffer_is_named():
    with pytest.raises(WeightsError, match="found a zip archive"):
        VarBuilder.from_bytes(FILES["W.PT"])


def test_an_array_cannot_claim_more_than_its_file_holds(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("w.npy", saved_by(np.lib.format.write_array_header_1_0, header))
    with pytest.raises(WeightsError, match="'w' is cut short"):
        VarBuilder.open(tmp_path)


@pytest.mark.parametrize(
    "dump", [pickled, lambda content: pickle.dumps(content, protocol=2), pickle.dumps]
)
def test_a_pickle_runs_no_code(tmp_path, dump):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "w.pt").write_bytes(dump({"w": MakesAFolder()}))
    with pytest.raises(WeightsError, match=r"w\.pt is a pickle that .*run code"):
        VarBuilder.open(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("inner", ["best", "checkpoints/step-00000002"])
def test_a_folder_points_to_weights_that_lie_deeper(tmp_path, inner):
    for folder in ("checkpoints/step-00000001", inner):
        (tmp_path / folder).mkdir(parents=True)
        save_file(TENSORS, tmp_path / folder / "tensors.safetensors")
    with pytest.raises(WeightsError, match=f"Did you mean .*{inner}"):
        VarBuilder.open(tmp_path)


def test_places_without_one_checkpoint_are_explained(tmp_path):
    for location, message in (
        (tmp_path, "holds no weights"),
        (tmp_path / "absent", "no such file"),
        ("absent/model.safetensors", "no such file"),
        ([], "Expected a path"),
    ):
        with pytest.raises(WeightsError, match=message):
            VarBuilder.open(location)
    for name in "a.pt", "b.pt":
        torch.save(TENSORS, tmp_path / name)
    with pytest.raises(WeightsError, match=r"a\.pt, b\.pt\. Name the one"):
        VarBuilder.open(tmp_path)


def test_a_hub_id_while_offline_opens_only_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(WeightsError, match=r"some/model .* offline"):
        VarBuilder.open("some/model")

    cached, commit = tmp_path / "models--some--model", "0" * 40
    (cached / "snapshots" / commit).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    write_shards(cached / "snapshots" / commit, "pytorch_model", ".bin", torch.save)
    assert contents(VarBuilder.open("some/model")) == EXPECTED


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_only_the_checkpoint_is_downloaded_from_the_hub(tmp_path, monkeypatch, stem):
    remote, local = tmp_path / "remote", tmp_path / "local"
    remote.mkdir(), local.mkdir()
    write_shards(remote, stem)
    wanted = {path.name for path in remote.iterdir()}
    (remote / "optimizer.pt").touch()

    def download(model, name, *, revision, local_files_only):
        assert (model, revision) == ("some/model", "v2")
        if not (remote / name).exists():
            raise EntryNotFoundError(name)
        return shutil.copy(remote / name, local)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda *_, **__: [*wanted, "optimizer.pt"]
    )
    assert contents(VarBuilder.open("some/model", revision="v2")) == EXPECTED
    assert {path.name for path in local.iterdir()} == wanted
