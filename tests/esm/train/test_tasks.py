"""Each task from its table to its predictions, and the probe that it starts from."""

import csv
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from stoker.esm.model.esm2 import Trunk
from stoker.esm.train.batches import SplitData
from tests.esm.commands import stoker
from tests.esm.tiny import labelled_rows, random_proteins
from tests.esm.train.test_recipe import metrics, predictions, weights
from tests.run.processes import needs_fork, stoker_train, train_through_kills

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHARGES = {"D": -1, "E": -1, "K": 1, "R": 1}
MULTI = {"acidic": "charged;acidic", "basic": "basic; charged", "oily": "oily"}


def cells(task, sequence, kind, charge):
    """A row's label and mask. The first three residues are masked, and their labels wrong."""
    charges = [-1, 1, -1, *(CHARGES.get(letter, 0) for letter in sequence[3:])]
    return {
        "classes": kind,
        "value": charge * 100,
        "multi": MULTI[kind],
        "residue classes": "".join("nba"[each] for each in charges),
        "residue values": ";".join(str(each * 2.5 + 10) for each in charges),
    }[task], "000".ljust(len(sequence), "1")


@pytest.fixture
def settings(tiny, tmp_path, task):
    rows = [(*row[:2], *cells(task, *row[1:])) for row in labelled_rows(60)]
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "sequence", "label", "mask"), *rows])
    return [
        *("esm-finetune", f"data.train={tmp_path / 'table.csv'}", f"model.name={tiny}"),
        *("data.validation=0.2", "data.test=0.2", "data.batch_size=8", "model.tune=1"),
    ]


def ids_of_test_rows(folder):
    listed = csv.DictReader((folder / "splits_used.csv").read_text().splitlines())
    return {row["id"] for row in listed if row["split"] == "test"}


@pytest.mark.parametrize("task", ["residue classes"])
@pytest.mark.parametrize("long", ["window", "cut"])
def test_residues_are_learned_and_scored_without_the_masked_ones(settings, tmp_path, long):
    folder = tmp_path / "run"
    stoker("train", *settings, f"run.dir={folder}", "data.max_residues=24", f"data.long={long}")
    rows, tested = predictions(folder, tmp_path / "table.csv"), ids_of_test_rows(folder)
    assert list(rows[0]) == ["id", "position", "residue", "prediction", "p(a)", "p(b)", "p(n)"]
    assert [(row["id"], int(row["position"]), row["residue"]) for row in rows] == [
        (name, position, letter)
        for name, sequence, *_ in labelled_rows(60)
        for position, letter in enumerate(sequence[: 24 if long == "cut" else None], 1)
    ]
    truth = [
        float(row[f"p({'nba'[CHARGES.get(row['residue'], 0)]})"])
        for row in rows
        if row["id"] in tested and int(row["position"]) > 3
    ]
    assert metrics(folder)[-1]["test_accuracy"] == 1
    assert metrics(folder)[-1]["test_loss"] == pytest.approx(-np.log(truth).mean(), abs=1e-6)


@pytest.mark.parametrize("task", ["multi"])
def test_a_row_gets_each_of_its_classes(settings, tmp_path):
    result = stoker("train", *settings, f"run.dir={tmp_path / 'run'}")
    assert result.stdout.split()[:5] == ["loss", "accuracy", "micro_f1", "macro_f1", "auprc"]
    names = {"acidic": "acidic;charged", "basic": "basic;charged", "oily": "oily"}
    rows = predictions(tmp_path / "run", tmp_path / "table.csv")
    assert [row["prediction"] for row in rows] == [names[row[2]] for row in labelled_rows(60)]


@pytest.mark.parametrize("task", ["classes", "value", "multi", "residue classes", "residue values"])
def test_transformers_predicts_the_same_with_the_runs_tokenizer(settings, tmp_path, task):
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    folder, sequence = tmp_path / "run", labelled_rows(1)[0][1]
    stoker("train", *settings, f"run.dir={folder}", "train.epochs=1")
    model = AutoModelForTokenClassification.from_pretrained(folder)
    logits = model(**AutoTokenizer.from_pretrained(folder)(sequence, return_tensors="pt")).logits
    logits = logits[0, 1:-1] if "residue" in task else logits[:, 1:-1].mean(dim=1)
    rows = [row for row in predictions(folder, tmp_path / "table.csv") if row["id"] == "p0"]
    if "value" in task:
        assert_close(
            logits, torch.tensor([[float(row["prediction"])] for row in rows]), atol=1e-3, rtol=0
        )
    else:
        names = [f"p({name})" for name in model.config.id2label.values()]
        expected = torch.tensor([[float(row[name]) for name in names] for row in rows])
        found = logits.sigmoid() if task == "multi" else logits.softmax(dim=1)
        assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("task", ["classes"])
