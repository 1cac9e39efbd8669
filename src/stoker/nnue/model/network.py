"""`Network`: a feature transformer and a head, as an ordinary torch module."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker.errors import ConfigError
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.kernels.fused_cpu import (
    FusedInputs,
    LossSettings,
    can_fuse,
    fused_loss,
    fused_output,
    need_gradients,
)
from stoker.nnue.kernels.int16_cpu import Int16Inputs, check_int16, int16_results
from stoker.nnue.kernels.reference import SIGMOID, WinRate, activate, position_losses
from stoker.nnue.kernels.sparse_cpu import is_native, sum_rows
from stoker.nnue.model.architecture import Activation, Architecture, LayerActivation, Skip
from stoker.nnue.model.feature_sets import FeatureSet
from stoker.nnue.model.features import MirrorSide
from stoker.nnue.model.sparse_linear import SparseLinear, call_with_weight, fresh_weights
from stoker.weights import Normal, VarBuilder, linear

_FEATURE_SET_INIT = Normal(std=0.01)  # most rows are rare, and keep their first values for long


class Network(nn.Module):
    """`(768 x king buckets -> hidden) x 2 -> layers... -> 1`. See Architecture for the settings.

    `input` is the feature transformer, and `layers` are the head. They may be hooked, parametrised
    or replaced: the fused CPU kernel is used only while they are plain layers with no hooks.

    With king buckets, the `factoriser` is one more matrix that all of them share while training,
    so that a rare bucket learns from the others. `weights` loads or initialises the parameters.

    `features` holds a table of rows for each feature set beside the piece-squares. A `custom_head`
    takes the place of `layers`: given the joined accumulators and the batch, it gives [size].

    With an `int16_factor`, the integer for 1.0 in an engine's accumulators, the fused kernel rounds
    the feature transformer as an export does, and trains it in 16-bit integers, which is faster.
    """

    int16_factor: int | None = None  # also of a network that was pickled without one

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
        mirror_side: MirrorSide = "abcd",
        merged_kings: bool = False,
        threats: int | Sequence[str] | None = None,
        pawn_pairs: bool = False,
        custom_features: Sequence[FeatureSet | str] = (),
        layer_activations: Sequence[LayerActivation] | None = None,
        skip: Skip | None = None,
        psqt: bool = False,
        output_bucket_table: Sequence[int] | None = None,
        custom_head: nn.Module | None = None,
        int16_factor: int | None = None,
    ) -> None:
        super().__init__()
        self.architecture = architecture = Architecture(
            hidden=hidden,
            activation=activation,
            mirror=mirror,
            king_buckets=None if king_buckets is None else tuple(king_buckets),
            output_buckets=output_buckets,
            pairwise=pairwise,
            layers=tuple(layers),
            mirror_side=mirror_side,
            merged_kings=merged_kings,
            threats=threats if threats is None or isinstance(threats, int) else tuple(threats),
            pawn_pairs=pawn_pairs,
            custom_features=tuple(custom_features),
            layer_activations=None if layer_activations is None else tuple(layer_activations),
            skip=skip,
            psqt=psqt,
            output_bucket_table=None if output_bucket_table is None else tuple(output_bucket_table),
        )
        if custom_head is not None and layers:
            raise ConfigError("A custom_head takes the place of layers. Give only one of the two.")
        if int16_factor is not None:
            check_int16(architecture, int16_factor, has_custom_head=custom_head is not None)
        self.int16_factor = int16_factor
        features = architecture.features
        rows = features.num_buckets * features.num_features
        vb = fresh_weights() if weights is None else weights
        self.input = SparseLinear(rows, hidden, activation=activation, weights=vb / "input")
        self.factoriser = (
            nn.Parameter(vb.get("factoriser", (features.num_features, hidden), init=0.0))
            if factoriser and features.num_buckets > 1
            else None
        )
        sizes = architecture.dense_sizes if custom_head is None else []
        self.layers = nn.ModuleList(
            linear(vb / "layers" / depth, inputs, output_buckets * outputs)
            for depth, (inputs, outputs) in enumerate(sizes)
        )
        if architecture.feature_sets:
            self.features = nn.ParameterDict()
        for name, each in architecture.feature_sets.items():
            table = vb.get(f"features.{name}", (each.size, hidden), init=_FEATURE_SET_INIT)
            self.features[name] = nn.Parameter(table)
        if psqt:
            table = vb.get("psqt.weight", (rows, output_buckets), init=0.0)
            stored = VarBuilder.from_tensors({"weight": table})
            self.psqt = SparseLinear(rows, output_buckets, bias=False, weights=stored)
        if custom_head is not None:
            self.custom_head = custom_head

    def forward(self, batch: SparseBatch) -> Tensor:
        """Each position's output for the side to move. Times the scale, it is the evaluation."""
        if not need_gradients(self.parameters()):
            if results := self._int16_results(batch, LossSettings()):
                return results[0]
            if (inputs := self._inputs_to_fuse(batch)) and not need_gradients(inputs.tensors):
                return fused_output(self.architecture, inputs, batch)
        return self._output(self._feature_transformer(batch), batch)

    def loss(
        self,
        batch: SparseBatch,
        power: float = 2.0,
        *,
        l1: float = 0.0,
        win_rate: WinRate = SIGMOID,
    ) -> Tensor:
        """The mean of `|sigmoid(output) - target| ** power`, or 0 for an empty batch.

        This is the fast way to train: on the CPU it finds the gradients in the same pass. `output`
        comes from the layers, so an overridden `forward` or a hook on the network doesn't alter it.

        `l1` times the mean of the feature transformer's activations is added. With `win_rate`, an
        `(offset, scaling)` in units of the output, the win-rate model replaces the sigmoid.
        """
        if not 1 <= power < math.inf:
            raise ConfigError(f"The loss's power must be at least 1, not {power}.")
        if not (0 <= l1 < math.inf and 0 <= win_rate[0] < math.inf and 0 < win_rate[1] < math.inf):
            raise ConfigError(
                "The loss needs an l1 and a win-rate offset of 0 or more, and a scaling above 0, "
                f"not {l1} and {win_rate}."
            )
        settings = LossSettings(power, l1, win_rate)
        if results := self._int16_results(batch, settings):
            return results[1]
        if inputs := self._inputs_to_fuse(batch):
            return fused_loss(self.architecture, inputs, batch, settings)
        values = self._feature_transformer(batch)
        losses = position_losses(self._output(values, batch), batch.target, power, win_rate)
        if l1:
            losses = losses + l1 * values.mean(dim=1)  # no activation is negative
        return losses.sum() / max(batch.size, 1)

    def input_weight(self) -> Tensor:
        """The feature transformer's weight as an engine gets it: with the factoriser added."""
        if self.factoriser is None:
            return self.input.weight
        by_bucket = torch.unflatten(self._sparse_layer().weight, 0, (-1, len(self.factoriser)))
        return (by_bucket + self.factoriser).flatten(0, 1)

    @torch.no_grad()
    def clip_weights(self, limit: float | Mapping[str, tuple[float, float]] = 1.98) -> None:
        """Keep each weight and bias but the PSQT's within ±limit, so that it can be quantised.

        `limit` may instead give the lowest and the highest value of parameters, by their names.
        """
        parameters = dict(self.named_parameters())
        if not isinstance(limit, Mapping):
            limit = {name: (-limit, limit) for name in parameters if not name.startswith("psqt.")}
        if unknown := limit.keys() - parameters.keys():
            raise ConfigError(
                f"Can't clip {min(unknown)}: the network has {', '.join(parameters)}."
            )
        weight = None if self.factoriser is None else self._sparse_layer().weight
        for name in sorted(limit, key=lambda name: parameters[name] is weight):  # that one last
            low, high = limit[name]
            if parameters[name] is weight and self.factoriser is not None:  # engines get their sum
                by_bucket = weight.unflatten(0, (-1, len(self.factoriser)))
                by_bucket.clamp_(low - self.factoriser, high - self.factoriser)
            else:
                parameters[name].clamp_(low, high)

    def extra_repr(self) -> str:
        return str(self.architecture)

    def _feature_transformer(self, batch: SparseBatch) -> Tensor:
        """The activated accumulators of both perspectives, joined: [size, widths[0]]."""
        rows = self._piece_rows(batch)
        if self.architecture.feature_sets:
            rows = torch.cat([rows, self._feature_set_rows(batch)], dim=2)
            values = call_with_weight(self.input, rows, self._sparse_layer(), self._joined_weight)
        elif self.factoriser is None and not _overrides(self, Network, "input_weight"):
            values = self.input(rows)  # [size, 2, hidden]
        else:
            values = call_with_weight(self.input, rows, self._sparse_layer(), self.input_weight)
        if self.architecture.pairwise:
            first_half, second_half = values.chunk(2, dim=2)
            values = first_half * second_half
        return values.flatten(1)

    def _piece_rows(self, batch: SparseBatch) -> Tensor:
        indices = torch.stack([batch.stm, batch.nstm], dim=1).int()
        rows: Tensor = self.architecture.features.rows(indices)
        return rows

    def _feature_set_indices(
        self, batch: SparseBatch, *, only_custom: bool = False
    ) -> dict[str, NDArray[np.int32]]:
        """[size, 2, slots] for each feature set. They are found on the CPU."""
        pieces = torch.stack([batch.stm, batch.nstm], dim=1).cpu().numpy()
        return self.architecture.feature_set_indices(pieces, only_custom=only_custom)

    def _feature_set_rows(self, batch: SparseBatch) -> Tensor:
        """Their rows of `_joined_weight`."""
        first, rows = self.architecture.shapes["input.weight"][0], []
        for name, indices in self._feature_set_indices(batch).items():
            rows.append(np.where(indices < 0, indices, indices + first))
            first += self.architecture.feature_sets[name].size
        return torch.from_numpy(np.concatenate(rows, axis=2)).to(batch.stm.device)

    def _joined_weight(self) -> Tensor:
        tables = (self.features[name] for name in self.architecture.feature_sets)
        return torch.cat([self.input_weight(), *tables])

    def _output(self, values: Tensor, batch: SparseBatch) -> Tensor:
        """The head's output, plus the PSQT's."""
        heads = self._heads(batch)
        output = self._head(values, heads) if self.layers else self._call_custom_head(values, batch)
        return output + self._psqt_output(batch, heads) if self.architecture.psqt else output

    def _heads(self, batch: SparseBatch) -> Tensor | None:
        return self.architecture.heads(batch.stm) if self.architecture.output_buckets > 1 else None

    def _psqt_output(self, batch: SparseBatch, heads: Tensor | None) -> Tensor:
        ours, theirs = self.psqt(self._piece_rows(batch)).unbind(1)
        return self._own_bucket((ours - theirs) / 2, heads).squeeze(1)

    def _head(self, values: Tensor, heads: Tensor | None) -> Tensor:
        """Each layer computes all output buckets, and each position keeps its own."""
        architecture, skip, activated = self.architecture, self.architecture.skip, []
        *further, last = self.layers
        for depth, layer in enumerate(further):
            values = self._own_bucket(layer(values), heads)
            if depth == 0 and skip == "neuron":
                values, neuron = values[:, :-1], values[:, -1]
            names = architecture.layer_activations
            values = activate(values, names[depth] if names else architecture.activation)
            activated.append(values)
        if skip == "add":
            values = values + activated[0]
        elif skip == "concat":
            values = torch.cat([values, activated[0]], dim=1)
        output = self._own_bucket(last(values), heads).squeeze(1)
        return output + neuron if skip == "neuron" else output

    def _own_bucket(self, values: Tensor, heads: Tensor | None) -> Tensor:
        """From [size, output buckets * outputs] to [size, outputs]."""
        if heads is None:
            return values
        by_bucket = torch.unflatten(values, 1, (self.architecture.output_buckets, -1))
        return by_bucket.take_along_dim(heads[:, None, None], dim=1).squeeze(1)

    def _call_custom_head(self, values: Tensor, batch: SparseBatch) -> Tensor:
        output: Tensor = self.custom_head(values, batch)
        if output.shape not in ((batch.size,), (batch.size, 1)):
            raise ConfigError(
                f"custom_head: expected one output for each position, [{batch.size}], found "
                f"{list(output.shape)}. With output buckets, pick each position's own."
            )
        return output.flatten()

    def _sparse_layer(self) -> SparseLinear:
        """`input`, or the feature transformer inside it if it is a wrapper."""
        shape = self.architecture.shapes["input.weight"]
        for layer in self.input.modules():
            if isinstance(layer, SparseLinear) and (layer.in_features, layer.out_features) == shape:
                return layer
        return self.input

    def _int16_results(
        self, batch: SparseBatch, settings: LossSettings
    ) -> tuple[Tensor, Tensor] | None:
        if self.int16_factor is None or (weights := self._int16_weights(batch)) is None:
            return None
        inputs = self._int16_inputs(batch)
        return int16_results(self.architecture, self.int16_factor, weights, batch, inputs, settings)

    def _int16_weights(self, batch: SparseBatch) -> dict[str, Tensor] | None:
        """All parameters but the PSQT, if the kernel would give what the modules give."""
        if not self._has_plain_layers(batch) or _overrides(self, Network, "input_weight"):
            return None
        architecture, shapes = self.architecture, self.architecture.shapes
        weights = cast(dict[str, Tensor], {"input.weight": self.input.weight})
        weights |= self._set_tables() | self._bias_and_layers()
        if self.factoriser is not None:
            weights["factoriser"] = self.factoriser
            shapes["factoriser"] = architecture.features.num_features, architecture.hidden
        return weights if _are_native(weights, shapes) else None

    def _int16_inputs(self, batch: SparseBatch) -> Int16Inputs:
        if not self.architecture.custom_features:
            return Int16Inputs((), self._added_outputs(batch))
        indices = self._feature_set_indices(batch, only_custom=True)
        return Int16Inputs(list(indices.values()), self._added_outputs(batch))

    def _inputs_to_fuse(self, batch: SparseBatch) -> FusedInputs | None:
        if not self._has_plain_layers(batch):
            return None
        architecture, accumulators = self.architecture, None
        weights = {"input.weight": self.input_weight()} | self._bias_and_layers()
        tables = self._set_tables()
        if not _are_native(weights | tables, architecture.shapes):
            return None
        if tables:
            pairs = zip(self._feature_set_indices(batch).values(), tables.values(), strict=True)
            sums = (sum_rows(torch.tensor(each).flatten(0, 1), table) for each, table in pairs)
            accumulators = reduce(torch.add, sums)
        return FusedInputs(list(weights.values()), accumulators, self._added_outputs(batch))

    def _has_plain_layers(self, batch: SparseBatch) -> bool:
        """Whether a fused kernel would give what the modules `input` and `layers` give."""
        kinds = [(self.input, SparseLinear), *((layer, nn.Linear) for layer in self.layers)]
        if any(type(layer) is not kind or _is_customised(layer, kind) for layer, kind in kinds):
            return False  # parametrising a layer changes its type too
        architecture = self.architecture
        return (
            len(self.layers) == len(architecture.dense_sizes)
            and self.input.activation == architecture.activation
            and can_fuse(architecture, batch)
        )

    def _set_tables(self) -> dict[str, Tensor]:
        return {f"features.{name}": self.features[name] for name in self.architecture.feature_sets}

    def _bias_and_layers(self) -> dict[str, Tensor]:
        return {"input.bias": cast(Tensor, self.input.bias)} | {
            f"layers.{depth}.{part}": getattr(layer, part)
            for depth, layer in enumerate(self.layers)
            for part in ("weight", "bias")
        }

    def _added_outputs(self, batch: SparseBatch) -> Tensor | None:
        if not self.architecture.psqt:
            return None
        return self._psqt_output(batch, self._heads(batch)).float()


def _are_native(weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return is_native(*weights.values()) and all(w.shape == shapes[n] for n, w in weights.items())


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
