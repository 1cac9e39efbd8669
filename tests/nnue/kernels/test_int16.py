import copy
import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from stoker.errors import ConfigError, DataError, WeightsError
from stoker.nnue import FeatureSet, Network, SparseBatch
from stoker.nnue.kernels.fused_cpu import LossSettings, Scratch
from stoker.nnue.kernels.int16_cpu import Int16Step
from stoker.nnue.train.config import NnueLoss
from stoker.nnue.train.int16 import Int16Objective
from tests.nnue.kernels import int16_reference as reference
from tests.nnue.random_batches import KING_TABLE, random_batch, random_network
from tests.run.processes import run_ranks

TRANSFORMER = ("input", "factoriser", "features")
BUCKETS = {"mirror": True, "king_buckets": KING_TABLE, "output_buckets": 8}
PIECE_TYPES = FeatureSet(12, 64, lambda boards: boards)  # with repeats, and padding between them
ONE_LAYER = {
    "plain": {"hidden": 128},
    "crelu": {"hidden": 8, "activation": "crelu", "output_buckets": 3},
    "pairwise": {"hidden": 72, "activation": "crelu", "pairwise": True, **BUCKETS},
    "merged": {"hidden": 200, "pairwise": True, "merged_kings": True, **BUCKETS},
    "sets": {"hidden": 8, "threats": 59808, "pawn_pairs": True, "custom_features": [PIECE_TYPES]},
}
DEEP = {
    "modern": {
        "hidden": 128,
        "activation": "crelu",
        "pairwise": True,
        "layers": (16, 32),
        **BUCKETS,
    },
    "neuron": {"hidden": 72, "layers": (16, 8), "skip": "neuron", "psqt": True, "pawn_pairs": True},
    "concat": {
        "hidden": 40,
        "pairwise": True,
        "layers": (7, 33, 5),
        "layer_activations": ("crelu+csrelu", "relu", "screlu"),
        "skip": "concat",
        "output_buckets": 2,
        "output_bucket_table": [0, 1] * 16 + [0],
    },
    "one-layer": {"hidden": 64, "activation": "crelu", "output_buckets": 4},
}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def gradients_of(network, batch, **settings):
    network.zero_grad()
    loss = network.loss(batch, **settings)
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in network.named_parameters()}


@torch.no_grad()
def round_transformer(network, factor):
    for name, table in network.named_parameters():
        if name.startswith(TRANSFORMER):
            table.mul_(factor).round_().div_(factor)


def output_gradients(network, batch):
    step = Int16Step(network.architecture, network.int16_factor)
    inputs = network._int16_inputs(batch)._replace(added_outputs=torch.zeros(batch.size))
    step.bind(network._int16_weights(batch))
    step.pack()
    step.forward(batch, inputs, LossSettings(), training=True)
    return step.of_outputs.numpy()


def assert_as_reference(network, batch, largest_delta=1023):
    with torch.no_grad():
        assert_close(network(batch).double(), reference.outputs(network, batch), rtol=0, atol=3e-6)
    found = gradients_of(network, batch)
    expected = reference.gradients(network, batch, output_gradients(network, batch), largest_delta)
    assert all(each.any() for each in expected.values())
    assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "factor"), [*((n, 255) for n in ONE_LAYER), ("pairwise", 403), ("plain", 403)]
)
def test_the_feature_transformer_equals_the_integer_reference(isa, name, factor):
    network = random_network(**ONE_LAYER[name], int16_factor=factor)
    assert_as_reference(network, random_batch(1100 if name == "plain" else 530))


def test_weights_are_rounded_as_an_export_rounds_them(isa):
    """At halves, and at the floats beside them, whose products with the factor round to halves."""
    network = Network(1024, "crelu", int16_factor=255)
    halves = ((torch.arange(512) % 255 + 0.5) / 255).repeat(2)
    with torch.no_grad():
        network.input.weight.zero_()
        network.input.weight[320:384] = torch.cat([halves[:512], halves[512:].nextafter(halves[0])])
        network.input.weight[320:384, ::2] *= -1
        network.input.weight[320:384, :2] = torch.tensor([0.5, -0.5])  # 127.5 exactly
        network.input.bias[:] = torch.tensor([1.0, 0.0]).repeat(512)
        network.input.bias[:2] = torch.tensor([0.0, 1.0])
        network.layers[0].weight.copy_(torch.randint(1, 3, (1, 2048)) * (-1) ** torch.arange(2048))
        batch = random_batch(3)
        assert_close(network(batch).double(), reference.outputs(network, batch), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["plain", "crelu", "pairwise", "merged"])
