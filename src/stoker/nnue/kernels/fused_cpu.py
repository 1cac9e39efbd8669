"""The fused CPU kernel: a batch's outputs, loss and gradients in one pass of C.

The kernel sums the piece-squares' rows itself. Other inputs reach it as what they add to the
accumulators and to the outputs, and it gives the gradients of those.
"""

import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from stoker import native
from stoker.errors import DataError
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.data.decode import c_enum
from stoker.nnue.kernels.reference import SIGMOID, WinRate
from stoker.nnue.kernels.sparse_cpu import contiguous, float_pointers, is_native, threads_for
from stoker.nnue.model.architecture import ACTIVATIONS, Activation, Architecture

_SLOTS = 32  # as in csrc/nnue/block.h
MAX_DENSE_WIDTH = 128  # wider layers are left to PyTorch's matrix products
MIN_POSITIONS_PER_THREAD = 512  # each thread has gradients of its own to clear and add up
_HUGE_PAGE = 2 << 20

_per_thread = threading.local()


class FusedInputs(NamedTuple):
    weights: list[Tensor]  # of `input` and then of each of `layers`: a weight and a bias
    added_accumulators: Tensor | None = None  # [2 * size, hidden], by position and then by side
    added_outputs: Tensor | None = None  # [size]

    @property
    def tensors(self) -> list[Tensor]:
        added = (self.added_accumulators, self.added_outputs)
        return [*self.weights, *(each for each in added if each is not None)]


class LossSettings(NamedTuple):
    power: float = 2.0
    l1: float = 0.0
    win_rate: WinRate = SIGMOID


def can_fuse(architecture: Architecture, batch: SparseBatch) -> bool:
    """Whether the kernel can run this architecture on this batch, given native weights."""
    return (
        max(architecture.widths[1:]) <= MAX_DENSE_WIDTH
        and is_native(batch.target)
        and not batch.target.requires_grad
        and batch.size < 1 << 31
        and all(
            side.is_cpu and side.dtype == torch.int16 and side.shape[1] == _SLOTS
            for side in (batch.stm, batch.nstm)
        )
    )


def need_gradients(weights: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)


def fused_output(architecture: Architecture, inputs: FusedInputs, batch: SparseBatch) -> Tensor:
    """Each position's output, with no gradient."""
    output, _, _ = _step(architecture, inputs, batch, LossSettings(), training=False)
    return output


def fused_loss(
    architecture: Architecture, inputs: FusedInputs, batch: SparseBatch, settings: LossSettings
) -> Tensor:
    """The mean loss, from which autograd can go back to `inputs`."""
    training = need_gradients(inputs.tensors)
    _, loss, gradients = _step(architecture, inputs, batch, settings, training)
    return with_gradients(loss, inputs.tensors, gradients) if training else loss


def with_gradients(loss: Tensor, tensors: list[Tensor], gradients: list[Tensor]) -> Tensor:
    attach: Callable[..., Tensor] = _KnownGradients.apply
    return attach(loss, gradients, *tensors)


