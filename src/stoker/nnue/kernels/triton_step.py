"""A network's training step as Triton kernels, in the order of their launch.

`find_losses` and `find_deltas` are for a head of one layer. triton_layers.py has those of others.

This imports Triton, so it is imported only on first use. Tiles and loops are as in
triton_kernels.py, whose `forward` gives the accumulators. Position `p` has the perspectives `2*p`,
for the side to move, and `2*p + 1`. No sum is atomic, so every run gives the same bits.

The feature transformer's gradient needs the perspectives in which each feature is active. A square
holds at most one piece, so finding them takes no general sort: the perspectives are cut into chunks
of one king bucket each, and for each square, a chunk's are counted and listed by piece.
"""

import triton
import triton.language as tl

from stoker.nnue.kernels.triton_kernels import (
    COLUMNS,
    ROWS,
    add_entries,
    load_rows,
    own_columns,
    own_rows,
    store_rows,
)

CHUNK = tl.constexpr(1024)  # perspectives
BLOCK = tl.constexpr(128)  # perspectives whose gradients of the dense tensors one program adds
ELEMENTS = tl.constexpr(1024)  # that one program of AdamW updates

SLOTS = tl.constexpr(32)
PIECES = tl.constexpr(12)
OWN_KING, THEIR_KING = tl.constexpr(5), tl.constexpr(11)
# A packed sample in 32-bit words: `ChessSample` of csrc/formats/formats_api.h, with its target.
WORDS, NIBBLES, TARGET = tl.constexpr(8), tl.constexpr(2), tl.constexpr(7)


