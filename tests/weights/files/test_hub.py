"""Repositories with parts, through the real client and a Hub on this machine."""

from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save

from stoker.cli import main
from stoker.errors import WeightsError
from stoker.esm.model.architecture import find_model
from stoker.weights import VarBuilder, save_weights
from tests.weights.files import mock_hub
from tests.weights.files.mock_hub import MODEL

DIFFUSERS = Path(__file__).parents[1] / "fixtures" / "libraries" / "diffusers"
UNET = "unet/diffusion_pytorch_model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock_hub.serving(tmp_path / "cache", monkeypatch) as served:
        served.push_folder(DIFFUSERS / "pipeline")
        yield served


def contents(vb):
    return {name: vb.get(name).tolist() for name in vb.names()}


def as_diffusers_loads(variant):
    loaded = load_file(DIFFUSERS / f"unet-{variant or 'plain'}.safetensors")
    return {name: tensor.tolist() for name, tensor in loaded.items()}


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_only_the_part_is_downloaded_and_then_it_opens_offline(hub, variant):
    for offline in False, True:
        mock_hub.set_offline(offline)
        for source, subfolder in (MODEL, "unet"), (f"{MODEL}/unet", None):
            vb = VarBuilder.open(source, subfolder=subfolder, variant=variant)
            assert contents(vb) == as_diffusers_loads(variant)
    shards = [f"{UNET}.fp16-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = f"{UNET}.safetensors.index.fp16.json"
    assert hub.downloads == ([index, *shards] if variant else [f"{UNET}.safetensors"])


def test_one_file_of_a_repository_opens_by_its_path(hub):
    assert contents(VarBuilder.open(f"{MODEL}/{UNET}.safetensors")) == as_diffusers_loads(None)


def test_offline_another_variant_is_not_taken_in_silence(hub):
    VarBuilder.open(f"{MODEL}/unet", variant="fp16")
    mock_hub.set_offline(True)
    with pytest.raises(WeightsError, match="the cache has only the variant fp16"):
        VarBuilder.open(f"{MODEL}/unet")
    for options in {"subfolder": "unet", "variant": "bf16"}, {"subfolder": "vae"}:
        with pytest.raises(WeightsError, match="offline"):
            VarBuilder.open(MODEL, **options)


@pytest.mark.parametrize("stem", ["model", "other"])
def test_a_push_between_two_shards_does_not_mix_versions(hub, tmp_path, stem):
    for value in 1.0, 2.0:
        tensors = {name: torch.tensor([value]) for name in "abc"}
        save_weights(tensors, tmp_path / str(value) / f"{stem}.safetensors", max_shard_bytes=4)
    hub.push_folder(tmp_path / "1.0")
    hub.after_download = lambda: hub.push_folder(tmp_path / "2.0")
    assert contents(VarBuilder.open(MODEL)) == {"a": [1], "b": [1], "c": [1]}
    assert contents(VarBuilder.open(MODEL)) == {"a": [2], "b": [2], "c": [2]}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (MODEL, {}, f"its folders do: unet. Name one, as in {MODEL}/unet"),
        (MODEL, {"subfolder": "vae"}, "no such folder. These hold weights: unet"),
        (f"{MODEL}/unet", {"variant": "bf16"}, "no variant 'bf16'. Choose from fp16"),
        (f"{MODEL}/unet", {"revision": "v9"}, "no revision 'v9'"),
        (f"{MODEL}/absent.safetensors", {}, "lacks a file on the Hub"),
        ("some/typo", {}, r"no such model.*huggingface_hub\.login\(\)"),
        (f"https://example.com/{MODEL}", {}, "is a URL"),
    ],
)
def test_mistakes_are_explained_before_any_download(hub, source, options, message):
    with pytest.raises(WeightsError, match=message):
        VarBuilder.open(source, **options)
    assert hub.downloads == []


@pytest.mark.parametrize("find", [VarBuilder.open, find_model])
def test_a_mistyped_folder_is_not_blamed_on_the_hub(hub, find):
    Path("runs/type").mkdir(parents=True)
    with pytest.raises(WeightsError, match=r"no such folder.*Nearest: runs/type\.$"):
        find("runs/typo")
    with pytest.raises(WeightsError, match=r"no such (file or )?folder"):
        find("runs/typo/best")


def test_a_pipeline_is_listed_by_component_without_its_weights(hub):
    encoder = {"text_encoder/model.safetensors": save({"w": torch.ones(3)})}
    hub.push(hub.commits[max(hub.commits)] | encoder)
    listing = CliRunner().invoke(main, ["weights", MODEL, "--variant", "fp16"]).stdout
    first, second = (tree.splitlines()[0] for tree in listing.split("\n\n"))
    assert first == f"{MODEL}/text_encoder: 1 tensor, 3 values, 12 B in 1 file"
    assert second.startswith(f"{MODEL}/unet: {len(as_diffusers_loads('fp16'))} tensors")
    assert second.endswith("in 2 files")
    assert hub.downloads == [f"{UNET}.safetensors.index.fp16.json"]


def test_a_model_is_listed_from_a_mirror_that_lists_no_files(hub):
    hub.push({"model.safetensors": save({"w": torch.ones(3)})})
    hub.lists_files = False
    assert CliRunner().invoke(main, ["weights", MODEL]).stdout.startswith(f"{MODEL}: 1 tensor")
