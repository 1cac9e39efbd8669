import copy
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from stoker import StokerError, VarBuilder
from stoker.nnue import Network, SparseBatch
from tests.nnue.random_batches import KING_TABLE, dense_outputs, random_batch, random_network

BUCKETED = {"mirror": True, "king_buckets": KING_TABLE, "output_buckets": 8}
SHALLOW = [
    *({"hidden": hidden} for hidden in (8, 24, 32, 104, 256)),
    *({"hidden": 40, "activation": name} for name in ("crelu", "relu", "sqrelu")),
    {"hidden": 40, "pairwise": True, "activation": "crelu"},
    {"hidden": 72, "pairwise": True, "output_buckets": 3},
    {"hidden": 16, "mirror": True},
    {"hidden": 8, "king_buckets": tuple(square % 20 for square in range(64)), "factoriser": False},
    {"hidden": 64, **BUCKETED},
]
DEEP = [
    {"hidden": 32, "layers": (16, 32)},
    {"hidden": 24, "layers": (5,), "pairwise": True, "activation": "crelu", **BUCKETED},
    {"hidden": 8, "layers": (1, 7, 128), "activation": "relu"},
    {"hidden": 104, "layers": (17,), "activation": "sqrelu", "output_buckets": 32},
    {"hidden": 40, "layers": (9,) * 8, "pairwise": True, "activation": "crelu"},
]
TOO_WIDE_TO_FUSE = {"hidden": 16, "layers": (129,), "output_buckets": 2}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def loss_and_gradients(network, batch, power=2.0):
    network.zero_grad()
    loss = network.loss(batch, power)
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in network.parameters())]


def assert_matches_reference(network, batch, power=2.0, tolerance=1e-5):
    reference = copy.deepcopy(network).double()
    expected = loss_and_gradients(reference, batch, power)
    for found, wanted in zip(loss_and_gradients(network, batch, power), expected, strict=True):
        assert (found - wanted).norm() <= tolerance * wanted.norm()
    with torch.no_grad():
        torch.testing.assert_close(network(batch).double(), reference(batch), rtol=1e-5, atol=1e-5)
        assert network.loss(batch, power).item() == pytest.approx(expected[0].item(), rel=1e-5)


@pytest.mark.parametrize("settings", SHALLOW + DEEP, ids=str)
def test_the_reference_is_the_textbook_network(settings):
    reference, batch = random_network(**settings).double(), random_batch(50)
    expected = dense_outputs(reference.state_dict(), batch, **settings)
    torch.testing.assert_close(reference(batch), expected, rtol=1e-12, atol=1e-12)
    wanted = (expected.sigmoid() - batch.target).abs().pow(2.5).mean()
    torch.testing.assert_close(reference.loss(batch, 2.5), wanted)


@pytest.mark.parametrize("settings", [*SHALLOW, *DEEP, TOO_WIDE_TO_FUSE], ids=str)
def test_loss_and_gradients_match_the_reference(isa, settings):
    assert_matches_reference(random_network(**settings), random_batch(1133))


@pytest.mark.parametrize("size", [1, 3, 511, 512, 513, 40_001])
@pytest.mark.parametrize("layers", [(), (16,)])
def test_any_batch_size(isa, size, layers):
    assert_matches_reference(
        random_network(hidden=8, layers=layers), random_batch(size, seed=size, most=12)
    )


@pytest.mark.parametrize("hidden", [1024, 4096])
def test_wide_networks(isa, hidden):
    assert_matches_reference(random_network(hidden=hidden), random_batch(67))


@pytest.mark.parametrize("power", [1.0, 2.6])
def test_other_powers(isa, power):
    assert_matches_reference(random_network(hidden=16), random_batch(301), power)


@pytest.mark.parametrize("settings", SHALLOW + DEEP, ids=str)
def test_narrow_layers_are_fused(settings, monkeypatch):
    monkeypatch.delattr(torch.nn.functional, "linear")
    assert random_network(**settings).loss(random_batch(9)).requires_grad


def test_sides_that_are_unrelated_or_repeat_a_feature(isa):
    """A user's own loader may give any features."""
    batch = random_batch(700, fewest=32)
    assert_matches_reference(random_network(hidden=16), replace(batch, nstm=batch.stm.roll(1, 0)))
    same = replace(batch, stm=torch.full_like(batch.stm, 5))  # one float32 sum of 16,384 terms
    assert_matches_reference(random_network(hidden=64), same, tolerance=1e-4)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("settings", [{"hidden": 104}, SHALLOW[-1], DEEP[3]], ids=str)
def test_the_same_threads_give_the_same_bits(isa, threads, count, settings):
    network, batch = random_network(**settings), random_batch(2051)
    threads(count)
    first = loss_and_gradients(network, batch)
    loss_and_gradients(random_network(hidden=256), random_batch(600))  # leaves its scratch behind
    assert all(map(torch.equal, first, loss_and_gradients(network, batch)))
    assert_matches_reference(network, batch)


@pytest.mark.parametrize("settings", [SHALLOW[-1], *DEEP], ids=str)
def test_an_empty_batch_gives_zeros(settings):
    found = loss_and_gradients(random_network(**settings), random_batch(0))
    assert not any(tensor.any() for tensor in found)


