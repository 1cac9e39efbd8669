"""Stages, superbatches, regular exports, Ranger and weight averaging."""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from stoker.nnue import BatchLoader, Network
from stoker.nnue.data.catalog import Catalog
from stoker.nnue.train.stages import Schedule
from stoker.run.recipe.recipe import load_recipe
from stoker.weights import VarBuilder
from tests.nnue.train.runs import FLOAT32, SMALL, demo_games, stoker_command
from tests.run.processes import stoker_train, train_through_kills

CONSTANT = "optim.schedule=constant"
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def other(tmp_path):
    (tmp_path / "other.vf").write_bytes(b"".join(demo_games()[-40:]))
    return tmp_path / "other.vf"


def by_hand(make_optimizer, steps):
    """The weights after each of `steps`, which are (batch, learning rate), and the network."""
    network = Network(16, weights=VarBuilder.fresh(0))
    optimizer = make_optimizer(network.parameters())
    for batch, rate in steps:
        optimizer.param_groups[0]["lr"] = rate
        network.loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield network


def batches(path, count, **options):
    with BatchLoader(path, 512, holdout=0.1, **options) as loader:
        return [loader.next_batch()[1] for _ in range(count)]


def test_stages_change_the_data_the_rate_and_the_wdl_and_keep_the_optimizer(train, games, other):
    stages = [
        {"steps": 3, "schedule": "constant", "wdl": 0.25},
        {
            "superbatches": 2,
            "data": str(other),
            "lr": 0.004,
            "schedule": "linear",
            "final_wdl": 0.8,
        },
    ]
    settings = [f"train.stages={json.dumps(stages)}", "train.batches_per_superbatch=2"]
    run = train(*settings, "export.round_early=0", FLOAT32, length="")
    data = batches(games, 3, wdl=0.25) + batches(other, 4, seed=1, wdl=lambda i: 0.5 + 0.1 * i)
    rates = [0.01] * 3 + [0.004, 0.003, 0.002, 0.001]
    *_, network = by_hand(torch.optim.AdamW, zip(data, rates, strict=True))
    torch.testing.assert_close(run.weights, dict(network.state_dict()), rtol=1e-4, atol=1e-5)
    assert max(run.logged("loss")) == 7


def test_ranger_is_radam_with_lookahead(train, games):
    run = train("optim.name=ranger", CONSTANT, FLOAT32, length="train.steps=14")
    slow = Network(16, weights=VarBuilder.fresh(0)).state_dict()

    def radam(parameters):
        return torch.optim.RAdam(parameters, weight_decay=0.01, decoupled_weight_decay=True)

    for step, network in enumerate(by_hand(radam, ((b, 0.01) for b in batches(games, 14))), 1):
        if step in (6, 12):
            slow = {name: (slow[name] + fast) / 2 for name, fast in network.state_dict().items()}
            network.load_state_dict(slow)
    torch.testing.assert_close(run.weights, dict(network.state_dict()), rtol=1e-4, atol=1e-6)


def test_the_result_is_the_mean_of_the_last_steps_and_nets_are_exported_on_the_way(train):
    plain, nets = [], []
    for steps in (4, 5, 6):
        run = train(CONSTANT, name="plain", length=f"train.steps={steps}")
        plain.append(run.weights)
        nets.append((run.dir / "quantised.bin").read_bytes())
    settings = [CONSTANT, "train.average_from=4", "export.every=2"]
    train(*settings, length="train.steps=5")
    run = train(*settings, length="train.steps=6")
    mean = {name: sum(each[name] for each in plain) / 3 for name in run.weights}
    torch.testing.assert_close(run.weights, mean)
    saved = sorted(run.dir.glob("nets/*.bin"))
    assert [path.name for path in saved] == [f"step-0000000{step}.bin" for step in (2, 4, 6)]
    assert [path.read_bytes() for path in saved[1:]] == nets[::2]


