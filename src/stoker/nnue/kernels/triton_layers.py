"""The fused step's Triton kernels for a head with further layers or a PSQT, in order of launch.

They run between torch's matrix products, which compute the outputs of all HEADS output buckets.
The forward kernels pick each position's own, and the backward ones give the others no gradient.
Tiles and perspectives are as in triton_step.py.
"""

import triton
import triton.language as tl

from stoker.nnue.kernels.triton_kernels import COLUMNS, ROWS, own_columns, own_rows, store_rows
from stoker.nnue.kernels.triton_step import (
    BLOCK,
    clamp,
    inputs_and_deltas,
    load_inputs,
    loss_and_slope,
)

MAX_HEADS = tl.constexpr(32)


@triton.jit(do_not_specialize=["size"])
def activate_accumulators(
    accumulators, inputs, penalties, size,
    HIDDEN: tl.constexpr, INPUTS: tl.constexpr, CLIPPED: tl.constexpr, SQUARED: tl.constexpr,
    L1: tl.constexpr,
):  # fmt: skip
    """Each position's INPUTS of the first layer, and their L1 penalty."""
    positions, sums = own_rows(), tl.zeros((ROWS, COLUMNS), tl.float32)
    first = size * 0
    while first < INPUTS // 2:
        columns = tl.multiple_of(first, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        mask = (positions < size) & (columns < INPUTS // 2)
        for side in tl.static_range(2):
            perspectives = 2 * positions + side
            at = accumulators + perspectives * HIDDEN + columns
            values = load_inputs(at, mask, HIDDEN, INPUTS, CLIPPED, SQUARED)
            tl.store(inputs + perspectives * (INPUTS // 2) + columns, values, mask)
            sums += values
        first += COLUMNS
    penalty = tl.sum(sums, axis=1, keep_dims=True) * (L1 / INPUTS)
    tl.store(penalties + positions, penalty, positions < size)


@triton.jit(do_not_specialize=["size"])
def activate_layer(
    outputs, heads, inputs, derivatives, size,
    HEADS: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    FLOOR: tl.constexpr, CEILING: tl.constexpr, SQUARED: tl.constexpr,
):  # fmt: skip
    """WIDTH of the next layer's inputs, and their derivatives. The rows of both have STRIDE."""
    positions, columns = own_rows(), own_columns()
    exists = positions < size
    head, mask = tl.load(heads + positions, exists, 0), exists & (columns < WIDTH)
    found = tl.load(outputs + (positions * HEADS + head) * OUTPUTS + columns, mask, 0.0)
    values = clamp(found, FLOOR, CEILING)
    derivative = tl.where((found <= FLOOR) | (found >= CEILING), 0.0, 1.0)
    if SQUARED:
        values, derivative = values * values, derivative * 2 * values
    tl.store(inputs + positions * STRIDE + columns, values, mask)
    tl.store(derivatives + positions * STRIDE + columns, derivative, mask)


@triton.jit(do_not_specialize=["size"])
def find_head_losses(
    samples, heads, outputs, first_outputs, psqt_sums, penalties,
    losses, slopes, of_outputs, psqt_deltas, size,
    HEADS: tl.constexpr, FIRST_OUTPUTS: tl.constexpr,
    POWER: tl.constexpr, OFFSET: tl.constexpr, SCALING: tl.constexpr,
):  # fmt: skip
    """Each position's loss, and its derivative by the last layer's outputs and the PSQT's sums.

    `first_outputs` are the first layer's if its last neuron skips the others, or else None.
    """
    positions, buckets = own_rows(), tl.arange(0, MAX_HEADS)[None, :]
    exists = positions < size
    head = tl.load(heads + positions, exists, 0)
    own, ours = positions * HEADS + head, 2 * positions * HEADS
    output = tl.load(outputs + own, exists, 0.0)
    if first_outputs is not None:
        output += tl.load(first_outputs + (own + 1) * FIRST_OUTPUTS - 1, exists, 0.0)
    if psqt_sums is not None:
        at = psqt_sums + ours + head
        output += (tl.load(at, exists, 0.0) - tl.load(at + HEADS, exists, 0.0)) / 2
    loss, slope = loss_and_slope(output, samples, positions, exists, POWER, OFFSET, SCALING)
    tl.store(losses + positions, loss + tl.load(penalties + positions, exists, 0.0), exists)
    tl.store(slopes + positions, slope, exists)
    delta, mask = tl.where(buckets == head, slope, 0.0), exists & (buckets < HEADS)
    tl.store(of_outputs + positions * HEADS + buckets, delta, mask)
    if psqt_sums is not None:
        tl.store(psqt_deltas + ours + buckets, delta / 2, mask)
        tl.store(psqt_deltas + ours + HEADS + buckets, -delta / 2, mask)


@triton.jit(do_not_specialize=["size"])
def find_layer_deltas(
    of_inputs, derivatives, heads, slopes, of_outputs, size,
    HEADS: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
):  # fmt: skip
    """The gradient of a layer's outputs, from that of the next one's inputs.

    A dual activation has two PARTS. An output past WIDTH is the neuron that skips the others.
    """
    positions, columns = own_rows(), own_columns()
    exists, neurons = positions < size, columns % OUTPUTS
    is_own = tl.load(heads + positions, exists, -1) == columns // OUTPUTS
    delta = tl.where(is_own & (neurons == WIDTH), tl.load(slopes + positions, exists, 0.0), 0.0)
    for part in tl.static_range(PARTS):
        at, mask = positions * STRIDE + part * WIDTH + neurons, is_own & (neurons < WIDTH)
        delta += tl.load(of_inputs + at, mask, 0.0) * tl.load(derivatives + at, mask, 0.0)
    store_rows(of_outputs, positions, exists, HEADS * OUTPUTS, delta)


@triton.jit(do_not_specialize=["size"])
def find_input_deltas(
    accumulators, of_inputs, losses, deltas, block_sums, size,
    HIDDEN: tl.constexpr, INPUTS: tl.constexpr, CLIPPED: tl.constexpr, SQUARED: tl.constexpr,
    L1: tl.constexpr, DENSE_ROWS: tl.constexpr,
):  # fmt: skip
    """As `find_deltas`, but the `block_sums` are only the bias's gradient and the loss."""
    block, columns = tl.program_id(0).to(tl.int64), own_columns()
    of_bias, total_loss = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    first = block * BLOCK
    while first < tl.minimum(block * BLOCK + BLOCK, 2 * size):
        perspectives = first + tl.arange(0, ROWS)[:, None]
        exists = perspectives < 2 * size
        at = of_inputs + perspectives * (INPUTS // 2) + columns % (INPUTS // 2)
        of_values = tl.load(at, exists & (columns < HIDDEN), 0.0) + L1 / INPUTS
        _, delta = inputs_and_deltas(
            accumulators, perspectives, exists, of_values, HIDDEN, INPUTS, CLIPPED, SQUARED
        )
        store_rows(deltas, perspectives, exists, HIDDEN, delta)
        of_bias += delta
        total_loss += tl.load(losses + perspectives // 2, exists, 0.0)
        first += ROWS
    sums = block_sums + block * DENSE_ROWS * HIDDEN
    tl.store(sums + columns, tl.sum(of_bias, axis=0, keep_dims=True), columns < HIDDEN)
    tl.store(sums + HIDDEN, tl.sum(total_loss) / 2, tl.program_id(1) == 0)  # both sides added it
