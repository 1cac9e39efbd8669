"""Each head and each kind of input, against the same network written out for one position."""

import copy
from dataclasses import replace

import chess
import pytest
import torch
from torch import nn

from stoker import StokerError
from stoker.nnue import Network
from stoker.nnue.model.feature_sets import THREAT_TABLES
from stoker.nnue.train.summary import batch_of
from tests.nnue import plain_features as plain
from tests.nnue.export.nets import MODERN, random_fens
from tests.nnue.random_batches import random_batch, random_network

FUNCTIONS = {
    "crelu": lambda x: x.clamp(0, 1),
    "screlu": lambda x: x.clamp(0, 1) ** 2,
    "csrelu": lambda x: (x * x).clamp(0, 1),
    "relu": lambda x: x.relu(),
    "sqrelu": lambda x: x.relu() ** 2,
}
LOSSES = [{}, {"power": 2.5, "l1": 0.05, "win_rate": (0.45, 0.57)}]


def textbook(weights, net, board):
    """The output and the feature transformer's activations."""
    pieces = len(board.piece_map())
    table, buckets = net.output_bucket_table, net.output_buckets
    bucket = table[pieces] if table else (pieces - 2) // -(-32 // buckets)
    sides, psqt = [], []
    for viewer in (board.turn, not board.turn):
        seen = plain.seen_by(
            board, viewer, plain.flip_of(board, viewer, net.mirror, net.mirror_side)
        )
        rows = plain.piece_squares(seen, net.mirror, net.king_buckets, net.merged_kings)
        total = weights["input.bias"] + weights["input.weight"][rows].sum(0)
        if (shared := weights.get("factoriser")) is not None:
            total = total + shared[[row % len(shared) for row in rows]].sum(0)
        if net.threats:
            total = total + weights["features.threats"][plain.threats(seen, net.threats)].sum(0)
        if net.pawn_pairs:
            total = total + weights["features.pawn_pairs"][plain.pawn_pairs(seen)].sum(0)
        values = FUNCTIONS[net.activation](total)
        sides.append(values.view(2, -1).prod(0) if net.pairwise else values)
        psqt.append(weights["psqt.weight"][rows, bucket].sum() if net.psqt else 0)

    def dense(depth, inputs):
        weight, bias = (weights[f"layers.{depth}.{p}"].chunk(buckets) for p in ("weight", "bias"))
        return weight[bucket] @ inputs + bias[bucket]

    outputs, extra = [torch.cat(sides)], (psqt[0] - psqt[1]) / 2
    for depth, width in enumerate(net.layers):
        sums = dense(depth, outputs[-1])
        extra = extra + sums[width:].sum()  # the skip neuron, if there is one
        names = net.layer_activations[depth] if net.layer_activations else net.activation
        outputs.append(torch.cat([FUNCTIONS[name](sums[:width]) for name in names.split("+")]))
    last = outputs[-1] + outputs[1] if net.skip == "add" else outputs[-1]
    last = torch.cat([last, outputs[1]]) if net.skip == "concat" else last
    return dense(len(net.layers), last)[0] + extra, outputs[0]


def textbook_loss(output, activations, target, power=2.0, l1=0.0, win_rate=(0.0, 1.0)):
    offset, scaling = win_rate
    win, loss = ((output - offset) / scaling).sigmoid(), ((-output - offset) / scaling).sigmoid()
    return (win + (1 - win - loss) / 2 - target).abs() ** power + l1 * activations.abs().mean()


def gradients(loss, network):
    return [loss.detach(), *torch.autograd.grad(loss, [*network.parameters()])]


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert theirs.any()
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("name", MODERN)
def test_the_reference_is_the_textbook_network(name):
    network, fens = random_network(**MODERN[name]).double(), random_fens()[::17]
    batch = replace(batch_of(fens), target=torch.linspace(0, 1, len(fens)).double())
    weights = dict(network.named_parameters())
    results = [textbook(weights, network.architecture, chess.Board(fen)) for fen in fens]
    torch.testing.assert_close(network(batch), torch.stack([output for output, _ in results]))
    pairs = zip(results, batch.target, strict=True)
    expected = sum(textbook_loss(*each, target, **LOSSES[1]) for each, target in pairs) / len(fens)
    found = network.loss(batch, **LOSSES[1])
    assert_close(gradients(found, network), gradients(expected, network), 1e-10)