def test_a_killed_run_of_stages_ends_with_the_same_net(games, other, tmp_path):
    stages = [{"steps": 3}, {"steps": 4, "data": str(other)}, {"steps": 7, "wdl": 1.0}]
    command = ["nnue-demo", f"train.stages={json.dumps(stages)}", f"data.train={games}"]
    command += ["data.batch_size=128", "optim.name=ranger", "train.average_from=5"]
    command += ["run.checkpoint_every=1", "run.device=cpu", "run.threads=1"]
    stoker_train(*command, f"run.dir={tmp_path / 'unbroken'}").check()
    train_through_kills(*command, f"run.dir={tmp_path / 'killed'}", kills=4)
    first, second = (tmp_path / run / "model.safetensors" for run in ("unbroken", "killed"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.slow
def test_two_ranks_go_through_stages_and_kills_to_the_net_of_one(games, other, tmp_path):
    stages = [{"steps": 3}, {"steps": 7, "data": str(other), "wdl": 1.0}]
    command = ["nnue-demo", f"train.stages={json.dumps(stages)}", f"data.train={games}"]
    command += ["data.batch_size=128", "optim.name=ranger", "train.average_from=2"]
    command += ["model={hidden: 8, psqt: true, pawn_pairs: true}", "export.every=5"]
    command += ["run.checkpoint_every=1", "run.device=cpu", "run.threads=1"]
    stoker_train(*command, f"run.dir={tmp_path / 'one'}").check()
    train_through_kills(*command, f"run.dir={tmp_path / 'two'}", kills=2, world_size=2)
    one, two = (load_file(tmp_path / run / "model.safetensors") for run in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-6)
    assert len(list(tmp_path.glob("two/nets/*.bin"))) == 2


def test_a_finished_run_goes_on_with_more_superbatches(games, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("small.yaml").write_text(SMALL)
    command = ["train", "small.yaml", f"data.train={games}", "train.batches_per_superbatch=2"]
    for length in (1, 2):
        assert stoker_command(*command, f"train.superbatches={length}").exit_code == 0
    [folder] = Path("runs").iterdir()
    assert (folder / "checkpoints" / "step-00000004").is_dir()


def demo_schedule():
    config = load_recipe("nnue-demo", "train.stages=[{steps: 2}, {steps: 3}]", "data.batch_size=4")
    return Schedule(SimpleNamespace(rank=0, world_size=1, device="cpu"), config.config, Catalog())


def test_a_version_1_state_resumes_where_it_did():
    stored, loader = (
        json.loads((FIXTURES / "stages_version1.json").read_text()),
        demo_schedule().loader,
    )
    loader.load_state_dict(stored["state"])
    assert loader.next_batch()[1].stm.sum(1).tolist() == stored["next sums"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.stages=[{steps: 2}, {lr: 0.1}]", r"stages\.1.*exactly one of steps"),
        ("train.stages=[{steps: 2}, {steps: 2, data: gone.vf}]", r"gone\.vf"),
        ("train.stages=[{steps: 2, lr: 0.1, final_lr: 0.2}]", r"stages\.0.*at most lr"),
        ("train.stages=[{steps: 2, wdl: 2}]", r"stages\.0\.wdl"),
        ("train={steps: 2, superbatches: 1}", "not both"),
        ("train={steps: 2, average_from: 3}", r"average_from is 3, but the run has 2 steps"),
    ],
)
def test_a_bad_schedule_is_refused_before_training(train, setting, message, tmp_path):
    assert re.search(message, train.error(setting, length=""))
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_run_of_the_second_release_carries_on_with_all_its_state(train, games, tmp_path):
    """It stopped at step 8: in int16, in its second stage, with Ranger and an average."""
    frozen = FIXTURES / "version2"
    config = shutil.copytree(frozen / "run", tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("games.vf", str(games)))
    run = train(stages({"steps": 4}, {"steps": 10, "wdl": 1.0}), config=config, length="")
    assert "Resuming from step 8." in run.result.stderr
    assert "Warning" not in run.result.stderr
    unbroken = load_file(frozen / "unbroken.safetensors")
    torch.testing.assert_close(run.weights, unbroken, rtol=0, atol=1e-4)  # float32 is 4e-4 off


def test_the_manuals_stages_are_valid(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "nnue-long-runs.md").read_text()
    (tmp_path / "long.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    stages = load_recipe(tmp_path / "long.yaml").config.stage_configs()
    assert [(each.loss.wdl, each.loss.last_wdl) for each in stages] == [
        (0.2, 0.6),
        (0.6, 0.6),
        (1, 1),
    ]
    assert [each.data.train[0].name for each in stages] == ["all", "all", "best.vf"]


def stages(*each):
    return f"train.stages={json.dumps(each)}"


def test_a_finished_run_gains_stages_and_a_longer_last_one(train, games, other):
    train = partial(train, CONSTANT, f"data.train={other}", "data.batch_size=4096", length="")
    tuning = {"data": str(games), "lr": 0.001, "wdl": 1.0}
    train("train.epochs=2")
    train(stages({"epochs": 3}, {"steps": 2, **tuning}))
    whole = stages({"epochs": 3}, {"steps": 4, **tuning}, {"steps": 2})
    grown, unbroken = train(whole), train(whole, name="unbroken")
    assert "Resum" in grown.result.stderr
    torch.testing.assert_close(grown.weights, unbroken.weights, rtol=0, atol=0)


def test_steps_that_were_taken_cannot_change(train, other):
    first, second, third = {"steps": 2}, {"steps": 2}, {"steps": 5}
    run = train(stages(first, second), length="")
    before = (run.dir / "config.yaml").read_text()
    for changed, message in [
        (stages(first | {"lr": 0.5}, second, third), "stages.0.lr from not set to 0.5"),
        (stages(first, second | {"wdl": 1}, third), "stages.1.wdl from not set to 1.0"),
        (stages(first, third | {"data": str(other)}), "stages.1.data from not set to ['other.vf']"),
        (stages(first, {"steps": 1}, third), "stages.1.steps from 2 to 1"),
        (stages({"steps": 9}, second), "began at the steps [0, 2], and would now begin at [0, 9]"),
        (stages(first, second | {"lr": 0.5}), "has no step left for these settings"),
        ("train.steps=9", "has train.stages, and the config has none"),
    ]:
        assert message in train.error(changed, length="")
    assert (run.dir / "config.yaml").read_text() == before