def test_gradients_scale_and_accumulate_as_usual():
    network, batch = random_network(hidden=16), random_batch(40)
    _, once, *_ = loss_and_gradients(network, batch)
    once = once.clone()
    (3 * network.loss(batch)).backward()
    torch.testing.assert_close(network.input.weight.grad, 4 * once)


def test_a_loss_built_on_forward_has_the_same_gradients():
    network, batch = random_network(hidden=32, **BUCKETED), random_batch(200)
    _, *fused = loss_and_gradients(network, batch)
    loss = (network(batch).sigmoid() - batch.target).square().mean()
    torch.testing.assert_close(list(torch.autograd.grad(loss, network.parameters())), fused)


def test_a_frozen_layer_gets_no_gradient():
    network = random_network(hidden=8)
    network.input.requires_grad_(False)
    network.loss(random_batch(5)).backward()
    assert network.input.weight.grad is None
    assert network.layers[0].weight.grad.any()


def test_any_optimizer_fits_a_batch():
    network, batch = random_network(hidden=32), random_batch(64)
    optimizer, before = torch.optim.RMSprop(network.parameters(), lr=1e-3), network.loss(batch)
    for _ in range(30):
        loss_and_gradients(network, batch)
        optimizer.step()
    assert network.loss(batch) < before / 10


@pytest.mark.parametrize("layers", [(), (5,)])
def test_a_weight_that_is_not_a_number_shows_in_the_loss_and_leaves_no_trace(isa, layers):
    network, batch = random_network(hidden=8, layers=layers), random_batch(9)
    network.input.weight.data[int(batch.stm[4, 0]), 3] = torch.nan
    assert loss_and_gradients(network, batch)[0].isnan()
    assert_matches_reference(random_network(hidden=8, layers=layers), batch)


def test_compiling_the_loss_changes_nothing():
    network, batch = random_network(hidden=8, layers=(4,), **BUCKETED), random_batch(9)
    expected = loss_and_gradients(network, batch)
    network.loss = torch.compile(network.loss, backend="aot_eager")
    torch.testing.assert_close(loss_and_gradients(network, batch), expected)


@pytest.mark.parametrize(("slot", "value"), [(0, 768), (1, 32767), (0, -1), (31, -2), (31, 5)])
def test_features_out_of_range_are_refused(isa, slot, value):
    batch = random_batch(600, most=20)
    batch.nstm[555, slot] = value
    with pytest.raises(StokerError, match="Position 555"):
        random_network(hidden=8).loss(batch)


def test_strided_and_wider_batches_give_the_same_loss():
    network, batch = random_network(hidden=8), random_batch(60)
    strided = SparseBatch(batch.stm[::2], batch.nstm[::2], batch.target[::2])
    as_long = SparseBatch(strided.stm.long(), strided.nstm.long(), strided.target)
    torch.testing.assert_close(
        loss_and_gradients(network, strided), loss_and_gradients(network, as_long)
    )


def test_clipping_bounds_what_an_engine_gets_and_changes_nothing_else():
    network = random_network(hidden=8, **BUCKETED)
    with torch.no_grad():
        network.input.weight.mul_(9)
        network.factoriser.mul_(9)
        network.layers[0].weight.fill_(-7)
    before = network.input_weight().detach()
    network.clip_weights()
    assert before.abs().max() > 3
    torch.testing.assert_close(network.input_weight(), before.clamp(-1.98, 1.98))
    assert network.layers[0].weight.eq(-1.98).all()


def test_a_network_and_a_batch_that_the_first_release_pickled_still_work():
    stored = torch.load(Path(__file__).parent / "fixtures" / "pickled.pt", weights_only=False)
    network, batch = stored["network"], stored["batch"]
    assert (type(network), type(batch)) == (Network, SparseBatch)
    torch.testing.assert_close(network(batch), stored["output"])
    (loss := network.loss(batch)).backward()
    torch.testing.assert_close(loss, stored["loss"])
    torch.testing.assert_close(network.input.bias.grad, stored["bias gradient"])


def test_one_constructor_loads_and_initialises():
    trained, batch = random_network(hidden=8, **BUCKETED), random_batch(5)
    stored = VarBuilder.from_tensors(trained.state_dict())
    assert torch.equal(Network(8, **BUCKETED, weights=stored)(batch), trained(batch))
    assert torch.equal(pickle.loads(pickle.dumps(trained))(batch), trained(batch))
    first, second = (Network(8, weights=VarBuilder.fresh(3)) for _ in range(2))
    assert torch.equal(first(batch), second(batch))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": 12}, "multiple of 8"),
        ({"hidden": 4104}, "4096"),
        ({"activation": "tanh"}, "screlu"),
        ({"king_buckets": KING_TABLE}, "mirror is false"),
        ({"king_buckets": [-1] * 64}, "from 0 to 63"),
        ({"output_buckets": 0}, "from 1 to 32"),
        ({"layers": [0]}, "widths"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(StokerError, match=message):
        Network(**settings)
