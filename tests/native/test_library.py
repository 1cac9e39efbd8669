import platform
from pathlib import Path

import pytest

from stoker import StokerError, native
from stoker.native import library


def test_the_variable_chooses_the_build(isa, monkeypatch):
    monkeypatch.setenv("STOKER_ISA", f" {isa.upper()}")
    assert native.load().isa == isa


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="asks Linux about x86"
)
def test_the_best_build_is_the_one_that_linux_says_can_run(monkeypatch):
    monkeypatch.delenv("STOKER_ISA", raising=False)
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx512 = {f"avx512{part}" for part in ("f", "bw", "cd", "dq", "vl")} <= flags
    avx2 = {"avx2", "fma", "bmi2"} <= flags
    assert native.load().isa == ("avx512" if avx512 else "avx2" if avx2 else "baseline")


def test_a_build_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("STOKER_ISA", "mmx")
    with pytest.raises(StokerError, match=f"'mmx'.*{native.supported_isas()[0]}"):
        native.load()


def test_a_library_of_another_version_is_refused(monkeypatch):
    isa = native.load().isa
    monkeypatch.setattr(library, "INTERFACE_VERSION", 999)
    with pytest.raises(StokerError, match=r"needs 999.*Install stoker again"):
        library._open.__wrapped__(isa)