def test_a_net_of_one_layer_has_the_gradients_of_float64(isa, name):
    network, batch = random_network(**ONE_LAYER[name]), random_batch(1100)
    expected = gradients_of(copy.deepcopy(network).double(), batch)
    network.int16_factor = 2048  # at which these weights are whole
    for part, found in gradients_of(network, batch).items():
        allowed = 0.01 if part.startswith(TRANSFORMER) else 2e-3
        assert (found - expected[part]).norm() < allowed * expected[part].norm(), part


@pytest.mark.parametrize("settings", [ONE_LAYER["plain"], DEEP["modern"]])
def test_rounding_pushes_the_gradients_neither_up_nor_down(settings):
    """Opposite errors give opposite gradients, so their sum shows what rounding has added."""
    network, batch = random_network(**settings, int16_factor=255), random_batch(4000)
    with torch.no_grad():
        network.layers[0].weight.mul_(64).round_().div_(64)  # so some are exactly half of others
        predicted = network(batch).sigmoid()
    errors = 0.2 * torch.rand(batch.size) - 0.1
    first, second = (
        gradients_of(network, SparseBatch(batch.stm, batch.nstm, target))["input.bias"]
        for target in (predicted + errors, predicted - errors)
    )
    assert (first + second).norm() < 5e-4 * first.norm()


@pytest.mark.parametrize("factor", [128, 1024])
@pytest.mark.parametrize("name", DEEP)
def test_heads_have_the_gradients_of_float64_with_the_rounded_weights(isa, name, factor):
    network, batch = random_network(**DEEP[name]), random_batch(700)
    round_transformer(network, factor)
    settings = {"power": 2.5, "l1": 0.003, "win_rate": (0.3, 0.8)}
    expected = gradients_of(copy.deepcopy(network).double(), batch, **settings)
    network.int16_factor = factor
    for part, found in gradients_of(network, batch, **settings).items():
        allowed = 0.02 if part.startswith(TRANSFORMER) else 1e-5
        assert (found - expected[part]).norm() < allowed * expected[part].norm(), part


@pytest.mark.parametrize("settings", [ONE_LAYER["plain"], ONE_LAYER["sets"], DEEP["modern"]])
def test_any_number_of_threads_gives_the_same_bits(threads, settings):
    network, batch = random_network(**settings, int16_factor=255), random_batch(5000)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(gradients_of(network, batch))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_the_order_of_a_batch_changes_no_bit_of_the_tables_gradients():
    network, batch = random_network(**ONE_LAYER["pairwise"], int16_factor=255), random_batch(2000)
    order = torch.randperm(batch.size)
    shuffled = SparseBatch(batch.stm[order], batch.nstm[order], batch.target[order])
    first, second = (gradients_of(network, each)["input.weight"] for each in (batch, shuffled))
    assert torch.equal(first, second)


@pytest.mark.parametrize("large", ["input.weight", "input.bias", "features.pawn_pairs"])
def test_accumulators_past_16_bits_do_not_wrap_round(isa, large):
    network = random_network(hidden=16, pawn_pairs=True, int16_factor=255)
    with torch.no_grad():
        network.get_parameter(large)[..., ::3] = 128.4 if large == "input.bias" else 20.0
        network.get_parameter(large)[..., 1] *= -1
    assert_as_reference(network, random_batch(200))


