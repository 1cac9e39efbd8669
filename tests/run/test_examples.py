"""The loop examples, and the one that opens docs/loops.md, run as they are written."""

import re
import runpy
import sys
from contextlib import chdir

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import stoker
from stoker.cli import main
from stoker.weights import embedding, linear
from tests.run import toy
from tests.run.processes import ROOT, needs_fork, run_ranks

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
EXAMPLES = ROOT / "examples"
EMBEDDING = "esm.embeddings.word_embeddings"


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def run_example(name, folder):
    sys.path.insert(0, str(EXAMPLES))
    with chdir(folder):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def accuracy(output):
    return float(re.search(r"accuracy (.*)%", output)[1])


def last_weights(folder):
    tensors = load_file(
        folder / "checkpoints" / toy.checkpoints(folder)[-1] / "tensors.safetensors"
    )
    return {name: tensor for name, tensor in tensors.items() if name.startswith("model/")}


def test_the_plain_loop_learns(tmp_path, capsys):
    run_example("loop_plain.py", tmp_path)
    assert accuracy(capsys.readouterr().out) > 90


@needs_fork
def test_its_stoker_form_learns_the_same_on_one_process_and_on_two(tmp_path):
    for world_size in (1, 2):
        (folder := tmp_path / str(world_size)).mkdir()
        outcome = run_ranks(run_example, "loop_stoker.py", folder, world_size=world_size).check()
        assert accuracy(outcome.outputs[0]) > 90
        assert "StokerWarning" not in outcome.outputs[0]
    one, two = (last_weights(tmp_path / size / "runs/spirals") for size in "12")
    assert_close(one, two, rtol=0, atol=1e-3)


def test_the_recipe_stops_early_and_stays_stopped(tmp_path):
    with chdir(tmp_path):
        command = ["train", str(EXAMPLES / "loop_recipe.yaml")]
        first, second = (CliRunner().invoke(main, command).stderr for _ in range(2))
    loss, step = re.search(r"val_loss (\S+) at step (\d+)", first).groups()
    assert float(loss) <= 0.1
    assert int(step) < 30 * 16
    assert f"val_loss {loss} at step {step}\nThis run had already finished" in second


def run_manuals_example(folder):
    page = (ROOT / "docs/loops.md").read_text(encoding="utf-8")
    with chdir(folder):
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})


@needs_fork
def test_the_manuals_example_finds_the_sum_on_one_process_and_on_two(tmp_path):
    for world_size in (1, 2):
        (folder := tmp_path / str(world_size)).mkdir()
        run_ranks(run_manuals_example, folder, world_size=world_size).check()
        weight = last_weights(folder / "runs/demo")["model/weight"]
        assert_close(weight, torch.ones(1, 8), rtol=0, atol=0.05)


class MyModel(nn.Module):
    def __init__(self, vb):
        super().__init__()
        self.embed, self.head = embedding(vb / EMBEDDING, 33, 320), linear(vb / "head", 320, 1)

    def forward(self, tokens):
        return self.head(self.embed(tokens).mean(1))[:, 0]


def fine_tune(folder):
    tokens = torch.randint(33, (150, 8), generator=torch.Generator().manual_seed(0))
    dataset = [(row, row.float().mean()) for row in tokens]
    with chdir(folder), stoker.Run("runs/demo", seed=7) as run:
        vb = stoker.VarBuilder.open("facebook/esm2_t6_8M_UR50D", device=run.device)
        model = run.wrap(MyModel(vb.otherwise(stoker.VarBuilder.fresh(seed=7))))
        optimizer = stoker.AdamW8bit(model.parameters(), lr=1e-4)
        batches = run.shard(DataLoader(dataset, batch_size=16, shuffle=True))
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(batches, epochs=3, batches_per_step=4, checkpoint_every=100):
            for x, y in step:
                run.backward((model(x) - y).square().mean(), count=len(y))
            optimizer.step()
            optimizer.zero_grad()


def check_fine_tune(folder, world_size):
    run_ranks(fine_tune, folder, world_size=world_size).check()
    (row,) = toy.rows(folder / "runs/demo")
    assert (row["step"], row["samples"]) == (9, 450)  # 10 batches make 3 steps an epoch
    return last_weights(folder / "runs/demo")


@needs_fork
def test_a_fine_tune_trains_the_same_on_one_process_and_on_three(tmp_path):
    stand_in, found = {f"{EMBEDDING}.weight": torch.randn(33, 320)}, []
    for world_size in (1, 3):
        folder = tmp_path / str(world_size)
        stoker.save_weights(stand_in, folder / "facebook/esm2_t6_8M_UR50D")
        found.append(check_fine_tune(folder, world_size))
    assert_close(*found, rtol=0, atol=1e-5)
    moved = found[0]["model/embed.weight"] - stand_in[f"{EMBEDDING}.weight"]
    assert 1e-4 < moved.abs().max() < 1e-2


@needs_fork
@pytest.mark.hub
def test_a_fine_tune_trains_the_published_weights(tmp_path):
    try:
        published = stoker.VarBuilder.open("facebook/esm2_t6_8M_UR50D").get(f"{EMBEDDING}.weight")
    except stoker.StokerError as error:
        pytest.skip(f"needs a model from the Hub: {error}")
    moved = check_fine_tune(tmp_path, 1)["model/embed.weight"] - published
    assert 1e-4 < moved.abs().max() < 1e-2
