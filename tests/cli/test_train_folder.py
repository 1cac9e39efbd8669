"""Which folder `stoker train` takes, and what it may do to the record there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import stoker
from stoker.cli import main
from tests.cli.test_train import NNUE, contents, in_a_folder, invoke, train  # noqa: F401
from tests.run.processes import stoker_train


def default_folder(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return Path(re.findall("Run folder: (.*)", result.stderr)[-1])


def record(folder):
    """Every file but the log, which tells of each start."""
    return {path: data for path, data in contents(folder).items() if path.name != "log.txt"}


@pytest.mark.parametrize("has_status", [True, False])
@pytest.mark.parametrize("change", ["optim.lr=0.03", "train.steps=1"])
def test_a_change_to_a_finished_run_starts_a_new_one_and_each_is_found_again(change, has_status):
    first = default_folder(*NNUE)
    if not has_status:
        (first / ".status.json").unlink()
    before = contents(first)
    second = default_folder(*NNUE, change)
    assert (second.name, contents(first)) == (f"{first.name}-2", before)
    assert contents(second)[Path("quantised.bin")] != before[Path("quantised.bin")]
    assert default_folder(*NNUE, change) == second
    assert default_folder(*NNUE, "train.steps=3") == first


def test_a_change_to_a_finished_run_in_a_named_folder_is_refused():
    train()
    before = contents("run")
    assert re.search(r"no step left.*\n  lr: 0.01 -> 0.5\n", train("lr=0.5", status=1))
    assert contents("run") == before


def test_run_settings_leave_a_finished_runs_record_alone():
    train()
    before = record("run")
    assert "already finished" in train("run.log_every=3")
    assert record("run") == before


def test_an_unfinished_run_takes_a_new_learning_rate_in_its_default_folder(monkeypatch):
    command = ["toy.yaml", "run.device=cpu", "run.dir=null", "train.steps=6"]
    monkeypatch.setenv("TOY_ACCIDENT", "0 5 raise")
    with pytest.raises(ZeroDivisionError):
        invoke(*command)
    (stopped,) = Path("runs").glob("toy*")
    assert default_folder(*command, "lr=0.5") == stopped.absolute()
    assert stoker.load_config(stopped).lr == 0.5


def test_the_record_takes_new_settings_for_a_step_that_a_kill_has_undone(monkeypatch):
    monkeypatch.setenv("TOY_ACCIDENT", "0 5 raise")
    with pytest.raises(ZeroDivisionError):
        train("train.steps=6", "run.checkpoint_every=2")
    Path("run/checkpoints/step-00000004/.provisional").touch()  # as if saved inside step 4
    assert "No step was left" not in train("train.steps=4", "lr=0.5")
    assert stoker.load_config("run").lr == 0.5


def test_the_record_keeps_its_settings_when_a_stopped_run_takes_no_step(monkeypatch):
    monkeypatch.setenv("TOY_ACCIDENT", "0 4 raise")
    with pytest.raises(ZeroDivisionError):
        train()
    assert "No step was left" in train("train.steps=2", "lr=0.5")
    assert (stoker.load_config("run").lr, stoker.load_config("run").train.steps) == (0.01, 4)


def test_a_changed_export_leaves_the_net_alone_and_names_the_command_for_it():
    first = default_folder(*NNUE)
    before = contents(first)
    for config, status in ((NNUE, 0), ([str(first)], 1)):
        result = invoke(*config, "export.qa=181")
        assert result.exit_code == status
        assert re.search(rf"qa: 255 -> 181\n(.*\n)?.*nnue export \S*{first.name} -o", result.stderr)
    assert contents(first) == before


def test_a_chess_run_without_a_status_whose_export_failed_exports_without_training():
    first = default_folder(*NNUE)
    (first / ".status.json").unlink()
    (first / "quantised.bin").unlink()
    assert default_folder(*NNUE, "export.allow_overflow=true") == first
    assert (first / "quantised.bin").exists()


def test_a_chess_run_without_a_status_that_was_made_longer_and_killed_is_unfinished():
    first = default_folder(*NNUE)
    (first / ".status.json").unlink()
    config = first / "config.yaml"
    config.write_text(config.read_text().replace("steps: 2", "steps: 4"))
    assert default_folder(*NNUE, "train.steps=4", "optim.lr=0.03") == first


WRITES_A_RESULT = """
import sys

