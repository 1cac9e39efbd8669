import gc
import os
from pathlib import Path

import pytest

from stoker import native

# Several tests run at once, and OpenMP's idle threads would spin on the cores that others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# No test cuts the power, and resuming tests would wait for the disk for longer than they compute.
# Like fsync, this fails on a closed file. Tests that start a new Python use the real one.
os.fsync = os.fstat
# The default of 700 has the collector go through all of torch's objects again and again.
gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("a long form: pass --slow")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and torch sees none")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real public files, with chess/ and protein/ in it."""
    folder = os.environ.get("STOKER_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real files: set STOKER_TEST_DATA to their folder")
    return Path(folder).resolve()


@pytest.fixture
def triton_device():
    """The GPU if there is one, or else the CPU with kernels sent to Triton's interpreter."""
    from tests.native.kernels import device_for_triton

    with device_for_triton() as device:
        yield device


@pytest.fixture(params=native.supported_isas())
def isa(request, monkeypatch):
    """Run the test once with each build of the C library that this machine supports."""
    monkeypatch.setenv("STOKER_ISA", request.param)
    return request.param
