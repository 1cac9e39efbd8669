"""`resume_from`."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from stoker.cli import main
from stoker.errors import CheckpointError, ConfigError
from tests.run import toy
from tests.run.scripts import Crash, Script, assert_same_bits, crash_in, opened, train


def keep_best(script):
    if script.run.step + 1 in (2, 7):
        script.run.save("early" if script.run.step < 2 else "late")


def contents(folder, pattern="**/*"):
    paths = filter(Path.is_file, folder.glob(pattern))
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths if p.name != ".lock"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, train(folder, keep_best, log_every=1).model


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


@pytest.mark.parametrize(("wanted", "step"), [("early", 2), (6, 6), ("6", 6), ("step-00000006", 6)])
def test_going_back_repeats_the_run_and_keeps_what_came_later(folder, finished, wanted, step):
    before, rows = contents(folder), toy.rows(folder)
    with opened(folder, resume_from=wanted) as run:
        assert (run.step, toy.rows(folder)) == (step, rows[:step])
        assert "late" not in toy.checkpoints(folder)
    assert contents(folder / "superseded-1").items() >= before.items() - {
        ("log.txt", before["log.txt"])
    }
    assert (folder / "superseded-1/log.txt").read_bytes().startswith(before["log.txt"])
    assert_same_bits(train(folder, log_every=1, keep=1).model, finished[1])
    assert toy.rows(folder) == toy.rows(folder / "superseded-1") == rows
    assert toy.checkpoints(folder) == ["early", "step-00000008"]
    assert contents(folder / "superseded-1", "checkpoints/*/*").items() <= before.items()


def test_the_same_command_after_a_crash_carries_on(folder, capsys):
    def better(script):
        if script.run.step + 1 == 3:
            script.run.save("early")
        crash_in(5)(script)

    with pytest.raises(Crash), opened(folder, resume_from="early") as run:
        Script(run, lr=0.1).loop(better, steps=8)
    assert "step-00000002 was saved inside a step" in capsys.readouterr().err
    with opened(folder, resume_from="early") as run:
        assert run.step == 4
    assert "has applied resume_from=early" in capsys.readouterr().err
    with opened(folder, resume_from=folder / "superseded-1") as run:
        assert run.step == 8
    assert toy.rows(folder) == toy.rows(folder / "superseded-1")
    assert toy.checkpoints(folder / "superseded-2")[-1] == "step-00000004"


def test_version_1_of_the_note_keeps_a_run_from_going_back_again(folder):
    (folder / ".resumed-from.json").write_text('{"version": 1, "resume_from": "early"}')  # frozen
    with opened(folder, resume_from="early") as run:
        assert run.step == 8


def test_a_new_folder_branches_off_and_leaves_the_old_one_alone(folder, finished, tmp_path):
    before = contents(folder)
    script = train(tmp_path / "new", log_every=1, resume_from=folder / "checkpoints/early")
    assert_same_bits(script.model, finished[1])
    assert len(script.seen) == 3 * 45 - 5 - 40  # steps 3 to 8
    assert (contents(folder), toy.rows(tmp_path / "new")) == (before, toy.rows(folder))


@pytest.mark.parametrize(
    ("wanted", "error", "message"),
    [
        (5, CheckpointError, "found 5. .* has step-00000006, .*step-00000008, early, late"),
        ("best", CheckpointError, "found 'best'"),
        ("early", CheckpointError, "early is damaged"),
        ("x" * 999, CheckpointError, "expected a step"),
        ("", ConfigError, "resume_from"),
        (True, ConfigError, "resume_from"),
        (-1, ConfigError, "resume_from"),
    ],
)
def test_what_cannot_be_resumed_from_changes_nothing(folder, wanted, error, message):
    (folder / "checkpoints/early/state.json").write_text("{}")
    before = contents(folder)
    with pytest.raises(error, match=message):
        opened(folder, resume_from=wanted)
    assert contents(folder) == before


def test_a_branch_gets_the_names_that_had_been_saved_by_its_step(folder, tmp_path):
    with opened(tmp_path / "new", resume_from=folder / "checkpoints/step-00000006"):
        assert toy.checkpoints(tmp_path / "new") == ["early", "step-00000006"]
    opened(folder, resume_from="early").close()
    opened(folder, resume_from=folder / "superseded-1").close()
    assert toy.checkpoints(folder) == ["early", "late", "step-00000008"]
    pattern = "checkpoints/late/*"
    assert contents(folder, pattern) == contents(folder / "superseded-1", pattern)


@pytest.mark.parametrize(("wanted", "step"), [("early", 2), (6, 6)])
def test_going_back_can_be_interrupted_anywhere(finished, tmp_path, monkeypatch, wanted, step):
    def failing(function):
        def counted(*arguments, **options):
            if next(calls) == 0:
                raise Crash
            return function(*arguments, **options)

        return counted

    for count in range(99):
        folder = shutil.copytree(finished[0], tmp_path / str(count))
        calls = iter(range(-count, 999))
        with monkeypatch.context() as patch, suppress(Crash):
            for name in ("rename", "replace"):
                patch.setattr(os, name, failing(getattr(os, name)))
            with opened(folder, resume_from=wanted):
                break
        with opened(folder, resume_from=wanted) as run:
            assert toy.checkpoints(folder) == ["early", f"step-{step:08}"]
        assert run.step == len(toy.rows(folder)) == step
        assert toy.rows(folder / "superseded-1") == toy.rows(finished[0])
        assert toy.checkpoints(folder / "superseded-1") == toy.checkpoints(finished[0])
    assert 8 < count < 98


def test_a_finished_recipe_goes_back_with_a_new_learning_rate(tmp_path, monkeypatch):
    def command(*arguments):
        result = CliRunner().invoke(main, ["train", *arguments])
        assert result.exit_code == 0, result.output
        return toy.weights(Path("run"))["head.bias"]

    monkeypatch.chdir(tmp_path)
    first = command(str(toy.write_config(tmp_path)), "run.device=cpu", "train.steps=5")
    second = command("run", "run.resume_from=3", "lr=0.5")
    assert first != second == command("run")
    assert toy.weights(Path("run/superseded-1"))["head.bias"] == first
    assert "lr: 0.01" in Path("run/superseded-1/config.yaml").read_text()
    assert "resume_from" not in Path("run/config.yaml").read_text()
    assert [row["lr"] > 0.1 for row in toy.rows(Path("run")) if "lr" in row] == [False, True, True]


def test_what_a_user_has_put_into_later_checkpoints_is_kept(folder):
    for name in "late", "step-00000008":
        (own := folder / "checkpoints" / name / "export/tokenizer").mkdir(parents=True)
        (own / "vocabulary.txt").write_text(name)
        for link in own / "data", own.parents[1] / "data":
            link.symlink_to("/not/mounted")
    before = contents(folder, "checkpoints/**/*")
    opened(folder, resume_from="early").close()
    assert contents(folder / "superseded-1", "checkpoints/**/*") == before
    links = (folder / "superseded-1").rglob("*")
    assert [path.readlink() for path in links if path.is_symlink()] == [Path("/not/mounted")] * 4


def test_a_users_weights_in_a_copied_checkpoint_are_a_file_of_their_own(folder):
    (own := folder / "checkpoints/early/own.safetensors").write_text("first")
    opened(folder, resume_from="early").close()
    own.write_text("second")
    assert (folder / "superseded-1/checkpoints/early/own.safetensors").read_text() == "first"
