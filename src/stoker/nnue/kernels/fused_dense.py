"""A deep network's dense layers, in the padded form that the fused kernel works on."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from stoker import native
from stoker.nnue.kernels.sparse_cpu import as_floats


class DenseLayer:
    """Owns the arrays of a StokerDense, so it must outlive the step."""

    def __init__(self, library: native.Library, step: Any, weight: Tensor, bias: Tensor) -> None:
        self._library = library
        self._outputs, self._inputs = len(weight) // step.heads, weight.shape[1]
        more_outputs, more_inputs = (
            library.c.stoker_padded_width(width) - width for width in (self._outputs, self._inputs)
        )
        by_head = weight.unflatten(0, (step.heads, -1))
        weight = functional.pad(by_head, (0, more_inputs, 0, more_outputs)).contiguous()
        bias = functional.pad(bias.unflatten(0, (step.heads, -1)), (0, more_outputs)).contiguous()
        self._arrays = (weight, weight.mT.contiguous(), bias)
        self._gradients = [each.new_zeros(step.threads, *each.shape) for each in (weight, bias)]

    def for_c(self) -> list[Any]:
        pointers = as_floats(self._library, *self._arrays, *self._gradients)
        return [self._inputs, self._outputs, *pointers]

    def gradients(self) -> tuple[Tensor, Tensor]:
        """Of the weight and the bias, summed over the threads."""
        of_weight, of_bias = (each[:, :, : self._outputs] for each in self._gradients)
        return of_weight[..., : self._inputs].sum(0).flatten(0, 1), of_bias.sum(0).flatten()
