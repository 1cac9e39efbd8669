import ast
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from stoker import native
from stoker.cli import main
from stoker.doctor import gpus, probes, runtime
from stoker.doctor.findings import Finding, to_table
from stoker.doctor.interpreter import Interpreter, ProbeResult
from tests.doctor.scratch import codes, tiny_release
from tests.run.fake_nvml import GB, FakeCard, FakeNvml


def test_this_environment_is_healthy(tmp_path):
    result = CliRunner().invoke(main, ["doctor", "--json", "--timeout", "500"])
    report = json.loads(result.stdout)
    details = {finding["check"]: finding["detail"] for finding in report["findings"]}
    assert (result.exit_code, report["ok"], report["version"]) == (0, True, 1), result.stdout
    assert details["C library"].startswith(f"{native.load().isa} build")
    assert "AdamW8bit on cpu: C; self-test passed" in result.stdout
    assert "two processes connected" in details["rendezvous"]
    assert not list(tmp_path.iterdir())


def test_it_works_when_its_own_torch_is_broken(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "STOKER_ISA": "mmx"}
    helped, done = (
        subprocess.run(
            [sys.executable, "-m", "stoker", word], env=variables, capture_output=True, text=True
        )
        for word in ("--help", "doctor")
    )
    assert (helped.returncode, "doctor" in helped.stdout) == (0, True)
    assert done.returncode == 1
    assert "won't start: OSError: libcudnn.so.9" in done.stdout
    assert "fix: unset STOKER_ISA" in done.stdout
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("start", "said"),
    [
        ("import os; print('Last words', flush=True); os._exit(0)", "status 0: Last words"),
        pytest.param(
            "import os; os.kill(os.getpid(), 9)",
            "crashed with SIGKILL",
            marks=pytest.mark.skipif(os.name == "nt", reason="needs signals"),
        ),
        ("input()", "EOFError"),
        ("import kernels", "ModuleNotFoundError"),
    ],
)
def test_a_crash_is_a_finding_and_nothing_is_changed(scratch, start, said):
    scratch.write(tiny_release("0.50.2", start=start) | {"kernels.py": ""})
    before = scratch.contents()
    result, findings = scratch.doctor()
    assert result.exit_code == 1
    assert findings[-1]["status"] == "fail"
    assert said in findings[-1]["detail"]
    assert scratch.contents() == before


def test_a_hang_is_a_finding(scratch):
    scratch.write({"torch.py": "import time; time.sleep(1000)"})
    result = Interpreter.find(str(scratch.python), timeout=0.5).probe("torch_build")
    assert result.error == "gave no answer within 0.5 s"


def test_no_python_and_a_broken_one(scratch):
    result = CliRunner().invoke(main, ["doctor", "--python", "nowhere"])
    assert "nowhere: expected a Python program" in result.stderr
    scratch.write({"exit.pth": "import os; os._exit(3)\n"})
    result, findings = scratch.doctor()
    assert (result.exit_code, codes(findings, "python")) == (1, ["python-broken"])


def test_the_self_test_catches_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr("stoker.optim.adamw.cpu_step", lambda updates: None)
    with pytest.raises(ArithmeticError, match="100% off"):
        list(probes.kernels())


def test_a_gpu_left_to_the_reference_is_a_warning():
    paths = [("AdamW8bit on cuda:0: Triton 3.6", None), ("AdamW8bit on cuda:1: twin", "why")]
    result = ProbeResult({"paths": paths, "device": "cuda:2"}, "crashed with SIGSEGV")
    found = list(runtime.check_kernels(result))
    assert [finding.status for finding in found] == ["ok", "warn", "fail"]
    assert found[2].detail.startswith("cuda:2")


@pytest.fixture
def driver(monkeypatch):
    cards = [
        FakeCard("GPU-a", 70 * GB),
        FakeCard("GPU-b", 1 * GB),
        FakeCard("GPU-c", 0, unsupported=("memory",)),
        FakeCard("GPU-d", 0, lost=True),
    ]
    FakeNvml(monkeypatch, cards)
    return ProbeResult(
        {key: value for facts in probes.driver() for key, value in facts.items()}, None
    )


def test_gpus(driver):
    found = list(gpus.check_gpus(driver))
    assert [finding.code for finding in found] == [None, "gpu-full", None, "gpu-lost"]
    assert found[0].detail == "Fake GPU, 70 GB free of 80 GB"