class _KnownGradients(torch.autograd.Function):
    """Gives autograd a loss whose gradients have been found already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in ctx.saved_tensors)


def _step(
    architecture: Architecture,
    inputs: FusedInputs,
    batch: SparseBatch,
    settings: LossSettings,
    training: bool,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The outputs, the mean loss and, if wanted, the gradient of each of the inputs."""
    if torch.compiler.is_compiling():  # which can't trace work on addresses
        untraced: Callable[..., tuple[Tensor, Tensor, list[Tensor]]] = torch.compiler.disable(_step)
        return untraced(architecture, inputs, batch, settings, training)
    weights = [weight.detach() for weight in inputs.weights]
    library = native.load()
    step = library.ffi.new("StokerStep *", _step_template(library, architecture)[0])
    output, *borrowed = point_to_batch(library, step, batch, settings)
    step.divisor = batch.size
    step.threads = min(
        threads_for(batch.stm.numel() * architecture.hidden),
        max(1, batch.size // MIN_POSITIONS_PER_THREAD),
    )

    # C packs the feature transformer into tiles, and the output layer too if it is the whole head.
    has_dense = architecture.layers or settings.l1
    tiled = [contiguous(weight) for weight in (weights[:2] if has_dense else weights)]
    gradients = [torch.empty_like(weight) for weight in tiled if training]
    step.weights = float_pointers(library, *tiled)
    step.gradients = float_pointers(library, *gradients)
    rest = weights[len(tiled) :]
    dense = [_PaddedLayer(library, step, *pair) for pair in zip(rest[::2], rest[1::2], strict=True)]
    step.depth = len(dense)
    for described, layer in zip(step.dense, dense, strict=False):
        layer.describe(described)
    added, of_added = _point_to_added(library, step, inputs, training)

    loss = _run(library, step, training) / max(batch.size, 1)
    if training:
        gradients += [gradient for layer in dense for gradient in layer.gradients()]
    del added, borrowed  # which had to live until now
    return output, output.new_tensor(loss), gradients + of_added


def point_to_batch(
    library: native.Library, step: Any, batch: SparseBatch, settings: LossSettings
) -> list[Tensor]:
    """Returns the tensor for the outputs, and then the others that C has pointers into."""
    step.size, step.power, step.l1 = batch.size, settings.power, settings.l1
    step.win_offset, step.scaling = settings.win_rate
    indices, target = [contiguous(batch.stm), contiguous(batch.nstm)], contiguous(batch.target)
    output = torch.empty_like(target)
    step.indices = [library.pointer("int16_t", side.data_ptr()) for side in indices]
    step.target, step.output = float_pointers(library, target, output)
    return [output, target, *indices]


def describe_network(step: Any, architecture: Architecture) -> None:
    """Fill in a StokerStep's architecture, apart from the dense layers' sizes."""
    features = architecture.features
    step.features, step.input_buckets = features.num_features, features.num_buckets
    step.king_offset, step.king_flip = zip(*features.king_table, strict=True)
    step.hidden, step.pairwise = architecture.hidden, architecture.pairwise
    step.activation = architecture.form
    step.skip = c_enum("skip", architecture.skip or "none")
    step.heads, step.head_of = architecture.output_buckets, architecture.head_table
    for layer, width, name in zip(
        step.dense, architecture.layers, architecture.activations, strict=False
    ):
        forms = [
            (-1.0, 1.0, True) if part == "csrelu" else (0.0, *ACTIVATIONS[cast(Activation, part)])
            for part in name.split("+")
        ]
        layer.width, layer.activation_count, layer.activations = width, len(forms), forms


def _point_to_added(
    library: native.Library, step: Any, inputs: FusedInputs, training: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The added tensors as C reads them, and their gradients."""
    added, gradients = [], []
    for name, tensor in (
        ("accumulator", inputs.added_accumulators),
        ("output", inputs.added_outputs),
    ):
        if tensor is None:
            continue
        added.append(contiguous(tensor.detach()))
        setattr(step, f"added_{name}s", *float_pointers(library, added[-1]))
        if training:
            gradients.append(torch.empty_like(added[-1]))
            setattr(step, f"{name}_gradients", *float_pointers(library, gradients[-1]))
    return added, gradients


def _run(library: native.Library, step: Any, training: bool) -> float:
    """Returns the sum of the losses."""
    c, losses = library.c, library.ffi.new("double[]", step.threads)
    scratch = vars(_per_thread).setdefault("scratch", Scratch())
    step.workspace = library.pointer("void", scratch.address(c.stoker_step_workspace_bytes(step)))
    native.run_in_threads(lambda thread: c.stoker_step_pack(step, thread), step.threads)
    invalid = native.run_in_threads(
        lambda thread: c.stoker_step_run(step, thread, losses + thread), step.threads
    )
    if max(invalid) >= 0:
        raise invalid_position(max(invalid))
    if training:
        native.run_in_threads(lambda thread: c.stoker_step_unpack(step, thread), step.threads)
    return float(sum(losses))


def invalid_position(index: int) -> DataError:
    return DataError(
        f"Position {index} of the batch is not valid. Expected the same number of features from 0 "
        "to 767 for stm and for nstm, and then only -1."
    )


@lru_cache(maxsize=16)
def _step_template(library: native.Library, architecture: Architecture) -> Any:
    """A StokerStep with only the architecture filled in."""
    step = library.ffi.new("StokerStep *")
    describe_network(step, architecture)
    return step


class _PaddedLayer:
    """A dense layer as C needs it. It owns the arrays of a StokerDense: keep it for the step."""

    def __init__(self, library: native.Library, step: Any, weight: Tensor, bias: Tensor) -> None:
        self._outputs, self._inputs = len(weight) // step.heads, weight.shape[1]
        more_outputs, more_inputs = (
            library.c.stoker_padded_width(width) - width for width in (self._outputs, self._inputs)
        )
        by_head = weight.unflatten(0, (step.heads, -1))
        weight = functional.pad(by_head, (0, more_inputs, 0, more_outputs)).contiguous()
        bias = functional.pad(bias.unflatten(0, (step.heads, -1)), (0, more_outputs)).contiguous()
        self._arrays = (weight, weight.mT.contiguous(), bias)
        self._gradients = [each.new_zeros(step.threads, *each.shape) for each in (weight, bias)]
        self._pointers = float_pointers(library, *self._arrays, *self._gradients)

    def describe(self, layer: Any) -> None:
        layer.inputs, layer.outputs = self._inputs, self._outputs
        layer.weight, layer.transposed, layer.bias = self._pointers[:3]
        layer.weight_gradient, layer.bias_gradient = self._pointers[3:]

    def gradients(self) -> tuple[Tensor, Tensor]:
        """The gradients of the weight and the bias, unpadded and summed over the threads."""
        of_weight, of_bias = (each[:, :, : self._outputs] for each in self._gradients)
        return of_weight[..., : self._inputs].sum(0).flatten(0, 1), of_bias.sum(0).flatten()


class Scratch:
    """Memory that is kept from one step to the next, and grows as needed."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def address(self, size: int) -> int:
        """NumPy asks the system for huge pages, with which tiles spread evenly over the cache."""
        if len(self._memory) < size + 2 * _HUGE_PAGE:
            self._memory = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
        address: int = self._memory.ctypes.data
        return address + -address % _HUGE_PAGE