def test_a_rows_gradient_past_32_bits_gets_a_coarser_unit():
    """Every position lists one row 32 times, with the largest delta."""
    network, size = Network(8, "crelu", int16_factor=255), 40_000
    with torch.no_grad():
        network.input.weight.zero_()
        network.input.bias.fill_(0.5)
        network.layers[0].weight.fill_(0.1)
    indices = torch.zeros(size, 32, dtype=torch.int16)
    batch = SparseBatch(indices, indices, torch.zeros(size))
    assert_as_reference(network, batch, largest_delta=(2**31 - 1) // (64 * size + 1))


@pytest.mark.parametrize(
    ("listed", "largest_delta"),
    [(np.zeros(128, int), (2**31 - 1) // (256 * 9000 + 1)), (np.arange(128), 1023)],
)
def test_a_feature_set_gets_a_coarser_unit_only_if_it_repeats_a_row(listed, largest_delta):
    feature_set = FeatureSet(128, 128, lambda boards: np.tile(listed, (len(boards), 1)))
    network = random_network(hidden=8, custom_features=[feature_set], int16_factor=255)
    with torch.no_grad():
        network.features["custom0"].zero_()
    assert_as_reference(network, random_batch(9000, most=4), largest_delta)


@pytest.mark.parametrize(
    "name", ["input.weight", "factoriser", "input.bias", "features.pawn_pairs"]
)
@pytest.mark.parametrize("value", [129.0, -1e30, float("nan")])
def test_a_weight_that_does_not_fit_16_bits_is_refused(name, value):
    network = random_network(hidden=8, pawn_pairs=True, int16_factor=255, **BUCKETS)
    with torch.no_grad():
        network.get_parameter(name).view(-1)[-3] = value
    with pytest.raises(WeightsError, match=r"not finite, or is beyond ±128\.5"):
        network.loss(random_batch(1))


@pytest.mark.parametrize("settings", [ONE_LAYER["plain"], DEEP["modern"]])
def test_a_small_batch_after_a_large_one_keeps_nothing_of_it(settings):
    network = random_network(**settings, int16_factor=255)
    alone = gradients_of(network, random_batch(1))
    gradients_of(network, random_batch(1500))
    assert_close(gradients_of(network, random_batch(1)), alone, rtol=0, atol=0)
    assert not any(each.any() for each in gradients_of(network, random_batch(0)).values())


@pytest.mark.parametrize("settings", [ONE_LAYER["merged"], DEEP["neuron"], DEEP["concat"]])
def test_what_the_memory_held_before_changes_no_bit(isa, monkeypatch, settings):
    none_active = [FeatureSet(3, 1, lambda boards: boards[:, :0])]
    network = random_network(**settings, custom_features=none_active, int16_factor=255)
    address, results = Scratch.address, []

    def fill(scratch, size):
        ctypes.memset(start := address(scratch, size), byte, size)
        return start

    monkeypatch.setattr(Scratch, "address", fill)
    for byte in (0, 0xFF):  # noqa: B007
        results.append(gradients_of(network, random_batch(515, fewest=0)))
    assert_close(*results, rtol=0, atol=0)


def test_threads_may_train_copies_with_frozen_parameters_at_once():
    network = random_network(**DEEP["neuron"], int16_factor=255)
    batches = [random_batch(600, seed) for seed in range(3)]
    expected = [gradients_of(network, each) | {"input.weight": None} for each in batches]
    network.input.weight.requires_grad_(False)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(gradients_of, [copy.deepcopy(network) for _ in batches], batches))
    assert_close(found, expected, rtol=0, atol=0)


def test_compiling_changes_no_bit():
    network, batch = random_network(**ONE_LAYER["pairwise"], int16_factor=255), random_batch(9)
    expected = gradients_of(network, batch)
    network.loss = torch.compile(network.loss, backend="aot_eager")
    assert_close(gradients_of(network, batch), expected, rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(torch.compile(network, backend="aot_eager")(batch), network(batch))


def test_an_invalid_position_is_named():
    batch = random_batch(600)
    batch.nstm[577, 0] = 768
    with pytest.raises(DataError, match="Position 577 of"):
        Network(8, int16_factor=255).loss(batch)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": "relu"}, "needs a clipped activation"),
        ({"layers": (129,)}, "up to 128 wide"),
        ({"custom_head": torch.nn.Identity()}, "a custom head"),
        ({"int16_factor": 255.0}, "whole number from 1 to 32767, not 255.0"),
        ({"int16_factor": 1 << 15}, "whole number from 1 to 32767"),
    ],
)
def test_networks_that_have_no_int16_form_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        Network(8, **{"int16_factor": 255} | settings)


def test_a_factor_that_is_set_later_is_checked_too():
    network = Network(8, "relu")
    network.int16_factor = 255
    with pytest.raises(ConfigError, match="needs a clipped activation"):
        network.loss(random_batch(1))


@pytest.mark.parametrize("settings", [ONE_LAYER["sets"], ONE_LAYER["merged"], DEEP["neuron"]])
def test_the_joined_pass_is_torchs_adamw_and_then_the_clip(isa, settings):
    ours = random_network(**settings, int16_factor=255)
    ours.input.weight.data = (
        ours.input.weight.data.T.contiguous().T
    )  # as a transposed file gives it
    options = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-7, "weight_decay": 0.3}
    optimizer = torch.optim.AdamW(ours.parameters(), **options, fused=True)
    limits = dict.fromkeys(dict(ours.named_parameters()), (-0.15, 0.17))
    objective = Int16Objective(ours, NnueLoss(), across_ranks=False)
    for seed in range(3):  # torch starts each step from our state, since rounding amplifies an ulp
        theirs, batch = copy.deepcopy(ours), random_batch(40, seed)
        their_optimizer = torch.optim.AdamW(theirs.parameters(), **options)
        their_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        their_optimizer.param_groups[0]["fused"] = False
        expected_loss = gradients_of(theirs, batch)["loss"]
        their_optimizer.step()
        theirs.clip_weights(limits)

        loss = objective(batch)
        if not objective.keeps_gradients:
            loss.backward()
        ours.clip_weights(objective.step(optimizer, limits))
        assert loss == expected_loss  # so the last step left the tables packed
        assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)
        states = [each.state_dict()["state"] for each in (optimizer, their_optimizer)]
        assert_close(*states, rtol=1e-5, atol=1e-9)


