"""SparseLinear on the CPU, in C."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from stoker import native
from stoker.errors import DataError
from stoker.nnue.model.architecture import ACTIVATIONS, Activation

MIN_ADDITIONS_PER_THREAD = 1 << 20  # fewer are not worth waking a thread for


def is_native(*tensors: Tensor) -> bool:
    """Whether C can work on the tensors: plain float32 tensors on the CPU."""
    return (
        all(
            type(tensor) in (Tensor, torch.nn.Parameter)
            and tensor.is_cpu
            and tensor.dtype == torch.float32
            for tensor in tensors
        )
        and native.is_available()
    )


def threads_for(additions: int) -> int:
    return max(1, min(torch.get_num_threads(), additions // MIN_ADDITIONS_PER_THREAD))


def contiguous(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if it is strided or misaligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % tensor.element_size() == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def float_pointers(library: native.Library, *tensors: Tensor) -> list[Any]:
    """Pointers, which don't keep the tensors alive."""
    return [library.pointer("float", tensor.data_ptr()) for tensor in tensors]


class NativeSparseLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indices: Tensor, weight: Tensor, bias: Tensor, activation: Activation | None
    ) -> Tensor:
        if indices.numel() and (largest := int(indices.max())) >= len(weight):
            raise DataError(
                f"SparseLinear has {len(weight)} features, but got the index {largest}."
            )
        if indices.dtype == torch.int64:
            indices = indices.clamp(min=-1)  # or narrowing could turn padding into an index
        indices = contiguous(indices.int())
        output = weight.new_empty(len(indices), weight.shape[1])
        ctx.in_features, ctx.activation = len(weight), activation
        ctx.save_for_backward(indices, output)
        _call("stoker_layer_forward", ctx, indices, output, contiguous(weight), contiguous(bias))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None]:
        indices, output = map(contiguous, ctx.saved_tensors)
        of_weight = output.new_zeros(ctx.in_features, output.shape[1])
        of_bias = output.new_zeros(output.shape[1])
        _call(
            "stoker_layer_backward", ctx, indices, output, contiguous(gradient), of_weight, of_bias
        )
        return None, of_weight, of_bias, None


def sum_rows(indices: Tensor, table: Tensor) -> Tensor:
    """The layer with no bias and no activation."""
    layer: Callable[..., Tensor] = NativeSparseLinear.apply
    return layer(indices, table, table.new_zeros(table.shape[1]), None)


def _call(function: str, ctx: Any, indices: Tensor, output: Tensor, *arrays: Tensor) -> None:
    library = native.load()
    layer = library.ffi.new("StokerLayer *")
    layer.in_features, layer.out_features = ctx.in_features, output.shape[1]
    if ctx.activation:
        layer.activated, layer.activation = True, ACTIVATIONS[ctx.activation]
    layer.size, layer.slots = indices.shape
    layer.indices = library.pointer("int32_t", indices.data_ptr())
    layer.output, *pointers = float_pointers(library, output, *arrays)
    layer.threads = threads_for(indices.numel() * output.shape[1])
    work = getattr(library.c, function)
    if not all(native.run_in_threads(lambda thread: work(layer, *pointers, thread), layer.threads)):
        raise MemoryError("SparseLinear could not allocate its scratch memory.")
