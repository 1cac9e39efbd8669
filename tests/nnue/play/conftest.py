import pytest

from tests.nnue.play.engines import write_engine


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def engine(tmp_path):
    return write_engine(tmp_path / "an engine")