def test_the_moments_of_an_unused_row_never_become_subnormal():
    network, batch = Network(8, int16_factor=255), random_batch(1)
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.1, 0.1))
    objective = Int16Objective(network, NnueLoss(), across_ranks=False)
    for step in range(45):
        objective(random_batch(0) if step else batch)
        objective.step(optimizer, {})
        state = optimizer.state[network.input.weight]
        moments = torch.stack([state["exp_avg"], state["exp_avg_sq"]]).abs()
        assert not ((moments > 0) & (moments < np.finfo(np.float32).tiny)).any()
        assert step > 5 or moments.any()


@pytest.mark.parametrize("moment", ["exp_avg", "exp_avg_sq"])
def test_a_row_is_skipped_only_while_it_is_unused_and_has_no_moments(isa, moment):
    """Some rows resume with a moment in a single column. Only the third batch uses any row."""
    ours = random_network(hidden=24, int16_factor=255, **BUCKETS)
    theirs, objective = copy.deepcopy(ours), Int16Objective(ours, NnueLoss(), across_ranks=False)
    optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-3) for each in (ours, theirs)]
    for network, optimizer in zip((ours, theirs), optimizers, strict=True):
        gradients_of(network, random_batch(0))
        optimizer.step()
        optimizer.zero_grad()
        optimizer.state[network.input.weight][moment].diagonal().fill_(0.01)
    for size in (0, 0, 20, 0, 0):
        theirs.load_state_dict(ours.state_dict())
        gradients_of(theirs, batch := random_batch(size))
        optimizers[1].step()
        objective(batch)
        objective.step(optimizers[0], {})
        assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)
        assert_close(*(each.state_dict()["state"] for each in optimizers), rtol=1e-5, atol=1e-9)


def compare_ranks_with_one():
    dist.init_process_group("gloo")
    batch = random_batch(1100)
    for settings, cut in itertools.product([ONE_LAYER["merged"], DEEP["neuron"]], [0, 70, 1100]):
        own = slice(cut, None) if dist.get_rank() else slice(cut)
        share = SparseBatch(batch.stm[own], batch.nstm[own], batch.target[own])
        states = []
        for positions in (batch, share):
            network = random_network(**settings | {"psqt": False}, int16_factor=255)
            optimizer = torch.optim.AdamW(network.parameters())
            objective = Int16Objective(network, NnueLoss(), across_ranks=positions is share)
            objective(positions)
            objective.step(optimizer, {})
            states.append({n: optimizer.state[p]["exp_avg"] for n, p in network.named_parameters()})
        for name, expected in states[0].items():
            allowed = 0 if name.startswith(TRANSFORMER) else 1e-5
            assert (states[1][name] - expected).norm() <= allowed * expected.norm(), (name, cut)


def test_two_ranks_get_the_integer_sums_of_one_however_a_batch_is_cut():
    run_ranks(compare_ranks_with_one, world_size=2).check()
