"""A one-layer network's training step on a GPU: the buffers and launches of triton_step.py.

The host never waits. For batches of one size, every launch has the same arguments at every step:
the samples, their targets and AdamW's settings are copied to fixed places on the device. A CUDA
graph could therefore hold the launches, but none is captured.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoker.native.gpu import LAUNCH_OPTIONS
from stoker.nnue.data.batch import PackedBatch
from stoker.nnue.kernels.fused_cpu import LossSettings
from stoker.nnue.model.architecture import Architecture

# Each parameter's name in the kernels, in the order of their gradients and limits there.
_PARAMETERS = {
    "input.weight": "table",
    "factoriser": "factoriser",
    "input.bias": "bias",
    "layers.0.weight": "output_weight",
    "layers.0.bias": "output_bias",
}
_NO_LIMITS = (-math.inf, math.inf)


def has_gpu_step(architecture: Architecture) -> bool:
    return not (architecture.layers or architecture.psqt or architecture.feature_sets)


class Launch:
    """A kernel with fixed arguments, which it takes from `values` by their names.

    After the first call, it skips Triton's search for the binary that suits those arguments.
    """

    def __init__(
        self, kernel: Any, values: Mapping[str, Any], programs: int, tiles: int = 1, warps: int = 1
    ) -> None:
        self.kernel, self._grid, self._warps = kernel, (programs, tiles, 1), warps
        self.arguments = [values[name] for name in kernel.arg_names]
        self._compiled: Callable[..., None] | None = None

    def __call__(self) -> None:
        if self._compiled:
            self._compiled(*self.arguments)
        elif all(self._grid):
            run = self.kernel[self._grid]
            compiled = run(*self.arguments, num_warps=self._warps, **LAUNCH_OPTIONS)
            if compiled is not None:  # the interpreter gives none
                self._compiled = compiled[self._grid]


class GpuStep:
    """`parameters` are a Network's, contiguous in float32. Their memory must not be replaced.

    `backward` takes up to `capacity` positions. It overwrites `loss` and `gradients`.
    """

    def __init__(
        self,
        architecture: Architecture,
        loss: LossSettings,
        parameters: Mapping[str, Tensor],
        capacity: int,
    ) -> None:
        self._parameters = dict(parameters)
        weights = {_PARAMETERS[name]: each.detach() for name, each in parameters.items()}
        constants = _constants(architecture, loss, has_factoriser="factoriser" in weights)
        buffers = _buffers(architecture, constants, capacity, weights["table"].device)
        self._values: dict[str, Any] = {"factoriser": None} | weights | constants | buffers
        self._merged = torch.empty_like(weights["table"]) if "factoriser" in weights else None
        names = [name for name in _PARAMETERS if name in parameters]
        ends = list(accumulate(parameters[name].numel() for name in names))
        *parts, rest = buffers["gradients"].flatten().tensor_split(ends)
        self.gradients = {n: p.view_as(parameters[n]) for n, p in zip(names, parts, strict=True)}
        self.loss = rest[0]
        self._samples, self._backward = buffers["samples"], self._plan_backward(capacity)
        self._update: list[Launch] = []
        self._steps = 0

    def backward(self, batch: PackedBatch) -> None:
        if batch.samples.shape != self._samples.shape:
            self._samples = self._values["samples"].narrow(0, 0, batch.size)
            self._backward = self._plan_backward(batch.size)
        with torch.cuda.device_of(self.loss):
            self._samples.copy_(batch.samples, non_blocking=True)
            for launch in self._backward:
                launch()

    def update(self, optimizer: Optimizer, limits: Mapping[str, tuple[float, float]]) -> None:
        """`optimizer.step()` for torch's AdamW with `gradients`, and then `Network.clip_weights`.

        From the first call on, nothing else may step the optimizer or load a state into it.
        """
        self._update = self._update or self._plan_update(optimizer)
        self._steps += 1
        settings = _adamw_settings(optimizer.param_groups[0], self._steps)
        for name in _PARAMETERS:
            settings += limits.get(name, _NO_LIMITS)
        with torch.cuda.device_of(self.loss):
            on_host = torch.tensor(settings, dtype=torch.float32, pin_memory=self.loss.is_cuda)
            self._values["settings"].copy_(on_host, non_blocking=True)
            for launch in self._update:
                launch()

    def _plan_backward(self, size: int) -> list[Callable[[], object]]:
        from stoker.nnue.kernels import triton_step as kernels
        from stoker.nnue.kernels.triton_kernels import COLUMNS, ROWS

        values, rows = self._values | {"size": size}, ROWS.value
        buckets, tiles = values["BUCKETS"], math.ceil(values["HIDDEN"] / COLUMNS.value)
        groups, blocks = math.ceil(size / rows), math.ceil(2 * size / kernels.BLOCK.value)
        squares = 64 * (2 * size // kernels.CHUNK.value + buckets)
        of_gradients = values["TABLE_ROWS"] // rows + values["DENSE_ROWS"]
        plan: list[Callable[[], object]] = [Launch(kernels.expand, values, groups, warps=4)]
        fill_chunks = Launch(kernels.fill_chunks, values, buckets, warps=8)
        if buckets > 1:
            plan.append(fill_chunks)
        else:  # every perspective's bucket is 0, so its chunk follows from the size
            with torch.cuda.device_of(self.loss):
                fill_chunks()
        return [
            *plan,
            Launch(kernels.list_entries, values, squares, warps=4),
            *self._plan_accumulators(math.ceil(2 * size / rows), tiles, size),
            Launch(kernels.find_losses, values, groups),
            Launch(kernels.find_deltas, values, blocks, tiles),
            Launch(kernels.sum_entries, values, squares, tiles),
            Launch(kernels.find_gradients, values, of_gradients, tiles),
        ]

    def _plan_accumulators(self, groups: int, tiles: int, size: int) -> list[Callable[[], object]]:
        """SparseLinear's kernel with no activation, after any factoriser is added to the table."""
        from stoker.nnue.kernels.triton_kernels import forward

        values, merged = self._values, self._merged
        table, factoriser = values["table"], values["factoriser"]
        arguments = {
            "indices": values["rows"],
            "weight": table if merged is None else merged,
            "bias": values["bias"],
            "output": values["accumulators"],
            "size": 2 * size,
            "slots": values["rows"].shape[1],
            "features": len(table),
            "width": values["HIDDEN"],
            "floor": -math.inf,
            "ceiling": math.inf,
            "squared": 0,
        }
        launch = Launch(forward, arguments, groups, tiles)
        if merged is None:
            return [launch]
        by_bucket, sums = (each.view(-1, *factoriser.shape) for each in (table, merged))
        return [partial(torch.add, by_bucket, factoriser, out=sums), launch]

    def _plan_update(self, optimizer: Optimizer) -> list[Launch]:
        """The state stays in the optimizer, as torch's fused AdamW would make it."""
        from stoker.nnue.kernels import triton_step as kernels

        values = dict(self._values)
        for name, parameter in self._parameters.items():
            state, weight = optimizer.state[parameter], values[_PARAMETERS[name]]
            self._steps = int(state.get("step", 0))
            state["step"] = weight.new_full((), self._steps)
            for moment in ("exp_avg", "exp_avg_sq"):
                stored = state[moment] if moment in state else torch.zeros_like(weight)
                state[moment] = stored.contiguous()
            tensors = self.gradients[name], state["exp_avg"], state["exp_avg_sq"], state["step"]
            values[f"of_{_PARAMETERS[name]}"] = weight, *tensors
        sizes = {kernels.update_factoriser: values["SHARED"], kernels.update: values["TABLE"]}
        return [
            Launch(kernel, values, math.ceil(size / kernels.ELEMENTS.value), warps=4)
            for kernel, size in sizes.items()
            if size
        ]


