import json
import shutil
from itertools import islice

import pytest
import torch

from stoker import StokerError, VarBuilder, save_weights
from stoker.esm import MODELS, Esm2
from stoker.esm.data.protein_file import ProteinFile
from stoker.esm.model.architecture import find_model
from stoker.esm.model.packing import batches_by_length, windows
from tests.esm.tiny import HUB_ID, TINY, random_proteins

UBIQUITIN = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG"
MASKED = f"<mask>{UBIQUITIN[1:20]}<mask><mask>{UBIQUITIN[22:50]}XBUZO"


@torch.no_grad()
def assert_matches(model, oracle, sequences, ids):
    """`ids` are padded with 1. Every layer and the logits agree at every real token."""
    real = ids != 1
    expected = oracle(ids, attention_mask=real, output_hidden_states=True)
    batch = model.pack(sequences)
    assert torch.equal(batch.tokens, ids[real])
    for layer, hidden in enumerate(expected.hidden_states):
        torch.testing.assert_close(model(batch, layer), hidden[real], rtol=0, atol=1e-4)
    torch.testing.assert_close(model.logits(model(batch)), expected.logits[real], rtol=0, atol=1e-4)


def assert_matches_published(model, sequences):
    from transformers import AutoTokenizer, EsmForMaskedLM

    ids = AutoTokenizer.from_pretrained(HUB_ID)(sequences, padding=True, return_tensors="pt")
    oracle = EsmForMaskedLM.from_pretrained(HUB_ID)
    assert_matches(model, oracle, sequences, ids["input_ids"])


@pytest.mark.hub
def test_published_model_matches_transformers(published):
    assert_matches_published(published, [UBIQUITIN, MASKED, "M"])


@pytest.mark.hub
def test_published_model_matches_transformers_on_real_proteins(real_data, published):
    proteins = ProteinFile(real_data / "protein/deeploc_our_val_set.fasta", 1022, "cut")
    assert (proteins.count, max(len(protein.sequence) for protein in proteins)) == (1678, 1022)
    [first] = islice(proteins, 1)
    assert_matches_published(published, [first.sequence[:500] + "<mask>" + first.sequence[501:]])


@pytest.mark.parametrize("token_dropout", [False, True])
def test_folder_saved_by_transformers_matches_it(tmp_path, token_dropout):
    from transformers import EsmConfig, EsmForMaskedLM

    config = EsmConfig(
        vocab_size=33,
        pad_token_id=1,
        mask_token_id=32,
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=40,
        position_embedding_type="rotary",
        token_dropout=token_dropout,
        initializer_range=0.3,
    )
    oracle = EsmForMaskedLM(config).eval()
    oracle.save_pretrained(tmp_path / "whole", max_shard_size="20kB")
    model, sequences = Esm2.load(tmp_path / "whole"), [UBIQUITIN, MASKED]
    batch = model.pack(sequences)
    ids = torch.nn.utils.rnn.pad_sequence(batch.tokens.split(batch.lengths), True, 1)
    assert_matches(model, oracle, sequences, ids)

    oracle.esm.save_pretrained(tmp_path / "headless")
    headless = Esm2.load(tmp_path / "headless")
    assert torch.equal(headless.embed(sequences), model.embed(sequences))
    with pytest.raises(StokerError, match="no lm_head"):
        headless.logits(headless(batch))


def test_embedding_does_not_depend_on_the_batch(tiny):
    model, sequences = Esm2.load(tiny), random_proteins([40, 1, 40, 900, 1500, 17])
    alone = torch.cat([model.embed([sequence]) for sequence in sequences])
    torch.testing.assert_close(model.embed(sequences), alone, rtol=0, atol=1e-5)
    batch = model.pack(sequences)  # with gradients, attention takes another path
    torch.testing.assert_close(batch.mean(model(batch)), alone, rtol=0, atol=1e-5)


