import sys
import warnings

import pytest
import torch

from stoker import StokerWarning
from stoker.native import gpu

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cpu_as_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "_TRITON_DEVICES", ("cpu",))
    monkeypatch.setattr(gpu, "_choices", {})


def test_a_kernel_is_checked_once_and_outside_the_callers_modes():
    triton, seen = pytest.importorskip("triton"), []

    def self_check(device):
        seen.append((device, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))

    kernel = gpu.Kernel("Sum", self_check)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert kernel.runs_on(CPU)
        assert kernel.runs_on(CPU)
    assert seen == [(CPU, True, False)]
    assert list(map(str, gpu.choices())) == [f"Sum on cpu: Triton {triton.__version__}"]


def test_a_failure_warns_once_with_its_reason():
    pytest.importorskip("triton")

    def self_check(device):
        raise RuntimeError("in the wrapper") from OSError("no C compiler.\nLong advice")

    kernel = gpu.Kernel("Sum", self_check)
    with pytest.warns(StokerWarning, match=r"Sum uses plain.*OSError: no C compiler\.$") as caught:
        assert not kernel.runs_on(CPU)
        assert not kernel.runs_on(CPU)
    assert len(caught) == 1
    assert str(kernel.choice(CPU)) == (
        "Sum on cpu: plain PyTorch (its Triton kernel failed a self-check: OSError: no C compiler)"
    )


def test_without_triton_the_reference_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(StokerWarning, match="Triton could not be imported"):
        assert not gpu.Kernel("Sum", pytest.fail).runs_on(CPU)


def test_other_devices_take_the_reference_without_a_warning():
    with warnings.catch_warnings(action="error"):
        choice = gpu.Kernel("Sum", pytest.fail).choice(torch.device("mps"))
    assert str(choice) == "Sum on mps: plain PyTorch"
