import platform
from pathlib import Path

import numpy as np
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


def test_a_struct_without_padding_has_the_dtype_that_one_would_write():
    expected = [("occupied", "u8"), ("pieces", "u1", 16), ("score", "i2"), ("result", "u2")]
    assert native.load().dtype("ChessSample") == np.dtype([*expected, ("unused", "u4")])


def test_numpy_reads_what_c_wrote_in_a_struct():
    build = native.load()
    update = build.ffi.new("StokerAdamwUpdate[2]")
    update[1].v = build.pointer("void", 2**63 + 8)
    update[1].start = -5
    update[1].coefficients.eps = 0.25
    update[1].coefficients.step = 2**32 - 1
    _, record = np.frombuffer(build.ffi.buffer(update), build.dtype("StokerAdamwUpdate"))
    assert (record["v"], record["start"]) == (2**63 + 8, -5)
    assert record["coefficients"].item()[-2:] == (0.25, 2**32 - 1)


def test_a_dtype_has_the_padding_and_the_array_shapes_of_its_struct():
    activation = np.dtype([("ceiling", "f4"), ("squared", "?")], align=True)
    assert native.load().dtype("StokerActivation") == activation
    assert native.load().dtype("Histograms")["scores"] == np.dtype(("i8", (4, 2048)))
