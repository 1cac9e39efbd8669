"""The NNUE network, an ordinary torch module."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise as consecutive
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from stoker.errors import ConfigError
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.kernels.fused_cpu import can_fuse, fused_step
from stoker.nnue.model import layered
from stoker.nnue.model.architecture import Activation, Architecture
from stoker.nnue.model.sparse_linear import SparseLinear, fresh_weights
from stoker.weights import VarBuilder, linear


class Network(nn.Module):
    """`(768 x king buckets -> hidden) x 2 -> layers... -> 1`. See Architecture for the settings.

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
        vb = fresh_weights() if weights is None else weights
        buckets = self.architecture.input_buckets
        self.input = SparseLinear(
            self.architecture.features.num_features * buckets,
            hidden,
            activation=activation,
            weights=vb / "input",
        )
        self.factoriser = (
            nn.Parameter(
                vb.get("factoriser", (self.architecture.features.num_features, hidden), init=0.0)
            )
            if factoriser and buckets > 1
            else None
        )
        self.layers = nn.ModuleList(
            linear(vb / "layers" / depth, inputs, output_buckets * outputs)
            for depth, (inputs, outputs) in enumerate(consecutive(self.architecture.widths))
        )

    def forward(self, batch: SparseBatch) -> Tensor:
        """Each position's output for the side to move. Times the scale, it is the evaluation."""
        weights = self._weights()
        if not _need_gradients(weights) and can_fuse(self.architecture, weights, batch):
            return fused_step(self.architecture, weights, batch).output
        return layered.evaluate(self.architecture, weights, batch)

    def loss(self, batch: SparseBatch, power: float = 2.0) -> Tensor:
        """The mean of `|sigmoid(output) - target| ** power`, or 0 for an empty batch.

        This is the fast way to train: on the CPU it finds the gradients in the same pass.
        """
        if not 1 <= power < math.inf:
            raise ConfigError(f"The loss's power must be at least 1, not {power}.")
        architecture, weights = self.architecture, self._weights()
        if not can_fuse(architecture, weights, batch):
            output = layered.evaluate(architecture, weights, batch)
            return layered.losses(output, batch.target, power).sum() / max(batch.size, 1)
        training = _need_gradients(weights)
        _, loss, gradients = fused_step(
            architecture, weights, batch, power=power, with_gradients=training
        )
        return _with_gradients(loss, gradients, *weights) if training else loss

    def input_weight(self) -> Tensor:
        """The input weights as an engine gets them: with the factoriser added to each bucket."""
        if self.factoriser is None:
            return self.input.weight
        by_bucket = torch.unflatten(
            self.input.weight, 0, (-1, self.architecture.features.num_features)
        )
        return (by_bucket + self.factoriser).flatten(0, 1)

    @torch.no_grad()
    def clip_weights(self, limit: float = 1.98) -> None:
        """Keep each weight and bias within ±limit, so that it can be quantised."""
        for parameter in self.parameters():
            if parameter is not self.input.weight or self.factoriser is None:
                parameter.clamp_(-limit, limit)
        if self.factoriser is not None:  # what an engine gets is their sum
            by_bucket = self.input.weight.unflatten(
                0, (-1, self.architecture.features.num_features)
            )
            by_bucket.clamp_(-limit - self.factoriser, limit - self.factoriser)

    def extra_repr(self) -> str:
        return str(self.architecture)

    def _weights(self) -> list[Tensor]:
        dense = [part for layer in self.layers for part in (layer.weight, layer.bias)]
        return cast(list[Tensor], [self.input_weight(), self.input.bias, *dense])


def _need_gradients(weights: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)


class _KnownGradients(torch.autograd.Function):
    """Hands autograd a loss whose gradients have been found already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in ctx.saved_tensors)


_with_gradients: Callable[..., Tensor] = _KnownGradients.apply
