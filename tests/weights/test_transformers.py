"""Real checkpoints, with transformers as the oracle."""

import sys

import pytest
import torch
import transformers

from stoker.errors import WeightsError
from stoker.weights import empty_weights, load_weights, save_weights

ESM = "facebook/esm2_t6_8M_UR50D"
# The class keeps one table of rotary frequencies, and the checkpoint one in each layer.
RENAMES = {ESM: {"rotary_emb": "encoder.layer.0.attention.self.rotary_embeddings"}}
LARGER = (
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
)


def logits(model):
    tokens = torch.arange(4, 12)[None]
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=tokens, **decoder).logits


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", [ESM, "google-t5/t5-small", *(pytest.param(n, marks=pytest.mark.slow) for n in LARGER)]
)
def test_an_empty_model_gives_the_outputs_of_from_pretrained(name):
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name} from the Hub: {error}")
    architecture = getattr(transformers, config.architectures[0])
    with empty_weights():
        model = architecture(config)
    load_weights(model, name, rename=RENAMES.get(name))

    expected = architecture.from_pretrained(name, dtype=torch.float32)
    # Equal weights at other addresses may be summed in another order.
    torch.testing.assert_close(logits(model), logits(expected), rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert len(list(model.parameters())) == len(list(expected.parameters()))


def small_vit(architecture=transformers.ViTForImageClassification):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2}
    return architecture(transformers.ViTConfig(**sizes, num_hidden_layers=2, image_size=32))


def test_layers_that_transformers_has_renamed_are_found(tmp_path):
    saved = small_vit()
    saved.save_pretrained(tmp_path)  # under the former names
    with empty_weights():
        model = small_vit()
    report = load_weights(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert "encoder.layer.1.attention.attention.query" in " ".join(report.loaded.values())
    assert report.unused == []

    with empty_weights():
        trunk = small_vit(transformers.ViTModel)
    load_weights(trunk, tmp_path, ignore="pooler")
    torch.testing.assert_close(trunk.layers.state_dict(), saved.vit.layers.state_dict())


def test_without_transformers_table_former_names_are_missing(tmp_path, monkeypatch):
    (model := small_vit()).save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)
    with pytest.raises(WeightsError, match=r"q_proj\.weight: missing"):
        load_weights(model, tmp_path)


def test_a_tensor_that_transformers_would_split_is_not_taken_whole(tmp_path):
    sizes = {"hidden_size": 4, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 28}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, use_swiglu_ffn=True))
    model.save_pretrained(tmp_path)
    with pytest.raises(WeightsError, match=r"gate_proj\.weight: missing"):
        load_weights(model, tmp_path)


def test_an_ignored_tensor_starts_as_transformers_starts_it():
    state = small_vit().state_dict()
    with empty_weights():
        model = small_vit()
    load_weights(model, state, ignore="*.cls_token")
    token = model.vit.embeddings.cls_token
    assert 0 < token.abs().max() < 10 * model.config.initializer_range
    assert not torch.equal(token, state["vit.embeddings.cls_token"])


@pytest.mark.parametrize("max_shard_bytes", [None, 2000])
def test_transformers_reads_what_is_saved(tmp_path, max_shard_bytes):
    config = transformers.T5Config(
        vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    config.save_pretrained(tmp_path)
    for _ in "a first save", "one over it":
        model = transformers.T5ForConditionalGeneration(config)
        save_weights(model, tmp_path, max_shard_bytes=max_shard_bytes)
        torch.testing.assert_close(logits(type(model).from_pretrained(tmp_path)), logits(model))
