import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from stoker import load_config
from stoker.cli import main
from stoker.errors import ConfigError

FIXTURES = Path(__file__).parent / "fixtures"
AS_TEXT = r"w${width} ${nothing} C:\${x}"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A run of job.yaml that took two steps when `${...}` was text."""
    shutil.copytree(FIXTURES / "format1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("runs").mkdir()
    return Path("run").rename(Path("runs", Path(load_config("run").run.dir).name))


def train(*arguments):
    result = CliRunner().invoke(main, ["train", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.splitlines()


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_format_1_opens_and_resumes_as_text(folder):
    before = load_config(folder)
    assert f"{before.note} {before.template}" == AS_TEXT
    assert train(folder, "steps=3") == [f"3: {AS_TEXT}"]
    assert (folder / "config.yaml").read_text().startswith("# stoker config, format 2\n")
    assert train(folder, "steps=4") == [f"4: {AS_TEXT}"]


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("name", [None, "w${width}"])
def test_the_config_that_started_it_carries_it_on(folder, name):
    place = [f"run.dir={folder.rename(name)}"] if name else []
    assert train("job.yaml", *place, "steps=3") == [f"3: {AS_TEXT}"]
    assert train("job.yaml", *place, "steps=4") == [f"4: {AS_TEXT}"]
    assert train(name or folder, "steps=5") == [f"5: {AS_TEXT}"]
    assert train("job.yaml", *place, "steps=1", "--restart") == ["1: w8 ${nothing} C:${x}"]


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_another_run_beside_it_resolves_its_references(folder):
    assert train("job.yaml", "--width=9", "++steps=1") == ["1: w9 ${nothing} C:${x}"]
    assert train("--steps=3", "job.yaml", "width=9", "steps=2") == ["2: w9 ${nothing} C:${x}"]


def test_a_mistyped_option_is_not_taken_for_an_override(folder):
    result = CliRunner().invoke(main, ["train", "job.yaml", "--nprocs=2"])
    assert (result.exit_code, "--nproc" in result.stderr) == (2, True)


@pytest.mark.filterwarnings("error")
def test_format_2_has_references(folder):
    shutil.copy(FIXTURES / "format2.yaml", folder / "config.yaml")
    config = load_config(folder, "more=${width}")
    assert (f"{config.note} {config.template}", config.more) == (AS_TEXT, 8)


def test_a_config_of_the_user_beside_a_log_has_references(write):
    write("", "log.txt")
    assert load_config(write("run: {dir: .}\na: 1\nb: ${a}\n")).b == 1


def test_a_later_format_is_refused(write):
    with pytest.raises(ConfigError, match="format version 3"):
        load_config(write("# stoker config, format 3\na: 1\n"))
