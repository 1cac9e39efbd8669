import pytest

from tests.esm.tiny import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random model."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
