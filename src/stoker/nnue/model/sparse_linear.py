"""`SparseLinear`: a linear layer over the indices of a few active features."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks

from stoker.errors import ConfigError, DataError
from stoker.nnue.kernels.reference import sparse_linear_reference
from stoker.nnue.kernels.sparse_cpu import NativeSparseLinear, is_native
from stoker.nnue.kernels.sparse_gpu import TritonSparseLinear, has_kernel
from stoker.nnue.model.architecture import Activation, check_activation
from stoker.weights import Normal, VarBuilder


class SparseLinear(nn.Module):
    """`activation(bias + the sum of the rows of weight that a sample lists)`.

    It takes integer indices of shape [..., slots], in which a negative one is padding, and gives
    [..., out_features]. `weight` is [in_features, out_features], as in an embedding.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: Activation | None = None,
        weights: VarBuilder | None = None,
    ) -> None:
        super().__init__()
        if not (0 < in_features < 2**31 and 0 < out_features < 2**31):
            raise ConfigError(
                f"SparseLinear needs sizes from 1 to 2**31 - 1, not {in_features} "
                f"and {out_features}."
            )
        if activation is not None:
            check_activation(activation)
        self.in_features, self.out_features = in_features, out_features
        self.activation = activation
        vb = fresh_weights() if weights is None else weights
        # The scale suits a few dozen active features, whatever in_features is.
        init = Normal(std=math.sqrt(2 / 768))
        self.weight = nn.Parameter(vb.get("weight", (in_features, out_features), init=init))
        self.bias = nn.Parameter(vb.get("bias", (out_features,), init=0.0)) if bias else None

    def forward(self, indices: Tensor) -> Tensor:
        # The kernels work on addresses, which torch.compile cannot trace.
        dispatch = torch.compiler.disable(_dispatch) if torch.compiler.is_compiling() else _dispatch
        return dispatch(self, indices)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, activation={self.activation}"


def fresh_weights() -> VarBuilder:
    """New weights that follow torch's seed, default type and device, as those of any module do."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return VarBuilder.fresh(
        seed, dtype=torch.get_default_dtype(), device=torch.get_default_device()
    )


@dataclass
class _Substitute:
    layer: SparseLinear
    weight: Callable[[], Tensor]  # called after the layer's pre-hooks, which may set its weight
    was_used: bool = False


_substitute: ContextVar[_Substitute | None] = ContextVar("substitute", default=None)


def call_with_weight(
    module: nn.Module, indices: Tensor, layer: SparseLinear, weight: Callable[[], Tensor]
) -> Tensor:
    """`module(indices)`, during which `layer` (the module, or one inside it) uses `weight()`.

    A Network adds its factoriser this way, before the activation. Unlike `functional_call`, it
    changes no module, so it is safe with threads and with parametrised or pruned weights.
    """
    if torch.compiler.is_compiling():
        untraced: Callable[..., Tensor] = torch.compiler.disable(call_with_weight)
        return untraced(module, indices, layer, weight)
    remedy = "Build the Network with factoriser=False, and with piece-squares as its only features."
    # Activation checkpointing inside `module` would run the layer again after this call has ended.
    no_checkpointing = (
        nullcontext()
        if type(module).forward is SparseLinear.forward
        else disable_saved_tensors_hooks(f"A factorised input can't be checkpointed. {remedy}")
    )
    token = _substitute.set(substitute := _Substitute(layer, weight))
    try:
        with no_checkpointing:
            output: Tensor = module(indices)
    finally:
        _substitute.reset(token)
    if not substitute.was_used:
        raise ConfigError(
            f"The network's input, a {type(module).__name__}, didn't call SparseLinear.forward, "
            f"so the factoriser could not be added to its weight. {remedy}"
        )
    return output


def _dispatch(layer: SparseLinear, indices: Tensor) -> Tensor:
    """The layer's output, by the fastest path for its tensors."""
    if (substitute := _substitute.get()) and substitute.layer is layer:
        weight, substitute.was_used = substitute.weight(), True
    else:
        weight = layer.weight
    bias: Tensor | None = layer.bias
    _check(indices, weight, bias)
    samples = indices.reshape(math.prod(indices.shape[:-1]), indices.shape[-1])
    if bias is None:
        bias = weight.new_zeros(weight.shape[1])
    path: Callable[..., Tensor] = sparse_linear_reference
    if is_native(weight, bias):
        path = NativeSparseLinear.apply
    elif has_kernel(weight, bias):
        path = TritonSparseLinear.apply
    output = path(samples, weight, bias, layer.activation)
    return output.view(*indices.shape[:-1], weight.shape[1])


def _check(indices: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if indices.dtype not in (torch.int16, torch.int32, torch.int64) or indices.ndim == 0:
        raise DataError(
            "SparseLinear takes int16, int32 or int64 indices of shape [..., slots], "
            f"not {indices.dtype} of shape {list(indices.shape)}."
        )
    if indices.device != weight.device:
        raise DataError(
            f"The indices are on {indices.device}, but the weights on {weight.device}. "
            "Move the batch with .to(device)."
        )
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[1:]):
        raise ConfigError("SparseLinear needs a weight of shape [in, out] and a bias of [out].")
