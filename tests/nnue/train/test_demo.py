import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import chess
import pytest
import torch

from stoker.config.merge import bundled_configs
from stoker.nnue import SparseBatch
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.train.summary import (
    advise,
    batch_of,
    fit_material,
    format_losses,
    format_totals,
    material_loss,
)
from stoker.run.recipe.recipe import load_recipe
from tests.nnue.data.games import random_games, turns_of
from tests.nnue.train.runs import DEMO_GAMES, stoker_command

LADDER = ["demo", "mirror", "output-buckets", "king-buckets", "layers", "pairwise"]


def check_summary(run, share_of_material):
    shown = run.result.stdout
    own, material = map(float, re.search(r"validation +(\S+) +(\S+)", shown).groups())
    assert own == pytest.approx(run.last("val_loss"), abs=1e-5)
    assert own < share_of_material * material
    start, knight_up, queen_down = map(int, re.findall(r" ([+-]\d+)$", shown, re.MULTILINE))
    assert -30 < start < 120
    assert start + 200 < knight_up < 900
    assert queen_down < -500
    in_integers = int(stoker_command("nnue", "eval", run.dir, chess.STARTING_FEN).stdout)
    assert abs(in_integers - start) < 25
    assert float(re.search(r"by (\S+) cp on average", shown)[1]) < 5


def test_the_demo_beats_counting_material(train):
    run = train("run.threads=1", config="nnue-demo", length="")
    check_summary(run, 0.8)
    assert len(run.result.stdout.splitlines()) <= 14
    assert DEMO_GAMES.stat().st_size <= 4_000_000
    stored = {"config.yaml", "log.txt", "metrics.jsonl", "checkpoints", "model.safetensors"}
    assert stored | {"quantised.bin"} <= {path.name for path in run.dir.iterdir()}


def test_each_bundled_config_adds_to_the_one_before():
    names = {f"nnue-{name}" for name in [*LADDER, "threats", "stockfish15"]}
    assert names == {name for name in bundled_configs() if "nnue" in name}
    models = [dict(load_recipe(f"nnue-{name}").config.model) for name in LADDER]
    for name, (before, after) in zip(LADDER[1:], pairwise(models), strict=True):
        changed = {key for key in after if after[key] != before[key]}
        assert changed - {"activation"} == {name.replace("-", "_")}


def test_the_last_bundled_config_runs(train):
    run = train("run.threads=1", config="nnue-pairwise")
    assert "(768x4hm -> 32)x2 -> (16 -> 32 -> 1)x8, crelu, pairwise" in run.result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", LADDER[1:])
def test_each_bundled_config_beats_counting_material(train, name):
    check_summary(train(config=f"nnue-{name}", length=""), 0.95)


def test_the_guides_config_loop_and_commands_run(games, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[3] / "docs" / "nnue.md").read_text()
    monkeypatch.chdir(tmp_path)
    shutil.copy(games, "games.vf")
    for name, config in re.findall(r"```yaml\n# (\S+)\n(.*?)```", guide, re.DOTALL):
        Path(name).write_text(config)
    buckets = load_recipe("buckets.yaml").config.model.king_buckets
    assert buckets == load_recipe("nnue-king-buckets").config.model.king_buckets
    commands = re.findall(r"^stoker (.*first.*)$", guide, re.MULTILINE)
    assert [stoker_command(*shlex.split(line)).exit_code for line in commands] == [0, 0, 0]
    names = {}
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], names)
    assert all(state["step"] > 0 for state in names["optimizer"].state.values())
    assert len(names["optimizer"].state) == 4


@pytest.mark.parametrize("power", [2, 2.6, 6])
def test_the_material_fit_finds_the_values_that_made_the_targets(power):
    values = torch.tensor([0.25, 0.75, 0.8, 1.25, 2.25, 0.1], dtype=torch.float64)
    boards = [turn.board for turn in turns_of(random_games())[::3]]
    leads = [
        [len(b.pieces(kind, b.turn)) - len(b.pieces(kind, not b.turn)) for kind in range(1, 6)]
        for b in boards
    ]
    target = (torch.tensor(leads).double() @ values[:5] + values[5]).sigmoid().float()
    inputs = batch_of([board.fen() for board in boards])
    positions = SparseBatch(inputs.stm, inputs.nstm, target)
    torch.testing.assert_close(fit_material(positions, power), values, rtol=0, atol=0.02)
    guess = material_loss(torch.zeros_like(values), positions, power)
    assert guess == pytest.approx((target - 0.5).abs().pow(power).mean().item())


def test_the_summary_says_so_when_the_network_is_worse():
    table = format_losses({"training": (0.01, 0.04), "validation": (0.05, 0.04)})
    assert [line.split()[-2:] for line in table.splitlines()[1:3]] == [
        ["75%", "lower"],
        ["25%", "higher"],
    ]


AHEAD = {"training": (3, 5), "validation": (4, 5)}
BEHIND_ON_VALIDATION = {"training": (3, 5), "validation": (6, 5)}
BEHIND = {"training": (6, 5), "validation": (6, 5)}


@pytest.mark.parametrize(
    ("losses", "curve", "is_fine_tune", "advice"),
    [
        (BEHIND_ON_VALIDATION, [9, 7, 6.1, 6.01, 6], False, "still falling: train longer"),
        (BEHIND_ON_VALIDATION, [9, 5, 5.5, 6], False, "20% since step 1: the net is overfitting"),
        ({**BEHIND, "training": (1, 5)}, [9, 5.99, 6], False, "stopped falling at step 1"),
        (AHEAD, [9, 3.5, 4], False, "overfitting"),
        (AHEAD, [9, 7, 5, 4], False, "train longer"),
        (AHEAD, [9, 4.02, 4.01, 4], False, None),
        (BEHIND_ON_VALIDATION, [6], False, None),
        (BEHIND, [5, 5.5, 6], False, "has risen 20% since step 0."),
        (BEHIND, [], False, "another optim.lr"),
        (BEHIND, [6.02, 6.01, 6], True, None),
    ],
)
def test_the_advice_follows_the_validation_curve(losses, curve, is_fine_tune, advice):
    given = advise(losses, dict(enumerate(curve)), is_fine_tune)
    assert advice in given if advice else given is None


def test_the_advice_for_real_runs(train):
    often = "train.validate_every=3"
    short = train("optim.lr=1e-3", "loss.wdl=0", often, length="train.steps=40")
    curve = list(short.logged("val_loss").values())
    assert curve == pytest.approx(sorted(curve, reverse=True), rel=1e-4)
    assert "still falling: train longer" in short.result.stdout
    long = train("loss.wdl=1", often, name="long", length="train.steps=150")
    assert "is overfitting" in long.result.stdout
    tuned = train(f"model.init={short.dir}", "optim.lr=8e-7", "loss.wdl=0.9", often, name="tuned")
    assert re.search(r"training .* higher\nvalidation .*\n\nEvaluation", tuned.result.stdout)


def test_a_long_run_is_timed_in_hours():
    assert format_totals(Architecture(), 4e10, 20_000.4).endswith("40G positions in 5:33:20.")
