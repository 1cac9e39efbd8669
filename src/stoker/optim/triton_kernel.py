"""The step as a Triton kernel. Importing this imports Triton, so only gpu.py does, on first use.

It reads the C kernel's records (StokerAdamwUpdate), and follows `reference_step` line by line.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(256)
MAX_M_CODE = tl.constexpr(127.0)
MAX_R_CODE = tl.constexpr(255.0)
MIN_M_SCALE = tl.constexpr(2.0**-80)
GRADIENT_LIMIT = tl.constexpr(2.0**63)
INDEX_STRIDE = tl.constexpr(0xC13FA9A9)
CODE_STRIDE = tl.constexpr(0x9E3779B9)
WEIGHT_STRIDE = tl.constexpr(0x6A09E667)

# Offsets in a record, in 8-byte words. A test compares them with adamw_api.h.
WEIGHTS, GRADIENT, M, V, M_SCALES, R_SCALES, SIZE, START, FIRST_BLOCK = map(tl.constexpr, range(9))
COEFFICIENTS = tl.constexpr(10)
RECORD_WORDS = tl.constexpr(14)
# Offsets among the coefficients, in 4-byte words.
BETA1, M_GAIN, BETA2, V_GAIN, DECAY, STEP_SIZE, EPS, STEP = map(tl.constexpr, range(8))


@triton.jit(do_not_specialize=["count"])
def adamw_step(
    records,
    count,
    WEIGHT_TYPE: tl.constexpr,
    GRADIENT_TYPE: tl.constexpr,
    IS_8BIT: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # divides every size and address, so that loads can be wide
    TILE: tl.constexpr,  # blocks for each program; it divides each record's first block
):
    first_block = tl.program_id(0).to(tl.int64) * TILE
    record = _record_of(records, count, first_block)
    block = first_block - tl.load(record + FIRST_BLOCK) + tl.arange(0, TILE)[:, None]  # [TILE, 1]
    index = block * BLOCK + tl.arange(0, BLOCK)[None, :]  # [TILE, BLOCK]
    size = tl.multiple_of(tl.load(record + SIZE), ALIGNMENT)
    inside, block_inside = index < size, block * BLOCK < size
    c = (record + COEFFICIENTS).to(tl.pointer_type(tl.float32))

    m_at = _pointer(record + M, tl.int8 if IS_8BIT else tl.float32, ALIGNMENT) + index
    v_at = _pointer(record + V, tl.uint8 if IS_8BIT else tl.float32, ALIGNMENT) + index
    m = tl.load(m_at, inside, 0).to(tl.float32)
    v = tl.load(v_at, inside, 0).to(tl.float32)
    if IS_8BIT:
        m_scale_at = _pointer(record + M_SCALES, tl.float32, 4) + block
        r_scale_at = _pointer(record + R_SCALES, tl.float32, 4) + block
        m = _decode(m, tl.load(m_scale_at, block_inside, 0), MAX_M_CODE)
        r = _decode(v, tl.load(r_scale_at, block_inside, 0), MAX_R_CODE)
        v = r * r

    g = tl.load(_pointer(record + GRADIENT, GRADIENT_TYPE, ALIGNMENT) + index, inside, 0.0)
    g = g.to(tl.float32)
    nan_or_zero = g - g
    g = tl.where(tl.abs(g) < GRADIENT_LIMIT, g, 0.0)
    m = tl.load(c + BETA1) * m + tl.load(c + M_GAIN) * g
    v = tl.load(c + BETA2) * v + tl.load(c + V_GAIN) * g * g
    r = tl.sqrt(v)

    weights_at = _pointer(record + WEIGHTS, WEIGHT_TYPE, ALIGNMENT) + index
    weights = tl.load(c + DECAY) * (tl.load(weights_at, inside, 0.0).to(tl.float32) - nan_or_zero)
    weights -= tl.load(c + STEP_SIZE) * (m / (r + tl.load(c + EPS)))
    step = tl.load(c + STEP).to(tl.uint32, bitcast=True)
    noise = (tl.load(record + START) + index).to(tl.uint32) * INDEX_STRIDE
    tl.store(weights_at, _rounded(weights, noise + step * WEIGHT_STRIDE, WEIGHT_TYPE), inside)

    if IS_8BIT:
        m, v, m_scale, r_scale = _encode(m, r, noise + step * CODE_STRIDE)
        tl.store(m_scale_at, m_scale, block_inside)
        tl.store(r_scale_at, r_scale, block_inside)
    tl.store(m_at, m, inside)
    tl.store(v_at, v, inside)


@triton.jit
def _record_of(records, count, block):
    """The last record that starts at or before the block, by bisection."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(records + middle * RECORD_WORDS + FIRST_BLOCK) <= block
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return records + low * RECORD_WORDS


@triton.jit
def _pointer(field, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr):
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(TYPE)), ALIGNMENT)


@triton.jit
def _decode(codes, scale, MAX_CODE: tl.constexpr):
    return codes * tl.abs(codes) * (scale * (1 / (MAX_CODE * MAX_CODE)))


@triton.jit
def _encode(m, r, noise):
    dither = (noise >> 8).to(tl.float32) * 2.0**-24
    m_scale = tl.max(tl.abs(m), axis=1, keep_dims=True)
    m_scale = tl.where(m_scale < MIN_M_SCALE, 0.0, m_scale)
    r_scale = tl.max(r, axis=1, keep_dims=True)
    m_codes = _code_of(tl.abs(m), m_scale, dither, MAX_M_CODE)
    r_codes = tl.maximum(_code_of(r, r_scale, dither, MAX_R_CODE), (r > 0).to(tl.int32))
    return tl.where(m < 0, -m_codes, m_codes), r_codes, m_scale, r_scale


@triton.jit
def _code_of(magnitude, scale, dither, MAX_CODE: tl.constexpr):
    factor = tl.where(scale > 0, MAX_CODE * MAX_CODE / scale, 0.0)
    return tl.minimum(tl.sqrt(magnitude * factor) + dither, MAX_CODE).to(tl.int32)


@triton.jit
def _rounded(weights, noise, TYPE: tl.constexpr):
    """Stochastic rounding: add noise to the bits that don't fit, then drop them."""
    if TYPE.primitive_bitwidth == 16:
        DROPPED: tl.constexpr = 23 - TYPE.fp_mantissa_width
        bits = (
            (weights.to(tl.uint32, bitcast=True) + (noise >> (32 - DROPPED))) >> DROPPED << DROPPED
        )
        weights = tl.where(weights == weights, bits.to(tl.float32, bitcast=True), weights)
    return weights.to(TYPE)
