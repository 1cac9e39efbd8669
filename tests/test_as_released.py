"""The last release's programs give its results, and its half-finished runs end as it ends them.

The bits depend on the processor and on torch, so the release is run here too, as the oracle.
"""

import os
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._pytree import keystr, tree_flatten_with_path

from stoker.run.checkpoint.format import read_checkpoint
from tests import release

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses gloo")]

ESM_MODEL = release.ROOT / "tests/esm/fixtures/model-v1"
GAMES = release.ROOT / "src/stoker/nnue/configs/demo.vf"
STOKER = ["-m", "stoker"]
TRAIN = [*STOKER, "train"]
CHESS = {
    "demo": [*TRAIN, "nnue-demo"],
    "bucketed-multilayer": [*TRAIN, "nnue-layers", "train.steps=100"],
    "pairwise-8bit": [*TRAIN, "nnue-pairwise", "train.steps=100", "optim.name=adamw8bit"],
}
LOOPS = {
    "readme": ["readme.py"],
    "loop": ["examples/loop_stoker.py"],
    "recipe": [*TRAIN, "examples/loop_recipe.yaml"],
}
ESM = [*TRAIN, "esm-finetune", "data.train=labels.csv", f"model.name={ESM_MODEL}"]
IN_A_FOLDER = ["run.dir=runs/mine"]


@pytest.fixture(scope="module")
def released_python(tmp_path_factory):
    if not release.is_in_history():
        pytest.skip(f"needs commit {release.RELEASED_COMMIT}: fetch the whole history")
    return release.install_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def released_programs(released_python, tmp_path):
    """The examples and the README's code, as the release has them."""
    source = released_python.parents[2] / "source"
    shutil.copytree(source / "examples", tmp_path / "examples")
    [code] = re.findall(r"(?ms)^```python\n(.*?)^```", (source / "README.md").read_text())
    (tmp_path / "readme.py").write_text(code)


def write_labels(folder):
    rng = random.Random(0)
    proteins = ["".join(rng.choices("ACDEFGHIKL", k=rng.randint(10, 40))) for _ in range(200)]
    rows = [f"{protein},{protein.count('A') / len(protein)}\n" for protein in proteins]
    (folder / "labels.csv").write_text("".join(["sequence,label\n", *rows]))


def output_of(command, folder, stdin=None):
    settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, cwd=folder, env=os.environ | settings, input=stdin, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def train(python, command, world_size, folder):
    """Return the run's folder."""
    write_labels(folder)
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output_of([python, *torchrun * (world_size > 1), *command], folder)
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


def results_and_weights(run):
    saved = [load_file(path) for path in run.glob("model.safetensors")]
    return results(run) | {name: each for weights in saved for name, each in weights.items()}


def assert_carries_on(released_python, command, world_size, folder):
    run = train(released_python, command, world_size, folder)
    expected = results_and_weights(run)
    _, *later = sorted(run.glob("checkpoints/step-*"))
    assert later
    for checkpoint in later:
        shutil.rmtree(checkpoint)
    for result in [*run.glob("model.safetensors"), *run.glob("quantised.bin*")]:
        result.unlink()
    assert train(sys.executable, command, world_size, folder) == run
    assert "Resuming from step" in (run / "log.txt").read_text()
    assert_same(results_and_weights(run), expected)


def assert_trains_alike(released_python, command, world_size, folder, *, added=()):
    run = train(released_python, command, world_size, folder)
    expected = results(run)
    shutil.rmtree(run)
    assert_same(results(train(sys.executable, [*command, *added], world_size, folder)), expected)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", LOOPS)
def test_the_releases_loops_end_with_its_weights(released_python, tmp_path, name, world_size):
    assert_trains_alike(released_python, LOOPS[name], world_size, tmp_path)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", CHESS)
def test_chess_in_float32_ends_with_its_weights(released_python, tmp_path, name, world_size):
    added = ["model.arithmetic=float32"]
    assert_trains_alike(released_python, CHESS[name], world_size, tmp_path, added=added)


