import errno
import json
import os
from functools import partial
from pathlib import Path
from threading import Thread

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file
from torch import nn

from stoker.errors import ConfigError, SetupError, WeightsError
from stoker.weights import VarBuilder, empty_weights, load_weights, save_weights
from stoker.weights.files import weight_file
from stoker.writing import write_atomically


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


def stored(location):
    vb = VarBuilder.open(location)
    return {name: vb.get(name).tolist() for name in vb.names()}


def test_a_tied_tensor_is_stored_once_and_read_under_every_name(tmp_path):
    model, other = tied_model(), tied_model()
    path = save_weights(model, tmp_path / "new" / "w.safetensors", metadata={"step": "3"})
    load_model(other, path)
    assert "2.weight" not in load_file(path)
    assert values(other) == stored(path) == values(model)
    assert safe_open(path, "pt").metadata()["step"] == "3"
    assert VarBuilder.open(path).metadata == {"format": "pt", "step": "3"}


def test_ties_of_version_1_stay_readable():
    path = Path(__file__).parent / "fixtures" / "ties-v1.safetensors"
    assert stored(path) == {"embed.weight": [1, 2], "head.weight": [1, 2]}


def test_views_of_one_storage_are_each_saved(tmp_path):
    base = torch.arange(9.0).view(3, 3)
    wave = torch.tensor([1j])
    views = {"all": base, "t": base.T, "row": base[0], "wide": base[0].expand(2, 3)}
    views |= {"wave": wave, "conj": wave.conj(), "none": torch.ones(0), "nil": torch.ones(0)}
    loaded = load_file(save_weights(views, tmp_path))
    assert {n: t.tolist() for n, t in loaded.items()} == {n: t.tolist() for n, t in views.items()}


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    model = tied_model()
    compiled = torch.compile(model[1], backend="eager")
    parts = nn.Sequential(model[0], compiled, nn.DataParallel(model[2]))
    wrapped = torch.compile(nn.DataParallel(parts), backend="eager")
    assert stored(save_weights(wrapped, tmp_path)) == values(model)


def test_savers_to_one_folder_leave_one_whole_save(tmp_path, monkeypatch):
    model = tied_model()
    save = partial(save_weights, model, tmp_path, max_shard_bytes=80)
    second = Thread(target=save)

    def let_the_second_in(*arguments):
        if second.ident is None:
            second.start()
            second.join(0.5)
        write_atomically(*arguments)

    monkeypatch.setattr("stoker.weights.save.write_atomically", let_the_second_in)
    save()
    second.join()
    weight_map = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert {path.name for path in tmp_path.glob("*.safetensors")} == set(weight_map.values())
    assert stored(tmp_path) == values(model)


def test_a_save_over_an_index_whose_shards_are_gone_keeps_its_own(tmp_path):
    model = tied_model()
    save_weights(model, tmp_path, max_shard_bytes=80)
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    assert stored(save_weights(model, tmp_path, max_shard_bytes=80)) == values(model)


def test_equal_weights_give_equal_files_with_the_default_permissions(tmp_path):
    model, metadata = tied_model(), dict.fromkeys("abcdefgh", 'é"\n\x7f')
    paths = [save_weights(model, tmp_path / name, metadata=metadata) for name in "ab"]
    (tmp_path / "plain").touch()
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert paths[0].stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_each_save_replaces_the_last_in_any_layout_under_a_live_model(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_weights(tied_model(), tmp_path)
    for limit, files in (None, 1), (80, 4), (80, 4), (100, 3), (None, 1):
        with empty_weights():
            live = tied_model()
        load_weights(live, tmp_path)
        before, new = stored(tmp_path), tied_model()
        path = save_weights(new, tmp_path, max_shard_bytes=limit)
        assert values(live) == before
        assert stored(tmp_path) == stored(path) == values(new)
        assert len(list(tmp_path.iterdir())) == files + 1


def test_the_index_names_each_tensors_shard(tmp_path):
    tensors = {"a": torch.ones(2), "big": torch.ones(50), "b": torch.ones(2), "c": torch.ones(2)}
    index = json.loads(save_weights(tensors, tmp_path, max_shard_bytes=16).read_text())
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3, 3)]
    assert index == {
        "metadata": {"total_size": 224},
        "weight_map": dict(zip(tensors, shards, strict=True)),
    }


@pytest.mark.parametrize(("limit", "successes"), [(None, 0), (80, 0), (80, 2)])
def test_a_full_disk_leaves_the_last_save_whole(tmp_path, monkeypatch, limit, successes):
    save_weights(tied_model(), tmp_path, max_shard_bytes=limit)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    writers = iter([save_file] * successes)

    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("stoker.weights.save.save_file", lambda *args: next(writers, fail)(*args))
    with pytest.raises(SetupError, match="No space"):
        save_weights(tied_model(), tmp_path, max_shard_bytes=limit)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("tensor", "name", "options", "message"),
    [
        (3, "w.safetensors", {}, "is a int"),
        (torch.ones(1, device="meta"), "w.safetensors", {}, "no values"),
        (torch.ones(1, dtype=torch.complex128), "w.safetensors", {}, "can't hold"),
        (torch.ones(1), "w.safetensors", {"metadata": {"step": 3}}, "strings to strings"),
        (torch.ones(1), "w.safetensors", {"metadata": {"stoker.ties": ""}}, "reserved"),
        (torch.ones(1), "w.safetensors", {"max_shard_bytes": "2GB"}, "positive integer"),
        (torch.ones(1), "w.pt", {}, "ends in .safetensors"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_any_writing(
    tmp_path, tensor, name, options, message
):
    with pytest.raises((WeightsError, ConfigError), match=message):
        save_weights({"w": tensor}, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["s3://bucket/run", "https://example.com/model.safetensors"])
def test_a_url_is_refused_and_nothing_is_written(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="found a URL"):
        save_weights({"w": torch.ones(1)}, url)
    assert not list(tmp_path.iterdir())


def test_as_on_windows_no_handle_or_mapping_blocks_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_file, "CAN_REPLACE_OPEN_FILES", False)
    vb = VarBuilder.open(path := save_weights({"w": torch.ones(2)}, tmp_path))
    tensor, process = vb.get("w"), psutil.Process()
    assert str(path) not in [each.path for each in (*process.open_files(), *process.memory_maps())]
    save_weights({"w": tensor + 1}, path)
    with pytest.raises(WeightsError, match="Open it again"):
        vb.get("w")
