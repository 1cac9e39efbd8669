"""Ordinary torch layers, with their tensors from a VarBuilder. Fresh ones start as torch's do."""

import math

from torch import nn

from stoker.weights.builder import VarBuilder
from stoker.weights.initializers import Init, Normal, Uniform


def linear(
    vb: VarBuilder,
    in_features: int,
    out_features: int,
    *,
    bias: bool = True,
    init: Init | float | None = None,
) -> nn.Linear:
    """`init` is the weight's hint."""
    bound = 1 / math.sqrt(max(in_features, 1))
    usual = Uniform(-bound, bound)
    layer = nn.Linear(in_features, out_features, bias, device="meta")
    _fill(layer, vb, weight=usual if init is None else init, bias=usual)
    return layer


def embedding(
    vb: VarBuilder, num_embeddings: int, embedding_dim: int, *, init: Init | float | None = None
) -> nn.Embedding:
    shape = (num_embeddings, embedding_dim)
    weight = vb.get("weight", shape, init=Normal() if init is None else init)
    return nn.Embedding(num_embeddings, embedding_dim, _weight=weight)


def layer_norm(vb: VarBuilder, size: int, *, eps: float = 1e-5, bias: bool = True) -> nn.LayerNorm:
    layer = nn.LayerNorm(size, eps, bias=bias, device="meta")
    _fill(layer, vb, weight=1.0, bias=0.0)
    return layer


def _fill(layer: nn.Module, vb: VarBuilder, **hints: Init | float) -> None:
    for name, empty in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(vb.get(name, empty.shape, init=hints[name])))
