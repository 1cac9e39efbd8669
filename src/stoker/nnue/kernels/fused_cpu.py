"""A batch through a network, forward and backward, in one pass of C."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker import native
from stoker.errors import DataError
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.kernels.fused_dense import DenseLayer
from stoker.nnue.kernels.sparse_cpu import as_floats, for_c, is_native, threads_for
from stoker.nnue.model.architecture import Architecture

_HUGE_PAGE = 2 << 20
_POSITIONS_FOR_A_THREAD = 512  # each has gradients of its own, which must be cleared and added
_WIDEST_DENSE_LAYER = 128  # wider ones are left to PyTorch's matrix products

_workspaces = threading.local()


class Result(NamedTuple):
    output: Tensor
    loss: Tensor
    gradients: list[Tensor]


def can_fuse(architecture: Architecture, weights: Sequence[Tensor], batch: SparseBatch) -> bool:
    return (
        is_native(*weights, batch.target)
        and max(architecture.widths[1:]) <= _WIDEST_DENSE_LAYER
        and [tensor.shape for tensor in weights] == [*architecture.shapes.values()]
        and not batch.target.requires_grad
        and batch.size < 1 << 31
        and all(
            inputs.is_cpu
            and inputs.dtype == torch.int16
            and inputs.shape[1] == architecture.features.max_active
            for inputs in (batch.stm, batch.nstm)
        )
    )


def fused_step(
    architecture: Architecture,
    weights: Sequence[Tensor],
    batch: SparseBatch,
    *,
    power: float = 2.0,
    with_gradients: bool = False,
) -> Result:
    """`weights` are each layer's weight and then its bias, from the input to the output."""
    # torch.compile can't trace work on addresses.
    step = torch.compiler.disable(_step) if torch.compiler.is_compiling() else _step
    return step(architecture, [each.detach() for each in weights], batch, power, with_gradients)


def _step(
    architecture: Architecture,
    weights: Sequence[Tensor],
    batch: SparseBatch,
    power: float,
    with_gradients: bool,
) -> Result:
    library = native.load()
    step = library.ffi.new("StokerStep *", _describe(library, architecture)[0])
    step.size, step.power = batch.size, power
    step.threads = min(
        threads_for(batch.stm.numel() * architecture.hidden),
        max(1, batch.size // _POSITIONS_FOR_A_THREAD),
    )
    inputs, target = [for_c(batch.stm), for_c(batch.nstm)], for_c(batch.target)
    output = torch.empty_like(target)
    step.inputs = [library.pointer("int16_t", side.data_ptr()) for side in inputs]
    step.target, step.output = as_floats(library, target, output)

    # C lays out the input layer for itself, and a lone output layer along with it.
    tiled = [for_c(weight) for weight in (weights[:2] if architecture.layers else weights)]
    gradients = [torch.empty_like(weight) for weight in tiled if with_gradients]
    step.weights, step.gradients = as_floats(library, *tiled), as_floats(library, *gradients)
    rest = weights[len(tiled) :]
    dense = [DenseLayer(library, step, *pair) for pair in zip(rest[::2], rest[1::2], strict=True)]
    step.depth, step.dense = len(dense), [layer.for_c() for layer in dense]

    loss = _run(library, step, with_gradients) / max(batch.size, 1)
    if with_gradients:
        gradients += [gradient for layer in dense for gradient in layer.gradients()]
    return Result(output, output.new_tensor(loss), gradients)


def _run(library: native.Library, step: Any, with_gradients: bool) -> float:
    c, losses = library.c, library.ffi.new("double[]", step.threads)
    step.workspace = library.pointer("void", _workspace(c.stoker_step_workspace_bytes(step)))
    native.run_in_threads(lambda thread: c.stoker_step_pack(step, thread), step.threads)
    invalid = native.run_in_threads(
        lambda thread: c.stoker_step_run(step, thread, losses + thread), step.threads
    )
    if max(invalid) >= 0:
        raise DataError(
            f"Position {max(invalid)} of the batch is not valid. Expected the same number of "
            f"inputs from 0 to 767 for stm and for nstm, and then only -1."
        )
    if with_gradients:
        native.run_in_threads(lambda thread: c.stoker_step_unpack(step, thread), step.threads)
    return float(sum(losses))


@lru_cache(maxsize=16)
def _describe(library: native.Library, architecture: Architecture) -> Any:
    """A step with only the architecture filled in."""
    step = library.ffi.new("StokerStep *")
    step.hidden, step.pairwise = architecture.hidden, architecture.pairwise
    step.input_buckets, step.heads = architecture.input_buckets, architecture.output_buckets
    step.activation = architecture.form
    step.king_offset, step.king_flip = zip(*architecture.features.king_table or (), strict=True)
    step.head_of = architecture.head_table
    return step


def _workspace(size: int) -> int:
    """The address of this thread's scratch memory, which is kept from one step to the next.

    NumPy asks the system for huge pages, with which the tiles spread evenly over the cache.
    """
    needed = size + 2 * _HUGE_PAGE
    memory = getattr(_workspaces, "memory", None)
    if memory is None or len(memory) < needed:
        memory = _workspaces.memory = np.empty(needed, np.uint8)
    address: int = memory.ctypes.data
    return address + -address % _HUGE_PAGE
