"""The integer arithmetic with which an engine evaluates a position."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stoker.nnue.export.layout import QuantisedNet

Integers = NDArray[np.int64]


def evaluate(net: QuantisedNet, stm: ArrayLike, nstm: ArrayLike) -> int:
    """Centipawns for the side to move, from each perspective's features, padded or not."""
    indices = np.array([stm, nstm], np.int64)
    rows = net.arrays["input.weight"][net.architecture.features.rows(indices)]
    rows[indices < 0] = 0
    accumulators = rows.sum(axis=1, dtype=np.int64) + net.arrays["input.bias"]  # [2, hidden]
    run_head = _deep_head if net.architecture.layers else _output_layer_head
    output, one = run_head(net, accumulators, int(net.architecture.heads(indices[0])))
    return int(_divide(output * net.constants.scale, one)[0])


def _output_layer_head(
    net: QuantisedNet, accumulators: Integers, head: int
) -> tuple[Integers, int]:
    """The output, and the integer that stands for 1.0 in it. Products keep all their bits."""
    qa = net.constants.qa
    if net.architecture.pairwise:
        left, right = np.hsplit(_activate(net, accumulators, qa), 2)
        activations, divisor = left * right, qa
    elif net.architecture.form.squared:
        activations, divisor = _clamp(net, accumulators, qa) ** 2, qa
    else:
        activations, divisor = _clamp(net, accumulators, qa), 1
    return _dense(net, 0, head, activations.ravel(), divisor), qa * net.constants.qb


def _deep_head(net: QuantisedNet, accumulators: Integers, head: int) -> tuple[Integers, int]:
    """The same for a deeper net, whose activations are rounded so that they stay small."""
    qa, qc = net.constants.qa, net.constants.qc
    activations = _activate(net, accumulators, qa)
    if net.architecture.pairwise:
        left, right = np.hsplit(activations, 2)
        activations = _multiply(left, right, qa)
    values = _dense(net, 0, head, activations.ravel(), qa)
    for layer in range(1, len(net.architecture.layers) + 1):
        values = _dense(net, layer, head, _activate(net, values, qc), qc)
    return values, qc


def _dense(net: QuantisedNet, layer: int, head: int, inputs: Integers, divisor: int) -> Integers:
    width = net.architecture.widths[layer + 1]
    rows = slice(head * width, (head + 1) * width)
    sums = net.arrays[f"layers.{layer}.weight"][rows] @ inputs
    return _divide(sums, divisor) + net.arrays[f"layers.{layer}.bias"][rows]


def _activate(net: QuantisedNet, values: Integers, one: int) -> Integers:
    clamped = _clamp(net, values, one)
    return _multiply(clamped, clamped, one) if net.architecture.form.squared else clamped


def _clamp(net: QuantisedNet, values: Integers, one: int) -> Integers:
    positive = np.maximum(values, 0)
    return np.minimum(positive, one) if net.architecture.form.clipped else positive


def _multiply(left: Integers, right: Integers, one: int) -> Integers:
    """The rounded fixed-point product of values that aren't negative."""
    return (left * right + one // 2) // one


def _divide(values: Integers, divisor: int) -> Integers:
    """Division that truncates towards zero, as in C."""
    return np.where(values < 0, -(-values // divisor), values // divisor)
