"""Files that other libraries wrote, against what those libraries load from them.

fixtures/make_library_files.py made both.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from stoker.errors import StokerWarning, WeightsError
from stoker.weights import VarBuilder, empty_weights, load_weights

pytestmark = pytest.mark.filterwarnings("error::stoker.errors.StokerWarning")

FILES = Path(__file__).parent / "fixtures" / "libraries"
PEFT = FILES / "peft"


def shaped_like(tensors):
    """Zeros under the same names, with an adapter's tensors in dictionaries, as PEFT has them."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, last = parts = name.split(".")
        layer = root
        for part, following in zip(path, parts[1:], strict=True):
            if part not in dict(layer.named_children()):
                table = nn.ParameterDict if following == last else nn.ModuleDict
                layer.add_module(part, table() if following in ("mine", "other") else nn.Module())
            layer = layer.get_submodule(part)
        if isinstance(layer, nn.ParameterDict):
            layer[last] = nn.Parameter(torch.zeros_like(tensor))
        else:
            layer.register_parameter(last, nn.Parameter(torch.zeros_like(tensor)))
    return root


def assert_holds(module, tensors):
    torch.testing.assert_close(dict(module.state_dict()), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    [
        *(f"compressed-tensors-float8-{each}" for each in ("tensor", "channel", "block")),
        "compressed-tensors-int8-group",
        "torchao-float8",
        "torchao-int8",
        "quanto-qfloat8",
        "quanto-qint8",
    ],
)
def test_quantised_weights(name):
    folder = FILES / "quantised" / name
    true = torch.from_numpy(np.load(folder / "weight.npy"))
    report = load_weights(model := shaped_like({"0.weight": true}), folder)
    assert_holds(model, {"0.weight": true})
    assert set(report.unused) <= {"0.input_scale", "0.output_scale"}
    assert "dequantised from" in str(report)
    assert torch.equal(VarBuilder.open(folder).get("0.weight", dtype=torch.float32), true)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("compressed-tensors-int4", "compressed-tensors' packed integers"),
        ("quanto-qint4", "quanto's 4 or 2 bits"),
        ("torchao-pickled", r"is a torchao\..*Int8Tensor"),
    ],
)
def test_other_quantised_weights_are_named(name, message):
    with pytest.raises(WeightsError, match=message):
        load_weights(nn.Sequential(nn.Linear(32, 24, bias=False)), FILES / "quantised" / name)


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_component_of_a_diffusers_pipeline(variant):
    true = load_file(FILES / "diffusers" / f"unet-{variant or 'plain'}.safetensors")
    vb = VarBuilder.open(FILES / "diffusers" / "pipeline", subfolder="unet", variant=variant)
    model = shaped_like(true)
    assert load_weights(model, vb).unused == []
    assert_holds(model, true)


def test_a_whole_pipeline_points_to_its_components():
    with pytest.raises(WeightsError, match="its folders do: unet"):
        VarBuilder.open(FILES / "diffusers" / "pipeline")


def test_a_lightning_checkpoint():
    true = load_file(FILES / "lightning" / "loaded.safetensors")
    load_weights(model := shaped_like(true), FILES / "lightning" / "last.ckpt")
    assert_holds(model, true)


def peft_model(true, **settings):
    model = shaped_like(true)
    model.peft_config = {"mine": type("Config", (), {})()}
    vars(model.peft_config["mine"]).update(settings)
    return model


@pytest.mark.parametrize("kind", ["lora", "dora", "ia3"])
def test_a_peft_adapter_with_its_base_or_over_it(kind):
    true = load_file(PEFT / f"{kind}.safetensors")
    with empty_weights():
        model = peft_model(true)
    with pytest.raises(WeightsError, match="lacks the base model"):
        load_weights(model, PEFT / kind)
    both = VarBuilder.open(PEFT / kind).otherwise(VarBuilder.open(PEFT / "base.safetensors"))
    assert load_weights(model, both).unused == []
    assert_holds(model, true)

    model = peft_model(true)
    model.load_state_dict({name: t for name, t in true.items() if "mine" not in name}, False)
    assert "not in the adapter: kept" in str(load_weights(model, PEFT / kind))
    assert_holds(model, true)


def test_an_adapter_that_does_not_fit_says_so():
    true = load_file(PEFT / "dora.safetensors")
    with pytest.warns(StokerWarning, match=r"lora_alpha is 8 in adapter_config\.json, but 2"):
        load_weights(peft_model(true, lora_alpha=2), PEFT / "dora")
    with pytest.warns(StokerWarning, match="no place for 3 LoRA tensors"):
        load_weights(peft_model({n: t for n, t in true.items() if ".0." in n}), PEFT / "dora")
    with pytest.raises(WeightsError, match=r"2\.lora_A\.mine\.weight: missing"):
        load_weights(peft_model(true), PEFT / "lora")
    with pytest.raises(WeightsError, match="Add the adapter to the module first"):
        load_weights(shaped_like(load_file(PEFT / "base.safetensors")), PEFT / "lora")


def test_one_of_several_adapters_must_be_chosen():
    true = load_file(PEFT / "lora.safetensors")
    model = shaped_like(true | {name.replace("mine", "other"): t for name, t in true.items()})
    with pytest.raises(WeightsError, match="fits several of the module's: mine, other"):
        load_weights(model, PEFT / "lora")
    load_weights(model, PEFT / "lora", ignore="*.other")
    assert {name for name, tensor in model.state_dict().items() if tensor.any()} == {
        name for name in true if "mine" in name
    }
