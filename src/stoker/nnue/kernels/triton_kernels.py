"""SparseLinear as Triton kernels. This imports Triton, so it is imported only on first use.

Each program is one warp, which works on ROWS rows of a tile of COLUMNS columns at a time. The tile
is the grid's slow axis, so the programs that run together share one strip of the matrix in cache.
Sums are float32. Loops use `while`, as Triton 3.6 can't interpret a `range` under NumPy 2.4.

The backward pass works on the entries of `indices` in stable order of feature. Nothing is added
atomically, so it is deterministic. To share out the work of a frequent feature, the sorted
entries are cut into spans, and each span that holds only one feature is summed first.
"""

import triton
import triton.language as tl

ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(128)
SPAN = tl.constexpr(128)


@triton.jit(do_not_specialize=["size", "slots", "features", "squared"])
def forward(indices, weight, bias, output, size, slots, features, width, floor, ceiling, squared):
    """A program for each ROWS samples."""
    samples, columns = own_rows(), own_columns()
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    slot = slots * 0
    while slot < slots:
        listed = tl.load(indices + samples * slots + slot, samples < size, -1)
        sums += load_rows(weight, listed, (listed >= 0) & (listed < features), width)
        # To raise an error, the host would have to wait.
        sums = tl.where(listed < features, sums, float("nan"))
        slot += 1
    sums += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
    sums = tl.where(sums < floor, floor, tl.where(sums > ceiling, ceiling, sums))  # keeps a NaN
    store_rows(output, samples, samples < size, width, tl.where(squared != 0, sums * sums, sums))


@triton.jit(do_not_specialize=["size", "squared"])
def find_deltas(output, gradient, deltas, size, width, floor, ceiling, squared):
    """The gradient before the activation. A ceiling is 1 or inf, and so its own square."""
    samples = own_rows()
    activated = load_rows(output, samples, samples < size, width)
    delta = load_rows(gradient, samples, samples < size, width)
    delta = tl.where(squared != 0, delta * 2 * tl.sqrt(activated), delta)
    delta = tl.where((activated <= floor) | (activated >= ceiling), 0.0, delta)
    store_rows(deltas, samples, samples < size, width, delta)


@triton.jit
def sum_spans(sorted_indices, samples, deltas, span_sums, width):
    """A program for each whole span. The sum of a span of several features is never used."""
    span = tl.program_id(0).to(tl.int64)
    begin, end = span * SPAN, span * SPAN + SPAN
    feature = tl.load(sorted_indices + begin)
    if (feature >= 0) & (feature == tl.load(sorted_indices + end - 1)):
        sums = add_entries(
            tl.zeros((ROWS, COLUMNS), tl.float32), samples, deltas, begin, end, width
        )
        store_rows(span_sums, span, True, width, tl.sum(sums, axis=0, keep_dims=True))


@triton.jit
def sum_features(starts, samples, deltas, span_sums, of_weight, width):
    """A program for each feature, which adds its whole spans to its entries on either side."""
    feature = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(starts + feature), tl.load(starts + feature + 1)
    span, last_span = (begin + SPAN - 1) // SPAN, end // SPAN
    head_end = tl.minimum(span * SPAN, end)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = add_entries(sums, samples, deltas, begin, head_end, width)
    sums = add_entries(sums, samples, deltas, tl.maximum(last_span * SPAN, head_end), end, width)
    while span < last_span:
        spans = span + tl.arange(0, ROWS)[:, None]
        sums += load_rows(span_sums, spans, spans < last_span, width)
        span += ROWS
    store_rows(of_weight, feature, True, width, tl.sum(sums, axis=0, keep_dims=True))


@triton.jit
def add_entries(sums, samples, deltas, begin, end, width):
    while begin < end:
        entries = begin + tl.arange(0, ROWS)[:, None]
        sums += load_rows(
            deltas, tl.load(samples + entries, entries < end, 0), entries < end, width
        )
        begin += ROWS
    return sums


@triton.jit
def own_rows():
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def own_columns():
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_rows(matrix, rows, mask, width):
    """This program's columns of some rows, with zeros where `mask` is false."""
    columns = own_columns()
    at = matrix + rows.to(tl.int64) * width + columns
    return tl.load(at, (columns < width) & mask, 0.0).to(tl.float32)


@triton.jit
def store_rows(matrix, rows, mask, width, values):
    columns = own_columns()
    tl.store(matrix + rows * width + columns, values, (columns < width) & mask)
