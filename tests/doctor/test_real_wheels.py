"""Real releases of bitsandbytes, fetched by pip into scratch environments that borrow our torch."""

import platform
import re
import shutil
import subprocess
import sysconfig
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from stoker.doctor.bnb.advice import check_bitsandbytes
from stoker.doctor.bnb.install import Install
from stoker.doctor.environment import Environment
from stoker.doctor.interpreter import Interpreter
from tests.doctor.scratch import Scratch, codes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        (platform.system(), platform.machine()) != ("Linux", "x86_64")
        or shutil.which("nvidia-smi"),
        reason="these are the faults of x86-64 Linux without a GPU",
    ),
]

STEP = """
import bitsandbytes, torch
weights = torch.zeros(8192, requires_grad=True)
weights.sum().backward()
bitsandbytes.optim.AdamW8bit([weights], lr=0.5).step()
print(round(weights.mean().item(), 2))
"""


@pytest.fixture
def with_release(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    scratch = Scratch(tmp_path / "venv")
    scratch.write({"borrowed.pth": sysconfig.get_path("purelib")})

    def install(release):
        options = ["--no-deps", "--ignore-installed", "--quiet", f"bitsandbytes=={release}"]
        subprocess.run([scratch.python, "-m", "pip", "install", *options], check=True)
        return scratch

    yield install
    shutil.rmtree(scratch.folder)


def diagnose(scratch):
    environment = Environment.of(Interpreter.find(str(scratch.folder), 600))
    return list(check_bitsandbytes(Install.examine(environment)))


def step(scratch):
    """The last line that a user's script prints."""
    done = subprocess.run([scratch.python, "-B", "-c", STEP], capture_output=True, text=True)
    return (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]


def true_fault(release):
    """Each release fails on the first of its known faults that applies to this machine."""
    if release == "0.35.0" and Path("/usr/local/cuda/lib64/libcudart.so").exists():
        return "no-driver"
    if release == "0.41.1" and not find_spec("scipy"):
        return "missing-dependency"
    return "triton-ops" if release != "0.35.0" and find_spec("triton") else "needs-gpu"


@pytest.mark.parametrize("release", ["0.35.0", "0.41.1", "0.43.3"])
def test_the_true_fault_is_named_and_fixed(with_release, release):
    scratch, torch_before = with_release(release), version("torch")
    before = scratch.contents()
    (finding,) = diagnose(scratch)
    assert finding.code == true_fault(release)
    assert finding.detail.endswith(step(scratch))

    result, findings = scratch.doctor("--fix", "--yes", "--timeout", 600)
    assert (result.exit_code, codes(findings)) == (0, [None]), result.stderr
    assert step(scratch) == "-0.5"
    assert (version("torch"), list(scratch.site.glob("torch*"))) == (torch_before, [])

    scratch.doctor("--undo")
    assert scratch.contents() == before


def build_dll(scratch, path):
    """A library for this system with each name that 0.35.0 looks up, and a step that moves."""
    source = "".join(file.read_text() for file in scratch.site.glob("bitsandbytes/*.py"))
    names = set(re.findall(r"\blib\.(\w+)", source)) - {"cadam_8bit_blockwise_fp32"}
    code = "".join(f"void {name}(void) {{}}\n" for name in names) + """
        void cadam_8bit_blockwise_fp32(float *weights, float *gradient, void *m, void *v,
                float beta1, float beta2, float eps, int step, float lr, void *map1, void *map2,
                void *max1, void *max2, float decay, float scale, _Bool skip, int size) {
            for (int i = 0; i < size; i++) weights[i] -= lr * gradient[i];
        }"""  # fmt: skip
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=code.encode(), check=True
    )


def test_the_patch_its_repetition_its_rollback_and_its_undo(with_release, tmp_path):
    scratch = with_release("0.35.0")
    scratch.pretend_to_be_windows()
    before = scratch.contents()
    build_dll(scratch, tmp_path / "good.dll")
    (tmp_path / "bad.dll").write_text("not a library")

    def patch(dll):
        return scratch.doctor("--fix", "--yes", "--timeout", 600, "--dll", dll)

    assert "Rolled back" in patch("bad.dll")[0].stderr
    assert scratch.contents() == before

    result, findings = patch("good.dll")
    assert (result.exit_code, codes(findings)) == (0, [None]), result.stderr
    assert "with stoker's patch" in findings[0]["detail"]
    assert step(scratch) == "-0.5"
    patched = scratch.contents()
    edited = {path.name for path in before if before[path] != patched[path]}
    assert edited == {"cextension.py", "main.py"}

    assert "already patched" in patch("good.dll")[0].stderr
    assert scratch.contents() == patched

    scratch.doctor("--undo")
    assert scratch.contents() == before

    main = scratch.site / "bitsandbytes/cuda_setup/main.py"
    main.write_text(main.read_text() + "# edited\n")
    result, _ = patch("good.dll")
    assert "main.py is not as 0.35.0 released it" in result.stderr
