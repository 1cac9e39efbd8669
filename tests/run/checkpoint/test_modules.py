"""Modules, mostly other libraries', whose state doesn't make the round trip by itself."""

import pytest
import torch
from torch import nn

from stoker.errors import CheckpointError, StokerWarning
from tests.run.scripts import opened, resumes_exactly, take_steps, two_layers

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def quantised(kind):
    bnb = pytest.importorskip("bitsandbytes")
    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
    else:
        layer = bnb.nn.Linear4bit(64, 64, quant_type="nf4", compress_statistics=kind == "nested")
    return layer.to("cpu").requires_grad_(False)


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("kind", ["nf4", "nested", "int8"])
def test_a_frozen_quantised_layer(tmp_path, kind):
    def script(run):
        model = run.wrap(nn.Sequential(nn.Linear(4, 64), quantised(kind), nn.Linear(64, 1)))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        run.track(model=model, optimizer=optimizer)
        take_steps(run, model, optimizer, steps=3)
        return model

    resumes_exactly(script, tmp_path, [2])


def test_a_layer_quantised_from_other_weights_gets_the_saved_scales_or_is_refused(tmp_path):
    def start(kind):
        layer = layers[kind].pop()
        with opened(tmp_path / kind) as run:
            run.track(layer=layer)
            run.save()
        return layer(torch.ones(2, 64))

    layers = {kind: [quantised(kind), quantised(kind)] for kind in ("nf4", "nested")}
    assert torch.equal(start("nf4"), start("nf4"))
    start("nested")
    with pytest.raises(CheckpointError, match="quantised from other weights"):
        start("nested")


def test_metrics_go_on_from_their_saved_state(tmp_path):
    metrics = pytest.importorskip("torchmetrics")

    def start(folder, steps):
        total, values = metrics.SumMetric(), metrics.CatMetric()
        options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
        shared = metrics.MetricCollection([metrics.Precision(**options), metrics.Recall(**options)])
        with opened(folder) as run:
            run.track(total=total, inner=nn.ModuleList([values, shared]))
            for step in run.steps(run.shard([0]), steps=steps):
                total.update(step.number)
                values.update(step.number)
                shared.update(torch.randint(3, [9]), torch.randint(3, [9]))
                if step.number == 1:
                    dict(shared.items())  # which gives each metric a copy of the shared state
        return total.compute(), total.update_count, values.compute().tolist(), shared.compute()

    for steps in (1, 3):
        start(tmp_path / "broken", steps)
    found = start(tmp_path / "broken", 5)
    assert found[:3] == (15, 5, [1, 2, 3, 4, 5])
    assert found == start(tmp_path / "whole", 5)


@pytest.mark.slow
@pytest.mark.parametrize("tracked", ["model", "parameters", "peft state", "quantised model"])
def test_peft(tmp_path, tracked):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=64, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    options = {}
    if tracked == "quantised model":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )

    def script(run):
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base", **options)
        lora = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
        model = run.wrap(peft.get_peft_model(base, lora).train())
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        optimizer = torch.optim.AdamW(trained.values(), lr=0.01)
        choices = {"parameters": trained, "peft state": peft.get_peft_model_state_dict(model)}
        run.track(model=choices.get(tracked, model), optimizer=optimizer)
        take_steps(run, lambda x: model((8 + 7 * x).long()).logits[:, -1], optimizer, steps=4)
        return model

    resumes_exactly(script, tmp_path, [2, 4])


def test_a_buffer_whose_dtype_the_run_changed_is_warned_of(tmp_path):
    def train(steps, dtype):
        with opened(tmp_path) as run:
            model = two_layers()
            model.register_buffer("total", torch.tensor(0))
            run.track(model=model)
            model.total = model.total.to(dtype)
            take_steps(
                run, model, steps=steps, after=lambda _: setattr(model, "total", model.total + 0.5)
            )
        return model.total

    train(1, torch.int64)
    assert train(2, torch.float32) == 1
    with pytest.warns(StokerWarning, match="total: saved as torch.float32, and now cast"):
        train(3, torch.int64)
