"""Faults that need a GPU or another system are replayed from the messages that they give."""

from dataclasses import replace

import pytest

from stoker.doctor.bnb.advice import check_bitsandbytes
from stoker.doctor.bnb.install import Install
from stoker.doctor.interpreter import ProbeResult
from tests.doctor.scratch import codes, tiny_release

LIBRARIES = ["libbitsandbytes_cpu.so", "libbitsandbytes_cuda118.so", "libbitsandbytes_cuda124.so"]
NO_LIBRARY = "AttributeError: 'NoneType' object has no attribute 'cquantize_blockwise_fp32'"
NO_SYMBOL = "AttributeError: /env/libbitsandbytes_cpu.so: undefined symbol: cget_col_row_stats"


def install(environment, version, error, output="", *, files=(), **step):
    facts = {"torch": "2.5.1+cu124", "cuda": "12.4", "device": "cuda:0", "error": error} | step
    listed = {"version": version, "site": "/env/site", "folder": "/env/site/bitsandbytes"}
    listed |= {"libraries": LIBRARIES, "changed": [], **dict(files)}
    return Install(environment, listed, ProbeResult(facts, error, output))


@pytest.mark.parametrize(
    ("version", "error", "output", "code"),
    [
        (
            "0.35.0",
            "TypeError: argument of type 'WindowsPath' is not iterable",
            "",
            "linux-wheel-on-windows",
        ),
        ("0.38.1", NO_SYMBOL, "", "cpu-library-loaded"),
        (
            "0.43.1",
            NO_SYMBOL,
            "Could not find the bitsandbytes CUDA binary at /x",
            "no-cuda-binary",
        ),
        (
            "0.50.0",
            "RuntimeError: Attempted",
            "No compatible CUDA binary found at",
            "no-cuda-binary",
        ),
        (
            "0.45.0",
            NO_LIBRARY,
            "libcusparse.so.11: cannot open shared object",
            "cuda-runtime-missing",
        ),
        ("0.43.3", "ModuleNotFoundError: No module named 'triton.ops'", "", "triton-ops"),
        ("0.45.3", NO_LIBRARY, "libc.so.6: version `GLIBC_2.34' not found (required", "glibc"),
        (
            "0.35.0",
            "ended early with status 1",
            "Error no kernel image is available",
            "no-kernel-image",
        ),
        ("0.45.0", NO_LIBRARY, "libbitsandbytes_cpu.so: cannot open shared object", "unbuilt"),
        ("0.41.1", "ModuleNotFoundError: No module named 'scipy'", NO_SYMBOL, "missing-dependency"),
        ("0.49.0", "crashed with SIGSEGV", "", "step-failed"),
    ],
)
def test_each_symptom_gets_its_cause_and_a_command(environment, version, error, output, code):
    (finding,) = check_bitsandbytes(install(environment, version, error, output))
    assert (finding.status, finding.code) == ("fail", code)
    assert error in finding.detail
    assert "stoker doctor --python /env/python --fix" in finding.fix
    assert "--no-deps" in finding.fix


@pytest.mark.parametrize(
    ("system", "machine", "version", "code", "fix"),
    [
        ("Windows", "AMD64", "0.41.1", "linux-wheel-on-windows", "bitsandbytes==0.50.2"),
        ("Windows", "AMD64", "0.35.0", "linux-wheel-on-windows", "--fix --dll FILE"),
        ("Darwin", "arm64", "0.42.0", "no-wheel-for-platform", "bitsandbytes==0.50.2"),
        ("Darwin", "x86_64", "0.42.0", "no-wheel-for-platform", "build it from source"),
    ],
)
def test_the_wrong_platform(environment, system, machine, version, code, fix):
    environment = replace(environment, system=system, machine=machine)
    (finding,) = check_bitsandbytes(install(environment, version, "Exception: Setup Failed!"))
    assert finding.code == code
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("version", "value", "code"),
    [
        ("0.45.0", "118", "stale-override"),
        ("0.45.0", "129", "stale-override"),
        ("0.50.2", "", "stale-override"),
        ("0.45.0", "", "cuda-runtime-missing"),
        ("0.45.0", "124", "cuda-runtime-missing"),
    ],
)
def test_an_override_is_blamed_only_if_it_is_wrong(environment, monkeypatch, version, value, code):
    monkeypatch.setenv("BNB_CUDA_VERSION", value)
    broken = install(environment, version, NO_LIBRARY, "libcusparse.so.11: cannot open")
    assert [finding.code for finding in check_bitsandbytes(broken)] == [code]


