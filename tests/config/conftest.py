import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file under the working folder, and return its relative name."""
    monkeypatch.chdir(tmp_path)

    def write(content, name="config.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write
