"""The fused CPU step with the feature transformer in 16-bit integers: see csrc/nnue/int16."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from stoker import native
from stoker.errors import ConfigError, WeightsError
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.kernels.fused_cpu import (
    MAX_DENSE_WIDTH,
    LossSettings,
    Scratch,
    describe_network,
    invalid_position,
    need_gradients,
    point_to_batch,
    with_gradients,
)
from stoker.nnue.kernels.sparse_cpu import contiguous, float_pointers
from stoker.nnue.model.architecture import Architecture

_INT16_MAX = (1 << 15) - 1

_per_thread = threading.local()


class Int16Inputs(NamedTuple):
    """What a step reads beside the batch. Weights go by their names in a Network."""

    factor: int  # the integer for 1.0
    tables: dict[str, Tensor]  # `input.weight`, and any factoriser and feature sets
    others: dict[str, Tensor]  # `input.bias`, and then each dense layer's weight and bias
    set_indices: Mapping[str, NDArray[np.int32]]  # [size, 2, slots] for each feature set
    added_outputs: Tensor | None = None  # [size]

    @property
    def beside_tables(self) -> list[Tensor]:
        added = [] if self.added_outputs is None else [self.added_outputs]
        return [*self.others.values(), *added]


class TableState(NamedTuple):
    """AdamW's moments of a table, and the range of its weights."""

    exp_avg: Tensor
    exp_avg_sq: Tensor
    limits: tuple[float, float]


