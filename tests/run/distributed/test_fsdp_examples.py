"""The two language-model examples, on a tiny Llama. transformers and peft open what they save."""

import os
import runpy
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import stoker
from tests.run import toy
from tests.run.distributed.sharded import needs_fsdp
from tests.run.processes import ROOT, needs_fork, run_ranks

pytestmark = [needs_fork, needs_fsdp, pytest.mark.slow]

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "slept"]


@pytest.fixture
def folder(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "the"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "tiny")
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=8, num_attention_heads=2, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    # A paragraph of one word has nothing to predict.
    (tmp_path / "text").write_text("\n\n".join(" ".join(WORDS[: 1 + n % 8]) for n in range(19)))
    return tmp_path


def example(name, folder, out, steps):
    os.chdir(folder)
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv = [name, "text", "--model=tiny", "--lr=3e-3", f"--out={out}", f"--steps={steps}"]
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def sharded_lora(folder):
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    with stoker.Run(folder / "run", device="cpu") as run:
        base = AutoModelForCausalLM.from_pretrained(folder / "tiny")
        model = get_peft_model(base, LoraConfig(r=3, target_modules="all-linear"))
        for module in *base.model.layers, model:
            fully_shard(module)
        optimizer = stoker.AdamW8bit(run.wrap(model).parameters(), lr=0.01)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(run.shard(DataLoader([torch.arange(8)] * 3)), epochs=2):
            for tokens in step:
                run.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
        run.log(last=loss(model))
        adapter = get_peft_model_state_dict(model)
        stoker.save_weights(adapter, folder / "adapter/adapter_model.safetensors")
        if run.rank == 0:
            model.peft_config["default"].save_pretrained(folder / "adapter")


def test_peft_opens_the_adapter_of_a_sharded_model(folder):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    run_ranks(sharded_lora, folder, world_size=2).check()
    untrained = loss(base := AutoModelForCausalLM.from_pretrained(folder / "tiny"))
    trained = loss(PeftModel.from_pretrained(base, folder / "adapter"))
    assert trained == pytest.approx(toy.rows(folder / "run")[-1]["last"], rel=1e-5)
    assert trained < untrained


def loss(model):
    tokens = torch.arange(len(WORDS))[None]
    with torch.no_grad():
        return model(tokens, labels=tokens).loss.item()


@pytest.mark.parametrize("name", ["finetune_sharded.py", "finetune_lora.py"])
def test_two_processes_and_then_one_learn_what_one_does(folder, name):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    def trained(out):
        if "lora" in name:
            base = AutoModelForCausalLM.from_pretrained(folder / "tiny")
            return PeftModel.from_pretrained(base, folder / out / "adapter")
        return AutoModelForCausalLM.from_pretrained(folder / out / "model")

    first = run_ranks(example, name, folder, "moved", 10, world_size=2).check()
    assert "StokerWarning" not in first.outputs[0]
    halfway = loss(trained("moved"))
    for out in "moved", "one":
        run_ranks(example, name, folder, out, 20).check()
    untrained = loss(AutoModelForCausalLM.from_pretrained(folder / "tiny"))
    assert loss(trained("moved")) < halfway < untrained
    assert loss(trained("moved")) == pytest.approx(loss(trained("one")), rel=1e-3)
    moved, one = ([row["samples"] for row in toy.rows(folder / out)] for out in ("moved", "one"))
    assert moved == one
