import pytest

from tests.nnue.tools.commands import Rewriter


@pytest.fixture
def convert(tmp_path):
    return Rewriter("convert", tmp_path)


@pytest.fixture
def shuffle(tmp_path):
    return Rewriter("shuffle", tmp_path)