def test_transformers_refuses_a_head_that_it_would_start_at_random(settings, tmp_path):
    from transformers import AutoModelForSequenceClassification

    folder = tmp_path / "run"
    stoker("train", *settings, f"run.dir={folder}", "model.tune=head", "train.epochs=1")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForSequenceClassification.from_pretrained(folder)
    AutoModelForSequenceClassification.from_pretrained(folder, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("task", ["value"])
def test_the_probe_is_kept_when_fine_tuning_does_harm(tiny, settings, tmp_path):
    folder = tmp_path / "run"
    result = stoker("train", *settings, f"run.dir={folder}", "optim.lr=1")
    assert "Saved the linear probe" in result.stderr
    before, after = weights(tiny), weights(folder)
    assert all(torch.equal(before[name], after[name]) for name in before.keys() & after.keys())

    _, *table = (line.rsplit(maxsplit=3) for line in result.stdout.splitlines())
    names = [row[0].strip() for row in table]
    assert names == ["validation", "linear probe", "constant", "test", "linear probe", "constant"]
    labels = {row[0]: 100 * row[3] for row in labelled_rows(60)}
    mean = json.loads((folder / "config.json").read_text())["stoker"]["task"]["mean"]
    found = {r["id"]: float(r["prediction"]) for r in predictions(folder, tmp_path / "table.csv")}
    errors = [[found[id] - labels[id], mean - labels[id]] for id in ids_of_test_rows(folder)]
    model, constant = np.sqrt(np.square(errors).mean(axis=0))
    assert [float(row[3]) for row in table[3:]] == pytest.approx([model, model, constant], 1e-3)
    assert model < constant / 5 and "a constant has a better" not in result.stderr


@pytest.mark.parametrize("task", ["value"])
def test_a_model_that_is_worse_than_a_constant_gets_a_warning(settings, tmp_path):
    rows = [f"{row[1]},{15 + row[3]}\n" for row in labelled_rows(75)[60:]]  # the ranks still hold
    (table := tmp_path / "shifted.csv").write_text("".join(["sequence,label\n", *rows]))
    more = [f"data.test={table}", "model.tune=head", "train.epochs=1"]
    said = " ".join(stoker("train", *settings, *more, f"run.dir={tmp_path / 'run'}").stderr.split())
    assert "on the test rows, a constant has a better rmse than" in said
    assert "on the validation rows" not in said


@pytest.mark.parametrize("task", ["value"])
def test_better_ranks_with_a_larger_error_than_the_probes_are_not_kept(
    settings, tmp_path, monkeypatch
):
    found = iter([(0.5, 1.0), (0.5, 1.0), (0.9, 1.1), (0.6, 0.9), (0.55, 0.5), (0.6, 0.9)])
    names = "spearman", "rmse"  # of the probe on two splits, of three epochs, and of the test
    monkeypatch.setattr(
        SplitData, "score", lambda *_: {"loss": 1} | dict(zip(names, next(found), strict=True))
    )
    assert "model of step 10" in stoker("train", *settings, f"run.dir={tmp_path / 'run'}").stderr


@pytest.mark.parametrize("task", ["classes"])
def test_a_large_table_of_classes_tunes_a_new_head_and_keeps_the_probe_in_reserve(
    settings, tmp_path, monkeypatch
):
    settings += ["train.steps=2", "run.log_every=1"]
    small, large, resumed = (tmp_path / name for name in ("small", "large", "resumed"))
    stoker("train", *settings, f"run.dir={small}")
    monkeypatch.setattr("stoker.esm.train.recipe._MIN_ROWS_FOR_NEW_HEAD", 36)
    assert "Saved the linear probe" in stoker("train", *settings, f"run.dir={large}").stderr
    assert metrics(small)[1]["loss"] < 0.5
    assert metrics(large)[1]["loss"] == pytest.approx(np.log(3))
    assert metrics(large)[0] == pytest.approx(metrics(small)[0], abs=1e-5)
    found = [row["prediction"] for row in predictions(large, tmp_path / "table.csv")]
    assert found == [row[2] for row in labelled_rows(60)]

    with monkeypatch.context() as patch:
        patch.setattr("stoker.AdamW8bit.step", Mock(side_effect=KeyboardInterrupt))
        stoker("train", *settings, f"run.dir={resumed}", fails=True)
    stoker("train", *settings, f"run.dir={resumed}")
    assert_close(weights(resumed), weights(large), rtol=0, atol=0)
    assert metrics(resumed) == metrics(large)


def test_variants_of_one_protein_are_learned_with_no_validation(tiny, tmp_path):
    [wild_type], letters = random_proteins([80]), "ACDEFGHIKLMNPQRSTVWY"
    rows = [
        f"{wild_type}{a}{b},{letters.index(a) + letters.index(b)},{'test' if a < b else 'train'}\n"
        for a in letters[::2]
        for b in letters[::2]
    ]
    (table := tmp_path / "table.csv").write_text("".join(["sequence,label,set\n", *rows]))
    arguments = [f"data.train={table}", f"model.name={tiny}", "data.validation=0"]
    result = stoker("train", "esm-finetune", *arguments, f"run.dir={tmp_path / 'run'}")
    assert "embeddings are alike" in result.stderr
    assert metrics(tmp_path / "run")[-1]["test_spearman"] > 0.95


@pytest.mark.parametrize("task", ["classes", "residue classes"])
def test_a_frozen_trunk_reads_each_sequence_once(settings, tmp_path, monkeypatch):
    forward, seen = Trunk.forward, []

    def counting(trunk, batch):
        seen.extend(batch.residues)
        return forward(trunk, batch)

    monkeypatch.setattr(Trunk, "forward", counting)
    stoker("train", *settings, f"run.dir={tmp_path / 'run'}", "model.tune=head")
    assert sorted(seen) == sorted(len(row[1]) for row in labelled_rows(60))


@needs_fork
@pytest.mark.parametrize(
    ("task", "tune", "world_size"),
    [
        ("residue classes", 1, 1),
        ("multi", 1, 1),
        pytest.param("residue values", "head", 2, marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_ends_as_an_unbroken_one(settings, tmp_path, tune, world_size):
    settings += [f"model.tune={tune}", "train.epochs=2", "run.checkpoint_every=1"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    stoker_train(*settings, f"run.dir={whole}", world_size=world_size).check()
    last = train_through_kills(*settings, f"run.dir={broken}", kills=3, world_size=world_size)
    assert "Resuming from step" in last.outputs[0] and "Fitted" not in last.outputs[0]
    assert_close(weights(broken), weights(whole), rtol=0, atol=0)
    assert metrics(broken) == metrics(whole)


@pytest.mark.parametrize("task", ["value"])
def test_a_stop_in_the_first_step_keeps_the_probe(settings, tmp_path, monkeypatch):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    stoker("train", *settings, f"run.dir={whole}")
    with monkeypatch.context() as patch:
        patch.setattr("stoker.AdamW8bit.step", Mock(side_effect=KeyboardInterrupt))
        stoker("train", *settings, f"run.dir={broken}", fails=True)
    assert "Fitted" not in stoker("train", *settings, f"run.dir={broken}").stderr
    assert_close(weights(broken), weights(whole), rtol=0, atol=0)
    assert metrics(broken) == metrics(whole)


def test_a_run_of_the_first_release_carries_on_as_it_began(tmp_path):
    """It stopped at step 3 of 9. That release ignored the table's `validation` column."""
    folder = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    expected = list(csv.DictReader((folder / "predictions.csv").read_text().splitlines()))
    arguments = [f"data.train={folder / 'table.csv'}", f"model.name={FIXTURES / 'model-v1'}"]
    result = stoker("train", "esm-finetune", *arguments, f"run.dir={folder}")
    assert "Resuming from step 3" in result.stderr and "probe" not in result.stdout
    found = [float(row["prediction"]) for row in predictions(folder, folder / "table.csv")]
    assert found == pytest.approx([float(row["prediction"]) for row in expected], abs=1e-5)


def test_a_version_2_model_still_predicts_the_same(tmp_path):
    folder = shutil.copytree(FIXTURES / "model-v2", tmp_path / "run")
    expected = list(csv.DictReader((folder / "predictions.csv").read_text().splitlines()))
    found = predictions(folder, folder / "protein.fasta")
    assert [row["prediction"] for row in found] == [row["prediction"] for row in expected]
    values = [[float(row["p(a)"]) for row in rows] for rows in (found, expected)]
    assert values[0] == pytest.approx(values[1], abs=1e-4)