def go(run, config):
    if config.ending != "unsaved":
        for step in run.steps(run.shard([1, 2]), **config.train):
            pass
    (run.dir / "result.txt").write_text(str(config.lr))
    if config.ending == "exit":
        sys.exit(0)
"""


@pytest.mark.parametrize(
    ("length", "ending"),
    [("steps", "exit"), ("steps", "unsaved"), ("steps", "no status"), ("epochs", "no status")],
)
def test_a_new_learning_rate_never_reaches_a_finished_runs_results(length, ending):
    Path("writes_a_result.py").write_text(WRITES_A_RESULT)
    Path("mine.yaml").write_text(f"recipe: writes_a_result:go\nlr: 1\ntrain: {{{length}: 3}}")
    command = ["mine.yaml", "run.device=cpu", f"+ending={ending}"]
    first = default_folder(*command)
    if ending == "no status":
        (first / ".status.json").unlink()
    before = contents(first)
    second = default_folder(*command, "lr=2")
    assert ((second / "result.txt").read_text(), contents(first)) == ("2", before)


STOPS_EARLY = """
def go(run, config):
    for step in run.steps(run.shard([1]), steps=config.train.steps):
        if step.number > 2:
            break
    run.save()
"""


@pytest.mark.parametrize("has_status", [True, False])
def test_a_longer_length_that_adds_no_step_rewrites_nothing(has_status):
    Path("stops_early.py").write_text(STOPS_EARLY)
    Path("mine.yaml").write_text("recipe: stops_early:go\nlr: 1\ntrain: {steps: 5}")
    first = default_folder("mine.yaml", "run.device=cpu")
    if not has_status:
        (first / ".status.json").unlink()
    before = record(first)
    second = default_folder("mine.yaml", "run.device=cpu", "train.steps=9", "lr=2")
    assert (stoker.load_config(second).lr, record(first)) == (2, before)
    assert "no step left" in invoke(str(first), "train.steps=9").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="uses gloo")
def test_two_ranks_find_that_no_step_is_left_and_go_on_to_a_new_folder(tmp_path):
    Path("stops_early.py").write_text(STOPS_EARLY)
    Path("mine.yaml").write_text("recipe: stops_early:go\ntrain: {steps: 5}")
    first = default_folder("mine.yaml", "run.device=cpu")
    before = record(first)
    stoker_train(tmp_path / "mine.yaml", "train.steps=9", world_size=2).check()
    assert (stoker.load_config(f"{first}-2").train.steps, record(first)) == (9, before)


@pytest.mark.parametrize(
    ("config", "key", "is_length"),
    [
        ("model: {diffusion: {steps: 50}}", "model.diffusion.steps", False),
        ("model: {steps: 50}", "model.steps", False),
        ("sampler: {steps: 50}\ntrainer: {epochs: 1}", "sampler.steps", False),
        ("sampler: {steps: 50}\ntrainer: {epochs: 1}", "trainer.epochs", True),
        ("experiment: {epochs: 1}", "experiment.epochs", True),
    ],
)
def test_only_the_runs_own_length_may_change(config, key, is_length):
    Path("any_length.py").write_text("def go(run, config): run.save()")
    Path("mine.yaml").write_text(f"recipe: any_length:go\nrun: {{device: cpu}}\n{config}")
    assert (default_folder("mine.yaml") == default_folder("mine.yaml", f"{key}=1000")) == is_length


@pytest.mark.parametrize("data", ["games.txt", "g*.txt"])
@pytest.mark.parametrize("by_folder", [False, True])
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_project_carries_on(tmp_path, monkeypatch, move, by_folder, data):
    (old := tmp_path / "old [1]").mkdir()
    lines = (f"4k3/8/8/8/8/8/4P3/4K3 w - - 0 1 | {score} | 1.0\n" for score in range(600))
    (old / "games.txt").write_text("".join(lines))
    command = [*NNUE, f"data.train={data}", "data.validation=0"]
    monkeypatch.chdir(old)
    name = default_folder(*command).name
    monkeypatch.chdir(move(old, tmp_path / "new"))

    for steps in (3, 4):  # the second start finds a config that names the new place
        result = invoke(*([f"runs/{name}"] if by_folder else command), f"train.steps={steps}")
        assert f"Resuming from step {steps - 1}." in result.stderr
    assert [path.name for path in Path("runs").iterdir()] == [name]
    assert f"{tmp_path}/old" not in Path("runs", name, "config.yaml").read_text()


NESTED_PATHS = """
from stoker.run.schema import InputPath, RecipeConfig, Section

