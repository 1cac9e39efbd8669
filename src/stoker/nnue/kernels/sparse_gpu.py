"""SparseLinear on a GPU: launches of the Triton kernels, and their self-check.

No size here depends on the indices' values, so the host never waits for the device.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from stoker.native.gpu import LAUNCH_OPTIONS, Kernel
from stoker.nnue.kernels.reference import sparse_linear_reference
from stoker.nnue.model.architecture import ACTIVATIONS, Activation

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def has_kernel(weight: Tensor, bias: Tensor) -> bool:
    """Whether Triton can work on the tensors. Fake tensors and other subclasses have no address."""
    return (
        all(type(tensor) in (Tensor, nn.Parameter) for tensor in (weight, bias))
        and weight.dtype in _TYPES
        and (bias.dtype, bias.device) == (weight.dtype, weight.device)
        and KERNEL.runs_on(weight.device)
    )


class TritonSparseLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indices: Tensor, weight: Tensor, bias: Tensor, activation: Activation | None
    ) -> Tensor:
        from stoker.nnue.kernels import triton_kernels as kernels

        (size, slots), (features, width) = indices.shape, weight.shape
        if indices.dtype == torch.int64:
            indices = indices.clamp(-1, features)  # or narrowing could make a wrong index valid
        indices, output = indices.int().contiguous(), weight.new_empty(size, width)
        ctx.features, ctx.form = features, _activation_arguments(activation)
        ctx.save_for_backward(indices, output)
        tensors = indices, weight.contiguous(), bias.contiguous(), output
        programs = math.ceil(size / kernels.ROWS.value)
        _launch(kernels.forward, programs, output, *tensors, size, slots, features, **ctx.form)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None, None]:
        from stoker.nnue.kernels import triton_kernels as kernels

        indices, output = (tensor.contiguous() for tensor in ctx.saved_tensors)
        deltas = torch.empty_like(output, dtype=torch.float32)
        tensors, size = (output, gradient.contiguous(), deltas), len(output)
        programs = math.ceil(size / kernels.ROWS.value)
        _launch(kernels.find_deltas, programs, deltas, *tensors, size, **ctx.form)
        _, for_weight, for_bias, _ = ctx.needs_input_grad
        return (
            None,
            _sum_by_feature(indices, deltas, ctx.features, output.dtype) if for_weight else None,
            deltas.sum(dim=0).to(output.dtype) if for_bias else None,
            None,
        )


def _sum_by_feature(indices: Tensor, deltas: Tensor, features: int, dtype: torch.dtype) -> Tensor:
    from stoker.nnue.kernels import triton_kernels as kernels

    sorted_indices, order = indices.flatten().sort(stable=True)
    samples = order.floor_divide_(indices.shape[1])
    every_feature = torch.arange(features + 1, dtype=torch.int32, device=indices.device)
    starts = torch.searchsorted(sorted_indices, every_feature)
    spans, width = len(samples) // kernels.SPAN.value, deltas.shape[1]
    span_sums = deltas.new_empty(spans, width)
    of_weight = deltas.new_empty(features, width, dtype=dtype)
    _launch(kernels.sum_spans, spans, deltas, sorted_indices, samples, deltas, span_sums)
    _launch(kernels.sum_features, features, deltas, starts, samples, deltas, span_sums, of_weight)
    return of_weight


def _activation_arguments(activation: Activation | None) -> dict[str, float]:
    """Kernel arguments rather than constants, so that one compilation serves every activation."""
    if activation is None:
        return {"floor": -math.inf, "ceiling": math.inf, "squared": 0}
    ceiling, squared = ACTIVATIONS[activation]
    return {"floor": 0.0, "ceiling": ceiling, "squared": int(squared)}


def _launch(kernel: Any, programs: int, like: Tensor, *arguments: object, **form: float) -> None:
    """Run `programs` for each tile of the columns of `like`, on its device."""
    from stoker.nnue.kernels.triton_kernels import COLUMNS

    width = like.shape[1]
    if programs:
        with torch.cuda.device_of(like):
            grid = (programs, math.ceil(width / COLUMNS.value))
            kernel[grid](*arguments, width=width, **form, num_warps=1, **LAUNCH_OPTIONS)


def _self_check(device: torch.device) -> None:
    """Feature 1 fills a span and more, 2 is never listed, and the others are rare."""
    generator = torch.Generator().manual_seed(0)

    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator)

    indices = torch.tensor([-1, 0, 3, *[1] * 12])[draw(0, 15, 37, 9)]
    cases: list[tuple[torch.dtype, int, Activation]] = [
        (torch.float32, 144, "screlu"),
        (torch.bfloat16, 5, "crelu"),
    ]
    for dtype, width, activation in cases:
        # These sums are exact in any type, so rounding can't move one past a clamp's bound.
        numbers = [draw(-6, 9, *shape, width).float() / 64 for shape in ((4,), (), (37,))]
        weight, bias, gradient = (each.to(device, dtype) for each in numbers)
        found = _results(TritonSparseLinear.apply, activation, indices, weight, bias, gradient)
        expected = _results(sparse_linear_reference, activation, indices, *numbers)
        for name, ours in found.items():
            error = (ours - expected[name]).abs()
            if not (error <= 1e-5 + torch.finfo(dtype).eps * expected[name].abs()).all():
                raise ArithmeticError(
                    f"{name} differ from the reference's by up to {error.max():.3g}"
                )


def _results(
    path: Any,
    activation: Activation,
    indices: Tensor,
    weight: Tensor,
    bias: Tensor,
    gradient: Tensor,
) -> dict[str, Tensor]:
    leaves = weight.detach().requires_grad_(), bias.detach().requires_grad_()
    output = path(indices.to(weight.device), *leaves, activation)
    results = (output.detach(), *torch.autograd.grad(output, leaves, gradient))
    names = ("outputs", "weight gradients", "bias gradients")
    return {name: each.float().cpu() for name, each in zip(names, results, strict=True)}


KERNEL = Kernel("SparseLinear", _self_check)
