import gzip
import warnings

import numpy as np
import pytest

from stoker.errors import StokerWarning
from stoker.reading import zstd
from tests.nnue.data.encoders import ENCODERS, encoded
from tests.nnue.data.reading import numbered_records, written


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", StokerWarning)
        yield


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a small file has many blocks, and many shuffle buffers."""
    monkeypatch.setattr("stoker.nnue.data.files.BLOCK_BYTES", 4096)


@pytest.fixture
def every_format(tmp_path, no_unexpected_warning):
    """A folder with the same games in each format, stored and compressed."""
    warnings.filterwarnings("ignore", ".* starts with the same data as ", StokerWarning)
    for number, name in enumerate(ENCODERS):
        compress = gzip.compress if number % 2 else zstd.compress
        (tmp_path / name).write_bytes(encoded(name))
        (tmp_path / f"{name}.packed").write_bytes(compress(encoded(name)))
    return tmp_path


@pytest.fixture
def numbered(tmp_path):
    """Files of these sizes, whose positions are numbered from 0 through them all."""

    def write(*sizes):
        firsts = np.cumsum([0, *sizes]).tolist()
        return [
            written(tmp_path / f"{index}.bf", numbered_records(firsts[index], size))
            for index, size in enumerate(sizes)
        ]

    return write
