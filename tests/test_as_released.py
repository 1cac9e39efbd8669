"""Training gives the same bits as in the last release, on one rank and on two.

The bits depend on the processor and on torch, so the release is run here too, as the oracle.
"""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._pytree import keystr, tree_flatten_with_path

from stoker.run.checkpoint.format import read_checkpoint
from tests import release

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses gloo")]

EXAMPLES = release.ROOT / "examples"
ESM_MODEL = release.ROOT / "tests/esm/fixtures/model-v1"
TRAIN = ["-m", "stoker", "train"]
CHESS = {
    "demo": [*TRAIN, "nnue-demo"],
    "bucketed-multilayer": [*TRAIN, "nnue-layers", "train.steps=100"],
    "pairwise-8bit": [*TRAIN, "nnue-pairwise", "train.steps=100", "optim.name=adamw8bit"],
}
COMMANDS = CHESS | {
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


def results(run):
    """The last checkpoint's tensors, and the bytes of the exported net if there is one."""
    checkpoint = read_checkpoint(max(run.glob("checkpoints/step-*")))
    found = {}
    for name in checkpoint.state["tracked"]:
        leaves, _ = tree_flatten_with_path(checkpoint.tracked_state(name, torch.device("cpu")))
        found |= {name + keystr(path): leaf for path, leaf in leaves if torch.is_tensor(leaf)}
    for net in run.glob("quantised.bin"):
        found[net.name] = torch.tensor(list(net.read_bytes()))
    assert found
    return found


def assert_same(found, expected):
    assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)


def leave_half_finished(run):
    _, *later = sorted(run.glob("checkpoints/step-*"))
    assert later
    for checkpoint in later:
        shutil.rmtree(checkpoint)
    for result in [run / "model.safetensors", *run.glob("quantised.bin*")]:
        result.unlink()


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", COMMANDS)
def test_final_weights_equal_the_releases(released_python, tmp_path, name, world_size):
    run = train(released_python, COMMANDS[name], world_size, tmp_path)
    expected = results(run)
    shutil.rmtree(run)
    command = COMMANDS[name] + ["model.arithmetic=float32"] * (name in CHESS)
    assert_same(results(train(sys.executable, command, world_size, tmp_path)), expected)


@pytest.mark.parametrize(("name", "world_size"), [("bucketed-multilayer", 1), ("pairwise-8bit", 2)])
def test_a_half_finished_chess_run_ends_as_the_releases(
    released_python, tmp_path, name, world_size
):
    """In float32, although a new run with the same command trains in int16."""
    games = release.ROOT / "src/stoker/nnue/configs/demo.vf"  # each install has a path of its own
    command = [*CHESS[name], f"data.train={games}", "run.checkpoint_every=40"]
    run = train(released_python, command, world_size, tmp_path)
    expected = results(run)
    leave_half_finished(run)
    assert train(sys.executable, command, world_size, tmp_path) == run
    assert_same(results(run), expected)


@pytest.mark.parametrize(("tune", "world_size"), [(2, 1), (2, 2), ("head", 1)])
def test_a_half_finished_fine_tune_ends_as_the_releases(
    released_python, tmp_path, tune, world_size
):
    """A new run starts from a linear probe, so only one that the release began can equal it."""
    command = [*ESM, f"model.tune={tune}", "run.checkpoint_every=15"]
    run = train(released_python, command, world_size, tmp_path)
    expected = results(run) | load_file(run / "model.safetensors")
    leave_half_finished(run)
    assert train(sys.executable, command, world_size, tmp_path) == run
    assert_same(results(run) | load_file(run / "model.safetensors"), expected)
