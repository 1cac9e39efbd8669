import pytest
from huggingface_hub import snapshot_download

from stoker.esm import Esm2
from tests.esm.tiny import HUB_ID, save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random model."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def published():
    try:
        snapshot_download(HUB_ID, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"needs {HUB_ID} from the Hub: {error}")
    return Esm2.load("8M")
