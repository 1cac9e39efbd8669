import pytest

from stoker.doctor.environment import Environment
from stoker.doctor.interpreter import Interpreter
from tests.doctor.scratch import TINY_TORCH, Scratch


@pytest.fixture(autouse=True)
def plain_shell(monkeypatch, tmp_path):
    for name in ("PYTHONPATH", "BNB_CUDA_VERSION", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scratch(tmp_path):
    """An environment with neither stoker nor pip, and with stand-ins for torch and the rest."""
    environment = Scratch(tmp_path / "a venv")
    environment.write({"torch.py": TINY_TORCH, "numpy.py": "", "packaging.py": ""})
    return environment


@pytest.fixture
def environment():
    """An environment that is only described, for the rules that read probes' answers."""
    modules = ["bitsandbytes", "numpy", "packaging", "pip", "stoker", "torch"]
    python = Interpreter("/env/python", 1)
    return Environment(python, (3, 11, 0), "Linux", "x86_64", 64, "/env/site", None, modules)
