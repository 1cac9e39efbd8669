"""A batch through a network with one hidden layer, forward and backward, in one pass of C."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker import native
from stoker.errors import DataError
from stoker.nnue.activations import FORMS
from stoker.nnue.architecture import INPUTS, MOST_PIECES, Architecture
from stoker.nnue.batch import SparseBatch
from stoker.nnue.sparse_native import for_c, is_native, threads_for

_HUGE_PAGE = 2 << 20
_POSITIONS_FOR_A_THREAD = 512  # each has gradients of its own, which must be cleared and added

_workspaces = threading.local()


class Result(NamedTuple):
    output: Tensor
    loss: Tensor
    gradients: list[Tensor]


def can_fuse(architecture: Architecture, weights: Sequence[Tensor], batch: SparseBatch) -> bool:
    return (
        is_native(*weights, batch.target)
        and [tensor.shape for tensor in weights] == _shapes(architecture)
        and not batch.target.requires_grad
        and batch.size < 1 << 26
        and all(
            inputs.is_cpu and inputs.dtype == torch.int16 and inputs.shape[1] == MOST_PIECES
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
    """`weights` are the input layer's weight and bias, then the output layer's."""
    library = native.load()
    arrays = [for_c(tensor) for tensor in (*weights, batch.target)]
    inputs = [for_c(batch.stm), for_c(batch.nstm)]
    output = torch.empty_like(arrays[-1])
    gradients = [torch.empty_like(weight) for weight in arrays[:-1] if with_gradients]

    def floats(tensors: Sequence[Tensor]) -> list[Any]:
        return [library.pointer("float", tensor.data_ptr()) for tensor in tensors]

    step = library.ffi.new("StokerStep *", _describe(library, architecture)[0])
    step.weights, [step.target] = floats(arrays[:-1]), floats(arrays[-1:])
    step.gradients, [step.output] = floats(gradients), floats([output])
    step.inputs = [library.pointer("int16_t", side.data_ptr()) for side in inputs]
    step.size, step.power = batch.size, power
    step.threads = min(
        threads_for(batch.stm.numel() * architecture.hidden),
        max(1, batch.size // _POSITIONS_FOR_A_THREAD),
    )
    step.workspace = library.pointer(
        "void", _workspace(library.c.stoker_step_workspace_bytes(step))
    )
    loss = _run(library, step, with_gradients) / max(batch.size, 1)
    return Result(output, output.new_tensor(loss), gradients)


def _run(library: native.Library, step: Any, with_gradients: bool) -> float:
    c, losses = library.c, library.ffi.new("double[]", step.threads)
    native.run_in_threads(lambda thread: c.stoker_step_pack(step, thread), step.threads)
    invalid = native.run_in_threads(
        lambda thread: c.stoker_step_run(step, thread, losses + thread), step.threads
    )
    if max(invalid) >= 0:
        raise DataError(
            f"Position {max(invalid)} of the batch is not valid. Expected the same number of "
            f"inputs from 0 to {INPUTS - 1} for stm and for nstm, and then only -1."
        )
    if with_gradients:
        native.run_in_threads(lambda thread: c.stoker_step_unpack(step, thread), step.threads)
    return float(sum(losses))


def _shapes(architecture: Architecture) -> list[tuple[int, ...]]:
    hidden, heads = architecture.hidden, architecture.output_buckets
    rows = INPUTS * architecture.input_buckets
    return [(rows, hidden), (hidden,), (heads, architecture.widths[0]), (heads,)]


@lru_cache(maxsize=16)
def _describe(library: native.Library, architecture: Architecture) -> Any:
    """A step with only the architecture filled in."""
    step = library.ffi.new("StokerStep *")
    step.hidden, step.pairwise = architecture.hidden, architecture.pairwise
    step.input_buckets, step.heads = architecture.input_buckets, architecture.output_buckets
    step.activation = FORMS[architecture.activation]
    step.king_offset, step.king_flip = zip(*map(architecture.king_view, range(64)), strict=True)
    step.head_of = [architecture.output_bucket(pieces) for pieces in range(MOST_PIECES + 1)]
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
