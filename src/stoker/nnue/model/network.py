"""`Network`: a feature transformer and a head, as an ordinary torch module."""

import math
from collections.abc import Sequence
from itertools import pairwise as consecutive
from typing import cast

import torch
from torch import Tensor, nn

from stoker.errors import ConfigError
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.kernels.fused_cpu import can_fuse, fused_loss, fused_output, need_gradients
from stoker.nnue.kernels.reference import activate, position_losses
from stoker.nnue.kernels.sparse_cpu import is_native
from stoker.nnue.model.architecture import Activation, Architecture
from stoker.nnue.model.sparse_linear import SparseLinear, call_with_weight, fresh_weights
from stoker.weights import VarBuilder, linear


class Network(nn.Module):
    """`(768 x king buckets -> hidden) x 2 -> layers... -> 1`. See Architecture for the settings.

    `input` is the feature transformer, and `layers` are the head. They may be hooked, parametrised
    or replaced: the fused CPU kernel is used only while they are plain layers with no hooks.

    With king buckets, the `factoriser` is one more matrix that all of them share while training,
    so that a rare bucket learns from the others. `weights` loads or initialises the parameters.
    """

    def __init__(
        self,
        hidden: int = 256,
        activation: Activation = "screlu",
        *,
        mirror: bool = False,
        king_buckets: Sequence[int] | None = None,
        factoriser: bool = True,
        output_buckets: int = 1,
        pairwise: bool = False,
        layers: Sequence[int] = (),
        weights: VarBuilder | None = None,
    ) -> None:
        super().__init__()
        table = None if king_buckets is None else tuple(king_buckets)
        self.architecture = Architecture(
            hidden, activation, mirror, table, output_buckets, pairwise, tuple(layers)
        )
        features = self.architecture.features
        rows = features.num_buckets * features.num_features
        vb = fresh_weights() if weights is None else weights
        self.input = SparseLinear(rows, hidden, activation=activation, weights=vb / "input")
        self.factoriser = (
            nn.Parameter(vb.get("factoriser", (features.num_features, hidden), init=0.0))
            if factoriser and features.num_buckets > 1
            else None
        )
        self.layers = nn.ModuleList(
            linear(vb / "layers" / depth, inputs, output_buckets * outputs)
            for depth, (inputs, outputs) in enumerate(consecutive(self.architecture.widths))
        )

    def forward(self, batch: SparseBatch) -> Tensor:
        """Each position's output for the side to move. Times the scale, it is the evaluation."""
        weights = None if need_gradients(self.parameters()) else self._weights_to_fuse(batch)
        if weights and not need_gradients(weights):
            return fused_output(self.architecture, weights, batch)
        return self._head(self._feature_transformer(batch), batch)

    def loss(self, batch: SparseBatch, power: float = 2.0) -> Tensor:
        """The mean of `|sigmoid(output) - target| ** power`, or 0 for an empty batch.

        This is the fast way to train: on the CPU it finds the gradients in the same pass. `output`
        comes from the layers, so an overridden `forward` or a hook on the network doesn't alter it.
        """
        if not 1 <= power < math.inf:
            raise ConfigError(f"The loss's power must be at least 1, not {power}.")
        if weights := self._weights_to_fuse(batch):
            return fused_loss(self.architecture, weights, batch, power)
        output = self._head(self._feature_transformer(batch), batch)
        return position_losses(output, batch.target, power).sum() / max(batch.size, 1)

    def input_weight(self) -> Tensor:
        """The feature transformer's weight as an engine gets it: with the factoriser added."""
        if self.factoriser is None:
            return self.input.weight
        by_bucket = torch.unflatten(self._sparse_layer().weight, 0, (-1, len(self.factoriser)))
        return (by_bucket + self.factoriser).flatten(0, 1)

    @torch.no_grad()
    def clip_weights(self, limit: float = 1.98) -> None:
        """Keep each weight and bias within ±limit, so that it can be quantised."""
        weight = None if self.factoriser is None else self._sparse_layer().weight
        for parameter in self.parameters():
            if parameter is not weight:
                parameter.clamp_(-limit, limit)
        if weight is not None and self.factoriser is not None:  # an engine gets their sum
            by_bucket = weight.unflatten(0, (-1, len(self.factoriser)))
            by_bucket.clamp_(-limit - self.factoriser, limit - self.factoriser)

    def extra_repr(self) -> str:
        return str(self.architecture)

    def _feature_transformer(self, batch: SparseBatch) -> Tensor:
        """The activated accumulators of both perspectives, joined: [size, widths[0]]."""
        rows = self.architecture.features.rows(torch.stack([batch.stm, batch.nstm], dim=1).int())
        if self.factoriser is None and not _overrides(self, Network, "input_weight"):
            values: Tensor = self.input(rows)  # [size, 2, hidden]
        else:
            values = call_with_weight(self.input, rows, self._sparse_layer(), self.input_weight)
        if self.architecture.pairwise:
            first_half, second_half = values.chunk(2, dim=2)
            values = first_half * second_half
        return values.flatten(1)

    def _head(self, values: Tensor, batch: SparseBatch) -> Tensor:
        """Each layer computes all output buckets, and each position keeps its own."""
        architecture, buckets = self.architecture, self.architecture.output_buckets
        heads = architecture.heads(batch.stm)[:, None, None] if buckets > 1 else None
        for depth, layer in enumerate(self.layers):
            values = layer(activate(values, architecture.activation) if depth else values)
            if heads is not None:
                values = values.unflatten(1, (buckets, -1)).take_along_dim(heads, dim=1).squeeze(1)
        return values.squeeze(1)

    def _sparse_layer(self) -> SparseLinear:
        """`input`, or the feature transformer inside it if it is a wrapper."""
        shape = self.architecture.shapes["input.weight"]
        for layer in self.input.modules():
            if isinstance(layer, SparseLinear) and (layer.in_features, layer.out_features) == shape:
                return layer
        return self.input

    def _weights_to_fuse(self, batch: SparseBatch) -> list[Tensor] | None:
        """The tensors of `architecture.shapes`, if the kernel would give what the layers give."""
        kinds = [(self.input, SparseLinear), *((layer, nn.Linear) for layer in self.layers)]
        if any(type(layer) is not kind or _is_customised(layer, kind) for layer, kind in kinds):
            return None  # parametrising a layer changes its type too
        architecture = self.architecture
        if self.input.activation != architecture.activation or not can_fuse(architecture, batch):
            return None
        dense = [part for layer in self.layers for part in (layer.weight, layer.bias)]
        weights = cast(list[Tensor], [self.input_weight(), self.input.bias, *dense])
        shapes = [*architecture.shapes.values()]
        return weights if is_native(*weights) and [w.shape for w in weights] == shapes else None


def _is_customised(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does more than `kind.forward`. torch has no public way to ask.

    Hooks on parameters don't count: autograd runs them for the fused kernel's gradients too.
    """
    everywhere = nn.modules.module
    return _overrides(module, kind, "forward") or bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_backward_pre_hooks
        or everywhere._global_backward_hooks
    )


def _overrides(module: nn.Module, kind: type[nn.Module], method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(kind, method)