@triton.jit(do_not_specialize=["size"])
def expand(
    samples, king_table, head_table, rows, boards, buckets, heads, size, FEATURES: tl.constexpr
):
    """Each perspective's rows, board and king bucket, and each position's output bucket."""
    positions, squares = own_rows(), tl.arange(0, 64)[None, :]
    exists, sample = positions < size, samples + positions * WORDS
    occupied = (tl.load(sample + squares // 32, exists, 0) >> (squares % 32)) & 1
    before = tl.cumsum(occupied, axis=1) - occupied
    count = tl.sum(occupied, axis=1, keep_dims=True)
    has_piece = (occupied != 0) & (before < SLOTS)
    nibbles = (tl.load(sample + NIBBLES + before // 8, has_piece, 0) >> (before % 8 * 4)) & 15
    slots = tl.where(occupied != 0, before, count + squares - before)  # empty squares pad a row
    tl.store(heads + positions, tl.load(head_table + tl.minimum(count, SLOTS)), exists)
    for side in tl.static_range(2):
        perspectives, seen = 2 * positions + side, squares ^ (56 * side)
        pieces = tl.where(has_piece, 6 * ((nibbles >> 3) ^ side) + (nibbles & 7), -1)
        king = tl.min(tl.where(pieces == OWN_KING, seen, 63), axis=1, keep_dims=True)
        first_row, flip = tl.load(king_table + 2 * king), tl.load(king_table + 2 * king + 1)
        if FEATURES == 64 * THEIR_KING:  # merged kings
            pieces = tl.where(pieces == THEIR_KING, OWN_KING, pieces)
        listed = tl.where(has_piece, first_row + 64 * pieces + (seen ^ flip), -1)
        tl.store(rows + perspectives * SLOTS + slots, listed, exists & (slots < SLOTS))
        tl.store(boards + perspectives * 64 + (seen ^ flip), pieces.to(tl.int8), exists)
        tl.store(buckets + perspectives, first_row // FEATURES, exists)


@triton.jit(do_not_specialize=["size"])
def fill_chunks(buckets, members, first_chunks, size):
    """A program for each king bucket, which lists its perspectives in its chunks, and then -1.

    A bucket gets a chunk more than the multiples of CHUNK that its perspectives would pass if all
    were sorted. That is enough, and there are `2*size // CHUNK + buckets` chunks in all.
    """
    bucket, lanes = tl.program_id(0), tl.arange(0, 4 * CHUNK)
    lower, at = size * 0, size * 0
    while at < 2 * size:
        found = tl.load(buckets + at + lanes, at + lanes < 2 * size, bucket)
        lower += tl.sum((found < bucket).to(tl.int32))
        at += 4 * CHUNK
    first = lower // CHUNK + bucket
    own, count, at = members + first * CHUNK, size * 0, size * 0
    while at < 2 * size:
        is_own = tl.load(buckets + at + lanes, at + lanes < 2 * size, -1) == bucket
        tl.store(own + count + tl.cumsum(is_own.to(tl.int32), axis=0) - 1, at + lanes, is_own)
        count += tl.sum(is_own.to(tl.int32))
        at += 4 * CHUNK
    following = (lower + count) // CHUNK + bucket + 1
    tl.store(own + count + lanes, -1, count + lanes < (following - first) * CHUNK)
    tl.store(first_chunks + bucket + 1, following)


@triton.jit
def list_entries(members, boards, entries, counts):
    """A program for each square of each chunk: a stable counting sort of its members by piece.

    Four pieces are counted at a time, each in 16 bits of an int64.
    """
    program = tl.program_id(0).to(tl.int64)
    perspectives = tl.load(members + program // 64 * CHUNK + tl.arange(0, CHUNK))
    pieces = tl.load(boards + perspectives.to(tl.int64) * 64 + program % 64, perspectives >= 0, -1)
    pieces, fields = pieces.to(tl.int64), tl.arange(0, 4).to(tl.int64)
    listed, shifts = entries + program * CHUNK, 16 * (pieces & 3)
    for four in tl.static_range(PIECES // 4):
        is_counted = (pieces >> 2) == four
        ones = is_counted.to(tl.int64) << shifts
        totals = tl.sum(ones)
        begins = (totals << 16) + (totals << 32) + (totals << 48)  # the sums of the lower fields
        places = ((begins + tl.cumsum(ones, axis=0)) >> shifts) & 0xFFFF
        tl.store(listed + places - 1, perspectives, is_counted)
        tl.store(counts + program * PIECES + 4 * four + fields, (totals >> 16 * fields) & 0xFFFF)
        listed += (begins + totals) >> 48


@triton.jit(do_not_specialize=["size"])
def find_losses(
    samples, accumulators, heads, output_weight, output_bias, losses, slopes, size,
    HIDDEN: tl.constexpr, INPUTS: tl.constexpr, CLIPPED: tl.constexpr, SQUARED: tl.constexpr,
    L1: tl.constexpr, POWER: tl.constexpr, OFFSET: tl.constexpr, SCALING: tl.constexpr,
):  # fmt: skip
    """Each position's loss, and its derivative by the output. The output layer has INPUTS."""
    positions = own_rows()
    exists = positions < size
    head = tl.load(heads + positions, exists, 0)
    products, sums = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    first = size * 0
    while first < INPUTS // 2:
        columns = tl.multiple_of(first, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        mask = exists & (columns < INPUTS // 2)
        for side in tl.static_range(2):
            at = accumulators + (2 * positions + side) * HIDDEN + columns
            values = load_inputs(at, mask, HIDDEN, INPUTS, CLIPPED, SQUARED)
            weights = output_weight + head * INPUTS + side * (INPUTS // 2) + columns
            products += values * tl.load(weights, mask, 0.0)
            sums += values
        first += COLUMNS
    output = tl.sum(products, axis=1, keep_dims=True) + tl.load(output_bias + head)
    loss, slope = loss_and_slope(output, samples, positions, exists, POWER, OFFSET, SCALING)
    penalty = tl.sum(sums, axis=1, keep_dims=True) * (L1 / INPUTS)
    tl.store(losses + positions, loss + penalty, exists)
    tl.store(slopes + positions, slope, exists)


@triton.jit(do_not_specialize=["size"])
def find_deltas(
    accumulators, heads, output_weight, losses, slopes, deltas, block_sums, size,
    HIDDEN: tl.constexpr, INPUTS: tl.constexpr, CLIPPED: tl.constexpr, SQUARED: tl.constexpr,
    L1: tl.constexpr, HEADS: tl.constexpr, DENSE_ROWS: tl.constexpr,
):  # fmt: skip
    """The accumulators' gradients. A program takes a BLOCK, one output bucket at a time.

    Its `block_sums` are the gradients of the accumulators' bias, the output layer's weight and its
    bias, and then the loss, in DENSE_ROWS rows of HIDDEN. Like the deltas, they are not yet means.
    """
    block, columns = tl.program_id(0).to(tl.int64), own_columns()
    sums, lanes = block_sums + block * DENSE_ROWS * HIDDEN, tl.arange(0, ROWS)[:, None]
    of_head_biases, sides = sums + HIDDEN + HEADS * INPUTS, lanes % 2
    is_first_tile, is_input = tl.program_id(1) == 0, columns < INPUTS // 2
    of_bias, total_loss = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    head = size * 0
    while head < HEADS:
        at = output_weight + head * INPUTS + sides * (INPUTS // 2) + columns % (INPUTS // 2)
        weights = tl.load(at, columns < HIDDEN, 0.0)
        of_weight, of_output = tl.zeros_like(of_bias), tl.zeros_like(total_loss)
        first = block * BLOCK
        while first < tl.minimum(block * BLOCK + BLOCK, 2 * size):
            perspectives = first + lanes
            positions = perspectives // 2
            is_own = tl.load(heads + positions, positions < size, -1) == head
            slope = tl.load(slopes + positions, is_own, 0.0)
            of_inputs = slope * weights + L1 / INPUTS
            values, delta = inputs_and_deltas(
                accumulators, perspectives, is_own, of_inputs, HIDDEN, INPUTS, CLIPPED, SQUARED
            )
            store_rows(deltas, perspectives, is_own, HIDDEN, delta)
            of_bias += delta
            of_weight += slope * values
            of_output += slope
            total_loss += tl.load(losses + positions, is_own, 0.0)
            first += ROWS
        for side in tl.static_range(2):
            of_side = tl.sum(tl.where(sides == side, of_weight, 0.0), axis=0, keep_dims=True)
            to = sums + HIDDEN + head * INPUTS + side * (INPUTS // 2) + columns
            tl.store(to, of_side, is_input)
        tl.store(of_head_biases + head, tl.sum(of_output) / 2, is_first_tile)  # both sides added it
        head += 1
    tl.store(sums + columns, tl.sum(of_bias, axis=0, keep_dims=True), columns < HIDDEN)
    tl.store(of_head_biases + HEADS, tl.sum(total_loss) / 2, is_first_tile)


@triton.jit
def sum_entries(entries, counts, deltas, chunk_sums, HIDDEN: tl.constexpr, FEATURES: tl.constexpr):
    """A program for each square of each chunk. A feature with no entries gets no sum."""
    program = tl.program_id(0).to(tl.int64)
    listed, first_row = entries + program * CHUNK, program // 64 * FEATURES + program % 64
    begin = tl.program_id(0) * 0
    piece = begin
    while piece < FEATURES // 64:
        end = begin + tl.load(counts + program * PIECES + piece)
        if begin < end:
            zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
            sums = tl.sum(add_entries(zeros, listed, deltas, begin, end, HIDDEN), 0, keep_dims=True)
            store_rows(chunk_sums, first_row + 64 * piece, True, HIDDEN, sums)
        begin = end
        piece += 1


@triton.jit(do_not_specialize=["size"])
def find_gradients(
    first_chunks, counts, chunk_sums, block_sums, gradients, size,
    HIDDEN: tl.constexpr, FEATURES: tl.constexpr, BUCKETS: tl.constexpr,
    TABLE_ROWS: tl.constexpr, DENSE_ROWS: tl.constexpr,
):  # fmt: skip
    """Means over the batch: TABLE_ROWS of the king buckets and any factoriser, then DENSE_ROWS."""
    program, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    sums, positions = tl.zeros((ROWS, COLUMNS), tl.float32), tl.maximum(size, 1).to(tl.float32)
    if program < TABLE_ROWS // ROWS:
        bucket, features = program * ROWS // FEATURES, program * ROWS % FEATURES + lanes
        chunk = tl.load(first_chunks + bucket % BUCKETS).to(tl.int64)  # the factoriser has them all
        end = tl.load(first_chunks + tl.minimum(bucket + 1, BUCKETS))
        while chunk < end:
            count = tl.load(counts + (chunk * 64 + features % 64) * PIECES + features // 64)
            sums += load_rows(chunk_sums, chunk * FEATURES + features, count > 0, HIDDEN)
            chunk += 1
        store_rows(gradients, program * ROWS + lanes, True, HIDDEN, sums / positions)
    else:
        row, first = program - TABLE_ROWS // ROWS, size * 0
        while first * BLOCK < 2 * size:
            blocks = first + lanes
            sums += load_rows(
                block_sums, blocks * DENSE_ROWS + row, blocks * BLOCK < 2 * size, HIDDEN
            )
            first += ROWS
        mean = tl.sum(sums, axis=0, keep_dims=True) / positions
        store_rows(gradients, TABLE_ROWS + row, True, HIDDEN, mean)


@triton.jit
def update_factoriser(settings, of_factoriser):
    """This comes first, since the limits of the buckets' weights depend on its result."""
    _adamw(settings, of_factoriser, None, 0)


@triton.jit
def update(settings, of_table, of_others, factoriser, SHARED: tl.constexpr, OTHERS: tl.constexpr):
    """A program for each ELEMENTS of the largest tensor."""
    _adamw(settings, of_table, factoriser, SHARED)
    for number in tl.static_range(OTHERS):
        _adamw(settings, of_others[number], None, 0)


@triton.jit
def _adamw(settings, parameter, shared, SHARED: tl.constexpr):
    """AdamW and the clip, which is of the weight plus `shared` if that has elements.

    `settings` are those of `_adamw_settings` in fused_gpu.py.
    """
    weights, gradients, means, squares, steps, limits, size = parameter
    first = tl.program_id(0).to(tl.int64) * ELEMENTS
    if first < size:
        at = first + tl.arange(0, ELEMENTS)
        mask = at < size
        gradient, mean = tl.load(gradients + at, mask, 0.0), tl.load(means + at, mask, 0.0)
        mean += tl.load(settings + 1) * (gradient - mean)
        square = tl.load(settings + 2) * tl.load(squares + at, mask, 0.0)
        square += tl.load(settings + 3) * gradient * gradient
        spread = tl.sqrt_rn(square) * tl.load(settings + 4) + tl.load(settings + 5)
        weight = tl.load(weights + at, mask, 0.0)
        weight -= tl.load(settings + 6) * weight + tl.load(settings + 7) * mean / spread
        low, high = tl.load(limits), tl.load(limits + 1)
        if SHARED:
            added = tl.load(shared + at % SHARED, mask, 0.0)
            weight = clamp(weight, low - added, high - added)
        else:
            weight = clamp(weight, low, high)
        tl.store(weights + at, weight, mask)
        tl.store(means + at, mean, mask)
        tl.store(squares + at, square, mask)
        tl.store(steps, tl.load(settings), first == 0)


@triton.jit
def load_inputs(
    at, mask,
    HIDDEN: tl.constexpr, INPUTS: tl.constexpr, CLIPPED: tl.constexpr, SQUARED: tl.constexpr,
):  # fmt: skip
    """Inputs of the head, from the accumulators `at`."""
    values = _activate(tl.load(at, mask, 0.0), CLIPPED, SQUARED)
    if INPUTS == HIDDEN:  # pairwise
        values *= _activate(tl.load(at + HIDDEN // 2, mask, 0.0), CLIPPED, SQUARED)
    return values


@triton.jit
def inputs_and_deltas(
    accumulators, perspectives, mask, of_inputs,
    HIDDEN: tl.constexpr, INPUTS: tl.constexpr, CLIPPED: tl.constexpr, SQUARED: tl.constexpr,
):  # fmt: skip
    """The head's input that each accumulator feeds, and the accumulator's gradient. 0 if masked."""
    columns, found = own_columns(), load_rows(accumulators, perspectives, mask, HIDDEN)
    values, delta = _activate(found, CLIPPED, SQUARED), of_inputs
    if INPUTS == HIDDEN:  # pairwise
        at = accumulators + perspectives * HIDDEN + (columns + HIDDEN // 2) % HIDDEN
        partner = _activate(tl.load(at, mask & (columns < HIDDEN), 0.0), CLIPPED, SQUARED)
        values, delta = values * partner, delta * partner
    if SQUARED:
        delta *= 2 * found
    delta = tl.where(found <= 0, 0.0, delta)
    if CLIPPED:
        delta = tl.where(found >= 1, 0.0, delta)
    return values, delta


@triton.jit
def loss_and_slope(
    output, samples, positions, exists,
    POWER: tl.constexpr, OFFSET: tl.constexpr, SCALING: tl.constexpr,
):  # fmt: skip
    """The loss without its L1 penalty, and its derivative by the output."""
    win, loss = tl.sigmoid((output - OFFSET) / SCALING), tl.sigmoid((-output - OFFSET) / SCALING)
    target = tl.load(samples + positions * WORDS + TARGET, exists, 0).to(tl.float32, bitcast=True)
    error = (1 + win - loss) / 2 - target
    if POWER == 2:
        lowered = error  # to one power less, with its sign
    else:
        lowered = tl.exp2((POWER - 1) * tl.log2(tl.abs(error)))
        lowered = tl.where(error == 0, 0.0, tl.where(error < 0, -lowered, lowered))
    slope = (win * (1 - win) + loss * (1 - loss)) * (POWER / (2 * SCALING))
    return lowered * error, lowered * slope


@triton.jit
def _activate(values, CLIPPED: tl.constexpr, SQUARED: tl.constexpr):
    values = tl.where(values < 0, 0.0, values)
    if CLIPPED:
        values = tl.where(values > 1, 1.0, values)
    if SQUARED:
        values *= values
    return values


@triton.jit
def clamp(values, low, high):
    """Unlike `tl.clamp` by default, it keeps a NaN."""
    return tl.where(values < low, low, tl.where(values > high, high, values))
