"""The int16 step of a network with one hidden layer, in NumPy's integers, for the whole batch."""

import numpy as np
import torch

from stoker.nnue.export.choice import Constants
from stoker.nnue.export.exporter import engine_weights
from stoker.nnue.export.net import quantise

f32 = np.float32


def add_rows(sums, indices, rows):
    torch.from_numpy(sums).index_add_(0, torch.from_numpy(indices), torch.tensor(rows).long())


def table_names(network):
    return ["input.weight", *(f"features.{name}" for name in network.architecture.feature_sets)]


def counts_of(network, batch):
    """For each table, how often each perspective of each position lists each row: sparse."""
    architecture, pieces = network.architecture, np.stack([batch.stm, batch.nstm], 1).astype(int)
    lists = [architecture.features.rows(pieces), *architecture.feature_set_indices(pieces).values()]
    for name, listed in zip(table_names(network), lists, strict=True):
        views, slots = np.nonzero(listed.reshape(2 * batch.size, -1) >= 0)
        yield name, views, listed.reshape(2 * batch.size, -1)[views, slots]


def clamped_accumulators(network, batch):
    """[size, 2, hidden], from the integers that an export writes."""
    factor = network.int16_factor
    floats = {name: each.numpy() for name, each in engine_weights(network).items()}
    floats |= {name: 0 * each for name, each in floats.items() if name.startswith("layers.")}
    integers = quantise(floats, network.architecture, Constants(qa=factor)).arrays
    sums = np.tile(integers["input.bias"].astype(np.int64), (2 * batch.size, 1))
    for name, views, rows in counts_of(network, batch):
        add_rows(sums, views, integers[name][rows])
    return sums.clip(0, factor).reshape(batch.size, 2, -1)


def outputs(network, batch):
    """In float64."""
    architecture = network.architecture
    values = (clamped_accumulators(network, batch) / network.int16_factor) ** (
        1 + architecture.form.squared
    )
    if architecture.pairwise:
        values = np.multiply(*np.split(values, 2, axis=2))
    layer, heads = network.layers[0], architecture.heads(batch.stm.numpy())
    weight, bias = layer.weight.detach().double().numpy(), layer.bias.detach().double().numpy()
    return torch.tensor((values.reshape(batch.size, -1) * weight[heads]).sum(1) + bias[heads])


def times(a, b):
    """For fractions of 2^15."""
    return (a * b + (1 << 14)) >> 15


def whole(values):
    return np.rint(values).astype(np.int64)


def gradients(network, batch, of_outputs, largest_delta=1023):
    """Given each loss's float32 gradient for its output."""
    architecture, factor = network.architecture, network.int16_factor
    squared, pairwise = architecture.form.squared, architecture.pairwise
    clamped, heads = clamped_accumulators(network, batch), architecture.heads(batch.stm.numpy())
    degree, to_fraction = (1 + squared) * (1 + pairwise), (32767 // factor - 1) | 1
    input_unit, one = f32(float(factor) ** -degree), factor * to_fraction / 32768
    weights = network.layers[0].weight.detach().numpy().reshape(architecture.output_buckets, 2, -1)
    weights = np.tile(weights * input_unit, 2 if pairwise else 1)

    largest = np.zeros(architecture.output_buckets, f32)
    np.maximum.at(largest, heads, np.abs(of_outputs))
    output_scales = f32(1023) / np.where(largest, largest, np.inf).astype(f32)
    of_outputs = whole(of_outputs * output_scales[heads])[:, None, None]
    units = (largest[:, None, None].astype(float) * np.abs(weights)).max(
        axis=(0, 1)
    ) / largest_delta
    weights = whole(weights * (largest * f32(32767) / f32(1023))[:, None, None] * f32(1 / units))

    fractions = clamped * to_fraction
    activated = times(fractions, fractions) if squared else fractions
    deltas = times(of_outputs, weights[heads] | 1)
    if pairwise:
        deltas = times(deltas, np.roll(activated, architecture.hidden // 2, axis=2))
    if squared:
        deltas = times(deltas, fractions)
    deltas = np.where((clamped > 0) & (clamped < factor), deltas, 0).reshape(2 * batch.size, -1)
    assert np.abs(deltas).max() <= largest_delta

    sums = {"input.bias": deltas.sum(0)}
    for name, views, rows in counts_of(network, batch):
        sums[name] = np.zeros(architecture.shapes[name], np.int64)
        add_rows(sums[name], rows, deltas[views])
    scale = f32(units / input_unit * ((1 + squared) / one ** (degree - 1)) / batch.size)
    found = {name: each.astype(f32) * scale for name, each in sums.items()}

    inputs = times(*np.split(activated, 2, axis=2)) if pairwise else activated
    for name, terms, unit in [
        ("layers.0.weight", (of_outputs * inputs).reshape(batch.size, -1), 2**-15 / one**degree),
        ("layers.0.bias", of_outputs.reshape(-1, 1), 1),
    ]:
        add_rows(
            by_head := np.zeros((len(largest), terms.shape[1]), np.int64), heads.astype(int), terms
        )
        mean = by_head * unit / np.where(largest, output_scales, 1)[:, None] / batch.size
        found[name] = mean.astype(f32).reshape(architecture.shapes[name])
    return {name: torch.tensor(each) for name, each in found.items()}
