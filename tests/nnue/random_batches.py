"""Random batches, and a network's arithmetic written out with dense matrices, as an oracle."""

import numpy as np
import torch

from stoker.nnue import Network, SparseBatch

KING_TABLE = (0, 0, 1, 1, 2, 2, 2, 2, *[3] * 24)


def random_batch(size, seed=0, fewest=2, most=32):
    """Two kings and any other pieces, on different squares."""
    rng = np.random.default_rng(seed)
    squares = rng.permuted(np.tile(np.arange(64), (size, 1)), axis=1)[:, :32]
    theirs, kinds = rng.integers(2, size=(size, 32)), rng.integers(5, size=(size, 32))
    theirs[:, :2], kinds[:, :2] = (0, 1), 5
    is_on = np.arange(32) < rng.integers(fewest, most + 1, size=(size, 1))
    stm = np.where(is_on, 384 * theirs + 64 * kinds + squares, -1)
    nstm = np.where(is_on, 384 * (1 - theirs) + 64 * kinds + (squares ^ 56), -1)
    return SparseBatch(
        torch.tensor(stm, dtype=torch.int16),
        torch.tensor(nstm, dtype=torch.int16),
        torch.tensor(rng.random(size), dtype=torch.float32),
    )


def random_network(seed=0, **settings):
    """Its accumulators are exact and off the activation's corners, in float32 as in float64."""
    torch.manual_seed(seed)
    network = Network(**settings)
    with torch.no_grad():
        for matrix in (network.input.weight, network.factoriser):
            if matrix is not None:
                matrix.copy_(torch.randint(-200, 201, matrix.shape) / 1024)
        for name, table in network.named_parameters():
            if name.startswith(("features.", "psqt.")):
                table.copy_(torch.randint(-50, 51, table.shape) / 1024)
        network.input.bias.copy_((torch.randint(600, network.input.bias.shape) + 0.5) / 1024)
    return network


def dense_outputs(state, batch, hidden, activation="screlu", **settings):
    def activate(x):
        x = x.relu() if activation in ("relu", "sqrelu") else x.clamp(0, 1)
        return x**2 if activation in ("screlu", "sqrelu") else x

    weight = state["input.weight"]
    if "factoriser" in state:
        weight = weight + state["factoriser"].repeat(len(weight) // 768, 1)
    sides = []
    for inputs in (batch.stm, batch.nstm):
        ones = _dense_inputs(inputs.tolist(), len(weight), settings)
        side = activate(ones @ weight + state["input.bias"])
        halves = side[:, : hidden // 2] * side[:, hidden // 2 :]
        sides.append(halves if settings.get("pairwise") else side)
    values, buckets = torch.cat(sides, dim=1), settings.get("output_buckets", 1)
    heads = ((batch.stm >= 0).sum(1) - 2) // -(-32 // buckets)
    for depth in range(len(settings.get("layers", ())) + 1):
        values = activate(values) if depth else values
        values = values @ state[f"layers.{depth}.weight"].T + state[f"layers.{depth}.bias"]
        values = values.view(batch.size, buckets, -1)[range(batch.size), heads]
    return values[:, 0]


def _dense_inputs(positions, rows, settings):
    ones = np.zeros((len(positions), rows))
    table, mirror = settings.get("king_buckets"), settings.get("mirror")
    for row, listed in zip(ones, positions, strict=True):
        pieces = [index for index in listed if index >= 0]
        rank, file = divmod(next(index - 320 for index in pieces if 320 <= index < 384), 8)
        flipped = mirror and file > 3
        entry = 4 * rank + min(file, 7 - file) if mirror else 8 * rank + file
        for index in pieces:
            row[768 * (table[entry] if table else 0) + (index ^ 7 if flipped else index)] += 1
    return torch.tensor(ones)