class Int16Step:
    """The kernel's memory and phases. Call `pack`, `forward`, `backward`, and then the rest.

    `update` leaves the tables packed, so call `pack` again only if something else changes them.
    """

    def __init__(self, architecture: Architecture, factor: int) -> None:
        self.library, self.architecture, self.factor = native.load(), architecture, factor
        self._kernel = kernel = self.library.ffi.new("StokerInt16Step *")
        kernel.factor, kernel.step.divisor = factor, 1
        kernel.set_count = len(architecture.feature_sets)
        describe_network(kernel.step, architecture)
        for layer, sizes in zip(kernel.step.dense, architecture.dense_sizes, strict=False):
            layer.inputs, layer.outputs = sizes
        self._tables = {"input.weight": kernel.pieces, "factoriser": kernel.factoriser}
        for described, (name, each) in zip(
            kernel.sets, architecture.feature_sets.items(), strict=False
        ):
            described.table.rows, described.slots = each.size, each.max_active
            described.repeats = each.max_active if name.startswith("custom") else 1
            self._tables[f"features.{name}"] = described.table
        self._is_used = np.zeros(self.library.c.stoker_int16_rows(kernel), np.uint8)
        kernel.is_used = self.library.pointer("uint8_t", self._is_used.ctypes.data)
        self._packed, self._scratch = Scratch(), Scratch()
        self._inputs = Int16Inputs(factor, {}, {}, {})
        self._borrowed: dict[str, Sequence[object]] = {}  # what C has pointers into
        self._of_outputs: list[Tensor] = []

    def workspace_bytes(self, size: int) -> int:
        """To train on a batch of `size` positions."""
        kernel = self._kernel
        kernel.step.size, kernel.step.threads, kernel.training = size, 1, True
        kernel.step.depth = self._depth(l1=0.0)
        return int(self.library.c.stoker_int16_workspace_bytes(kernel))

    def pack(self, tables: Mapping[str, Tensor]) -> None:
        """Round the tables, which `update` will change in place if they are contiguous."""
        kernel, c = self._kernel, self.library.c
        self._borrowed["tables"] = weights = [contiguous(each.detach()) for each in tables.values()]
        kernel.factoriser.rows = 0
        for name, weight in zip(tables, weights, strict=True):
            self._tables[name].rows = len(weight)
            (self._tables[name].weight,) = float_pointers(self.library, weight)
        address = self._packed.address(c.stoker_int16_packed_bytes(kernel))
        kernel.packed = self.library.pointer("int16_t", address)
        self._make_room()
        self._run(c.PHASE_PACK)

    def forward(
        self, inputs: Int16Inputs, batch: SparseBatch, settings: LossSettings, *, training: bool
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the mean loss."""
        kernel, c = self._kernel, self.library.c
        self._inputs, kernel.training = inputs, training
        kernel.step.depth = self._depth(settings.l1)
        output, *self._borrowed["batch"] = point_to_batch(
            self.library, kernel.step, batch, settings
        )
        self._point_to_inputs(inputs, training)
        self._make_room()
        self._run(c.PHASE_PREPARE)
        self._check_range()
        self._run(c.PHASE_FORWARD)
        loss_sum = self.library.ffi.new("double *")
        if (invalid := c.stoker_int16_summarise(kernel, loss_sum)) >= 0:
            raise invalid_position(invalid)
        return output, output.new_tensor(loss_sum[0] / max(batch.size, 1))

    def backward(self, *, across_ranks: bool = False) -> None:
        """Across ranks, the tables and the bias get the gradient of all ranks' positions."""
        kernel, c = self._kernel, self.library.c
        if across_ranks:
            self._join_summaries()
        self._run(c.PHASE_BACKWARD)
        if kernel.step.threads > 1:
            self._run(c.PHASE_MERGE)
        if across_ranks:
            memory = self.library.ffi.buffer(kernel.sums, 4 * kernel.sum_count)
            dist.all_reduce(torch.frombuffer(memory, dtype=torch.int32))

    def table_gradients(self) -> list[Tensor]:
        of_tables = {name: each.new_empty(each.shape) for name, each in self._inputs.tables.items()}
        for name, gradient in of_tables.items():
            (self._tables[name].gradient,) = float_pointers(self.library, gradient)
        self._run(self.library.c.PHASE_UNPACK_TABLES)
        return list(of_tables.values())

    def other_gradients(self) -> list[Tensor]:
        """Those of `inputs.beside_tables`."""
        kernel = self._kernel
        gradients = [each.new_empty(each.shape) for each in self._inputs.others.values()]
        kernel.step.gradients.transformer_bias, *dense = float_pointers(self.library, *gradients)
        for layer, weight, bias in zip(kernel.layers, dense[::2], dense[1::2], strict=False):
            layer.weight_gradient, layer.bias_gradient = weight, bias
        self._run(self.library.c.PHASE_UNPACK_LAYERS)
        return gradients + [each / max(kernel.step.size, 1) for each in self._of_outputs]

    def update(self, states: Mapping[str, TableState], group: Mapping[str, Any], step: int) -> None:
        """Take AdamW's `step`th step on the tables, and clip them."""
        for name, state in states.items():
            table = self._tables[name]
            table.exp_avg, table.exp_avg_sq = float_pointers(self.library, *state[:2])
            table.low, table.high = state.limits
        lr, (beta1, beta2) = group["lr"], group["betas"]
        self._kernel.adamw = {
            "decay": 1 - lr * group["weight_decay"],
            "beta1": beta1,
            "beta2": beta2,
            "share1": 1 - beta1,
            "share2": 1 - beta2,
            "step_size": lr / (1 - beta1**step),
            "correction": 1 / math.sqrt(1 - beta2**step),
            "eps": group["eps"],
        }
        self._run(self.library.c.PHASE_UPDATE)

    def _join_summaries(self) -> None:
        """One message: the maximum of flags is their union, and of zeros and a summary that one."""
        library, summary = self.library, self._kernel.summary
        own = np.frombuffer(
            library.ffi.buffer(library.ffi.addressof(summary)), library.dtype("StokerSummary")
        )
        by_rank = np.zeros(dist.get_world_size(), own.dtype)
        by_rank[dist.get_rank()] = own[0]
        message = np.concatenate([by_rank.view(np.uint8), self._is_used])
        dist.all_reduce(torch.from_numpy(message), dist.ReduceOp.MAX)
        joined, self._is_used[:] = np.split(message, [by_rank.nbytes])
        for field, join in ("positions", np.sum), ("most_terms", np.sum), ("largest_norm", np.max):
            own[field] = join(joined.view(own.dtype)[field], axis=0)

    def _depth(self, l1: float) -> int:
        """An output layer that is the whole head takes a shorter way, which has no penalty."""
        return len(self.architecture.dense_sizes) if self.architecture.layers or l1 else 0

    def _point_to_inputs(self, inputs: Int16Inputs, training: bool) -> None:
        kernel, library = self._kernel, self.library
        others = [contiguous(each.detach()) for each in inputs.others.values()]
        kernel.step.weights.transformer_bias, *dense = float_pointers(library, *others)
        for layer, weight, bias in zip(kernel.layers, dense[::2], dense[1::2], strict=False):
            layer.weight, layer.bias = weight, bias
        indices = [np.ascontiguousarray(each) for each in inputs.set_indices.values()]
        for described, listed in zip(kernel.sets, indices, strict=False):
            described.slots = listed.shape[2]
            described.indices = library.pointer("int32_t", listed.ctypes.data)
        added = [] if inputs.added_outputs is None else [contiguous(inputs.added_outputs.detach())]
        self._of_outputs = [torch.empty_like(each) for each in added if training]
        null = [library.ffi.NULL]
        (kernel.step.added_outputs,) = float_pointers(library, *added) or null
        (kernel.step.output_gradients,) = float_pointers(library, *self._of_outputs) or null
        self._borrowed["inputs"] = [*others, *indices, *added]

    def _make_room(self) -> None:
        step = self._kernel.step
        step.threads = torch.get_num_threads()
        address = self._scratch.address(self.library.c.stoker_int16_workspace_bytes(self._kernel))
        step.workspace = self.library.pointer("void", address)

    def _run(self, phase: int) -> None:
        c, kernel = self.library.c, self._kernel
        c.stoker_int16_begin(kernel, phase)
        native.share_work(c.stoker_int16_work, kernel, kernel.step.threads)

    def _check_range(self) -> None:
        kernel = self._kernel
        if max(kernel.largest_piece, kernel.largest_in_sets, kernel.largest_bias) > _INT16_MAX:
            raise WeightsError(
                "The feature transformer has a weight that is not finite, or is beyond "
                f"±{_INT16_MAX / self.factor:.4g}, so that times {self.factor} it doesn't fit 16 "
                "bits. Clip the weights, lower the learning rate, or use float32 arithmetic."
            )


def why_not_int16(architecture: Architecture, *, has_custom_head: bool) -> str | None:
    if not architecture.form.clipped:
        return f"it needs a clipped activation, crelu or screlu, and not {architecture.activation}"
    if has_custom_head:
        return "a custom head runs in PyTorch, and not in the fused kernel"
    if max(architecture.widths[1:]) > MAX_DENSE_WIDTH:
        return f"the fused kernel takes layers up to {MAX_DENSE_WIDTH} wide"
    return None


def check_int16(architecture: Architecture, factor: int, *, has_custom_head: bool) -> None:
    if type(factor) is not int or not 1 <= factor <= _INT16_MAX:
        raise ConfigError(
            f"int16_factor must be a whole number from 1 to {_INT16_MAX}, not {factor!r}."
        )
    if reason := why_not_int16(architecture, has_custom_head=has_custom_head):
        raise ConfigError(f"This network can't be trained in int16: {reason}.")


def int16_results(
    architecture: Architecture, inputs: Int16Inputs, batch: SparseBatch, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """The outputs, and the mean loss, from which autograd can go back to `inputs`."""
    if torch.compiler.is_compiling():  # which can't trace work on addresses
        untraced: Callable[..., tuple[Tensor, Tensor]] = torch.compiler.disable(int16_results)
        return untraced(architecture, inputs, batch, settings)
    tensors = [*inputs.tables.values(), *inputs.beside_tables]
    step, training = _reused_step(architecture, inputs.factor), need_gradients(tensors)
    step.pack(inputs.tables)
    output, loss = step.forward(inputs, batch, settings, training=training)
    if training:
        step.backward()
        loss = with_gradients(loss, tensors, step.table_gradients() + step.other_gradients())
    return output, loss


def _reused_step(architecture: Architecture, factor: int) -> Int16Step:
    """This thread's latest, if it is of the same kind, since fresh memory is slow to touch."""
    step: Int16Step | None = getattr(_per_thread, "step", None)
    kind = native.load(), architecture, factor
    if step is None or (step.library, step.architecture, step.factor) != kind:
        step = _per_thread.step = Int16Step(architecture, factor)
    return step
