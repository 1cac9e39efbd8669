import re
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from torch.testing import assert_close

import stoker
from stoker.cli import main
from tests.nnue.train.runs import short_summary
from tests.run import toy

NNUE = ["nnue-demo", "data.batch_size=256", "model.hidden=32", "train.steps=2", "run.device=cpu"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    toy.write_config(tmp_path)


def invoke(*arguments):
    with short_summary():
        return CliRunner().invoke(main, ["train", *arguments], catch_exceptions=False)


def train(*arguments, config="toy.yaml", status=0):
    result = invoke(config, "run.device=cpu", "train.steps=4", *arguments)
    assert result.exit_code == status, result.output
    return result.stderr


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_a_run_folder_holds_the_config_the_logs_and_the_checkpoints():
    train()
    assert {path.name for path in Path("run").glob("[!.]*")} == {
        "config.yaml",
        "log.txt",
        "metrics.jsonl",
        "checkpoints",
        "model.safetensors",
    }
    assert stoker.load_config("run/config.yaml").train.steps == 4


def test_a_finished_run_says_so_and_trains_no_more():
    assert "already finished" not in train()
    before = contents("run/checkpoints"), toy.rows(Path("run"))
    assert "This run had already finished, at step 4." in train()
    assert (contents("run/checkpoints"), toy.rows(Path("run"))) == before


def test_a_longer_length_is_honoured_and_logged():
    train()
    told = train("train.steps=8")
    train("train.steps=8", "run.dir=whole")

    assert "Changed train.steps: 4 -> 8\nResuming from step 4." in told
    assert "Changed train.steps: 4 -> 8" in Path("run/log.txt").read_text()
    assert_close(toy.weights(Path("run")), toy.weights(Path("whole")), rtol=0, atol=0)


def test_a_new_learning_rate_is_honoured_and_logged():
    train()
    train("train.steps=6", "lr=0.5")
    assert "Changed lr: 0.01 -> 0.5" in Path("run/log.txt").read_text()
    assert toy.rows(Path("run"))[-1]["lr"] == pytest.approx(0.5 * 0.97**5)


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("model.hidden=8", "model.hidden: 16 -> 8"),
        ("data.size=44", "data.size: 45 -> 44"),
        ("seed=6", "seed: 5 -> 6"),
    ],
)
def test_another_run_is_refused_with_the_difference_and_nothing_changes(override, difference):
    train()
    before = contents("run")
    assert re.search(f"  {difference}\n.*--restart", train(override, status=1))
    assert contents("run") == before


def test_a_data_file_that_has_changed_is_refused():
    lines = "".join(f"4k3/8/8/8/8/8/4P3/4K3 w - - 0 1 | {score} | 1.0\n" for score in range(600))
    settings = [*NNUE, "data.train=games.txt", "data.validation=0", "run.dir=run"]
    Path("games.txt").write_text(lines)
    assert invoke(*settings).exit_code == 0
    before = contents("run/checkpoints")
    Path("games.txt").write_text(lines.replace("1.0", "0.5"))

    refused = invoke(*settings, "train.steps=4")
    assert refused.exit_code == 1
    assert "step-00000002" in refused.stderr
    assert contents("run/checkpoints") == before


def test_settings_are_free_until_something_is_saved(monkeypatch):
    monkeypatch.setenv("TOY_ACCIDENT", "0 1 raise")
    with pytest.raises(ZeroDivisionError):
        train()
    assert "Changed" not in train("model.hidden=8")


def test_restart_moves_each_old_run_aside_and_deletes_nothing():
    train()
    first = contents("run")
    assert "Moved the earlier run to" in train("model.hidden=8", "--restart")
    second = contents("run")
    assert "Resuming" not in train("--restart")
    assert (contents("run.old-1"), contents("run.old-2")) == (first, second)


def test_restart_leaves_a_live_run_alone(monkeypatch):
    monkeypatch.setattr("stoker.run.folder._LOCK_SECONDS", 0)
    with stoker.Run("run", device="cpu"):
        assert "in use by a live run" in train("--restart", status=1)
    assert not Path("run.old-1").exists()


def test_a_config_of_ones_own_is_not_written_over():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("mine: 1")
    assert "holds a config.yaml, but no run" in train(status=1)
    assert contents("run") == {Path("config.yaml"): b"mine: 1"}


def test_a_moved_run_carries_on_by_its_folders_name():
    train()
    Path("run").rename("moved")
    assert "Resuming from step 4." in train("train.steps=5", config="moved")
    assert not Path("run").exists()


def test_the_default_folder_is_readable_and_changes_only_for_another_run():
    def folder(*overrides):
        result = invoke(*NNUE, *overrides)
        assert result.exit_code == 0, result.output
        return Path(re.search("Run folder: (.*)", result.stderr)[1]).relative_to(Path.cwd())

    first = folder()
    assert re.fullmatch(r"runs/nnue-demo-hidden32-screlu-[0-9a-f]{8}", first.as_posix())
    assert folder("train.steps=3", "optim.lr=1e-4", "run.keep=1") == first
    assert folder("optim.weight_decay=0") != first


SCHEMA = """
from stoker.run.schema import LaunchSettings

class Settings(LaunchSettings):
    width: int = 1
    {more}

def go(run, config: Settings):
    run.save()
"""


def test_a_schema_that_gains_a_setting_still_finds_and_resumes_its_run(monkeypatch):
    Path("mine.yaml").write_text("recipe: growing:go\nrun: {device: cpu}")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for more in ("", "zero: int = 0"):
        Path("growing.py").write_text(SCHEMA.format(more=more))
        assert invoke("mine.yaml").exit_code == 0
        del sys.modules["growing"]
    (folder,) = Path("runs").iterdir()
    assert "zero: 0" in (folder / "config.yaml").read_text()


def test_a_recipe_beside_its_config_gets_the_run_and_the_settings():
    Path("project").mkdir()
    Path("project/greeting.py").write_text("def go(run, config): run.print(config.word, run.seed)")
    Path("project/mine.yaml").write_text("recipe: greeting:go\nseed: 3\nword: hello")
    assert "goodbye 3" in train("word=goodbye", config="project/mine.yaml")


def test_a_bad_config_is_reported_before_any_process_starts():
    assert "run.keep" in train("run.keep=0", "--nproc=2", status=1)
    assert not Path("run").exists()


def test_nproc_under_a_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert "torchrun --nproc-per-node" in train("--nproc=2", status=1)
