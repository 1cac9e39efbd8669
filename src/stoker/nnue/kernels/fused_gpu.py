"""A network's training step on a GPU: the buffers and launches of triton_step.py.

The host never waits. For batches of one size, every launch has the same arguments at every step:
the samples, their targets and AdamW's settings are copied to fixed places on the device. A CUDA
graph could therefore hold the launches, but none is captured.
"""

import math
from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoker.nnue.data.batch import PackedBatch
from stoker.nnue.kernels.fused_cpu import LossSettings
from stoker.nnue.kernels.launch import Launch, Plan, column_tiles, row_groups, sum_rows
from stoker.nnue.kernels.layers_gpu import LayeredHead
from stoker.nnue.model.architecture import Architecture

# Parameters' names in triton_step.py, in the order in which `find_gradients` gives their gradients.
_PARAMETERS = {
    "input.weight": "table",
    "factoriser": "factoriser",
    "input.bias": "bias",
    "layers.0.weight": "output_weight",
    "layers.0.bias": "output_bias",
}
_NO_LIMITS = (-math.inf, math.inf)
_ADAMW_SETTINGS = 8  # which the two limits of each parameter follow


def has_gpu_step(architecture: Architecture) -> bool:
    return not architecture.feature_sets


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
        weights = {name: each.detach() for name, each in parameters.items()}
        table, is_layered = weights["input.weight"], bool(architecture.layers or architecture.psqt)
        names = [name for name in _PARAMETERS if name in weights]
        names = [name for name in names if not (is_layered and name.startswith("layers."))]
        ends = list(accumulate(weights[name].numel() for name in names))
        constants = _constants(architecture, loss, ends[-1], has_factoriser="factoriser" in weights)
        buffers = _buffers(architecture, constants, capacity, table.device)
        self._values: dict[str, Any] = {"factoriser": None} | constants | buffers
        self._values |= {_PARAMETERS[name]: weights[name] for name in names}
        self._values["settings"] = table.new_zeros(_ADAMW_SETTINGS + 2 * len(weights))
        self._merged = torch.empty_like(table) if "factoriser" in weights else None
        self._head = LayeredHead(architecture, weights, self._values) if is_layered else None
        *parts, rest = buffers["gradients"].flatten().tensor_split(ends)
        self.gradients = {n: p.view_as(weights[n]) for n, p in zip(names, parts, strict=True)}
        self.gradients |= self._head.gradients if self._head else {}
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
        for name in self._parameters:
            settings += limits.get(name, _NO_LIMITS)
        with torch.cuda.device_of(self.loss):
            on_host = torch.tensor(settings, dtype=torch.float32, pin_memory=self.loss.is_cuda)
            self._values["settings"].copy_(on_host, non_blocking=True)
            for launch in self._update:
                launch()

    def _plan_backward(self, size: int) -> Plan:
        from stoker.nnue.kernels import triton_step as kernels

        values, head = self._values | {"size": size}, self._head
        groups, buckets = row_groups(size), values["BUCKETS"]
        squares = 64 * (2 * size // kernels.CHUNK.value + buckets)
        plan: Plan = [Launch(kernels.expand, values, groups, warps=8)]
        fill_chunks = Launch(kernels.fill_chunks, values, buckets, warps=8)
        if buckets > 1:
            plan.append(fill_chunks)
        else:  # every perspective's bucket is 0, so its chunk follows from the size
            with torch.cuda.device_of(self.loss):
                fill_chunks()
        plan.append(Launch(kernels.list_entries, values, squares, warps=4))
        plan += self._plan_accumulators(size)
        if head:
            plan += head.plan(size)
        else:
            grid = math.ceil(2 * size / kernels.BLOCK.value), column_tiles(values["HIDDEN"])
            plan.append(Launch(kernels.find_losses, values, groups))
            plan.append(Launch(kernels.find_deltas, values, *grid))
        of_psqt = [values | head.psqt_values()] if head and "psqt.weight" in self.gradients else []
        for table in (values, *of_psqt):
            programs = row_groups(table["TABLE_ROWS"]) + table["DENSE_ROWS"]
            tiles = column_tiles(table["HIDDEN"])
            plan.append(Launch(kernels.sum_entries, table, squares, tiles))
            plan.append(Launch(kernels.find_gradients, table, programs, tiles))
        return plan

    def _plan_accumulators(self, size: int) -> Plan:
        """Any factoriser is added to the table first."""
        values, merged = self._values, self._merged
        rows, table, factoriser = values["rows"][: 2 * size], values["table"], values["factoriser"]
        if merged is None:
            return [sum_rows(rows, table, values["bias"], values["accumulators"])]
        by_bucket, sums = (each.view(-1, *factoriser.shape) for each in (table, merged))
        merge = partial(torch.add, by_bucket, factoriser, out=sums)
        return [merge, sum_rows(rows, merged, values["bias"], values["accumulators"])]

    def _plan_update(self, optimizer: Optimizer) -> list[Launch]:
        """The state stays in the optimizer, as torch's fused AdamW would make it."""
        from stoker.nnue.kernels import triton_step as kernels

        limits, arguments = self._values["settings"][_ADAMW_SETTINGS:].view(-1, 2), {}
        for (name, parameter), own_limits in zip(self._parameters.items(), limits, strict=True):
            state, weight = optimizer.state[parameter], parameter.detach()
            self._steps = int(state.get("step", 0))
            state["step"] = weight.new_full((), self._steps)
            for moment in ("exp_avg", "exp_avg_sq"):
                stored = state[moment] if moment in state else torch.zeros_like(weight)
                state[moment] = stored.contiguous()
            tensors = self.gradients[name], state["exp_avg"], state["exp_avg_sq"], state["step"]
            arguments[name] = weight, *tensors, own_limits, weight.numel()
        of_factoriser, of_table = arguments.pop("factoriser", None), arguments.pop("input.weight")
        values = self._values | {"of_factoriser": of_factoriser, "of_table": of_table}
        values |= {"of_others": tuple(arguments.values()), "OTHERS": len(arguments)}
        largest = max(parameter.numel() for parameter in self._parameters.values())
        sizes = {kernels.update_factoriser: values["SHARED"], kernels.update: largest}
        return [
            Launch(kernel, values, math.ceil(size / kernels.ELEMENTS.value), warps=4)
            for kernel, size in sizes.items()
            if size
        ]


def _constants(
    architecture: Architecture, loss: LossSettings, gradients: int, *, has_factoriser: bool
) -> dict[str, Any]:
    """`find_gradients` gives this many `gradients`, and then the loss, in rows of HIDDEN."""
    hidden, inputs, heads = architecture.hidden, architecture.widths[0], architecture.output_buckets
    features, buckets = architecture.features.num_features, architecture.input_buckets
    table_rows = (buckets + has_factoriser) * features
    return {
        "HIDDEN": hidden,
        "INPUTS": inputs,
        "HEADS": heads,
        "FEATURES": features,
        "BUCKETS": buckets,
        "SHARED": has_factoriser * features * hidden,
        "TABLE_ROWS": table_rows,
        "DENSE_ROWS": math.ceil((gradients + 1) / hidden) - table_rows,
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
