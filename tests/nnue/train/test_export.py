import json
import re
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from stoker.nnue import Network
from stoker.nnue.train.summary import batch_of
from tests.nnue.export.nets import ARCHITECTURES, random_fens
from tests.nnue.train.runs import stoker_command


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_keeps_its_evaluations_in_integers(train, name):
    shape = asdict(ARCHITECTURES[name])
    run = train(f"model={json.dumps(shape)}", "optim.lr=3e-3", length="train.steps=150")
    network = Network(**shape)
    network.load_state_dict(run.weights)
    floats = 400 * network.double()(batch_of(random_fens())).detach().numpy()
    integers = np.array(stoker_command("nnue", "eval", run.dir, *random_fens()).stdout.split(), int)
    error = np.abs(integers - floats).mean()
    reported = float(re.search(r"by (\S+) cp on average", run.result.stdout)[1])
    assert floats.std() > 100
    assert error < 5
    assert error / 3 < reported < error * 3


def test_output_weights_are_rounded_for_the_last_steps_only(train):
    early = train("export.qb=50", "export.round_early=0.3")
    never = train("export.qb=50", "export.round_early=0", name="never")
    first, second = early.logged("loss"), never.logged("loss")
    assert [step for step in first if first[step] != second[step]] == [9, 10]
    scaled = 50 * early.weights["layers.0.weight"]
    torch.testing.assert_close(scaled, scaled.round())


def test_the_file_is_the_rounded_weights_in_the_layout_of_bullet(train):
    run = train("export.qa=127", "export.qb=100")
    factors = {"input.weight": 127, "input.bias": 127}
    factors |= {"layers.0.weight": 100, "layers.0.bias": 12700}
    scaled = torch.cat([run.weights[name].double().flatten() * f for name, f in factors.items()])
    content = (run.dir / "quantised.bin").read_bytes()
    assert np.frombuffer(content, "<i2", len(scaled)).tolist() == scaled.round().tolist()
    assert content[2 * len(scaled) :] == b"bullet" * 5
    assert len(content) % 64 == 0


def export_with(run, name, value, *options):
    weights = run.weights
    weights[name].view(-1)[0] = value
    save_file({key: each.clone() for key, each in weights.items()}, run.dir / "model.safetensors")
    return stoker_command("nnue", "export", run.dir, "-o", run.dir / "net.bin", *options)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("layers.0.bias", 2.1, "layers.0.bias[0] is 2.1, which times 16,320 doesn't fit 16 bits"),
        ("input.weight", float("nan"), "found nan at input.weight[0, 0]. Use"),
        ("input.bias", 128.4, "The accumulator that sums input.weight[:, 0] may reach"),
        ("layers.0.weight", 2.1, "layers.0.weight[0, 0] is 134 at qb 64"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(train, name, value, words):
    run = train()
    result = export_with(run, name, value)
    assert result.exit_code == 1
    assert words in result.stderr
    assert not list(run.dir.glob("*net.bin*"))


def test_overflow_can_be_allowed_for_engines_with_wider_integers(train):
    run = train()
    result = export_with(run, "layers.0.weight", 2.1, "--allow-overflow")
    assert "Warning: layers.0.weight[0, 0] is 134" in result.stderr
    assert (run.dir / "net.bin").exists()


def test_constants_that_are_too_large_are_warned_of_and_lose_no_training(train, tmp_path):
    run = train("export.qb=4096", fails=True)
    assert "Warning: Weights above 0.0312 may not fit" in run.result.stderr
    assert "The float weights are saved in" in run.result.stderr
    result = stoker_command("nnue", "export", run.dir, "-o", tmp_path / "net.bin", "--qb=64")
    assert result.exit_code == 0
    assert "had already finished" in train().result.stderr
    assert (run.dir / "quantised.bin").read_bytes() == (tmp_path / "net.bin").read_bytes()


def test_export_never_writes_over_what_it_reads(train):
    run = train()
    for name in ("model.safetensors", "config.yaml"):
        for source in (run.dir, run.dir / "checkpoints" / "step-00000010"):
            result = stoker_command("nnue", "export", source, "-o", run.dir / name)
            assert "Choose another name" in result.stderr


def test_what_is_no_run_of_this_recipe_is_refused(tmp_path):
    def error(path):
        return stoker_command("nnue", "export", path, "-o", tmp_path / "net.bin").stderr

    assert "nowhere: no such file or folder" in error(tmp_path / "nowhere")
    assert "expected a run's folder" in error(tmp_path)
    (tmp_path / "config.yaml").write_text("recipe: esm")
    save_file({"weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    assert "expected a run of the recipe nnue, found one of esm" in error(tmp_path)
