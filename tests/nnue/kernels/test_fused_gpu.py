"""The fused step's Triton kernels: on a GPU if there is one, and otherwise in the interpreter."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from stoker.nnue.data.batch import PackedBatch, SparseBatch
from stoker.nnue.kernels.fused_cpu import LossSettings
from stoker.nnue.kernels.fused_gpu import GpuStep
from tests.native.kernels import TARGETS, never_waiting, spoil
from tests.nnue.random_batches import KING_TABLE, random_batch, random_network

pytestmark = pytest.mark.triton
slow = pytest.mark.slow

TWO_BUCKETS = {"mirror": True, "king_buckets": (0, 1) * 16}
EVERYTHING = TWO_BUCKETS | {"output_buckets": 3, "pairwise": True, "merged_kings": True}
STOCKFISH = EVERYTHING | {"layers": (3, 4), "skip": "neuron", "psqt": True}
STOCKFISH |= {"activation": "crelu", "layer_activations": ("csrelu+crelu", "crelu")}
PLAIN_LOSS, OTHER_LOSS = LossSettings(), LossSettings(2.6, 0.01, (0.7, 0.85))


def packed(batch):
    """Written from `ChessSample`'s description, and not with the loader's code."""
    samples = bytearray()
    for features, target in zip(batch.stm.tolist(), batch.target.numpy(), strict=True):
        board = sorted((each % 64, each // 64) for each in features if each >= 0)
        nibbles = [piece % 6 + 8 * (piece // 6) for _, piece in board]
        samples += sum(1 << square for square, _ in board).to_bytes(8, "little")
        samples += sum(code << 4 * slot for slot, code in enumerate(nibbles)).to_bytes(16, "little")
        samples += bytes(4) + target.tobytes()
    return PackedBatch(torch.tensor(np.frombuffer(samples, np.int32).reshape(-1, 8)))


def step_for(network, device, loss=PLAIN_LOSS, capacity=8):
    parameters = dict(network.to(device).named_parameters())
    return GpuStep(network.architecture, loss, parameters, capacity)


def shrink(monkeypatch, chunk=8):
    """So that a few positions fill several chunks and blocks."""
    spoil(monkeypatch, "stoker.nnue.kernels.triton_layers", BLOCK=8)
    spoil(monkeypatch, "stoker.nnue.kernels.triton_step", CHUNK=chunk, BLOCK=8)


def assert_matches_float64(step, network, batch, loss):
    reference = copy.deepcopy(network).cpu().double()
    expected = reference.loss(batch, loss.power, l1=loss.l1, win_rate=loss.win_rate)
    expected.backward()
    step.backward(packed(batch))
    assert step.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert step.gradients.keys() == dict(reference.named_parameters()).keys()
    for name, parameter in reference.named_parameters():
        found, largest = step.gradients[name].cpu().double(), parameter.grad.abs().max().item()
        assert_close(found, parameter.grad, rtol=0, atol=2e-5 * largest)


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        (EVERYTHING | {"activation": "crelu"}, OTHER_LOSS),
        pytest.param({"hidden": 136, "output_buckets": 2}, PLAIN_LOSS, marks=slow),
        pytest.param({"hidden": 264, "pairwise": True}, LossSettings(1.0), marks=slow),
        pytest.param(
            {"activation": "sqrelu", "mirror": True, "mirror_side": "efgh", "output_buckets": 32},
            LossSettings(l1=0.1),
            marks=slow,
        ),
        pytest.param(
            {"activation": "relu", "king_buckets": (0, 2) * 32, "factoriser": False},
            PLAIN_LOSS,
            marks=slow,
        ),
    ],
)
def test_gradients_across_chunks_and_blocks(triton_device, monkeypatch, settings, loss):
    shrink(monkeypatch)
    network = random_network(**{"hidden": 8} | settings)
    step = step_for(network, triton_device, loss)
    assert_matches_float64(step, network, random_batch(7, most=9), loss)


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        (STOCKFISH, OTHER_LOSS),
        pytest.param({"psqt": True}, PLAIN_LOSS, marks=slow),
        pytest.param(
            {"hidden": 136, "layers": (130,), "output_buckets": 2}, PLAIN_LOSS, marks=slow
        ),
        pytest.param(
            {"layers": (6, 5, 3), "layer_activations": ("relu", "sqrelu", "crelu+screlu")}
            | {"skip": "add", "output_buckets": 32, "activation": "relu"},
            LossSettings(l1=0.1),
            marks=slow,
        ),
        pytest.param(
            {"layers": (3, 5), "layer_activations": ("crelu+csrelu", "screlu"), "skip": "concat"},
            PLAIN_LOSS,
            marks=slow,
        ),
    ],
)
def test_gradients_of_further_layers_stay_float32_in_autocast(
    triton_device, monkeypatch, settings, loss
):
    shrink(monkeypatch, chunk=16)
    network = random_network(**{"hidden": 8} | settings)
    for layer in network.layers[:-1]:  # whose outputs then lie on all sides of -1, 0 and 1
        layer.bias.detach().add_(torch.linspace(-1.5, 1.5, len(layer.bias)).flip(0) / 2 + 0.4)
        layer.weight.detach().mul_(4)
    step = step_for(network, triton_device, loss)
    with torch.autocast(triton_device.type, torch.bfloat16):
        assert_matches_float64(step, network, random_batch(7), loss)
    assert all(gradient.any() for gradient in step.gradients.values())


@slow
def test_a_whole_chunk_with_one_piece_on_a_square(triton_device):
    """The chunks and blocks have their real sizes, and counts pass 8 bits, as in real games."""
    network, batch = random_network(hidden=8), random_batch(520, most=3)
    stm, nstm = (torch.full_like(batch.stm, -1) for _ in range(2))
    stm[:, :2] = nstm[:, :2] = torch.tensor([320 + 6, 704 + 62])  # both have castled
    stm[:, 2], nstm[:, 2] = 8 + torch.arange(520) % 3, 384 + 48 + torch.arange(520) % 3
    step = step_for(network, triton_device, capacity=batch.size)
    assert_matches_float64(step, network, SparseBatch(stm, nstm, batch.target), PLAIN_LOSS)


@slow
@pytest.mark.parametrize("head", [{}, {"layers": (4,), "psqt": True}])
def test_many_blocks_and_then_fewer_positions_and_none(triton_device, monkeypatch, head):
    """The first batch also takes several rounds of `fill_chunks`, and has boards of 32 pieces."""
    shrink(monkeypatch, chunk=16)
    network = random_network(hidden=8, **TWO_BUCKETS | head)
    step = step_for(network, triton_device, capacity=37)
    for batch in (random_batch(37, fewest=30), random_batch(1, seed=1), random_batch(0)):
        assert_matches_float64(step, network, batch, PLAIN_LOSS)


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": (400,)},  # whose weight is larger than the feature transformer's
        TWO_BUCKETS | {"output_buckets": 3},
        pytest.param(STOCKFISH, marks=slow),
    ],
)
def test_updates_carry_on_from_those_of_torch(triton_device, settings):
    network = random_network(hidden=8, **settings).to(triton_device)
    reference = copy.deepcopy(network).double()
    ours, theirs = (
        torch.optim.AdamW(each.parameters(), 0.05, (0.8, 0.95), 0.1, 0.3, fused=each is network)
        for each in (network, reference)
    )
    step, names = step_for(network, triton_device), list(dict(network.named_parameters()))
    limits = {name: (-0.1 - 0.01 * n, 0.15) for n, name in enumerate(names) if name != "input.bias"}
    for is_fused in (False, True, True, False):
        for name in names:
            network.get_parameter(name).grad = step.gradients[name].normal_()
            reference.get_parameter(name).grad = step.gradients[name].double()
        theirs.step()
        reference.clip_weights(limits)
        if is_fused:
            step.update(ours, limits)
        else:
            ours.step()
            network.clip_weights(limits)
    assert_close(network.state_dict(), reference.state_dict(), check_dtype=False, atol=1e-6, rtol=0)
    states = (each.state_dict()["state"] for each in (ours, theirs))
    assert_close(*states, check_dtype=False, check_device=False, atol=1e-6, rtol=0)


def test_the_clip_keeps_a_nan(triton_device):
    step = step_for(network := random_network(hidden=8), triton_device)
    step.gradients["input.bias"][3] = torch.nan
    step.update(torch.optim.AdamW(network.parameters(), fused=True), {"input.bias": (-1, 1)})
    assert network.input.bias.isnan().nonzero().tolist() == [[3]]


def test_launches_have_the_same_arguments_at_every_step(monkeypatch):
    """As a CUDA graph would need, whatever the batch and the learning rate."""
    jit, launches = pytest.importorskip("triton").JITFunction, []

    def record(kernel, *arguments, **options):
        leaves = torch.utils._pytree.tree_leaves(arguments)
        launches.append(([a.data_ptr() if torch.is_tensor(a) else a for a in leaves], options))

    monkeypatch.setattr(jit, "run", record)
    step = step_for(network := random_network(hidden=8, **TWO_BUCKETS), "cpu")
    optimizer = torch.optim.AdamW(network.parameters())
    for number in (1, 2):
        optimizer.param_groups[0]["lr"] = 0.1 / number
        step.backward(packed(random_batch(8, seed=number)))
        step.update(optimizer, {"input.bias": (-number, number)})
    assert len(launches) == 20
    assert launches[:10] == launches[10:]


@pytest.mark.parametrize(
    ("target", "settings", "loss"),
    [
        pytest.param(target, settings, loss, id=f"{target}-{name}")
        for name, settings, loss in [
            ("plain", {}, PLAIN_LOSS),
            ("all", EVERYTHING, OTHER_LOSS),
            ("layers", STOCKFISH | {"layer_activations": ("csrelu+crelu", "relu")}, OTHER_LOSS),
        ]
        for target in [*TARGETS, "sm_75"]
    ],
)
@pytest.mark.slow
def test_kernels_compile_with_wide_loads_and_no_atomics_or_spills(tmp_path, target, settings, loss):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.nnue.kernels.compile_step"]
    child = subprocess.run(
        [*command, json.dumps([target, settings, loss])],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    compiled, spilled = json.loads(child.stdout)
    wide_load = "buffer_load_dwordx4" if target == "gfx942" else "ld.global.v4"
    narrow = {"expand", "fill_chunks", "list_entries"}
    narrow |= {"activate_layer", "find_head_losses", "find_layer_deltas"}
    for name in compiled.keys() - narrow:
        assert wide_load in compiled[name], name
    assert not any("atom" in assembly for assembly in compiled.values())
    assert not spilled


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{}, EVERYTHING | {"hidden": 1024, "king_buckets": KING_TABLE}]
)
def test_a_whole_batch_on_a_card_is_right_and_repeats(settings):
    network, batch = random_network(**settings), random_batch(16384)
    step = step_for(network, "cuda", capacity=batch.size)
    assert_matches_float64(step, network, batch, PLAIN_LOSS)
    first, samples = copy.deepcopy(step.gradients), packed(batch).samples.pin_memory()
    with never_waiting():
        step.backward(PackedBatch(samples))
    assert_close(step.gradients, first, rtol=0, atol=0)
