import csv
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from stoker.esm import Esm2
from stoker.esm.data.labels import Task
from stoker.esm.train.batches import LengthBuckets
from stoker.esm.train.metrics import compute_metrics
from tests.esm.commands import stoker
from tests.esm.tiny import KINDS, labelled_rows, save_tiny_model, write_fasta, write_labelled_table
from tests.run.processes import needs_fork, stoker_train, train_through_kills


@pytest.fixture
def settings(tiny, tmp_path):
    """The bundled config on 36 training rows, which make four steps and an uneven fifth."""
    table = write_labelled_table(tmp_path / "table.csv", 60)
    return [
        "esm-finetune",
        f"data.train={table}",
        f"model.name={tiny}",
        "data.validation=0.2",
        "data.test=0.2",
        "data.batch_size=8",
        "data.max_residues=32",
        "model.tune=1",
        "optim.lr=3e-3",
        "run.log_every=1",
    ]


def weights(folder):
    return load_file(folder / "model.safetensors")


def metrics(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def predictions(folder, table):
    stoker("esm", "predict", folder, table, "-o", folder / "predictions.csv")
    return list(csv.DictReader((folder / "predictions.csv").read_text().splitlines()))


@pytest.mark.parametrize(
    ("tune", "learning"),
    [("head", ()), (1, ("esm.encoder.layer.1", "esm.encoder.emb")), ("all", ("esm.e",))],
)
def test_it_learns_classes_with_the_chosen_layers(tiny, settings, tmp_path, tune, learning):
    folder = tmp_path / "run"
    result = stoker("train", *settings, f"run.dir={folder}", f"model.tune={tune}")
    assert result.stdout.split()[:3] == ["loss", "accuracy", "mcc"]
    assert metrics(folder)[-1]["test_accuracy"] == 1
    assert metrics(folder)[-1]["samples"] == 3 * 36

    before, after = weights(tiny), weights(folder)
    for name in before.keys() & after.keys():
        assert torch.equal(before[name], after[name]) != name.startswith(learning), name
    rows = predictions(folder, tmp_path / "table.csv")
    assert list(rows[0]) == ["id", "prediction", *(f"p({kind})" for kind in KINDS)]
    assert [(row["id"], row["prediction"]) for row in rows] == [
        row[::2] for row in labelled_rows(60)
    ]


def test_regression_keeps_its_best_model_and_scores_each_sample_once(settings, tmp_path):
    folder, held_out = tmp_path / "run", labelled_rows(75)[60:]
    # Reversed labels, so that learning makes the score worse and the best model is not the last.
    (table := tmp_path / "held_out.csv").write_text(
        "sequence,charge\n"
        + "".join(f"{row[1]},{n - 100 * row[3]}\n" for n, row in enumerate(held_out))
    )
    labels = np.array([n - 100 * row[3] for n, row in enumerate(held_out)])
    more = ["data.label_column=charge", f"data.validation={table}", "train.validate_every=2"]
    stoker("train", *settings, *more, f"run.dir={folder}")

    validations = [row for row in metrics(folder) if "val_rmse" in row]
    no_worse = [row for row in validations if row["val_rmse"] <= validations[0]["val_rmse"]]
    best = max(no_worse, key=lambda row: (row["val_spearman"], -row["val_loss"]))
    assert validations[-1]["saved_step"] == best["step"]
    assert best is not validations[-1]
    assert metrics(folder)[-1]["test_spearman"] > 0.5
    predicted = np.array([float(row["prediction"]) for row in predictions(folder, table)])
    ranks = [values.argsort().argsort() for values in (predicted, labels)]
    assert best["val_spearman"] == pytest.approx(np.corrcoef(*ranks)[0, 1])
    assert best["val_rmse"] == pytest.approx(np.sqrt(np.mean((predicted - labels) ** 2)), rel=1e-6)


def test_transformers_reads_the_tuned_trunk(settings, tmp_path):
    from transformers import EsmModel

    stoker("train", *settings, f"run.dir={tmp_path / 'run'}", "train.epochs=1", "run.bf16=true")
    ours = Esm2.load(tmp_path / "run")
    theirs = EsmModel.from_pretrained(tmp_path / "run", add_pooling_layer=False)
    batch = ours.pack(["MKTAYIAKQR"])
    assert_close(ours(batch), theirs(batch.tokens[None]).last_hidden_state[0])


def test_the_listed_splits_give_the_test_score_again(settings, tmp_path):
    folder, table, rows = tmp_path / "run", tmp_path / "table.csv", labelled_rows(60)
    fasta = write_fasta(tmp_path / "proteins.fasta", [row[1] for row in rows])
    table.write_text("id,charge\n" + "".join(f"{row[0]},{row[3]}\n" for row in rows[::-1]))
    stoker("train", *settings, f"run.dir={folder}", f"data.sequences={fasta}", "model.tune=head")
    predicted = {row["id"]: float(row["prediction"]) for row in predictions(folder, fasta)}
    listed = csv.DictReader((folder / "splits_used.csv").read_text().splitlines())
    errors = [
        predicted[row["id"]] - float(row["label"]) for row in listed if row["split"] == "test"
    ]
    rmse = np.sqrt(np.mean(np.square(errors)))
    assert len(errors) == 12 and metrics(folder)[-1]["test_rmse"] == pytest.approx(rmse, rel=1e-5)


def test_a_run_does_not_write_over_the_model_that_it_starts_from(settings, tmp_path):
    folder = save_tiny_model(tmp_path / "mine")
    before = weights(folder)
    result = stoker("train", *settings, f"model.name={folder}", f"run.dir={folder}", fails=True)
    assert "would write over" in result.stderr
    assert_close(weights(folder), before, rtol=0, atol=0)


def test_predicted_labels_are_no_formulas(settings, tmp_path):
    folder, table = tmp_path / "run", tmp_path / "table.csv"
    table.write_text(table.read_text().replace("acidic", "=1+1"))
    stoker("train", *settings, f"run.dir={folder}", "model.tune=head")
    assert {row["prediction"] for row in predictions(folder, table)} == {"'=1+1", "basic", "oily"}


def test_an_edited_table_refuses_the_resume(settings, tmp_path):
    arguments = ["train", *settings, f"run.dir={tmp_path / 'run'}", "train.epochs=1"]
    stoker(*arguments)
    before, table = weights(tmp_path / "run"), tmp_path / "table.csv"
    assert "already finished" in stoker(*arguments).stderr
    table.write_text(table.read_text().replace("acidic", "basic", 1))
    assert "have changed since this run began" in stoker(*arguments, fails=True).stderr
    assert_close(weights(tmp_path / "run"), before, rtol=0, atol=0)


@needs_fork
@pytest.mark.parametrize(
    ("tune", "world_size", "kills"),
    [("all", 1, 4), ("head", 2, 2), pytest.param("all", 1, 20, marks=pytest.mark.slow)],
)
def test_a_killed_run_ends_with_the_bits_of_an_unbroken_one(
    settings, tmp_path, tune, world_size, kills
):
    settings += [
        f"model.tune={tune}",
        f"train.epochs={kills * 6 // 5 + 2}",
        f"run.checkpoint_every={3 if kills > 2 else 1}",
    ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    stoker_train(*settings, f"run.dir={whole}", world_size=world_size).check()
    last = train_through_kills(*settings, f"run.dir={broken}", kills=kills, world_size=world_size)
    assert "Resuming from step" in last.outputs[0]
    assert_close(weights(broken), weights(whole), rtol=0, atol=0)
    assert metrics(broken) == metrics(whole)


@needs_fork
def test_one_then_three_then_two_processes_train_as_one(settings, tmp_path):
    # Adam would blow the rounding of a gradient that is all but zero up to a whole step.
    settings += ["optim.name=adamw", "optim.schedule=constant", "optim.warmup=0", "optim.eps=1e-5"]
    whole, resized = tmp_path / "whole", tmp_path / "resized"
    stoker("train", *settings, f"run.dir={whole}")
    for world_size, epochs in [(1, 1), (3, 2), (2, 3)]:
        arguments = [*settings, f"run.dir={resized}", f"train.epochs={epochs}"]
        stoker_train(*arguments, world_size=world_size).check()
    assert_close(weights(resized), weights(whole), rtol=0, atol=1e-5)
    for row, expected in zip(metrics(resized), metrics(whole), strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("count", "batch_size", "per_step"), [(50, 16, 4), (7, 2, 4), (9, 9, 1)])
def test_buckets_give_each_sample_once_in_whole_steps(count, batch_size, per_step):
    lengths = [1000 if index == 3 else 1 + index * 37 % 50 for index in range(count)]
    buckets = LengthBuckets(lengths, batch_size, per_step)
    batches, size = list(buckets), buckets.batches_per_step
    assert len(batches) == len(buckets) and all(batches)
    assert sorted(index for batch in batches for index in batch) == list(range(count))
    for start in range(0, len(batches), size):
        step = [lengths[index] for batch in batches[start : start + size] for index in batch]
        assert step == sorted(step)
        assert len(step) == min(batch_size, count - start // size * batch_size)


def test_mcc_is_the_correlation_of_one_hot_labels():
    true, predicted = torch.randint(4, (2, 60), generator=torch.Generator().manual_seed(0))
    predicted[:25] = true[:25]
    said, were = torch.eye(4)[predicted], torch.eye(4)[true]
    centred = [(x - x.mean(dim=0)).flatten() for x in (said, were)]
    scores = compute_metrics(said, true.double(), Task(classes=tuple("abcd")))
    assert scores["mcc"] == pytest.approx(torch.cosine_similarity(*centred, dim=0).item())
    assert compute_metrics(said * 0, true.double(), Task(classes=tuple("abcd")))["mcc"] == 0


def test_spearman_gives_ties_their_mean_rank():
    outputs, labels = torch.tensor([[1.0], [5], [5], [9], [7]]), torch.tensor([2.0, 2, 3, 4, 8])
    expected = np.corrcoef([1, 2.5, 2.5, 5, 4], [1.5, 1.5, 3, 4, 5])[0, 1]
    assert compute_metrics(outputs, labels.double(), Task())["spearman"] == pytest.approx(expected)
    assert compute_metrics(outputs * 0, labels.double(), Task())["spearman"] == 0


def test_multi_label_metrics_of_a_worked_example():
    logits = torch.tensor([[3.0, -1, -4], [2, 1, -4], [-1, -2, -4]])
    true = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 0, 0]]).double()
    scores = compute_metrics(logits, true, Task(classes=tuple("abc"), multi_label=True))
    # By falling logit, the true ones are 1st, 3rd, and tied in 4th and 5th place.
    expected = {"accuracy": 1 / 3, "micro_f1": 4 / 6, "macro_f1": (1 / 2 + 1) / 2}
    expected["auprc"] = (1 + 2 / 3 + 3 / 5) / 3
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
