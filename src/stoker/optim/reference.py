"""The step in plain PyTorch: the kernels' oracle, and the path for devices without a kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.optim import moments
from stoker.optim.step import Update, pieces

# A gradient this large has no safe square in float32. It counts as zero, as inf and NaN do.
GRADIENT_LIMIT = 2.0**63

# Noise is index*INDEX_STRIDE + step*stride, modulo 2^32, so it needs no generator state. Each
# stride is 2^32 times an irrational number, which spreads an element's noise evenly over the steps.
INDEX_STRIDE = 0xC13FA9A9  # 1 / the plastic ratio
CODE_STRIDE = 0x9E3779B9  # 1 / the golden ratio
WEIGHT_STRIDE = 0x6A09E667  # sqrt(2) - 1

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's mantissa


def step(updates: Sequence[Update]) -> None:
    for update in updates:
        for piece in pieces(update):
            _step_piece(piece)


def _step_piece(piece: Update) -> None:
    c = piece.coefficients
    g = piece.gradient.float()
    g = torch.where(g.abs() < GRADIENT_LIMIT, g, 0)
    m, v = moments.read(piece.moments)
    m.mul_(c.beta1).add_(g, alpha=c.m_gain)
    v.mul_(c.beta2).addcmul_(g, g, value=c.v_gain)

    weights = piece.weights.float()
    weights.mul_(c.decay).addcdiv_(m, v.sqrt().add_(c.eps), value=-c.step_size)
    if dropped := DROPPED_BITS.get(piece.weights.dtype):
        # Stochastic rounding: add noise to the bits that don't fit, then drop them.
        bits = _noise(piece, WEIGHT_STRIDE, dropped).add_(weights.view(torch.int32))
        rounded = bits.bitwise_and_(-1 << dropped).view(torch.float32)
        piece.weights.copy_(torch.where(weights.isnan(), weights, rounded))

    if moments.is_coded(piece.moments):
        # Undithered, a moment that changes by less than half a code each step would never move.
        moments.write(piece.moments, m, v, _noise(piece, CODE_STRIDE, 24).float().mul_(2.0**-24))


def _noise(piece: Update, step_stride: int, bits: int) -> Tensor:
    """The top bits of each element's noise. int32 wraps round, and every device has it."""
    first = piece.start * INDEX_STRIDE + piece.coefficients.step * step_stride
    noise = torch.arange(len(piece.weights), dtype=torch.int32, device=piece.weights.device)
    noise.mul_(_as_int32(INDEX_STRIDE)).add_(_as_int32(first))
    return noise.bitwise_right_shift_(32 - bits).bitwise_and_((1 << bits) - 1)


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
