import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from stoker.cli import main
from stoker.weights import save_weights

TENSORS = {f"layers.{n}.weight": torch.ones(4, 5) for n in (0, 1, 2, 10)} | {
    "layers.3.weight": torch.ones(4, 6),
    "head.weight": torch.ones(250, 4, dtype=torch.bfloat16),
    "head.[red]\x1b": torch.tensor(1),
}
TREE = """\
├─ head                                     2.01 kB
│  ├─ [red]\\x1b        []        int64          8 B
│  └─ weight           [250, 4]  bfloat16      2 kB
└─ layers                                     416 B
   ├─ {0-2,10}.weight  [4, 5]    float32   4 x 80 B
   └─ 3.weight         [4, 6]    float32       96 B
"""


def weights(*arguments, charset="utf-8"):
    return CliRunner(charset).invoke(main, ["weights", *map(str, arguments)])


def test_layers_that_repeat_are_folded_and_those_that_differ_are_not(tmp_path):
    index = save_weights(TENSORS, tmp_path, max_shard_bytes=1000)
    assert (
        weights(tmp_path).stdout == f"{index}: 7 tensors, 1.1k values, 2.42 kB in 3 files\n{TREE}"
    )
    assert weights(*tmp_path.glob("*.safetensors")).stdout.endswith(TREE)
    torch.save(TENSORS, tmp_path / "w.pt")
    assert weights(tmp_path / "w.pt").stdout.endswith(TREE)


def test_a_terminal_without_unicode_gets_plain_branches(tmp_path):
    assert "`- layers" in weights(save_weights(TENSORS, tmp_path), charset="cp1252").stdout


def test_safetensors_are_listed_without_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from stoker.cli import main; main()"
    command = [
        sys.executable,
        "-X",
        "utf8",
        "-c",
        script,
        "weights",
        save_weights(TENSORS, tmp_path),
    ]
    assert subprocess.check_output(command, encoding="utf-8").endswith(TREE)


@pytest.mark.hub
def test_a_hub_model_is_listed_without_a_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert "114 tensors" in weights("facebook/esm2_t6_8M_UR50D").stdout
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_bad_file_gets_a_message_and_no_traceback(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_text("<html>")
    result = weights(path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"Error: {path} is an HTML page")


def test_a_pipeline_is_shown_by_component(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    files = [
        save_weights(TENSORS, tmp_path / name)
        for name in ("text_encoder", "unet/x.safetensors", "unet/x.fp16.safetensors")
    ]

    def shown(*options):
        trees = weights(tmp_path, *options).stdout.split("\n\n")
        return [tree.partition(": ")[0] for tree in trees]

    assert shown() == [str(files[0]), str(files[1])]
    assert shown("--variant", "fp16") == [str(files[0]), str(files[2])]
    assert shown("--subfolder", "unet") == [str(files[1])]
    assert "no variant 'bf16'" in weights(tmp_path, "--variant", "bf16").stderr


@pytest.mark.hub
def test_an_esm_model_is_listed_by_its_size():
    assert weights("8M").stdout.startswith("facebook/esm2_t6_8M_UR50D: 114 tensors")
