import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors import safe_open

from stoker.esm import Esm2, infer
from stoker.esm.data.protein_file import ProteinFile
from stoker.esm.writers import escape_formula
from tests.esm.commands import stoker, stoker_main
from tests.esm.tiny import random_proteins, save_tiny_model, write_fasta
from tests.run.processes import needs_fork, run_ranks

FIXTURE = Path(__file__).parent / "fixtures/model-v1"
SEQUENCES = random_proteins([30, 5, 1100, 30, 64])
IDS = [f"p{index}" for index in range(len(SEQUENCES))]


@pytest.fixture
def fasta(tmp_path):
    return write_fasta(tmp_path / "proteins.fasta", SEQUENCES)


def read_back(path):
    """Ids, embeddings and lengths, through each format's own library."""
    if path.suffix == ".npz":
        with np.load(path) as file:
            return file["ids"].tolist(), file["embeddings"], file.get("lengths")
    if path.suffix == ".safetensors":
        with safe_open(path, "np") as file:
            tensors = file.get_tensors()
            return json.loads(file.metadata()["ids"]), tensors["embeddings"], tensors.get("lengths")
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ",")
    names = [row[0] for row in rows]
    ids = list(dict.fromkeys(names))
    values = np.array([row[header.index("0") :] for row in rows], np.float32)
    return ids, values, [names.count(name) for name in ids]


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".csv", ".tsv"])
def test_means_and_residues_in_every_format(tiny, fasta, tmp_path, suffix):
    model, output = Esm2.load(tiny), tmp_path / f"out{suffix}"
    result = stoker("esm", "embed", fasta, "-o", output, "--model", tiny, "--batch-tokens", 70)
    assert "5 sequences, 1 of them longer than 1,022 residues and read in windows" in result.stderr
    ids, means, _ = read_back(output)
    assert ids == IDS
    np.testing.assert_allclose(means, model.embed(SEQUENCES), atol=1e-5)

    options = ["--per-residue", "--layer", 1, "--long", "cut"]
    result = stoker("esm", "embed", fasta, "-o", output, "--model", tiny, *options)
    assert "1 of them longer than 1,022 residues and cut" in result.stderr
    ids, rows, lengths = read_back(output)
    assert (ids, list(lengths)) == (IDS, [30, 5, 1022, 30, 64])
    with torch.no_grad():
        alone = [model(model.pack([sequence[:1022]]), 1)[1:-1] for sequence in SEQUENCES]
    np.testing.assert_allclose(rows, torch.cat(alone), atol=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == [output.name, fasta.name]


def test_bf16_is_close_to_float32(tiny, fasta, tmp_path):
    stoker("esm", "embed", fasta, "-o", tmp_path / "out.npz", "--model", tiny, "--bf16")
    error = abs(read_back(tmp_path / "out.npz")[1] - Esm2.load(tiny).embed(SEQUENCES).numpy())
    assert 1e-4 < error.max() < 0.05


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".csv"])
def test_odd_ids_survive_and_are_no_formulas(tiny, tmp_path, suffix):
    names = ["=1+1", 'é"\\,x', "[red]"]
    (fasta := tmp_path / "a.fasta").write_text("".join(f">{n}\nMK\n" for n in names), "utf-8")
    stoker("esm", "embed", fasta, "-o", tmp_path / f"out{suffix}", "--model", tiny)
    expected = ["'=1+1", *names[1:]] if suffix == ".csv" else names
    assert read_back(tmp_path / f"out{suffix}")[0] == expected