def _constants(
    architecture: Architecture, loss: LossSettings, *, has_factoriser: bool
) -> dict[str, Any]:
    hidden, inputs, heads = architecture.hidden, architecture.widths[0], architecture.output_buckets
    features, buckets = architecture.features.num_features, architecture.input_buckets
    return {
        "HIDDEN": hidden,
        "INPUTS": inputs,
        "HEADS": heads,
        "FEATURES": features,
        "BUCKETS": buckets,
        "TABLE": buckets * features * hidden,
        "SHARED": has_factoriser * features * hidden,
        "TABLE_ROWS": (buckets + has_factoriser) * features,
        "DENSE_ROWS": math.ceil((hidden + heads * inputs + heads + 1) / hidden),
        "CLIPPED": architecture.form.clipped,
        "SQUARED": architecture.form.squared,
        "L1": float(loss.l1),
        "POWER": float(loss.power),
        "OFFSET": float(loss.win_rate[0]),
        "SCALING": float(loss.win_rate[1]),
    }


def _buffers(
    architecture: Architecture, constants: Mapping[str, Any], capacity: int, device: torch.device
) -> dict[str, Tensor]:
    from stoker.nnue.kernels import triton_step as kernels

    hidden, buckets, dense_rows = (constants[name] for name in ("HIDDEN", "BUCKETS", "DENSE_ROWS"))
    perspectives, chunk = 2 * capacity, kernels.CHUNK.value
    chunks, blocks = perspectives // chunk + buckets, math.ceil(perspectives / kernels.BLOCK.value)
    integers = partial(torch.zeros, dtype=torch.int32, device=device)
    floats = partial(torch.zeros, dtype=torch.float32, device=device)
    table = partial(torch.tensor, dtype=torch.int32, device=device)
    return {
        "king_table": table(architecture.features.king_table),
        "head_table": table(architecture.head_table),
        "samples": integers(capacity, kernels.WORDS.value),
        "rows": integers(perspectives, kernels.SLOTS.value),
        "boards": integers(perspectives, 64, dtype=torch.int8),
        "buckets": integers(perspectives),
        "heads": integers(capacity),
        "members": integers(chunks, chunk),
        "first_chunks": integers(buckets + 1),
        "entries": integers(chunks, 64, chunk),
        "counts": integers(chunks, 64, kernels.PIECES.value),
        "accumulators": floats(perspectives, hidden),
        "losses": floats(capacity),
        "slopes": floats(capacity),
        "deltas": floats(perspectives, hidden),
        "block_sums": floats(blocks, dense_rows, hidden),
        "chunk_sums": floats(chunks, constants["FEATURES"], hidden),
        "gradients": floats(constants["TABLE_ROWS"] + dense_rows, hidden),
        "settings": floats(kernels.LIMITS.value + 2 * len(_PARAMETERS)),
    }


def _adamw_settings(group: Mapping[str, Any], step: int) -> list[float]:
    """What `_adamw` in triton_step.py reads, worked out in float64."""
    lr, (first, second) = group["lr"], group["betas"]
    return [
        step,
        1 - first,
        second,
        1 - second,
        1 / math.sqrt(1 - second**step),
        group["eps"],
        lr * group["weight_decay"],
        lr / (1 - first**step),
    ]
