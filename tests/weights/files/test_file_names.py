"""Which files of a folder are taken."""

import pytest
import torch
from safetensors.torch import save_file

from stoker.errors import ConfigError, WeightsError
from stoker.weights import VarBuilder


def opened(folder, names, **options):
    """Each file holds one tensor, named by the file's place in `names`."""
    for place, name in enumerate(names.split()):
        save_file({str(place): torch.ones(1)}, folder / name.replace(".st", ".safetensors"))
    return "".join(VarBuilder.open(folder, **options).names())


@pytest.mark.parametrize(
    ("names", "variant", "taken"),
    [
        ("x.st x.fp16.st x.non_ema.st", None, "0"),
        ("x.st x.fp16.st x.non_ema.st", "non_ema", "2"),
        ("model.st model.mine.st", "mine", "1"),
        ("model.fp16.st training_args.bin", None, "0"),
        ("x.fp16.st x.bin", None, "1"),
        ("model.fp16.st pytorch_model.bin", None, "1"),
        ("model.fp16.st pytorch_model.bin", "fp16", "0"),
        ("x.fp16.bin x.fp16.st", "fp16", "1"),
        ("x.st x.fp16-00001-of-00002.st x.fp16-00002-of-00002.st", "fp16", "12"),
        ("x.st x-00001-of-00002.fp16.st x-00002-of-00002.fp16.st", "fp16", "12"),
        ("model.encoder.st model.decoder.st", None, "10"),
        ("part.0.st part.1.st", None, "01"),
        ("sd_v1.5.st", None, "0"),
        ("diffusion_pytorch_model.st single_file.st", None, "0"),
        ("adapter_model.bin optimizer.pt training_args.bin", None, "0"),
    ],
)
def test_variants_are_not_taken_for_shards(tmp_path, names, variant, taken):
    assert opened(tmp_path, names, variant=variant) == taken


@pytest.mark.parametrize(
    ("names", "variant", "message"),
    [
        ("x.bf16.st x.fp16.st", None, "holds the variants bf16, fp16"),
        ("x.st", "fp16", "no variant 'fp16'. It has none"),
        ("x.st x.fp16-00001-of-00002.st", "fp16", "missing shard x.fp16-00002-of-00002"),
        ("model_index.json full.st pruned.st", None, "Name the one to open"),
    ],
)
def test_a_choice_that_cannot_be_made_is_explained(tmp_path, names, variant, message):
    with pytest.raises(WeightsError, match=message):
        opened(tmp_path, names, variant=variant)


def test_a_variant_of_one_file_is_not_ignored(tmp_path):
    save_file({"w": torch.ones(1)}, path := tmp_path / "x.safetensors")
    with pytest.raises(ConfigError, match="has no variant 'fp16'"):
        VarBuilder.open(path, variant="fp16")