def test_case_makes_no_difference(tiny):
    model = Esm2.load(tiny)
    assert torch.equal(model.embed([MASKED.lower()]), model.embed([MASKED]))


@torch.no_grad()
def test_a_long_sequence_is_its_windows_joined(tiny, monkeypatch):
    monkeypatch.setattr("stoker.esm.model.esm2._MAX_TOKENS_AT_ONCE", 1500)
    model, [sequence] = Esm2.load(tiny), random_proteins([1222])
    [joined] = (batch := model.pack([sequence])).per_residue(model(batch))
    left, right = (model(model.pack([part]))[1:-1] for part in (sequence[:1022], sequence[200:]))
    torch.testing.assert_close(joined, torch.cat([left[:611], right[411:]]))


def test_windows_keep_each_residue_once_and_away_from_the_edges():
    for length in range(1, 400):
        found = windows(length, 32)
        assert [residue for window in found for residue in window.kept] == list(range(length))
        assert {len(window.seen) for window in found} == {min(length, 32)}
        assert all(window.kept.start - window.seen.start >= 4 for window in found[1:])
        assert all(window.seen.stop - window.kept.stop >= 4 for window in found[:-1])


def test_batches_keep_to_the_budget():
    sequences = random_proteins([8, 200, 48, 8, 48, 30])
    assert list(batches_by_length(sequences, 100)) == [[1], [2, 4], [5, 0, 3]]


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ("MKT", "found one string"),
        ([], "found none"),
        (["MKT", " "], "empty"),
        (["MKJT"], "Residue 3 of 'MKJT'.*'J'"),
    ],
)
def test_bad_sequences_are_refused(tiny, sequences, message):
    with pytest.raises(StokerError, match=message):
        Esm2.load(tiny).embed(sequences)


def test_missing_layer_is_refused(tiny):
    with pytest.raises(StokerError, match=r"no layer 3.*0 to 2"):
        Esm2.load(tiny).embed(["MKT"], layer=3)


@pytest.mark.parametrize("name", MODELS)
def test_each_size_has_the_parameters_in_its_name_and_stays_on_its_device(name):
    _, layers, size, _ = name.split("_")
    model = Esm2(VarBuilder.zeros(device="meta"), MODELS[name].model_copy(update={"layers": 1}))
    in_layer = sum(parameter.numel() for parameter in model.esm.encoder.layer.parameters())
    named = int(size[:-1]) * {"M": 1e6, "B": 1e9}[size[-1]]
    assert layers == f"t{MODELS[name].layers}"
    assert in_layer * MODELS[name].layers == pytest.approx(named, rel=0.08)
    for spelling in (size.lower(), name, f"facebook/{name}", f"ESM2-{size}"):
        assert find_model(spelling) == (f"facebook/{name}", MODELS[name])
    means = model.embed(["MKT", "MKTAY"])
    assert means.is_meta and means.shape == (2, MODELS[name].width)


def test_saved_weights_build_the_same_model(tmp_path):
    model = Esm2(VarBuilder.fresh(3), TINY)
    vb = VarBuilder.open(save_weights(model, tmp_path))
    torch.testing.assert_close(Esm2(vb, TINY).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert vb.unused() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position_embedding_type": "absolute"}, "position_embedding_type.*found 'absolute'"),
        ({"model_type": "bert"}, "model_type"),
        ({"num_attention_heads": 5}, "5 heads"),
        ({"num_hidden_layers": 3}, r"no tensor esm\.encoder\.layer\.2"),
    ],
)
def test_another_kind_of_model_is_refused(tiny, tmp_path, change, message):
    shutil.copy(tiny / "model.safetensors", tmp_path)
    config = json.loads((tiny / "config.json").read_text()) | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StokerError, match=message):
        Esm2.load(tmp_path)


def test_unknown_name_lists_the_sizes():
    with pytest.raises(StokerError, match=r"8M, 35M, 150M, 650M, 3B, 15B.*'9M'"):
        Esm2.load("9M")