@pytest.mark.parametrize(
    ("python", "torch", "device", "release"),
    [
        ((3, 10), "2.4.0", "cpu", "0.50.2"),
        ((3, 9), "2.8.0", "cuda:0", "0.48.2"),
        ((3, 12), "2.1.2+cu118", "cuda:0", "0.45.5"),
        ((3, 12), "2.3.0", "cpu", None),
        ((3, 10), "1.13.1", "cuda:0", None),
    ],
)
def test_the_release_fits_the_torch_that_is_there(environment, python, torch, device, release):
    environment = replace(environment, version=python)
    assert (
        install(environment, "0.35.0", "x", torch=torch, device=device).working_release == release
    )


@pytest.mark.parametrize(
    ("error", "cuda", "way"),
    [
        ("No module named 'scipy'", "12.4", "/env/python -m pip install scipy"),
        ("libcusparse.so.11: cannot open", "11.8", "holds libcusparse.so.11 to LD_LIBRARY_PATH"),
        ("CUDA binary not found", "12.6", "set BNB_CUDA_VERSION=124"),
        ("CUDA binary not found", "13.0", "bitsandbytes==0.50.2"),
        (NO_SYMBOL, None, "install a torch that is built for CUDA"),
    ],
)
def test_the_last_way_keeps_a_pinned_release_if_it_can(environment, error, cuda, way):
    (finding,) = check_bitsandbytes(install(environment, "0.43.3", error, cuda=cuda))
    assert finding.fix.endswith(way)


def test_the_same_files_are_not_offered_again(environment):
    (finding,) = check_bitsandbytes(install(environment, "0.50.2", "crashed with SIGSEGV"))
    assert finding.fix == "use stoker.AdamW8bit instead"
    edited = install(environment, "0.50.2", "SyntaxError", files={"changed": ["a.py"]})
    assert "--fix" in next(check_bitsandbytes(edited)).fix


def test_a_clean_import_is_not_health(scratch):
    scratch.write(tiny_release("0.50.2", step="pass"))
    _, findings = scratch.doctor()
    assert codes(findings) == ["step-failed"]
    assert "a step to -0.1 went to 0" in findings[-1]["detail"]


def test_files_changed_by_hand(scratch):
    scratch.write(tiny_release("0.50.2"))
    scratch.write(
        {"bitsandbytes/libbitsandbytes_cpu.so": "", "bitsandbytes/libbitsandbytes.dll": ""}
    )
    _, findings = scratch.doctor()
    assert codes(findings) == [None, "patched-by-hand"]
    assert "libbitsandbytes.dll, libbitsandbytes_cpu.so" in findings[-1]["detail"]
    scratch.write({"bitsandbytes/__init__.py": "    return 'a.dll'"})
    assert codes(scratch.doctor()[1]) == ["broken-patch", "patched-by-hand"]


def test_a_checkout_that_shadows_the_wheel(scratch, tmp_path, monkeypatch):
    scratch.write(tiny_release("0.50.2"))
    (tmp_path / "bitsandbytes").mkdir()
    (tmp_path / "bitsandbytes/__init__.py").touch()
    assert codes(scratch.doctor()[1]) == [None, "shadowed"]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result, findings = scratch.doctor("--fix", "--yes")
    assert (result.exit_code, codes(findings)) == (1, ["shadowed"])
    assert "nothing was changed" in result.stderr