@pytest.mark.parametrize("script", ["load_or_initialise.py", "loop_plain.py"])
def test_its_other_scripts_print_the_same(released_python, tmp_path, script):
    expected = output_of([released_python, f"examples/{script}"], tmp_path)
    assert output_of([sys.executable, f"examples/{script}"], tmp_path) == expected != ""


def test_its_loader_in_c_gives_the_same_batches(released_python, tmp_path):
    headers = release.ROOT / "src/stoker/nnue/data"
    build = ["cc", "-shared", "-fPIC", "-I", headers, "examples/custom_loader.c", "-lm"]
    output_of([*build, "-o", "loader.so"], tmp_path)
    convert = [*STOKER, "nnue", "convert", GAMES, "--to", "bullet", "-o", "games.bf"]
    output_of([released_python, *convert], tmp_path)
    config = "data: {train: games.bf, library: loader.so, validation: 0}\ntrain: {steps: 20}"
    (tmp_path / "config.yaml").write_text(f"recipe: nnue\n{config}")
    added = ["model.arithmetic=float32"]
    assert_trains_alike(released_python, [*TRAIN, "config.yaml"], 1, tmp_path, added=added)


def test_it_reads_a_net_that_was_trained_in_int16(released_python, tmp_path):
    run = train(sys.executable, [*CHESS["demo"], "train.steps=100"], 1, tmp_path)
    net, fen = run / "quantised.bin", "4k3/8/8/8/8/8/8/3QK3 w - - 0 1"
    output_of(["cc", "-DHIDDEN=32", "examples/evaluate_net.c", "-o", "evaluate"], tmp_path)
    in_c = int(output_of(["./evaluate", net], tmp_path, stdin=f"{fen}\n"))
    printed = output_of([sys.executable, *STOKER, "nnue", "eval", net, fen], tmp_path)
    assert int(printed.split()[0]) == in_c > 0


def test_proteins_are_embedded_alike(released_python, tmp_path):
    (tmp_path / "proteins.fasta").write_text(">a\nMKTAYIAKQR\n>b\nGSHMLE\n")
    embed = [*STOKER, "esm", "embed", "proteins.fasta", "--model", ESM_MODEL, "-o"]
    output_of([released_python, *embed, "old.npz"], tmp_path)
    output_of([sys.executable, *embed, "new.npz"], tmp_path)
    old, new = (dict(np.load(tmp_path / name)) for name in ("old.npz", "new.npz"))
    assert old
    np.testing.assert_equal(new, old)


@pytest.mark.parametrize(
    ("name", "world_size", "folder"),
    [("readme", 1, []), ("loop", 2, []), ("recipe", 1, []), ("recipe", 2, IN_A_FOLDER)],
)
def test_a_half_finished_loop_carries_on(released_python, tmp_path, name, world_size, folder):
    assert_carries_on(released_python, LOOPS[name] + folder, world_size, tmp_path)


@pytest.mark.parametrize(
    ("name", "world_size", "folder"),
    [("bucketed-multilayer", 1, []), ("pairwise-8bit", 2, []), ("pairwise-8bit", 1, IN_A_FOLDER)],
)
def test_a_half_finished_chess_run_carries_on(released_python, tmp_path, name, world_size, folder):
    """In float32, although a new run with the same command trains in int16."""
    games = f"data.train={GAMES}"  # each install has a path of its own for them
    command = [*CHESS[name], games, "run.checkpoint_every=40", *folder]
    assert_carries_on(released_python, command, world_size, tmp_path)


@pytest.mark.parametrize(
    ("tune", "world_size", "folder"), [(2, 1, []), (2, 2, IN_A_FOLDER), ("head", 1, [])]
)
def test_a_half_finished_fine_tune_carries_on(released_python, tmp_path, tune, world_size, folder):
    """A new run starts from a linear probe, so only one that the release began can equal it."""
    command = [*ESM, f"model.tune={tune}", "run.checkpoint_every=15", *folder]
    assert_carries_on(released_python, command, world_size, tmp_path)
