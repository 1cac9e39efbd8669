"""Feature sets other than Chess768 go from samples through training to an exported net."""

import copy

import numpy as np
import pytest
import torch

from stoker import StokerError, native
from stoker.nnue import Network, SparseBatch
from stoker.nnue.data.batch import BatchBuilder
from stoker.nnue.export.evaluate import evaluate
from stoker.nnue.export.exporter import engine_weights
from stoker.nnue.export.file import read_description, read_net, write_net
from stoker.nnue.export.layout import Constants, quantise
from stoker.nnue.export.overflow import find_overflow, largest_safe_weight
from stoker.nnue.kernels import fused_cpu
from stoker.nnue.model.architecture import Architecture
from stoker.nnue.model.features import Chess768, FeatureSet
from tests.nnue.random_batches import KING_TABLE, random_batch


class Occupancy(FeatureSet):
    """A feature for each occupied square. The fused kernel can run it."""

    num_features, max_active, king_table = 64, 32, ((0, 0),) * 64

    def write_indices(self, samples, stm, nstm):
        stm[:] = nstm[:] = -1
        for position, occupied in enumerate(samples["occupied"].tolist()):
            for side, flip in ((stm, 0), (nstm, 56)):
                active = self.active(
                    [square ^ flip for square in range(64) if occupied >> square & 1]
                )
                side[position, : len(active)] = active

    def active(self, squares):
        return squares

    def pieces(self, indices):
        return indices


class OccupancyAndFiles(Occupancy):
    """Adds features that are not pieces, and a second bucket for when a1 is occupied."""

    num_features, max_active, king_table, num_buckets = 72, 40, None, 2

    def active(self, squares):
        return [*squares, *sorted({64 + square % 8 for square in squares})]

    def pieces(self, indices):
        return indices - (indices >= 64) * (indices + 1)

    def rows(self, indices):
        return indices + 72 * (indices >= 0) * (indices == 0).any(-1)[..., None]


@pytest.fixture(params=[Occupancy, OccupancyAndFiles])
def features(request, monkeypatch):
    monkeypatch.setattr(Architecture, "features", property(lambda self: request.param()))
    fused_cpu._step_template.cache_clear()  # its key is an Architecture, which now means another
    yield request.param()
    fused_cpu._step_template.cache_clear()


@pytest.fixture
def boards():
    """[size, 64], with 2 to 32 occupied squares."""
    rng = np.random.default_rng(0)
    return rng.permuted(np.arange(64) < rng.integers(2, 33, (200, 1)), axis=1)


@pytest.fixture
def batch(features, boards):
    samples = np.zeros(len(boards), native.load().dtype("ChessSample"))
    samples["occupied"] = np.packbits(boards, axis=1, bitorder="little").view("<u8")[:, 0]
    samples["result"] = native.load().c.RESULT_WIN * boards[:, 9]
    return SparseBatch(*map(torch.from_numpy, BatchBuilder(features, 400).build(samples, 1.0)))


@pytest.fixture
def network(features):
    torch.manual_seed(0)
    network = Network(16, output_buckets=4)
    if network.factoriser is not None:
        network.factoriser.data.normal_(std=0.05)
    return network


def dense_outputs(network, boards):
    weights, sides = dict(network.named_parameters()), []
    for board in (boards, boards[:, np.arange(64) ^ 56]):
        ones, weight = torch.tensor(board).double(), weights["input.weight"]
        if "factoriser" in weights:
            ones = torch.cat([ones, ones.view(-1, 8, 8).amax(1)], dim=1)
            ones = torch.cat([ones * (1 - ones[:, :1]), ones * ones[:, :1]], dim=1)
            weight = weight + weights["factoriser"].repeat(2, 1)
        sides.append((ones @ weight + weights["input.bias"]).clamp(0, 1).square())
    return network.layers[0](torch.cat(sides, 1))[range(len(boards)), (boards.sum(1) - 2) // 8]


def test_loss_and_gradients_are_those_of_dense_matrices(isa, features, network, batch, boards):
    oracle = copy.deepcopy(network).double()
    expected = (dense_outputs(oracle, boards).sigmoid() - torch.tensor(boards[:, 9] * 1.0)).square()
    loss = network.loss(batch)
    assert ("KnownGradients" in loss.grad_fn.name()) == (features.king_table is not None)
    torch.testing.assert_close(
        [loss, *torch.autograd.grad(loss, network.parameters())],
        [expected.mean(), *torch.autograd.grad(expected.mean(), oracle.parameters())],
        check_dtype=False,
        rtol=1e-4,
        atol=1e-7,
    )


def test_an_index_past_the_last_feature_is_refused(features, network, batch):
    batch.stm[7, 0] = features.num_buckets * features.num_features
    with pytest.raises(StokerError, match=r"from 0 to 63|has 144 features"):
        network.loss(batch)


def test_an_exported_net_evaluates_as_the_network_does(features, network, batch, tmp_path):
    weights = {name: tensor.numpy() for name, tensor in engine_weights(network).items()}
    write_net(quantise(weights, network.architecture, Constants(1000, 100)), tmp_path / "net")
    net = read_net(tmp_path / "net", read_description(tmp_path / "net"))
    rounded = Network(16, output_buckets=4, factoriser=False)
    rounded.load_state_dict(
        {name: torch.tensor(each) for name, each in net.float_weights().items()}
    )
    found = [
        evaluate(net, *sides) for sides in zip(batch.stm.numpy(), batch.nstm.numpy(), strict=True)
    ]
    assert found == pytest.approx((400 * rounded(batch)).tolist(), abs=1.1)
    assert found == pytest.approx((400 * network(batch)).tolist(), abs=10)
    assert np.ptp(found) > 50


def test_the_overflow_proof_sums_the_most_features_that_can_be_active(features, network):
    architecture, constants = network.architecture, Constants(qa=1000, qb=1)
    net = quantise(
        {name: np.zeros(s) for name, s in architecture.shapes.items()}, architecture, constants
    )
    net.arrays["input.weight"][-features.num_features :] = 32767 // features.max_active
    assert find_overflow(net) is None
    net.arrays["input.bias"][3] = features.max_active
    assert "input.weight[:, 3]" in find_overflow(net)
    assert largest_safe_weight(architecture, constants) == 32767 // (features.max_active + 1) / 1000


@pytest.mark.parametrize(
    ("count", "buckets", "max_active", "supported"),
    [(768, 64, 32, True), (768, 1, 40, False), (40_000, 1, 32, False), (22_000, 3, 32, False)],
)
def test_the_kernel_declines_sizes_that_it_cannot_index(
    count, buckets, max_active, supported, monkeypatch
):
    sizes = {"num_features": count, "num_buckets": buckets, "max_active": max_active}
    monkeypatch.setattr(Architecture, "features", type("Sized", (Occupancy,), sizes)())
    assert fused_cpu.can_fuse(Architecture(8), random_batch(4)) == supported


def test_chess768_gives_the_same_rows_for_arrays_and_tensors():
    features, indices = Chess768(True, KING_TABLE), random_batch(50).stm.int()
    assert features.rows(indices.numpy()).tolist() == features.rows(indices).tolist()
