from pathlib import Path

import pytest

from stoker import StokerWarning, load_config
from stoker.config.schema import RunSettings
from stoker.run.schema import InputPath, Section

pytestmark = pytest.mark.filterwarnings("error")


class Job(Section):
    file: InputPath


@pytest.fixture
def read(write):
    """Resolve a path in link/job.yaml, where link leads to the folder disk[1]/conf."""
    write("", "disk[1]/conf/job.yaml")
    Path("link").symlink_to("disk[1]/conf")

    def read(path, config="link/job.yaml"):
        write(f"file: '{path}'", "link/job.yaml")
        return load_config(config, schema=Job).file.relative_to(Path.cwd()).as_posix()

    return read


def test_the_parent_of_a_symlinked_folder_is_that_of_its_target(write, read):
    assert read("../new") == "disk[1]/new"
    write("right", "disk[1]/d.bf")
    write("wrong", "d.bf")
    assert Path(read("../d.bf")).read_text() == Path("link/../d.bf").read_text() == "right"
    assert [path.read_text() for path in Path().glob(read("../*.bf"))] == ["right"]
    write("file: d.bf", "disk[1]/base.yaml")
    write("defaults: [../base.yaml]", "link/other.yaml")
    assert read("", "link/other.yaml") == "disk[1]/d.bf"
    assert load_config("link/job.yaml", "file=link/../d.bf", schema=Job).file.read_text() == "right"


def test_a_path_that_is_right_as_text_keeps_its_spelling(write, read):
    """That spelling is in stored configs, and in the names of default folders."""
    write("", "link/sub/d.bf")
    assert read("sub/d.bf") == read("sub/../sub/d.bf") == "link/sub/d.bf"
    write("", "d.bf")
    Path("disk[1]/d.bf").symlink_to("../d.bf")
    assert read("../d.bf") == "d.bf"


def test_a_file_that_is_only_beside_the_link_is_still_found(write, read):
    write("", "d.bf")
    for path in ("d.bf", "*.bf"):
        with pytest.warns(StokerWarning, match="out of a symlinked folder"):
            assert read(f"../{path}") == path


@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
@pytest.mark.parametrize(
    ("text", "meant"), [("false", False), ("0", False), ("True", True), ("2024", "2024")]
)
def test_a_variable_can_turn_a_tracker_off(write, monkeypatch, tracker, text, meant):
    monkeypatch.setenv("TRACKER", text)
    settings = load_config(write(tracker + ": ${oc.env:TRACKER}"), schema=RunSettings)
    assert getattr(settings, tracker) == meant
