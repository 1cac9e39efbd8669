"""The fused GPU step's head if it has further layers or a PSQT: its buffers and its launches.

torch's matrix products run between the kernels of triton_layers.py. They write into these buffers,
so autocast leaves them in float32.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from stoker.nnue.kernels.launch import Launch, Plan, column_tiles, row_groups, sum_rows
from stoker.nnue.model.architecture import ACTIVATIONS, Activation, Architecture


class _Layer(NamedTuple):
    """A dense layer's buffers, each with a row for each position."""

    inputs: Tensor  # and from the end of the layer's backward pass, their gradient
    derivatives: Tensor  # of the activation that gave each input
    outputs: Tensor  # of all output buckets
    of_outputs: Tensor


class LayeredHead:
    """From the step's accumulators to its deltas. The launches overwrite `gradients`.

    `values` are the step's buffers and constants, by their names in the kernels.
    """

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Tensor], values: Mapping[str, Any]
    ) -> None:
        self._architecture, self._weights = architecture, weights
        own = [name for name in weights if name.startswith(("layers.", "psqt."))]
        self.gradients = {name: torch.zeros_like(weights[name]) for name in own}
        floats, capacity = values["losses"].new_zeros, len(values["losses"])
        heads, self._layers = architecture.output_buckets, []
        for depth, (inputs, outputs) in enumerate(architecture.dense_sizes):
            widths = inputs, inputs if depth else 0, heads * outputs, heads * outputs
            self._layers.append(_Layer(*(floats(capacity, width) for width in widths)))
        self._ones, self._psqt_bias = floats(capacity) + 1, floats(heads)
        psqt_shapes = {
            "psqt_sums": (2 * capacity, heads),
            "psqt_deltas": (2 * capacity, heads),
            "psqt_chunk_sums": (*values["chunk_sums"].shape[:2], heads),
        }
        self._values = {**values, "penalties": floats(capacity)} | {
            name: floats(shape) if architecture.psqt else None
            for name, shape in psqt_shapes.items()
        }

    def plan(self, size: int) -> Plan:
        layers = [_Layer(*(buffer[:size] for buffer in layer)) for layer in self._layers]
        values = self._values | {"size": size}
        return [
            *self._plan_forward(layers, values),
            *self._plan_losses(layers, values),
            *self._plan_backward(layers, values),
        ]

    def psqt_values(self) -> dict[str, Any]:
        """With these in place of the step's, the feature transformer's kernels serve the PSQT."""
        gradients = self.gradients["psqt.weight"]
        return {
            "deltas": self._values["psqt_deltas"],
            "chunk_sums": self._values["psqt_chunk_sums"],
            "gradients": gradients,
            "HIDDEN": gradients.shape[1],
            "TABLE_ROWS": len(gradients),
            "DENSE_ROWS": 0,
        }

    def _plan_forward(self, layers: list[_Layer], values: dict[str, Any]) -> Plan:
        from stoker.nnue.kernels import triton_layers as kernels

        groups, skip = row_groups(values["size"]), self._architecture.skip
        first = values | {"inputs": layers[0].inputs}
        plan: Plan = [Launch(kernels.activate_accumulators, first, groups)]
        for depth, layer in enumerate(layers):
            if layer is layers[-1] and skip in ("add", "concat"):
                join = Tensor.add_ if skip == "add" else Tensor.copy_
                plan.append(partial(join, _skipped(layers), layers[1].inputs))
            weight, bias = (self._weights[f"layers.{depth}.{part}"] for part in ("weight", "bias"))
            plan.append(partial(torch.addmm, bias, layer.inputs, weight.T, out=layer.outputs))
            if layer is layers[-1]:
                break
            following, shape = layers[depth + 1], self._activation_shape(depth)
            for part, name in enumerate(self._architecture.activations[depth].split("+")):
                buffers = {
                    "outputs": layer.outputs,
                    "inputs": following.inputs[:, part * shape["WIDTH"] :],
                    "derivatives": following.derivatives[:, part * shape["WIDTH"] :],
                }
                arguments, tiles = (
                    values | shape | _form(name) | buffers,
                    column_tiles(shape["WIDTH"]),
                )
                plan.append(Launch(kernels.activate_layer, arguments, groups, tiles))
        return plan

    def _plan_losses(self, layers: list[_Layer], values: dict[str, Any]) -> Plan:
        from stoker.nnue.kernels import triton_layers as kernels

        architecture, size = self._architecture, values["size"]
        arguments = values | {
            "outputs": layers[-1].outputs,
            "of_outputs": layers[-1].of_outputs,
            "first_outputs": layers[0].outputs if architecture.skip == "neuron" else None,
            "FIRST_OUTPUTS": architecture.dense_sizes[0][1],
        }
        find_losses = Launch(kernels.find_head_losses, arguments, row_groups(size))
        if not architecture.psqt:
            return [find_losses]
        rows, table = values["rows"][: 2 * size], self._weights["psqt.weight"]
        return [sum_rows(rows, table, self._psqt_bias, values["psqt_sums"]), find_losses]

    def _plan_backward(self, layers: list[_Layer], values: dict[str, Any]) -> Plan:
        from stoker.nnue.kernels import triton_layers as kernels
        from stoker.nnue.kernels import triton_step

        size, plan = values["size"], Plan()
        as_mean = {"beta": 0, "alpha": 1 / max(size, 1)}
        for depth, layer in reversed(list(enumerate(layers))):
            weight, bias = (f"layers.{depth}.{part}" for part in ("weight", "bias"))
            by_output = layer.of_outputs.T
            plan += [
                partial(self.gradients[weight].addmm_, by_output, layer.inputs, **as_mean),
                partial(self.gradients[bias].addmv_, by_output, self._ones[:size], **as_mean),
                partial(torch.mm, layer.of_outputs, self._weights[weight], out=layer.inputs),
            ]
            if depth == 1 and self._architecture.skip in ("add", "concat"):
                plan.append(partial(layer.inputs.add_, _skipped(layers)))
            if depth:
                earlier = layers[depth - 1].of_outputs
                arguments = values | self._activation_shape(depth - 1)
                arguments |= {"of_inputs": layer.inputs, "derivatives": layer.derivatives}
                arguments |= {"of_outputs": earlier}
                grid = row_groups(size), column_tiles(earlier.shape[1])
                plan.append(Launch(kernels.find_layer_deltas, arguments, *grid))
        grid = math.ceil(2 * size / triton_step.BLOCK.value), column_tiles(values["HIDDEN"])
        first = values | {"of_inputs": layers[0].inputs}
        return [*plan, Launch(kernels.find_input_deltas, first, *grid)]

    def _activation_shape(self, depth: int) -> dict[str, int]:
        """Of the activation that follows a layer."""
        architecture = self._architecture
        return {
            "OUTPUTS": architecture.dense_sizes[depth][1],
            "WIDTH": architecture.layers[depth],
            "STRIDE": architecture.dense_sizes[depth + 1][0],
            "PARTS": len(architecture.activations[depth].split("+")),
        }


def _skipped(layers: list[_Layer]) -> Tensor:
    """The last layer's inputs that `skip: add` or `concat` takes from the second layer's."""
    return layers[-1].inputs[:, -layers[1].inputs.shape[1] :]


def _form(activation: str) -> dict[str, Any]:
    if activation == "csrelu":
        return {"FLOOR": -1.0, "CEILING": 1.0, "SQUARED": True}
    ceiling, squared = ACTIVATIONS[cast(Activation, activation)]
    return {"FLOOR": 0.0, "CEILING": ceiling, "SQUARED": squared}
