import os
import shutil
from dataclasses import replace
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

import pytest

from stoker.doctor.bnb import patch, repair
from stoker.doctor.bnb.backups import Backup
from tests.doctor.scratch import codes, tiny_release, write_wheel

FIXTURE = Path(__file__).parent / "fixtures/backup-v1"


@pytest.fixture
def broken(scratch, tmp_path, monkeypatch):
    """An old release with an edit by hand, and a pip that finds wheels only in `tmp_path`."""
    scratch.write(tiny_release("0.43.3", start="import triton.ops"))
    scratch.write({"triton/__init__.py": "", "bitsandbytes/optim.py": "# an edit\r\n"})
    for name, value in {"NO_INDEX": "1", "FIND_LINKS": tmp_path, "CONFIG_FILE": os.devnull}.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    return scratch


@pytest.fixture
def installer(broken, monkeypatch):
    """Stands in for pip, which costs a second a call."""

    def install(**behaviour):
        def run(command):
            for old in list(broken.site.glob("bitsandbytes*")):
                shutil.rmtree(old)
            broken.write(tiny_release("0.50.2", **behaviour))

        monkeypatch.setattr(repair, "_run_installer", run)

    install()
    return install


@pytest.mark.slow
def test_fix_with_real_pip_then_repeat_then_undo(broken, tmp_path):
    if not find_spec("pip"):
        pytest.skip("needs pip, which this environment lacks")
    before = broken.contents()
    result, _ = broken.doctor("--fix", "--yes")
    assert result.exit_code == 1
    assert "No matching distribution" in result.stderr
    assert broken.contents() == before

    write_wheel(tmp_path, "0.50.2")
    result, findings = broken.doctor("--fix", "--yes")
    assert (result.exit_code, codes(findings)) == (0, [None]), result.stderr
    assert findings[0]["detail"].startswith("0.50.2")

    repaired = broken.contents()
    assert "No fix or patch is needed" in broken.doctor("--fix", "--yes")[0].stderr
    assert broken.contents() == repaired

    assert "Restored bitsandbytes 0.43.3" in broken.doctor("--undo")[0].stderr
    assert broken.contents() == before
    assert "Nothing to undo" in broken.doctor("--undo")[0].stderr


def test_without_a_terminal_it_shows_the_plan_and_stops(broken):
    before = broken.contents()
    result, _ = broken.doctor("--fix")
    assert result.exit_code == 1
    assert "bitsandbytes==0.50.2" in result.stderr
    assert "Add --yes" in result.stderr
    assert broken.contents() == before


def test_a_release_that_does_not_step_is_rolled_back(broken, installer):
    installer(step="raise RuntimeError('no luck')")
    before = broken.contents()
    result, _ = broken.doctor("--fix", "--yes")
    assert result.exit_code == 1
    assert "no luck" in result.stderr
    assert broken.contents() == before


def test_a_repair_that_was_killed_can_be_undone(broken):
    before = broken.contents()
    Backup.take(broken.site, "0.43.3")
    shutil.rmtree(broken.site / "bitsandbytes")
    Backup.take(broken.site, "half an install")
    assert broken.doctor("--fix")[1][-1]["code"] == "repair-unfinished"
    assert "Restored bitsandbytes 0.43.3" in broken.doctor("--undo")[0].stderr
    assert broken.contents() == before


def test_undo_never_discards_later_work(broken, installer):
    broken.doctor("--fix", "--yes")
    broken.write({"bitsandbytes/mine.py": "hours of work"})
    before = broken.contents()
    assert "bitsandbytes/mine.py" in broken.doctor("--undo")[0].stderr
    assert broken.contents() == before


@pytest.fixture
def backup(scratch):
    scratch.write({"bitsandbytes/__init__.py": "after"})
    return Path(shutil.copytree(FIXTURE, scratch.site / ".stoker-backups/1"))


def test_a_version_1_backup_is_restored(scratch, backup):
    assert scratch.doctor("--undo")[0].exit_code == 0
    assert (scratch.site / "bitsandbytes/__init__.py").read_text() == "before"


@pytest.mark.parametrize(
    ("pattern", "old", "new", "message"),
    [
        ("*.json", '"version": 1', '"version": 2', "written by a newer stoker"),
        ("*.json", "}", "", "missing or damaged"),
        ("[0-9a-f]*", "before", "befor", "is damaged, so nothing was restored"),
    ],
)
def test_a_newer_or_damaged_backup_is_refused(scratch, backup, pattern, old, new, message):
    (path,) = backup.glob(pattern)
    path.write_text(path.read_text().replace(old, new))
    before = scratch.contents()
    assert message in scratch.doctor("--undo")[0].stderr
    assert scratch.contents() == before


def test_the_patch_is_only_for_known_files_on_windows(scratch, tmp_path):
    scratch.write(tiny_release("0.35.0", start="raise OSError"))
    (tmp_path / "any.dll").touch()
    if os.name != "nt":
        assert "No patch is needed" in scratch.doctor("--fix", "-y", "--dll", "any.dll")[0].stderr
    scratch.pretend_to_be_windows()
    before = scratch.contents()
    assert "not safe to patch" in scratch.doctor("--fix", "-y", "--dll", "any.dll")[0].stderr
    assert scratch.contents() == before


def test_the_patch_on_a_stand_in(scratch, tmp_path, monkeypatch):
    """The short form of the test on the real files."""
    start = "from . import cextension\nfrom .cuda_setup import main\ncextension.load(main)"
    sources = {
        "bitsandbytes/cextension.py": "from pathlib import Path\n"
        "def open_library(name): assert 'MZ' in name + open(name).read()\n"
        "def load(main):\n"
        "    binary_path = Path(__file__).with_name(main.evaluate_cuda_setup())\n"
        "    open_library(binary_path)\n",
        "bitsandbytes/cuda_setup/main.py": "def evaluate_cuda_setup(): return 'linux.so'\n",
    }
    scratch.write(tiny_release("0.35.0", start=start, more=sources))
    scratch.pretend_to_be_windows()

    def knowing_the_stand_in(edit):
        source = sources[edit.name].encode()
        original, patched = (sha256(each).hexdigest() for each in (source, edit.change(source)))
        return replace(edit, original=original, patched=patched)

    def fix(dll):
        (tmp_path / "my.dll").write_text(dll)
        return scratch.doctor("--fix", "--yes", "--dll", "my.dll")

    monkeypatch.setattr(patch, "_EDITS", list(map(knowing_the_stand_in, patch._EDITS)))
    before = scratch.contents()
    assert "Rolled back" in fix("no library")[0].stderr
    assert scratch.contents() == before
    assert fix("MZ")[1][0]["detail"].endswith("with stoker's patch")
    patched = scratch.contents()
    assert "already patched" in fix("MZ")[0].stderr
    assert scratch.contents() == patched
    scratch.doctor("--undo")
    assert scratch.contents() == before
