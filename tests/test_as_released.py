"""Training gives the same bits as in the last release, on one rank and on two.

The bits depend on the processor and on torch, so the release is run here too, as the oracle.
"""

import hashlib
import os
import random
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests import release

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses gloo")]

EXAMPLES = release.ROOT / "examples"
ESM_MODEL = release.ROOT / "tests/esm/fixtures/model-v1"
TRAIN = ["-m", "stoker", "train"]
COMMANDS = {
    "demo": [*TRAIN, "nnue-demo"],
    "bucketed-multilayer": [*TRAIN, "nnue-layers", "train.steps=100"],
    "pairwise-8bit": [*TRAIN, "nnue-pairwise", "train.steps=100", "optim.name=adamw8bit"],
    "loop": [EXAMPLES / "loop_stoker.py"],
    "recipe": [*TRAIN, EXAMPLES / "loop_recipe.yaml"],
}
ESM = [*TRAIN, "esm-finetune", "data.train=labels.csv", f"model.name={ESM_MODEL}"]


@pytest.fixture(scope="module")
def released_python(tmp_path_factory):
    if not release.is_in_history():
        pytest.skip(f"needs commit {release.RELEASED_COMMIT}: fetch the whole history")
    return release.install_release(tmp_path_factory.mktemp("release"))


def write_labels(folder):
    rng = random.Random(0)
    proteins = ["".join(rng.choices("ACDEFGHIKL", k=rng.randint(10, 40))) for _ in range(200)]
    rows = [f"{protein},{protein.count('A') / len(protein)}\n" for protein in proteins]
    (folder / "labels.csv").write_text("".join(["sequence,label\n", *rows]))


def train(python, command, world_size, folder):
    """Return the run's folder."""
    write_labels(folder)
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [python, *torchrun * (world_size > 1), *command],
        cwd=folder,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (run,) = (folder / "runs").iterdir()
    return run


def hashes(run):
    """The SHA-256 of the last checkpoint's tensors, and of the exported net if there is one."""
    files = [max(run.glob("checkpoints/step-*/tensors.safetensors")), *run.glob("quantised.bin")]
    return {
        str(path.relative_to(run)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files
    }


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", COMMANDS)
def test_final_weights_equal_the_releases(released_python, tmp_path, name, world_size):
    run = train(released_python, COMMANDS[name], world_size, tmp_path)
    expected = hashes(run)
    shutil.rmtree(run)
    assert hashes(train(sys.executable, COMMANDS[name], world_size, tmp_path)) == expected


@pytest.mark.parametrize(("tune", "world_size"), [(2, 1), (2, 2), ("head", 1)])
def test_a_half_finished_fine_tune_ends_as_the_releases(
    released_python, tmp_path, tune, world_size
):
    """A new run starts from a linear probe, so only one that the release began can equal it."""
    command = [*ESM, f"model.tune={tune}", "run.checkpoint_every=15"]
    run = train(released_python, command, world_size, tmp_path)
    last = max(run.glob("checkpoints/step-*"))
    expected = load_file(last / "tensors.safetensors"), load_file(run / "model.safetensors")
    for later in sorted(run.glob("checkpoints/step-*"))[1:]:
        shutil.rmtree(later)
    (run / "model.safetensors").unlink()
    assert train(sys.executable, command, world_size, tmp_path) == run
    found = load_file(last / "tensors.safetensors"), load_file(run / "model.safetensors")
    for ours, theirs in zip(found, expected, strict=True):
        assert_close({name: ours[name] for name in theirs}, theirs, rtol=0, atol=0)
