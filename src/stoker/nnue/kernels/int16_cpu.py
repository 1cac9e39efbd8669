"""The fused CPU step with the feature transformer in 16-bit integers: see csrc/nnue/int16."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker import native
from stoker.collectives import RankSums, from_each_rank
from stoker.errors import ConfigError, WeightsError
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.data.decode import c_enum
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
from stoker.nnue.model.feature_sets import threat_table, threat_targets

_INT16_MAX = (1 << 15) - 1

_per_thread = threading.local()


class Int16Inputs(NamedTuple):
    """What a step reads beside the batch and the parameters."""

    custom_indices: Sequence[NDArray[np.int32]] = ()  # [size, 2, slots] for each custom feature set
    added_outputs: Tensor | None = None  # [size]


class Int16Step:
    """The kernel's memory and phases. Call `bind`, `pack`, `forward` and `backward` first.

    `update` leaves the tables packed, so call `pack` again only if something else changes them.
    Parameters go by their names in a Network, and are all of them but the PSQT.
    """

    def __init__(self, architecture: Architecture, factor: int) -> None:
        check_int16(architecture, factor, has_custom_head=False)
        self.library, self.architecture, self.factor = native.load(), architecture, factor
        self._kernel = kernel = self.library.ffi.new("StokerInt16Step *")
        kernel.factor, kernel.step.divisor = factor, 1
        describe_network(kernel.step, architecture)
        self._tables = {"input.weight": kernel.pieces, "factoriser": kernel.factoriser}
        self._custom_sets: list[Any] = []
        self._describe_feature_sets()
        self._others = {"input.bias": kernel.bias}
        for depth, sizes in enumerate(architecture.dense_sizes):
            kernel.step.dense[depth].inputs, kernel.step.dense[depth].outputs = sizes
            self._others[f"layers.{depth}.weight"] = kernel.weights[depth]
            self._others[f"layers.{depth}.bias"] = kernel.biases[depth]

        flags = np.zeros((2, self.library.c.stoker_int16_rows(kernel)), np.uint8)
        self._is_used, self._has_no_moments = flags
        kernel.is_used, kernel.has_no_moments = (
            self.library.pointer("uint8_t", each.ctypes.data) for each in flags
        )
        self._packed, self._scratch = Scratch(), Scratch()
        self._rank_sums = RankSums()
        self._weights: dict[str, Tensor] = {}
        self._borrowed: dict[str, Sequence[object]] = {}  # what else C has pointers into
        self._of_others = self.of_outputs = torch.empty(0)
        self.other_gradients: dict[str, Tensor] = {}  # which `backward` overwrites

    @property
    def positions(self) -> int:
        """Of the last batch: after `backward` across ranks, those of all ranks."""
        return int(self._kernel.summary.positions)

    def workspace_bytes(self, size: int) -> int:
        """To train on a batch of `size` positions."""
        kernel = self._kernel
        kernel.step.size, kernel.step.threads, kernel.training = size, 1, True
        kernel.step.depth = self._depth(l1=0.0)
        return int(self.library.c.stoker_int16_workspace_bytes(kernel))

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        """Take the parameters, which `update` will change in place if they are contiguous."""
        self._weights = {name: contiguous(each.detach()) for name, each in weights.items()}
        self._kernel.factoriser.size = 0
        for name, weight in self._weights.items():
            described = self._parameter(name)
            described.size, (described.weight,) = weight.numel(), self._pointers(weight)
        sizes = [weights[name].numel() for name in self._others]
        self._of_others = weights["input.bias"].new_empty(sum(sizes))
        parts = zip(self._others, self._of_others.split(sizes), strict=True)
        self.other_gradients = {name: part.view(weights[name].shape) for name, part in parts}
        for name, gradient in self.other_gradients.items():
            (self._others[name].gradient,) = self._pointers(gradient)

    def bind_optimizer(self, name: str, moments: Sequence[Tensor], limits: Sequence[float]) -> None:
        """Take AdamW's contiguous moments of a parameter, and its lowest and highest weight."""
        described, self._borrowed[name] = self._parameter(name), moments
        described.exp_avg, described.exp_avg_sq = self._pointers(*moments)
        described.low, described.high = limits
        self._has_no_moments[:] = False

    def pack(self) -> None:
        c = self.library.c
        address = self._packed.address(c.stoker_int16_packed_bytes(self._kernel))
        self._kernel.packed = self.library.pointer("int16_t", address)
        self._make_room()
        self._run(c.PHASE_PACK)

    def forward(
        self, batch: SparseBatch, inputs: Int16Inputs, settings: LossSettings, *, training: bool
    ) -> tuple[Tensor, float]:
        """The outputs and the mean loss."""
        kernel, c = self._kernel, self.library.c
        kernel.training, kernel.step.depth = training, self._depth(settings.l1)
        self._borrowed["batch"] = tensors = point_to_batch(
            self.library, kernel.step, batch, settings
        )
        self._point_to_inputs(inputs)
        self._make_room()
        self._run(c.PHASE_PREPARE)
        self._check_range()
        self._run(c.PHASE_FORWARD)
        loss_sum = self.library.ffi.new("double *")
        if (invalid := c.stoker_int16_summarise(kernel, loss_sum)) >= 0:
            self._refuse(batch, invalid)
        return tensors[0], loss_sum[0] / max(batch.size, 1)

    def backward(self, *, across_ranks: bool = False) -> None:
        """Across ranks, the parameters get the gradient of the mean over all ranks' positions.

        `of_outputs` is that of this rank's summed loss, for the added outputs.
        """
        kernel, c = self._kernel, self.library.c
        if across_ranks:
            self._join_summaries()
        c.stoker_int16_place_rows(kernel)
        if kernel.set_count:
            self._run(c.PHASE_LIST_SETS)
        self._run(c.PHASE_BACKWARD)
        if kernel.step.threads > 1:
            self._run(c.PHASE_MERGE)
        if across_ranks:
            buffer = self.library.ffi.buffer
            self._rank_sums.add(
                np.frombuffer(buffer(kernel.sums, 4 * kernel.sum_count), np.int32),
                np.frombuffer(buffer(kernel.output_sums, 8 * kernel.output_sum_count), np.int64),
            )
        self._run(c.PHASE_UNPACK_LAYERS)
        if across_ranks and kernel.step.depth:  # the bias comes first, and is among the integers
            self._rank_sums.add(self._of_others.numpy()[self.architecture.hidden :])

    def gradients(self) -> dict[str, Tensor]:
        """New tensors, for all parameters."""
        found = {}
        for name in self._weights.keys() & self._tables.keys():
            found[name] = torch.empty_like(self._weights[name])
            (self._tables[name].gradient,) = self._pointers(found[name])
        self._run(self.library.c.PHASE_UNPACK_TABLES)
        return found | {name: each.clone() for name, each in self.other_gradients.items()}

    def update(self, group: Mapping[str, Any], step: int) -> None:
        """Take AdamW's `step`th step with the options of a parameter group, and clip."""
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

    def _describe_feature_sets(self) -> None:
        kernel, architecture = self._kernel, self.architecture
        kernel.set_count = len(architecture.feature_sets)
        for number, (name, each) in enumerate(architecture.feature_sets.items()):
            described = kernel.sets[number]
            described.rows, described.slots = each.size, each.max_active
            self._tables[f"features.{name}"] = described.table
            described.kind = c_enum("set", "given" if name.startswith("custom") else name)
            if name == "threats":
                described.targets = threat_targets(threat_table(architecture.threats or ()))
            elif name.startswith("custom"):
                self._custom_sets.append(described)

    def _parameter(self, name: str) -> Any:
        return self._tables[name] if name in self._tables else self._others[name]

    def _pointers(self, *tensors: Tensor) -> list[Any]:
        return float_pointers(self.library, *tensors)

    def _depth(self, l1: float) -> int:
        """An output layer that is the whole head takes a shorter way, which has no penalty."""
        return len(self.architecture.layers) + 1 if self.architecture.layers or l1 else 0

    def _point_to_inputs(self, inputs: Int16Inputs) -> None:
        step = self._kernel.step
        self._borrowed["indices"] = indices = list(map(np.ascontiguousarray, inputs.custom_indices))
        for described, listed in zip(self._custom_sets, indices, strict=True):
            described.slots = listed.shape[2]
            described.indices = self.library.pointer("int32_t", listed.ctypes.data)
        step.added_outputs = step.output_gradients = self.library.ffi.NULL
        if inputs.added_outputs is not None:
            added = contiguous(inputs.added_outputs.detach())
            self._borrowed["outputs"], self.of_outputs = [added], torch.empty_like(added)
            step.added_outputs, step.output_gradients = self._pointers(added, self.of_outputs)

    def _join_summaries(self) -> None:
        library = self.library
        memory = library.ffi.buffer(library.ffi.addressof(self._kernel.summary))
        own = np.frombuffer(memory, library.dtype("StokerSummary"))
        messages = from_each_rank(np.concatenate([own.view(np.uint8), self._is_used]))
        summaries = messages[:, : own.nbytes].copy().view(own.dtype)
        messages[:, own.nbytes :].max(axis=0, out=self._is_used)
        own["positions"] = summaries["positions"].sum()
        own["most_terms"] = summaries["most_terms"].sum()
        own["largest_norm"] = summaries["largest_norm"].max(axis=0)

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

    def _refuse(self, batch: SparseBatch, position: int) -> NoReturn:
        """The feature sets raise their own error if the position has too many of their features."""
        self.architecture.feature_set_indices(np.stack([batch.stm[position], batch.nstm[position]]))
        raise invalid_position(position)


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
    architecture: Architecture,
    factor: int,
    weights: Mapping[str, Tensor],
    batch: SparseBatch,
    inputs: Int16Inputs,
    settings: LossSettings,
) -> tuple[Tensor, Tensor]:
    """The outputs, and the mean loss, from which autograd can go back to the tensors given."""
    if torch.compiler.is_compiling():  # which can't trace work on addresses
        untraced: Callable[..., tuple[Tensor, Tensor]] = torch.compiler.disable(int16_results)
        return untraced(architecture, factor, weights, batch, inputs, settings)
    added = [] if inputs.added_outputs is None else [inputs.added_outputs]
    step, tensors = _reused_step(architecture, factor), [*weights.values(), *added]
    step.bind(weights)
    step.pack()
    training = need_gradients(tensors)
    output, loss = step.forward(batch, inputs, settings, training=training)
    if not training:
        return output, output.new_tensor(loss)
    step.backward()
    of_weights, of_added = step.gradients(), [step.of_outputs / max(batch.size, 1) for _ in added]
    gradients = [*(of_weights[name] for name in weights), *of_added]
    return output, with_gradients(output.new_tensor(loss), tensors, gradients)


def _reused_step(architecture: Architecture, factor: int) -> Int16Step:
    """This thread's latest, if it is of the same kind, since fresh memory is slow to touch."""
    step: Int16Step | None = getattr(_per_thread, "step", None)
    kind = native.load(), architecture, factor
    if step is None or (step.library, step.architecture, step.factor) != kind:
        step = _per_thread.step = Int16Step(architecture, factor)
    return step
