"""The promises that need real processes: exact resume after SIGKILL, and any number of ranks."""

import signal

import pytest
from torch.testing import assert_close

from tests.run import toy
from tests.run.processes import needs_fork, stoker_train, train_through_kills

pytestmark = needs_fork
LONG = pytest.mark.slow


@pytest.mark.parametrize(
    ("world_size", "kills"),
    [(1, 4), (3, 3), pytest.param(1, 20, marks=LONG), pytest.param(3, 20, marks=LONG)],
)
def test_killed_model_ends_with_the_bits_of_an_unbroken_run(tmp_path, world_size, kills):
    settings = [f"train.steps={6 * kills + 4}", "model.batch_norm=true"]
    whole, broken = toy.write_config(tmp_path / "whole"), toy.write_config(tmp_path / "broken")
    stoker_train(whole, *settings, world_size=world_size).check()
    last = train_through_kills(broken, *settings, kills=kills, world_size=world_size)

    assert "Resuming from step" in last.outputs[0]
    whole, broken = whole.with_name("run"), broken.with_name("run")
    assert_close(toy.weights(broken), toy.weights(whole), rtol=0, atol=0)
    assert toy.rows(broken) == toy.rows(whole)
    assert toy.checkpoints(broken) == toy.checkpoints(whole)


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=LONG)])
def test_killed_nnue_recipe_ends_with_the_bits_of_an_unbroken_run(tmp_path, kills):
    settings = [
        "nnue-demo",
        f"train.steps={6 * kills + 4}",
        "model.hidden=32",
        "data.batch_size=4096",
        "run.checkpoint_every=3",
        "run.threads=2",
    ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    stoker_train(*settings, f"run.dir={whole}").check()
    train_through_kills(*settings, f"run.dir={broken}", kills=kills)

    assert_close(toy.weights(broken), toy.weights(whole), rtol=0, atol=0)
    assert (broken / "quantised.bin").read_bytes() == (whole / "quantised.bin").read_bytes()
    assert toy.rows(broken) == toy.rows(whole)


def test_one_then_three_then_two_processes_train_as_one(tmp_path):
    whole, resized = toy.write_config(tmp_path / "whole"), toy.write_config(tmp_path / "resized")
    stoker_train(whole).check()
    first = stoker_train(resized, env={"TOY_ACCIDENT": "0 4 SIGINT"})
    second = stoker_train(resized, world_size=3, env={"TOY_ACCIDENT": "2 10 SIGTERM"})
    third = stoker_train(resized, world_size=2).check()

    assert first.codes == [128 + signal.SIGINT]
    assert second.codes == [128 + signal.SIGTERM] * 3  # one rank's signal stops them all
    assert "Resuming from step 4." in second.outputs[0]
    assert "Resuming from step 10." in third.outputs[0]
    assert "Resuming" not in third.outputs[1]
    whole, resized = whole.with_name("run"), resized.with_name("run")
    assert_close(toy.weights(resized), toy.weights(whole), rtol=0, atol=1e-10)
    for row, expected in zip(toy.rows(resized), toy.rows(whole), strict=True):
        assert row.pop("seen") == expected.pop("seen")
        assert row == pytest.approx(expected, rel=1e-10)


def test_nnue_recipe_on_one_then_three_then_two_processes_trains_as_on_one(tmp_path):
    settings = ["nnue-demo", "model.hidden=32", "data.batch_size=1000", "optim.schedule=constant"]
    whole, resized = tmp_path / "whole", tmp_path / "resized"
    stoker_train(*settings, f"run.dir={whole}", "train.steps=30").check()
    for world_size, steps in [(1, 10), (3, 20), (2, 30)]:
        arguments = [*settings, f"run.dir={resized}", f"train.steps={steps}"]
        stoker_train(*arguments, world_size=world_size).check()

    assert_close(toy.weights(resized), toy.weights(whole), rtol=0, atol=0)
    for key in ("samples", "loss"):
        values, expected = ([row[key] for row in toy.rows(run)] for run in (resized, whole))
        assert values == pytest.approx(expected, rel=1e-5)


def test_an_error_on_one_rank_ends_the_others_with_its_cause(tmp_path):
    config = toy.write_config(tmp_path)
    outcome = stoker_train(config, world_size=3, env={"TOY_ACCIDENT": "1 5 raise"})

    assert outcome.codes == [1, 1, 1]
    assert "rank 1 failed: ZeroDivisionError: a planned accident" in outcome.outputs[0]
    assert "Traceback" not in outcome.outputs[0]
    assert "_have_accident" in outcome.outputs[1]
    assert "[rank 1] ZeroDivisionError" in (tmp_path / "run/log.txt").read_text()
    assert toy.checkpoints(tmp_path / "run") == ["step-00000003"]


def test_a_killed_run_lets_go_of_its_folder_before_its_workers_end(tmp_path):
    config = toy.write_config(tmp_path)
    killed = stoker_train(config, "data.workers=1", env={"TOY_ACCIDENT": "0 4 SIGKILL"})
    assert killed.codes == [-signal.SIGKILL]
    assert "Resuming from step 3." in stoker_train(config, "data.workers=1").check().outputs[0]