def test_only_what_a_spreadsheet_would_run_is_marked():
    marked = ["@x", "+A1", "-2+3", " =x", "a;=x", "\t=x", "\uff1dx"]
    assert [escape_formula(cell).replace("'", "") for cell in marked] == marked
    assert all("'" in escape_formula(cell) for cell in marked)
    assert [escape_formula(cell) for cell in ("-1", "P1-2", "a=b", "+")] == [
        "-1",
        "P1-2",
        "a=b",
        "+",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "out.txt"], "ending in .npz"),
        (["-o", "out.npz", "--layer", 9], "no layer 9"),
        (["-o", "out.npz", "--long", "refuse"], "line 5: expected at most 1,022"),
        (["-o", "out.npz", "--device", "tpu"], "tpu"),
        (["-o", "mine.npz"], "mine.npz.parts is needed for the unfinished parts"),
    ],
)
def test_mistakes_leave_nothing_behind(tiny, fasta, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.npz.parts").mkdir()
    (tmp_path / "mine.npz.parts/notes.txt").touch()
    before = sorted(tmp_path.rglob("*"))
    assert message in stoker("esm", "embed", fasta, "--model", tiny, *arguments, fails=True).stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_the_input_is_never_overwritten(tiny, tmp_path):
    (table := tmp_path / "a.csv").write_text("sequence\nMK\n")
    result = stoker("esm", "embed", table, "-o", table, "--model", tiny, fails=True)
    assert "also an input" in result.stderr


def without_transformers(*arguments):
    sys.modules["transformers"] = None  # which makes its import fail
    stoker_main(*arguments)


def die_after_parts(count, *arguments):
    save, saved = infer._save, []

    def save_then_die(*part):
        saved.append(save(*part))
        if len(saved) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    infer._save = save_then_die
    stoker_main(*arguments)


@needs_fork
def test_a_killed_job_resumes_on_any_number_of_processes(tiny, tmp_path):
    fasta = write_fasta(tmp_path / "a.fasta", random_proteins(range(60, 340)))  # seven parts
    whole, broken, folder = (tmp_path / name for name in ("a.npz", "b.npz", "b.npz.parts"))
    command = ["esm", "embed", fasta, "--model", tiny, "-o"]
    run_ranks(without_transformers, *command, whole).check()
    assert run_ranks(die_after_parts, 3, *command, broken).codes == [-signal.SIGKILL]
    assert not broken.exists()

    other = save_tiny_model(tmp_path / "other", seed=1)
    shutil.copytree(folder, tmp_path / "c.npz.parts")
    result = stoker("esm", "embed", fasta, "--model", other, "-o", tmp_path / "c.npz")
    assert "Resuming" not in result.stderr

    damaged = next(folder.glob("*.npz"))
    damaged.write_bytes(damaged.read_bytes()[:-50])
    outcome = run_ranks(stoker_main, *command, broken, world_size=2).check()
    assert "Resuming: 29% was done" in outcome.outputs[0]
    assert broken.read_bytes() == whole.read_bytes()
    assert not folder.exists()


def test_a_job_resumes_where_filelock_removes_its_file(tiny, fasta, tmp_path, monkeypatch):
    command = ["esm", "embed", fasta, "--model", tiny, "-o", tmp_path / "a.npz"]
    with monkeypatch.context() as patched:
        patched.setattr(infer.Parts, "results", Mock(side_effect=KeyboardInterrupt))
        stoker(*command, fails=True)
    (tmp_path / "a.npz.parts/.lock").unlink(missing_ok=True)
    assert "Resuming" in stoker(*command).stderr


def test_ctrl_c_says_that_the_work_is_kept(tiny, fasta, tmp_path, monkeypatch):
    monkeypatch.setattr(infer.Parts, "results", Mock(side_effect=KeyboardInterrupt))
    result = stoker("esm", "embed", fasta, "--model", tiny, "-o", tmp_path / "a.npz", fails=True)
    assert "a.npz.parts. Give the same command to resume" in result.stderr


def test_work_in_another_precision_is_not_reused(tiny, fasta, tmp_path):
    model, proteins = Esm2.load(tiny, dtype=torch.bfloat16), ProteinFile(fasta, 1022, "window")
    with infer.open_job(tmp_path / "out.npz", "cpu") as run:
        for dtype in (torch.bfloat16, torch.float32):  # the same values in both
            job = infer.Parts(run, proteins, model.to(dtype), "")
            job.compute(lambda batch: torch.zeros(len(batch.residues), 1, 1), None, "")
        assert len(list(run.dir.glob("*.npz"))) == 2


def die_while_writing(*arguments):
    results = infer.Parts.results

    def first_result_then_die(self):
        yield next(results(self))
        os.kill(os.getpid(), signal.SIGKILL)

    infer.Parts.results = first_result_then_die
    stoker_main(*arguments)


@needs_fork
def test_a_kill_while_writing_spares_the_old_output_and_leaves_no_partial_file(
    tiny, fasta, tmp_path
):
    (output := tmp_path / "out.npz").write_text("old")
    command = ["esm", "embed", fasta, "--model", tiny, "-o", output]
    assert run_ranks(die_while_writing, *command).codes == [-signal.SIGKILL]
    assert output.read_text() == "old"
    assert "Resuming: 100% was done" in stoker(*command).stderr
    assert read_back(output)[0] == IDS
    assert sorted(tmp_path.iterdir()) == [output, fasta]


@needs_fork
@pytest.mark.slow
def test_nproc_passes_every_option_on(tiny, fasta, tmp_path):
    command = [
        "esm",
        "embed",
        fasta,
        "--model",
        tiny,
        "--layer",
        0,
        "--layer",
        1,
        "--per-residue",
        "-o",
    ]
    stoker(*command, tmp_path / "one.npz")
    arguments = map(str, [*command, tmp_path / "two.npz", "--nproc", 2])
    subprocess.run([sys.executable, "-m", "stoker", *arguments], check=True)
    assert (tmp_path / "two.npz").read_bytes() == (tmp_path / "one.npz").read_bytes()


def test_a_version_1_model_still_predicts_the_same(tmp_path):
    stoker("esm", "predict", FIXTURE, FIXTURE / "predictions.csv", "-o", tmp_path / "out.csv")
    found, expected = (
        list(csv.DictReader(path.read_text().splitlines()))
        for path in (tmp_path / "out.csv", FIXTURE / "predictions.csv")
    )
    assert [row["id"] for row in found] == [row["id"] for row in expected]
    values = [[float(row["prediction"]) for row in rows] for rows in (found, expected)]
    assert values[0] == pytest.approx(values[1], abs=1e-5)


def test_predict_refuses_a_newer_format_and_a_folder_that_is_no_run(tiny, fasta, tmp_path):
    newer = shutil.copytree(FIXTURE, tmp_path / "newer")
    config = json.loads((newer / "config.json").read_text())
    (newer / "config.json").write_text(json.dumps(config | {"stoker": {"version": 3}}))
    for folder, message in [(newer, "format version 3"), (tiny, "no fine-tuned model")]:
        result = stoker("esm", "predict", folder, fasta, "-o", tmp_path / "out.csv", fails=True)
        assert message in result.stderr


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["embed", "--model", FIXTURE], "34b5c6dd0b989283b46b206aeb6df3dd.npz"),
        (["predict", FIXTURE], "dc20c729afc3a34714dd3e98634303ab.npz"),
    ],
)
def test_parts_have_the_names_that_the_first_release_gave(tmp_path, monkeypatch, command, name):
    monkeypatch.setattr(infer.Parts, "results", Mock(side_effect=KeyboardInterrupt))
    fasta = write_fasta(tmp_path / "a.fasta", ["MKTAYIAKQR", "GSHMLE"])
    stoker("esm", *command, fasta, "-o", tmp_path / "a.csv", fails=True)
    assert [path.name for path in (tmp_path / "a.csv.parts").glob("*.npz")] == [name]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["esm", "embed", "a.fasta", "-o", "a.npz", "--model", FIXTURE], "amino-acid letters"),
        (["esm", "predict", FIXTURE, "a.fasta", "-o", "a.csv"], "amino-acid letters"),
        (["config", "esm-finetune", "data.train=a.csv", "model.tune=0"], "model.tune: expected"),
    ],
)
def test_bad_input_is_reported_without_importing_torch(tmp_path, command, message):
    write_fasta(tmp_path / "a.fasta", ["MK1"])
    script = "import sys; sys.modules['torch'] = None; from stoker.cli import main; main()"
    arguments = [sys.executable, "-c", script, *map(str, command)]
    assert message in subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True).stderr


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".csv"])
def test_several_layers_at_once(tiny, fasta, tmp_path, suffix):
    output, layers = tmp_path / f"out{suffix}", ["--layer", -1, "--layer", 0, "--layer", 2]
    stoker("esm", "embed", fasta, "-o", output, "--model", tiny, *layers)
    expected = torch.stack([Esm2.load(tiny).embed(SEQUENCES, layer) for layer in (2, 0)], dim=1)
    if suffix == ".csv":
        assert output.read_text().splitlines()[2].startswith("p0,0,")
        expected = expected.flatten(0, 1)
    np.testing.assert_allclose(read_back(output)[1], expected, atol=1e-5)


@pytest.mark.parametrize("per_residue", [False, True])
def test_hdf5_has_a_dataset_for_each_protein(tiny, tmp_path, per_residue):
    import h5py

    ids, sequences = ["z", "a/1-9", "z", "."], random_proteins([4, 9, 1, 6])
    (fasta := tmp_path / "a.fasta").write_text("".join(map(">{}\n{}\n".format, ids, sequences)))
    options = ["--per-residue"] * per_residue
    stoker("esm", "embed", fasta, "-o", tmp_path / "a.h5", "--model", tiny, *options)
    with h5py.File(tmp_path / "a.h5") as file:
        assert [each.attrs["original_id"] for each in file.values()] == ids
        assert file["z"].shape == ((4, 32) if per_residue else (32,))
        means = [each[:].reshape(-1, 32).mean(axis=0) for each in file.values()]
    np.testing.assert_allclose(means, Esm2.load(tiny).embed(sequences), atol=1e-5)