@pytest.mark.parametrize(
    ("facts", "error", "code", "fix"),
    [
        ({"cuda": "12.8", "gpus": 1}, None, None, None),
        ({"cuda": None}, None, "torch-cpu-only", "whl/cu126"),
        ({"cuda": "13.0"}, None, "driver-old", "whl/cu126"),
        ({"cuda": "12.8"}, None, "cuda-broken", "restart"),
        ({"cuda": "12.1", "version": "2.2.0+cu121"}, None, "torch-old", "--upgrade"),
        ({"cuda": "12.8", "gpus": 1}, "no kernel image is available", "torch-lacks-card", "card"),
        ({"cuda": "12.8", "gpus": 1}, "CUDA error: out of memory", "gpu-full", "nvidia-smi"),
    ],
)
def test_torch_against_a_driver_for_cuda_12_4(environment, driver, facts, error, code, fix):
    facts = {"version": "2.11.0", "gpus": 0, "device": "cuda:0"} | facts
    finding = gpus.check_torch(environment, ProbeResult(facts, error, error or ""), driver)
    assert finding.code == code
    assert finding.fix is None if fix is None else fix in finding.fix


@pytest.mark.parametrize(
    ("cuda", "capabilities", "advice"),
    [
        ((12, 8), [(12, 0)], "whl/cu128"),
        ((12, 8), [(8, 6)], "whl/cu126"),
        ((13, 0), [(6, 1)], "whl/cu126"),
        ((13, 0), [(7, 0), (9, 0)], "whl/cu126"),
        ((13, 2), [(12, 0)], "whl/cu130"),
        ((13, 2), [None], "whl/cu130"),
        ((11, 8), [(8, 0)], "^update the driver.*\n.*whl/cpu"),
        ((12, 2), [(3, 7)], "^no build.*\n.*whl/cpu"),
    ],
)
def test_the_advised_torch_suits_the_driver_and_the_cards(environment, cuda, capabilities, advice):
    driver = ProbeResult({"cuda": cuda, "cards": [{"capability": c} for c in capabilities]}, None)
    fix = gpus.check_torch(environment, ProbeResult({}, "ImportError"), driver).fix
    assert re.search(advice, fix)


def test_an_amd_machine_is_not_given_the_cuda_build(environment, monkeypatch, tmp_path):
    driver = ProbeResult({"cuda": None, "cards": []}, None)
    torch = ProbeResult({"version": "2.9.0", "cuda": None, "hip": "6.4", "gpus": 1}, None)
    finding = gpus.check_torch(environment, torch, driver)
    assert ("built for ROCm 6.4" in finding.detail, "ROCm build" in finding.fix) == (True, True)
    monkeypatch.setattr(gpus, "_AMD_DRIVER", tmp_path)
    assert "ROCm build" in gpus.check_torch(environment, ProbeResult({}, "Error"), driver).fix


def test_hidden_gpus_and_no_torch(environment, driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch = ProbeResult({"version": "2.11.0", "cuda": "12.8", "gpus": 0}, None)
    assert gpus.check_torch(environment, torch, driver).code == "gpus-hidden"
    assert gpus.check_torch(replace(environment, modules=[]), torch, driver).code == "torch-missing"


@pytest.mark.parametrize(("free", "disk"), [(64e6, "warn"), (1e6, "fail")])
def test_little_free_space(monkeypatch, tmp_path, free, disk):
    monkeypatch.setattr(runtime, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free))
    statuses = {finding.check: finding.status for finding in runtime.check_free_space()}
    assert statuses == {"shared memory": "warn", "disk": disk}


def test_a_failed_rendezvous_names_the_cause_not_the_wait():
    ranks = [
        ProbeResult({}, "DistStoreError: Timed out"),
        ProbeResult({}, "Unable to find address"),
    ]
    assert runtime.check_rendezvous(ranks).detail.endswith("Unable to find address")


def test_the_table():
    findings = [Finding("a", "ok", "fine"), Finding("bb", "fail", "why\n\x1b[2J", "code", "do it")]
    assert to_table(findings).split("\n") == [
        "ok    a   fine",
        "FAIL  bb  why",
        "          \\x1b[2J",
        "          fix: do it",
    ]


def test_the_manual_lists_every_code():
    source = "".join(path.read_text() for path in Path(gpus.__file__).parent.rglob("*.py"))
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    places = {"Fault": slice(0, 1), "Finding": slice(3, 4)}
    given = [
        node for call in calls for node in call.args[places.get(ast.unparse(call.func), slice(0))]
    ]
    found = {node.value for node in given if isinstance(node, ast.Constant)}
    manual = (Path(__file__).parents[2] / "docs/doctor.md").read_text("utf-8")
    assert len(found) > 30
    assert {code for code in found if f"`{code}`" not in manual} == set()
