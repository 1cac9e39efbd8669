"""A script reads its files as it would in the project, and changes none of them."""

import os

import pytest

from stoker.run.verify import scratch
from tests.run.scripts import train
from tests.run.verify.scripts import write_script


def contents(folder):
    """Without Python's own cache of a module that was imported through a link."""
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {p: (p.stat().st_mtime_ns, p.read_bytes()) if p.is_file() else None for p in paths}


def test_relative_inputs_imports_and_arguments_work_and_outputs_stay_away(verify, project):
    (project.parent / "scale.txt").write_text("2")
    (project / "code").mkdir()
    (project / "code/helper.py").write_text("NAME = 'result.txt'")
    (project / "result.txt").write_text("of last week")
    script = write_script(
        project / "code/train.py",
        top="import helper\nassert sys.argv[1:] == ['--steps', '-h', 'a b']",
        batch="loss = loss * int(Path('../scale.txt').read_text())",
        end="Path(helper.NAME).write_text('new'); Path(__file__).with_name('x').touch()\n"
        "Path('runs/mine/best.txt').write_text('new')",
    )
    before = contents(project.parent)
    status, output = verify("--nproc", 1, script, "--steps", "-h", "a b")
    assert status == 0, output
    assert contents(project.parent) == before


@pytest.mark.parametrize("place", ["inside", "beside", "absolute", "linked", "crowded", "."])
def test_an_earlier_run_is_neither_resumed_nor_changed(verify, project, monkeypatch, place):
    outside = project.parent / "elsewhere/mine"
    folder = {"beside": "../elsewhere/mine", "absolute": str(outside), ".": "."}.get(
        place, "runs/mine"
    )
    if place == "linked":
        outside.mkdir(parents=True)
        (project / "runs").symlink_to(outside.parent)
    if place == "crowded":
        monkeypatch.setattr(scratch, "_COPIED_ENTRIES", 0)
    train(folder, steps=2)  # another model, which a resume would refuse
    (project / folder / "best.txt").write_text("old")
    script = write_script(folder=repr(folder), end="(run.dir / 'best.txt').write_text('new')")
    before = contents(project.parent)
    status, output = verify("--nproc", 1, "--steps", 2, script)
    assert status == 0, output
    assert contents(project.parent) == before


def test_inputs_in_a_folder_that_is_no_run_yet_are_read_and_not_changed(verify, project):
    (folder := project.parent / "experiment").mkdir()
    (folder / "lr.txt").write_text("0.01")
    (folder / "best.txt").write_text("old")
    script = write_script(
        folder=repr(str(folder)),
        lr="float((run.dir / 'lr.txt').read_text())",
        end="(run.dir / 'best.txt').write_text('new')",
    )
    before = contents(project.parent)
    status, output = verify("--nproc", 1, "--steps", 2, script)
    assert status == 0, output
    assert contents(project.parent) == before


def test_large_files_are_linked_and_pipes_are_not_opened(project, tmp_path):
    with (project / "large.bin").open("wb") as file:
        file.truncate(26 << 20)
    (project / "small.txt").write_text("small")
    os.mkfifo(project / "pipe")
    (project / "dangling").symlink_to("nowhere")
    (folder := scratch.Scratch(tmp_path / "scratch")).reset(project)
    links = {path.name for path in folder.inside(project).iterdir() if path.is_symlink()}
    assert links == {"large.bin", "pipe", "dangling"}
    assert folder.written_files() == []
