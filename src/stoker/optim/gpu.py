"""The step on a GPU: a launch of the Triton kernel for each kind of tensor, and its self-check."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.native.gpu import Kernel
from stoker.optim import moments
from stoker.optim import reference as twin
from stoker.optim.step import Coefficients, Update, pack

TILE = 8  # blocks for each program: with four warps, a thread takes 16 elements
_WIDE = 16  # bytes in a GPU's widest load


class _Kind(NamedTuple):
    """What the kernel is compiled for."""

    weight_type: torch.dtype
    gradient_type: torch.dtype
    coded: bool
    alignment: int


def step(updates: Sequence[Update]) -> None:
    """Step contiguous updates, none empty and all on one device, without waiting for it."""
    kinds: defaultdict[_Kind, list[Update]] = defaultdict(list)
    for update in updates:
        kinds[_kind_of(update)].append(update)
    for kind, alike in kinds.items():
        _launch(kind, alike)


def _kind_of(update: Update) -> _Kind:
    weights, gradient, (m, v, *_) = update.weights, update.gradient, update.moments
    bits = weights.numel() | weights.data_ptr() | gradient.data_ptr() | m.data_ptr() | v.data_ptr()
    alignment = 1 if bits % _WIDE else _WIDE
    return _Kind(weights.dtype, gradient.dtype, moments.is_coded(update.moments), alignment)


def _launch(kind: _Kind, updates: Sequence[Update]) -> None:
    import triton.language as tl

    from stoker.optim.triton_kernel import adamw_step

    types = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
    records, blocks = pack(updates, align=TILE)
    table = torch.frombuffer(records, dtype=torch.int64)
    with torch.cuda.device_of(updates[0].weights):
        if updates[0].weights.is_cuda:  # Triton's interpreter takes CPU tensors
            # torch keeps pinned memory out of use until the copy from it has ended.
            table = table.pin_memory().to(updates[0].weights.device, non_blocking=True)
        adamw_step[(blocks // TILE,)](
            table,
            len(updates),
            WEIGHT_TYPE=types[kind.weight_type],
            GRADIENT_TYPE=types[kind.gradient_type],
            CODED=kind.coded,
            ALIGNMENT=kind.alignment,
            TILE=TILE,
        )


def _self_check(device: torch.device) -> None:
    found, expected = _samples(device), _samples(device)
    step(found)
    twin.step(expected)
    for ours, theirs in zip(found, expected, strict=True):
        _compare("weights", ours.weights, theirs.weights)
        keys = moments.CODED_KEYS if moments.is_coded(ours.moments) else moments.FLOAT32_KEYS
        for key, mine, other in zip(keys, ours.moments, theirs.moments, strict=True):
            _compare(key, mine, other)


def _samples(device: torch.device) -> list[Update]:
    """Updates in mid-run that take each of the kernel's branches, in only four compilations."""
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
    """A last bit that differs may tip a rounding, but seldom, and only by one place."""
    error, size = (found.float() - expected.float()).abs(), expected.float().abs()
    noise = 1e-5 * (1 + size)
    one_place = torch.finfo(found.dtype).eps * size if found.is_floating_point() else 1
    if not (error <= noise + one_place).all() or (error > noise).float().mean() > 0.01:
        raise ArithmeticError(f"{name} differ from the twin's by up to {error.max().item():.3g}")


KERNEL = Kernel("AdamW8bit", _self_check)
