"""The step on a GPU: a launch of the Triton kernel for each kind of tensor, and its self-check."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.native.gpu import LAUNCH_OPTIONS, Kernel
from stoker.optim import moments
from stoker.optim.step import Coefficients, Update, pack, reference_step

TILE = 8  # blocks for each program: with four warps, a thread takes 16 elements
MAX_LOAD_BYTES = 16  # a GPU's widest load


def step(updates: Sequence[Update]) -> None:
    """Step contiguous updates, none empty and all on one device, without synchronising."""
    variants = defaultdict(list)  # by the kernel's compile-time arguments
    for update in updates:
        dtypes = update.weights.dtype, update.gradient.dtype
        variants[dtypes, moments.is_8bit(update.moments), _alignment(update)].append(update)
    for group in variants.values():
        _launch(group)


def _alignment(update: Update) -> int:
    weights, gradient, (m, v, *_) = update.weights, update.gradient, update.moments
    bits = weights.numel() | weights.data_ptr() | gradient.data_ptr() | m.data_ptr() | v.data_ptr()
    return 1 if bits % MAX_LOAD_BYTES else MAX_LOAD_BYTES


def _launch(updates: Sequence[Update]) -> None:
    import triton.language as tl

    from stoker.optim.triton_kernel import adamw_step

    types = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
    first = updates[0]
    records, blocks = pack(updates, align=TILE)
    table = torch.frombuffer(records, dtype=torch.int64)
    with torch.cuda.device_of(first.weights):
        if first.weights.is_cuda:  # Triton's interpreter takes CPU tensors
            # torch keeps pinned memory out of use until the copy from it has ended.
            table = table.pin_memory().to(first.weights.device, non_blocking=True)
        adamw_step[(blocks // TILE,)](
            table,
            len(updates),
            WEIGHT_TYPE=types[first.weights.dtype],
            GRADIENT_TYPE=types[first.gradient.dtype],
            IS_8BIT=moments.is_8bit(first.moments),
            ALIGNMENT=_alignment(first),
            TILE=TILE,
            **LAUNCH_OPTIONS,
        )


def _self_check(device: torch.device) -> None:
    found, expected = _test_updates(device), _test_updates(device)
    step(found)
    reference_step(expected)
    for ours, theirs in zip(found, expected, strict=True):
        _compare("weights", ours.weights, theirs.weights)
        keys = moments.KEYS_8BIT if moments.is_8bit(ours.moments) else moments.KEYS_FLOAT32
        for key, mine, other in zip(keys, ours.moments, theirs.moments, strict=True):
            _compare(key, mine, other)


def _test_updates(device: torch.device) -> list[Update]:
    """Updates with nonzero moments that take every branch of the kernel, in four compilations."""
    generator = torch.Generator().manual_seed(0)
    group = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.5, "maximize": False}
    updates: list[Update] = []
    for dtype, size, state_bits in [
        (torch.float32, 4112, 8),
        (torch.float32, 4096, 8),
        (torch.float32, 301, 32),
        (torch.bfloat16, 4099, 8),
        (torch.float16, 1024, 32),
    ]:
        draws = torch.randn(4, size, generator=generator, dtype=torch.float32, device="cpu")
        draws[1, :2] = torch.inf
        weights, gradient, m, r = (row.to(device, copy=True) for row in draws)
        stored = list(moments.zeros(moments.layout_of(weights, state_bits), device).values())
        moments.write(stored, m, r * r)
        coefficients = Coefficients.of(group, step=len(updates) + 2)
        updates.append(Update(weights.to(dtype), gradient.to(dtype), stored, coefficients))
    return updates


def _compare(name: str, found: Tensor, expected: Tensor) -> None:
    """Allow float noise, and the rare rounding that it changes by one code or ULP."""
    if not torch.equal(found.isnan(), expected.isnan()):
        raise ArithmeticError(f"{name} are NaN in other places than the reference's")
    found, expected = found.nan_to_num(), expected.nan_to_num()
    error, size = (found.float() - expected.float()).abs(), expected.float().abs()
    noise = 1e-5 * (1 + size)
    one_ulp = torch.finfo(found.dtype).eps * size if found.is_floating_point() else 1
    if not (error <= noise + one_ulp).all() or (error > noise).float().mean() > 0.01:
        raise ArithmeticError(f"{name} differ from the reference by up to {error.max().item():.3g}")


KERNEL = Kernel("AdamW8bit", _self_check)
