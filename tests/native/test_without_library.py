"""An install on a machine with no usable C compiler."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from torch.testing import assert_close

import stoker
from tests.release import environment_without_stoker
from tests.run import toy

ROOT = Path(__file__).parents[2]
KERNELS = """
import torch, stoker
from stoker.esm.model.attention import attend, rotary_positions

def results():
    torch.manual_seed(0)
    layer = stoker.nnue.SparseLinear(256, 32, activation="screlu")
    optimizer = stoker.AdamW8bit(layer.parameters(), lr=0.01)
    layer(torch.randint(256, (64, 5))).sum().backward()
    optimizer.step()
    attended = attend(*torch.randn(3, 12, 2, 16), rotary_positions([5, 7], torch.rand(8)))
    return {"weight": layer.weight.detach(), "attended": attended}
"""

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


def configure(folder, compiler, *options):
    command = ["cmake", "-S", ROOT, "-B", folder / "build", *options]
    variables = os.environ | {"CC": str(compiler)}
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Run Python with a copy of stoker that CMake installed without a compiler."""
    folder = tmp_path_factory.mktemp("site")
    python, packages = environment_without_stoker(folder / "venv")
    shutil.copytree(
        Path(stoker.__file__).parent, packages / "stoker", ignore=shutil.ignore_patterns("lib")
    )
    assert configure(folder, "no-such-compiler").returncode == 0
    subprocess.run(["cmake", "--install", folder / "build", "--prefix", packages], check=True)
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    return lambda *arguments: subprocess.run(
        [python, *arguments], cwd=folder, env=variables, capture_output=True, text=True
    )


@pytest.mark.skipif(os.name == "nt", reason="the compiler is a shell script")
def test_a_compiler_without_vector_types_is_an_error_only_if_asked(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\nexec cc -D__builtin_convertvector=missing "$@"\n')
    compiler.chmod(0o755)
    for option, status in [("OFF", 0), ("ON", 1)]:
        done = configure(tmp_path / option, compiler, f"-DSTOKER_WERROR={option}")
        assert (done.returncode, "Found no gcc" in done.stderr) == (status, True)


@pytest.mark.slow
def test_a_run_works_and_the_kernels_fall_back_with_one_warning(python, tmp_path):
    config = toy.write_config(tmp_path)
    script = f"""{KERNELS}
stoker.save_weights(results(), {str(tmp_path / "results.safetensors")!r})
from stoker.cli import main
main(["train", {str(config)!r}, "run.device=cpu", "train.steps=2"], standalone_mode=False)
main(["train", "nnue-demo", "run.device=cpu"])
"""
    done = python("-W", "always::UserWarning", "-c", script)
    assert done.stderr.count("so its kernels use plain PyTorch") == 1, done.stderr
    assert toy.weights(tmp_path / "run")
    assert done.returncode == 1
    assert "Error: stoker was installed without its C library" in done.stderr
    exec(KERNELS, with_library := {})
    found = stoker.VarBuilder.open(tmp_path / "results.safetensors")
    for name, expected in with_library["results"]().items():
        assert_close(found.get(name, expected.shape), expected)


@pytest.mark.slow
def test_the_doctor_explains_it(python):
    report = json.loads(python("-m", "stoker", "doctor", "--json", "--timeout", "500").stdout)
    findings = {finding["check"]: finding for finding in report["findings"]}
    assert (report["ok"], findings["C library"]["code"]) == (True, "library-missing")
    assert "gcc" in findings["C library"]["fix"]
    assert findings["kernels"]["detail"].endswith("plain PyTorch; self-test passed")