@pytest.mark.parametrize("loss", LOSSES, ids=["plain", "win-rate"])
@pytest.mark.parametrize("name", MODERN)
def test_loss_and_gradients_match_the_float64_reference(isa, name, loss):
    network, batch = random_network(**MODERN[name]), random_batch(601)
    reference = copy.deepcopy(network).double()
    expected = gradients(reference.loss(batch, **loss), reference)
    fused = network.loss(batch, **loss)
    assert "KnownGradients" in type(fused.grad_fn).__name__
    assert_close(gradients(fused, network), expected, 2e-5)
    with torch.no_grad():
        torch.testing.assert_close(network(batch).double(), reference(batch), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", MODERN)
def test_the_layers_give_what_the_kernel_does_on_any_number_of_threads(name, monkeypatch):
    network, batch = random_network(**MODERN[name]), random_batch(1601)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("stoker.nnue.kernels.sparse_cpu.MIN_ADDITIONS_PER_THREAD", 1)
    fused = gradients(network.loss(batch, **LOSSES[1]), network)
    network.input.register_forward_hook(lambda *_: None)
    assert_close(gradients(network.loss(batch, **LOSSES[1]), network), fused, 2e-5)


@pytest.mark.parametrize("name", MODERN)
def test_an_empty_batch_gives_zeros(name):
    network = random_network(**MODERN[name])
    found = gradients(network.loss(random_batch(0), **LOSSES[1]), network)
    assert not any(tensor.any() for tensor in found)


class OwnHead(nn.Module):
    def __init__(self, inputs, picks=True):
        super().__init__()
        self.out, self.picks = nn.Linear(inputs, 4), picks

    def forward(self, values, batch):
        outputs = self.out(values)
        return outputs.gather(1, batch.output_bucket(4)[:, None]) if self.picks else outputs


def test_a_module_can_be_the_head():
    built_in, batch = random_network(hidden=8, output_buckets=4), random_batch(50)
    own = Network(8, custom_head=OwnHead(16))
    stored = built_in.state_dict()
    own.load_state_dict({n.replace("layers.0", "custom_head.out"): t for n, t in stored.items()})
    assert_close(gradients(own.loss(batch), own), gradients(built_in.loss(batch), built_in), 1e-5)
    with pytest.raises(StokerError, match=r"one output for each position, \[50\], found \[50, 4\]"):
        Network(8, custom_head=OwnHead(16, picks=False)).loss(batch)


def test_each_tensor_can_have_its_own_clip_and_the_psqt_has_none():
    network = Network(8, psqt=True, threats=THREAT_TABLES[59808])
    for parameter in network.parameters():
        parameter.data.fill_(-5)
    network.clip_weights()
    network.clip_weights({"features.threats": (-0.5, 0.25)})
    lowest = {name: tensor.min().item() for name, tensor in network.named_parameters()}
    assert (lowest.pop("features.threats"), lowest.pop("psqt.weight")) == (-0.5, -5)
    assert list(lowest.values()) == pytest.approx([-1.98] * 4)
    with pytest.raises(StokerError, match=r"Can't clip l1w: the network has input\.weight"):
        network.clip_weights({"l1w": (-1, 1)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": [8], "layer_activations": ["crelu"] * 2}, "each of the 1 layers"),
        ({"layers": [8], "layer_activations": ["dual"]}, r"crelu\+csrelu"),
        ({"skip": "neuron"}, "1 or more layers"),
        ({"layers": [8], "skip": "concat"}, "2 or more layers"),
        ({"layers": [8, 16], "skip": "add"}, "8 and 16 values"),
        ({"layers": [8], "skip": "over"}, "neuron, add, concat"),
        ({"output_bucket_table": [0] * 32}, "33 entries"),
        ({"output_bucket_table": [1] * 33}, "as output_buckets is 1"),
        ({"layers": [8], "custom_head": nn.Identity()}, "only one"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(StokerError, match=message):
        Network(8, **settings)