class Source(Section):
    path: InputPath

class Config(RecipeConfig):
    sources: list[Source]

def go(run, config: Config):
    for step in run.steps(run.shard([1]), steps=config.train.steps):
        config.sources[0].path.read_text()
"""


@pytest.mark.parametrize("by_folder", [False, True])
def test_paths_in_a_list_of_sections_move_too_and_are_logged(tmp_path, monkeypatch, by_folder):
    (old := tmp_path / "old").mkdir()
    monkeypatch.chdir(old)
    Path("a.txt").touch()
    Path("nested_paths.py").write_text(NESTED_PATHS)
    Path("mine.yaml").write_text("recipe: nested_paths:go\nsources: [{path: a.txt}]")
    name = default_folder("mine.yaml", "run.device=cpu", "train.steps=2").name
    monkeypatch.chdir(shutil.move(old, tmp_path / "new"))

    result = invoke(f"runs/{name}" if by_folder else "mine.yaml", "run.device=cpu", "train.steps=3")
    assert "Resuming from step 2." in result.stderr
    assert re.search(r"Moved with the run, sources: .*old.* -> .*new", result.stderr)


def test_a_folder_that_the_user_named_is_not_taken_for_a_moved_one():
    named = default_folder(*NNUE, "run.dir=runs/nnue-20260314")
    assert default_folder(*NNUE, "train.steps=3") != named


def test_a_run_that_fails_on_bad_data_leaves_no_folder():
    Path("bad.txt").write_text("not a position")
    Path("mine").mkdir()
    for folder in ("null", "a/b", "mine"):
        assert invoke(*NNUE, "data.train=bad.txt", f"run.dir={folder}").exit_code == 1
    assert [path.name for path in Path().iterdir() if path.is_dir()] == ["mine"]


def test_eval_warns_of_a_net_that_is_older_than_its_run():
    def warning():
        fen = "4k3/8/8/8/8/8/4P3/4K3 w - - 0 1"
        return CliRunner().invoke(main, ["nnue", "eval", "run", fen]).stderr

    invoke(*NNUE, "run.dir=run")
    assert not warning()
    results = [Path("run/quantised.bin"), Path("run/model.safetensors")]
    first_end = {path: path.read_bytes() for path in results}
    invoke(*NNUE, "run.dir=run", "train.steps=3")
    for path, content in first_end.items():  # as if it had been stopped before its new end
        path.write_bytes(content)
    assert "step-00000003" in warning()


CHATTY = """
import sys

def go(run, config):
    for step in run.steps(run.shard([1]), steps=2):
        print("x" * 10_000)
        print("x", file=sys.stderr)
        run.print("x")
    print("left in the buffer")
    (run.dir / "result").touch()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses a pseudo-terminal")
@pytest.mark.parametrize("make_ends", [os.pipe, getattr(os, "openpty", None)], ids=["pipe", "tty"])
def test_a_closed_pipe_or_terminal_loses_no_file(make_ends):
    Path("chatty.py").write_text(CHATTY)
    Path("mine.yaml").write_text("recipe: chatty:go\nrun: {device: cpu, dir: run}")
    far_end, output = make_ends()
    os.close(far_end)
    command = [sys.executable, "-m", "stoker", "train", "mine.yaml"]
    status = subprocess.run(command, stdout=output, stderr=output).returncode
    os.close(output)
    assert (status, Path("run/result").exists()) == (0, True)


def test_a_standard_output_that_was_never_open_is_no_error(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    main(["train", *NNUE, "run.dir=run"], standalone_mode=False)
    assert Path("run/quantised.bin").exists()


def test_a_version_1_status_marks_a_finished_run():
    train()
    shutil.copy(Path(__file__).with_name("fixtures") / "status_version1.json", "run/.status.json")
    before = contents("run")
    assert "no step left" in train("lr=0.5", status=1)
    assert contents("run") == before
